"""Attaching to a served model, beside loading the same file from the page cache.

A worker has its GPU context and its module, on the meta device, before either clock starts.
"""

import importlib.util
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import xipc
from xipc.cli import checkpoint, serve
from xipc.cli.bench.sharing import (
    SETTLE,
    Shapes,
    drain,
    give_memory_back,
    is_small,
    model_shapes,
    size_of,
    torch_and_place,
)
from xipc.cli.bench.timing import Skipped, Timing, rows
from xipc.cli.partner import check, orders, partner, receive
from xipc.runtime.hints import Foreign, Tree

METHODS = ("xipc", "safetensors, from the page cache")


def _skeleton(torch: Foreign, shapes: Shapes) -> Foreign:
    return torch.nn.ParameterList(
        torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes
    )


def _checksums(torch: Foreign, tensors: Tree) -> list[int]:
    return [int(tensor.detach().view(torch.int16).sum()) for tensor in tensors]


def _worker(pipe: Connection, dev: xipc.Device, path: Path, shapes: Shapes) -> None:
    from safetensors.torch import load_file

    torch, place = torch_and_place(dev)
    _checksums(torch, [torch.ones(1, dtype=torch.bfloat16, device=place)])  # the context
    for method in orders(pipe):
        module, start = _skeleton(torch, shapes), time.perf_counter()
        if method == "xipc":
            dev.attach(module, "resident")
        else:
            module.load_state_dict(load_file(path, device=place), assign=True)
        drain(torch, place)
        result = time.perf_counter() - start, _checksums(torch, module)
        del module
        give_memory_back()
        pipe.send(result)


def attach(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    torch, place = torch_and_place(dev)
    if importlib.util.find_spec("safetensors") is None:
        raise Skipped("it needs the safetensors package")
    from safetensors.torch import save_file

    shapes = model_shapes(16) if is_small(dev, quick) else model_shapes(layers=7)
    samples: dict[str, list[float]] = {method: [] for method in METHODS}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        tensors = [torch.randn(shape, dtype=torch.bfloat16, device=place) for shape in shapes]
        save_file({str(number): tensor for number, tensor in enumerate(tensors)}, path)
        expected = _checksums(torch, tensors)
        del tensors
        handle = dev.export(serve.load(dev, checkpoint.read(path), int), "resident", readonly=True)
        with partner(dev, _worker, path, shapes) as pipe:
            for method in METHODS * (2 if quick else 4):
                time.sleep(0 if quick else SETTLE)  # so that nothing is still mapped
                pipe.send(method)
                seconds, found = receive(pipe)
                check(found == expected, method)
                samples[method].append(seconds)
            pipe.send(None)
        dev.revoke(handle)
    return rows(f"Give a module {size_of(shapes)}", samples, warm_up=1)
