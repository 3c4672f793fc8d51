"""One rank on each node loads the weights, and the others attach.

    torchrun --standalone --nproc-per-node 4 torchrun_ranks.py model.pt

The file is a `state_dict` of `torch.nn.Linear(8, 8)`. The ranks share the node's first GPU.
"""

import os
import sys

import torch
import torch.distributed as dist

import xipc

dist.init_process_group("gloo")
loads, name = os.environ["LOCAL_RANK"] == "0", f"weights-{os.environ['TORCHELASTIC_RUN_ID']}"
with xipc.open() as dev:
    if loads:
        place = "cpu" if dev.backend == "host" else "cuda"
        dev.export(torch.load(sys.argv[1], place), name, readonly=True, copy=True)
    model = dev.attach(torch.nn.Linear(8, 8, device="meta"), name, timeout=600)
    dist.barrier()  # the loader keeps its Device open until all have attached

answer = model(torch.ones_like(model.bias)).sum().item()
sys.stdout.write(f"rank {dist.get_rank()} {'loaded' if loads else 'attached'}: {answer:g}\n")
dist.destroy_process_group()
