"""Copying a model into another process's own tensors.

The clock runs from the sender's first call until the receiver's copies have finished. The ring and
the peer's bucket have the same size. The receiver checks every tensor afterwards.
"""

import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.sharing import (
    MIB,
    Shapes,
    drain,
    free_bytes,
    is_numbered,
    is_small,
    model_shapes,
    numbered,
    size_of,
    torch_and_place,
)
from xipc.cli.bench.timing import Timing, summarise
from xipc.cli.partner import PATIENCE, checked_order, orders, partner, receive
from xipc.runtime.hints import AnyArray, Foreign, Tree

SLOTS, SLOT_BYTES = 4, 256 * MIB
_BUCKET = "one bucket, cat + _foreach_copy_"
_CACHED = "the same, with its views kept"


def _loads(
    torch: Foreign, tensors: dict[str, AnyArray], bucket: AnyArray
) -> Iterator[tuple[list[AnyArray], AnyArray]]:
    """The flattened tensors of each bucketful, and the part of the bucket that they fill."""
    flats: list[AnyArray] = []
    used, capacity = 0, bucket.numel()
    for tensor in tensors.values():
        if used + tensor.numel() > capacity:
            yield flats, bucket[:used]
            flats, used = [], 0
        flats.append(tensor.view(-1))
        used += tensor.numel()
    yield flats, bucket[:used]


def _receiver(pipe: Connection, dev: xipc.Device, shapes: Shapes) -> None:
    torch, place = torch_and_place(dev)
    own = numbered(torch, place, shapes, 0)
    is_numbered(torch, own, 0)
    pipe.send("ready")
    rx = dev.receiver("weights", PATIENCE)
    pipe.send("joined")
    bucket = receive(pipe)

    def split() -> Iterator[tuple[list[AnyArray], AnyArray]]:
        for flats, part in _loads(torch, own, bucket):
            yield flats, part.split([flat.numel() for flat in flats])

    kept = list(split())
    for (method,) in orders(pipe):
        torch._foreach_zero_(list(own.values()))
        drain(torch, place)
        pipe.send("ready")
        if method == "xipc":
            rx.recv_into(own, timeout=PATIENCE)
            drain(torch, place)
            pipe.send_bytes(b".")
        else:
            for flats, views in kept if method == _CACHED else split():
                pipe.recv_bytes()
                torch._foreach_copy_(flats, views)
                drain(torch, place)
                pipe.send_bytes(b".")
        pipe.recv_bytes()
        pipe.send(is_numbered(torch, own, 1))


def _copy(dev: xipc.Device, quick: bool, work: str, shapes: Shapes) -> Iterator[Timing]:
    torch, place = torch_and_place(dev)
    slot_bytes = SLOT_BYTES // 64 if is_small(dev, quick) else SLOT_BYTES
    tensors = numbered(torch, place, shapes, 1)
    with partner(dev, _receiver, shapes) as pipe:
        receive(pipe)
        free = free_bytes(torch, place)
        with dev.sender("weights", slot_bytes, SLOTS) as tx:
            receive(pipe)
            taken = None if place == "cpu" else free - free_bytes(torch, place)
            bucket = torch.empty(SLOTS * slot_bytes // 2, dtype=torch.bfloat16, device=place)
            pipe.send(bucket)
            kept = list(_loads(torch, tensors, bucket))

            def through_the_ring() -> None:
                tx.send_all(tensors, timeout=PATIENCE)
                pipe.recv_bytes()

            def through_the_bucket(loads: Tree) -> None:
                for flats, part in loads:
                    torch.cat(flats, out=part)
                    drain(torch, place)
                    pipe.send_bytes(b".")
                    pipe.recv_bytes()

            methods: dict[str, Callable[[], None]] = {
                "xipc": through_the_ring,
                _BUCKET: lambda: through_the_bucket(_loads(torch, tensors, bucket)),
                _CACHED: lambda: through_the_bucket(kept),
            }
            samples: dict[str, list[float]] = {method: [] for method in methods}
            for _ in range(2 if quick else 6):
                for method, send in methods.items():
                    with checked_order([pipe], method):
                        start = time.perf_counter()
                        send()
                        samples[method].append(time.perf_counter() - start)
            pipe.send(None)
    for method, times in samples.items():  # the first warms up
        yield summarise(work, method, times[1:], taken if method == "xipc" else None)
        if method == "xipc":  # it makes a plan, which the later ones reuse
            yield summarise(work, "xipc's first transfer", times[:1])
    yield plain_copies(work, 2, torch, place, tensors)


def plain_copies(
    work: str, count: int, torch: Foreign, place: str, tensors: dict[str, AnyArray]
) -> Timing:
    """The floor: as many bytes in one piece, copied `count` times."""
    elements = sum(tensor.numel() for tensor in tensors.values())
    sides = [torch.ones(elements, dtype=torch.bfloat16, device=place) for _ in range(2)]
    times = []
    for _ in range(6):
        drain(torch, place)
        start = time.perf_counter()
        for number in range(count):
            sides[number % 2].copy_(sides[1 - number % 2])
        drain(torch, place)
        times.append(time.perf_counter() - start)
    copies = {1: "one plain copy", 2: "two plain copies"}.get(count, f"{count} plain copies")
    return summarise(work, f"{copies}, in one process", times[1:])


def many(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    count = 200 if is_small(dev, quick) else 10_000
    return _copy(dev, quick, f"Copy {count:,} tensors of 1 MiB", [(MIB // 2,)] * count)


def model(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    shapes = model_shapes(16 if is_small(dev, quick) else 1)
    return _copy(dev, quick, f"Copy {size_of(shapes)}", shapes)
