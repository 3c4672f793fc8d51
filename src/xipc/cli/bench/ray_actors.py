"""A tensor from one Ray actor to another on a node, until the driver has its last element."""

import importlib.util
import os
import time
from collections.abc import Iterator

import xipc
from xipc.cli.bench.sharing import MIB, needs_to_kill, torch_and_place
from xipc.cli.bench.timing import Skipped, Timing, rows
from xipc.cli.partner import PATIENCE, PartnerError, on_cpu
from xipc.integrations.ray import register
from xipc.runtime.hints import AnyArray

_TRANSPORTS = {"xipc": "xipc", "Ray's object store": None, "Ray's CUDA IPC": "cuda_ipc"}


class _Actor:
    def make(self, place: str, nbytes: int, value: int) -> AnyArray:
        import torch

        return torch.full([nbytes // 4], value, dtype=torch.int32, device=place)

    def last(self, tensor: AnyArray) -> int:
        return int(tensor[-1])


def actors(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    place = torch_and_place(dev)[1]
    if importlib.util.find_spec("ray") is None:
        raise Skipped("it needs the ray package")
    needs_to_kill(dev)
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", XIPC_BACKEND=dev.backend)
    import ray

    register()
    nbytes, gpu = (1 if quick else 64) * MIB, 0 if on_cpu(dev) else 0.5
    methods = list(_TRANSPORTS)[: 3 if gpu else 2]
    samples: dict[str, list[float]] = {method: [] for method in methods}
    with ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="error"):
        actor = ray.remote(num_cpus=0, num_gpus=gpu, enable_tensor_transport=True)(_Actor)
        source, sink = actor.remote(), actor.remote()
        for value, method in enumerate(methods * (3 if quick else 21)):
            transport = _TRANSPORTS[method]
            make = source.make.options(tensor_transport=transport) if transport else source.make
            start = time.perf_counter()
            tensor = make.remote(place, nbytes, value)
            if ray.get(sink.last.remote(tensor), timeout=PATIENCE) != value:
                raise PartnerError(f"{method} delivered wrong values")
            samples[method].append(time.perf_counter() - start)
            del tensor
    return rows(f"A new {nbytes // MIB} MiB tensor between Ray actors", samples, warm_up=1)
