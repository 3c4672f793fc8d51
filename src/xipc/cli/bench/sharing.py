"""Handing PyTorch tensors to another process, beside `torch.multiprocessing`.

The clock runs from just before the export until the consumer has answered that it holds usable
tensors. Both methods use the same pipe and the same two processes, and take turns. The consumer
checks the values afterwards.
"""

import gc
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.timing import Skipped, Timing, summarise
from xipc.cli.partner import (
    PartnerError,
    checked_order,
    on_cpu,
    orders,
    partner,
    receive,
    shares_faults,
    torch_on,
)
from xipc.integrations.torch import shared_pool
from xipc.runtime.hints import AnyArray, Foreign, Tree

Shapes = Sequence[tuple[int, ...]]
METHODS = ("xipc", "torch.multiprocessing")
MIB = 1 << 20
SETTLE = 1.6  # for the clean-up of one sample, and xipc's caches, to end before the next


def model_shapes(scale: int = 1, layers: int = 32) -> list[tuple[int, ...]]:
    """The 291 tensors of a 32-layer transformer: 14.6 GiB of bfloat16 at scale 1."""
    width, keys, inner, words = 4096 // scale, 1024 // scale, 14336 // scale, 105_000 // scale
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    return [(words, width), *layer * layers, (width,), (words, width)]


def size_of(shapes: Shapes) -> str:
    return f"{len(shapes)} tensors, {2 * sum(map(math.prod, shapes)) / (1 << 30):.3g} GiB"


def torch_and_place(dev: xipc.Device) -> tuple[Foreign, str]:
    torch = torch_on(dev)
    if torch is None:
        raise Skipped("it needs a PyTorch that can use this device")
    __import__("torch.multiprocessing")  # teaches pipes to share tensors
    torch.set_num_threads(1)
    return torch, "cpu" if on_cpu(dev) else f"cuda:{dev.index}"


def needs_a_gpu(dev: xipc.Device) -> None:
    if torch_and_place(dev)[1] == "cpu":
        raise Skipped("it needs a GPU")


def needs_to_kill(dev: xipc.Device) -> None:
    if shares_faults(dev):
        raise Skipped("it kills processes, which under MPS may harm others")


def numbered(torch: Foreign, place: str, shapes: Shapes, seed: int) -> dict[str, AnyArray]:
    return {
        f"layer.{i}.weight": torch.full(shape, (i + seed) % 251, dtype=torch.bfloat16, device=place)
        for i, shape in enumerate(shapes)
    }


def is_numbered(torch: Foreign, tensors: dict[str, AnyArray], seed: int) -> bool:
    found = torch.stack([torch.stack(tensor.aminmax()) for tensor in tensors.values()]).tolist()
    return bool(found == [[(i + seed) % 251] * 2 for i in range(len(tensors))])


def give_memory_back() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def drain(torch: Foreign, place: str) -> None:
    if place != "cpu":
        torch.cuda.synchronize()


def free_bytes(torch: Foreign, place: str) -> int:
    return 0 if place == "cpu" else int(torch.cuda.mem_get_info(place)[0])


def _consumer(pipe: Connection, dev: xipc.Device) -> None:
    torch, place = torch_and_place(dev)
    is_numbered(torch, numbered(torch, place, [(1,)], 0), 0)  # the context, and the kernels
    for method, count, seed, keep in orders(pipe):
        pipe.send("ready")
        for left in range(count, 0, -1):
            if method == "xipc":
                held = dev.import_(pipe.recv_bytes(), framework="torch")
            else:
                held = pipe.recv()
            pipe.send_bytes(b"held")
            if left > 1 and not keep:
                held = None
        pipe.recv_bytes()
        right = is_numbered(torch, held if isinstance(held, dict) else {"": held}, seed)
        del held
        gc.collect()
        pipe.send(right)


def _hand_over(
    dev: xipc.Device,
    pipe: Connection,
    method: str,
    payload: Tree,
    count: int,
    seed: int,
    keep: bool = True,
) -> tuple[list[float], int]:
    """The time of each hand-over, and how much GPU memory the last one was taking."""
    torch, place = torch_and_place(dev)
    copy = None if place == "cpu" else False  # torch.multiprocessing copies CPU tensors too
    drain(torch, place)
    with checked_order([pipe], method, count, seed, keep):
        free, times = free_bytes(torch, place), []
        for _ in range(count):
            start = time.perf_counter()
            if method == "xipc":
                pipe.send_bytes(dev.export(payload, once=True, copy=copy).encode())
            else:
                pipe.send(payload)
            pipe.recv_bytes()
            times.append(time.perf_counter() - start)
        taken = free - free_bytes(torch, place)
    return times, taken


