"""Trainers for the tests to start: `python trainers.py FUNCTION ENGINE URL ...`."""

import os
import signal
import sys

import torch

from servers import Sglang, Vllm, tiny_model


def die_in_the_middle(push, url, way):
    """It dies between a layer's parts, with more than a ring's worth sent."""

    def weights():
        for name, tensor in tiny_model(9).state_dict().items():
            if name.endswith("1.self_attn.k_proj.weight"):
                for _ in range(6):
                    yield f"{_}.rotary_emb.inv_freq", torch.zeros(12 << 20)  # loaders skip these
                os.kill(os.getpid(), signal.SIGKILL)
            yield name, tensor

    push(weights(), url, lock_step=way == "lock-step")


def sharded(push, url, seed):
    """Under torchrun. It pushes in both ways, and the second time the seed is one more."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for lock_step in (False, True):
        model = tiny_model(int(seed) + lock_step)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        push(model, url, lock_step=lock_step)
        if not torch.distributed.get_rank():
            print("pushed", flush=True)
            sys.stdin.readline()
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def by_vllms_factory(push, url, seed):
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

    from xipc.integrations.vllm import TrainerInitInfo

    client, source = HTTPVLLMWeightSyncClient(url), ModuleSource(tiny_model(int(seed)))
    engine = WeightTransferTrainerFactory.trainer_init(
        TrainerInitInfo(rank=0), client=client, source=source
    )
    engine.send_weights()


if __name__ == "__main__":
    function, engine, *arguments = sys.argv[1:]
    globals()[function]({"vllm": Vllm, "sglang": Sglang}[engine].push, *arguments)
