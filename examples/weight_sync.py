"""A trainer takes fp32 steps while two bf16 workers keep generating. One is killed and restarted.

It needs transformers. The model is a small GPT-2 with random weights, so nothing is downloaded.
"""

import multiprocessing
from multiprocessing.connection import wait

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import xipc

STEPS, KILL_AT = 8, 4
PROMPT = [[1, 2, 3]]


def make_model(dev, dtype):
    torch.set_num_threads(1)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    return model.to("cpu" if dev.backend == "host" else "cuda", dtype).eval()


def generate(model):
    """The tokens, and their logits too, which would show a single stale tensor."""
    prompt = torch.tensor(PROMPT, device=model.device)
    out = model.generate(prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    return out.sequences.tolist(), torch.stack(out.logits).tolist()


def worker(results):
    with xipc.open() as dev, dev.subscriber("policy") as sub:
        model = make_model(dev, torch.bfloat16)
        version = sub.update(model, timeout=60).version  # a restarted worker gets the newest
        try:
            while True:
                if new := sub.update(model):
                    version = new.version
                results.send((version, generate(model)))
        except xipc.EndOfStreamError:
            pass


def start_worker():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", GPT2LMHeadModel.__module__])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=worker, args=(theirs,), daemon=True)
    process.start()
    return ours, process


def collect(workers, outputs, version):
    """Only so that the example shows every version: `publish` waits for no worker."""
    behind = set(workers)
    while behind:
        ready = wait(workers, 120)
        assert ready, "the workers have stalled"
        for pipe in ready:
            outputs.append(pipe.recv())
            if outputs[-1][0] == version:
                behind.discard(pipe)


def trainer():
    with xipc.open() as dev, dev.publisher("policy", dtype=torch.bfloat16) as pub:
        workers = dict(start_worker() for _ in range(2))
        model, judge = make_model(dev, torch.float32), make_model(dev, torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        expected, outputs = {}, []
        for step in range(1, STEPS + 1):
            batch = torch.randint(64, (4, 12), device=model.device)
            optimizer.zero_grad()
            model(batch).logits.logsumexp(-1).mean().backward()
            optimizer.step()
            version = pub.publish(model, meta={"step": step})

            judge.load_state_dict(model.state_dict())
            expected[version] = generate(judge)
            if step == KILL_AT:
                _pipe, victim = workers.popitem()
                victim.kill()
                workers.update([start_worker()])
                print(f"killed and restarted a worker at version {version}")
            collect(workers, outputs, version)
    for process in workers.values():
        process.join(60)
    wrong = sum(output != expected[version] for version, output in outputs)
    versions = len({version for version, _ in outputs})
    print(f"{len(outputs)} outputs from {versions} versions, and {wrong} match no whole version")


if __name__ == "__main__":
    trainer()
