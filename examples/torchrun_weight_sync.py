"""Weights for several nodes: broadcast to one rank on each, which publishes to the others there.

    torchrun --nnodes 2 --nproc-per-node 4 --rdzv-endpoint HOST torchrun_weight_sync.py

Rank 0 trains. Each node's first rank publishes, and its other ranks are engines.
"""

import os
import sys

import torch
import torch.distributed as dist

import xipc

STEPS = 3


def relayed(shapes, model, group):
    """Each tensor as it arrives. `publish` copies it at once, so only one exists at a time."""
    state = model.state_dict() if model else {}
    for name, shape in shapes.items():
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=place)
        if model:
            tensor.copy_(state[name])
        dist.broadcast(tensor, src=0, group=group)
        yield name, tensor


def relay(group):
    model = torch.nn.Linear(8, 8).to(place) if dist.get_rank() == 0 else None
    outline = torch.nn.Linear(8, 8, device="meta")
    shapes = {key: value.shape for key, value in outline.state_dict().items()}
    with dev.publisher(name) as pub:
        for step in range(1, STEPS + 1):
            for parameter in model.parameters() if model else ():
                parameter.data.fill_(step)  # in place of an optimiser's step
            pub.publish(relayed(shapes, model, group), meta={"step": step})
        dist.barrier()  # an engine that joined only after the close would find nothing


def engine():
    model, step = torch.nn.Linear(8, 8).to(place, torch.bfloat16), 0
    with dev.subscriber(name) as sub:
        while step < STEPS:
            step = sub.update(model, timeout=600).meta["step"]
    answer = model(torch.ones_like(model.bias)).sum().item()
    sys.stdout.write(f"rank {dist.get_rank()} has step {step}: {answer:g}\n")
    dist.barrier()


dist.init_process_group("gloo")
name, per_node = f"weights-{os.environ['TORCHELASTIC_RUN_ID']}", int(os.environ["LOCAL_WORLD_SIZE"])
with xipc.open() as dev:
    place = "cpu" if dev.backend == "host" else "cuda"
    firsts = range(0, dist.get_world_size(), per_node)
    group = dist.new_group(firsts, backend="gloo" if place == "cpu" else "nccl")
    if dist.get_rank() in firsts:
        relay(group)
    else:
        engine()
dist.destroy_process_group()
