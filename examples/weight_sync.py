"""A trainer pushes each step's weights into an inference engine's own tensors."""

import multiprocessing

import torch

import xipc

STEPS = 3


def make_model(dev):
    layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
    return torch.nn.Sequential(*layers).to("cpu" if dev.backend == "host" else "cuda")


def engine():
    with xipc.open() as dev, dev.receiver("weights") as rx:
        model = make_model(dev)
        probe = torch.ones_like(model[0].bias)
        for _ in range(STEPS):
            meta = rx.recv_into(model.state_dict(), timeout=60)
            agrees = abs(model(probe).item() - meta["answer"]) < 1e-4
            print(f"step {meta['step']}: the engine {'agrees' if agrees else 'DISAGREES'}")


def trainer():
    with xipc.open() as dev, dev.sender("weights", slot_bytes=64 << 10) as tx:
        model = make_model(dev)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        probe = torch.ones_like(model[0].bias)
        tx.wait_for_receivers(1, timeout=60)
        for step in range(STEPS):
            optimizer.zero_grad()
            (model(probe) - 1).square().backward()
            optimizer.step()
            meta = {"step": step, "answer": model(probe).item()}
            tx.send_all(model.state_dict(), meta, timeout=60)


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=engine)
    process.start()
    trainer()
    process.join()