def tensor(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    torch, place = torch_and_place(dev)
    own = torch.full((12 * MIB,), 7, dtype=torch.bfloat16, device=place)
    payloads = dict.fromkeys(METHODS, own)
    if place == "cpu":  # each method's own shared memory, so that neither copies
        payloads["xipc"] = torch.from_dlpack(dev.empty(own.shape, own.dtype)).copy_(own)
    # PyTorch maps the memory again unless the consumer still has the last tensor, so time both.
    works = {
        False: "One 24 MiB tensor, dropped each time",
        True: "One 24 MiB tensor, kept until the next",
    }
    samples: dict[tuple[bool, str], list[float]] = {key: [] for key in product(works, METHODS)}
    count, repeats = (30, 1) if quick else (420, 5)
    with partner(dev, _consumer) as pipe:
        for keep, method in list(samples) * repeats:
            times, _ = _hand_over(dev, pipe, method, payloads[method], count, 7, keep)
            samples[keep, method] += times[20:]  # the first ones warm up
        pipe.send(None)
    for (keep, method), times in samples.items():
        yield summarise(works[keep], method, times)


def _first_time(
    dev: xipc.Device, quick: bool, work: str, shapes: Shapes, repeats: int, pools: bool = False
) -> Iterator[Timing]:
    torch, place = torch_and_place(dev)
    homes: dict[str, Callable[[], AbstractContextManager[None]]]
    homes = dict.fromkeys(METHODS, nullcontext)
    if pools and place != "cpu":
        nbytes = 2 * sum(map(math.prod, shapes))
        homes["xipc, from shared_pool()"] = partial(shared_pool, None, place)
        homes["xipc, from shared_pool(nbytes)"] = partial(shared_pool, nbytes, place)
    samples: dict[str, list[float]] = {method: [] for method in homes}
    taken = dict.fromkeys(homes, 0)

    def hand_over(method: str, shapes: Shapes, seed: int) -> tuple[list[float], int]:
        """What a pool takes beyond its tensors counts as extra memory."""
        free = free_bytes(torch, place)
        with homes[method]():
            tensors = numbered(torch, place, shapes, seed)
        unused = free - free_bytes(torch, place) - sum(each.nbytes for each in tensors.values())
        times, extra = _hand_over(dev, pipe, method.partition(",")[0], tensors, 1, seed)
        return times, extra + (0 if method in METHODS else unused)

    with partner(dev, _consumer) as pipe:
        for method in homes:  # imports and first calls, on other memory
            hand_over(method, [(1,)], 0)
        for seed, method in product(range(1 if quick else repeats), homes):
            time.sleep(0 if quick else SETTLE)
            give_memory_back()
            dev.empty_cache()
            times, extra = hand_over(method, shapes, seed)
            samples[method] += times
            taken[method] = max(taken[method], extra)
        pipe.send(None)
    for method in homes:
        yield summarise(work, method, samples[method], None if place == "cpu" else taken[method])


def is_small(dev: xipc.Device, quick: bool) -> bool:
    return quick or torch_and_place(dev)[1] == "cpu"


def model(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    shapes = model_shapes(16 if is_small(dev, quick) else 1)
    return _first_time(dev, quick, f"{size_of(shapes)}, first time", shapes, 7, pools=True)


def many(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    count = 200 if is_small(dev, quick) else 10_000
    shapes = [(MIB // 2,)] * count
    return _first_time(dev, quick, f"{count:,} tensors of 1 MiB, first time", shapes, 3)


def _importer(pipe: Connection, dev: xipc.Device) -> None:
    for handle in orders(pipe):
        held = dev.import_(handle)
        pipe.send(len(held))
        del held
        pipe.send("dropped")


def leaves(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    """How the cost of a tree grows. The leaves are views of one buffer."""
    counts = (100, 1000) if quick else (10_000, 100_000)
    buffer = dev.alloc(counts[-1])
    with partner(dev, _importer) as pipe:
        for count in counts:
            tree, times = {f"key.{i}": buffer.view(1, "uint8", i) for i in range(count)}, []
            for _ in range(4):
                start = time.perf_counter()
                pipe.send(dev.export(tree, once=True))
                if receive(pipe) != count:
                    raise PartnerError("leaves were lost")
                times.append(time.perf_counter() - start)
                receive(pipe)
            yield summarise(f"A tree of {count:,} leaves", "xipc", times[1:])
        pipe.send(None)
