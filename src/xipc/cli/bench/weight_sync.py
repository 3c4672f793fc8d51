"""Each way of getting a trainer's weights into engines' own tensors, beside its floor or peer.

The clock runs from the trainer's call until every engine's copies have finished. Each side makes
a new `state_dict` for every push, before the clock starts, and the engines check every tensor.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import xipc
from xipc.cli.bench.sharing import (
    MIB,
    Shapes,
    drain,
    free_bytes,
    give_memory_back,
    is_numbered,
    is_small,
    model_shapes,
    numbered,
    size_of,
    torch_and_place,
)
from xipc.cli.bench.timing import Timing, summarise
from xipc.cli.bench.weights import SLOT_BYTES, SLOTS, plain_copies
from xipc.cli.partner import PATIENCE, PartnerError, checked_order, on_cpu, orders, partner, receive
from xipc.integrations.torch import shared_pool
from xipc.runtime.hints import AnyArray, Tree

_BUCKET = "copy_ each into a bucket"


def _state_dict(tensors: dict[str, AnyArray]) -> dict[str, AnyArray]:
    return {name[:1] + name[1:]: tensor.detach() for name, tensor in tensors.items()}


def _engine(pipe: Connection, dev: xipc.Device, shapes: Shapes) -> None:
    torch, place = torch_and_place(dev)
    own = numbered(torch, place, shapes, 0)
    is_numbered(torch, own, 0)
    pipe.send("started")
    publishes, bucket = receive(pipe)
    end: Any = (dev.subscriber if publishes else dev.receiver)("weights", PATIENCE)
    pipe.send("joined")
    for (method,) in orders(pipe):
        torch._foreach_zero_(list(own.values()))
        drain(torch, place)
        state = _state_dict(own)
        pipe.send("ready")
        if method == _BUCKET:
            while names := receive(pipe):
                flats = [state[name].view(-1) for name in names]
                sizes = [flat.numel() for flat in flats]
                torch._foreach_copy_(flats, bucket[: sum(sizes)].split(sizes))
                drain(torch, place)
                pipe.send_bytes(b".")
        else:
            (end.update if publishes else end.recv_into)(state, timeout=PATIENCE)
            drain(torch, place)
            pipe.send_bytes(b".")
        pipe.recv_bytes()
        pipe.send(is_numbered(torch, own, 1))


class _Job:
    """A trainer's tensors, and its engines."""

    def __init__(
        self, dev: xipc.Device, quick: bool, pipes: list[Connection], tensors: Tree
    ) -> None:
        self.torch, self.place = torch_and_place(dev)
        self.pipes, self.tensors, self._rounds = pipes, tensors, 2 if quick else 6
        self.slot_bytes = SLOT_BYTES // 64 if is_small(dev, quick) else SLOT_BYTES
        for pipe in pipes:
            receive(pipe)

    def free(self) -> int:
        return free_bytes(self.torch, self.place)

    def join(self, publishes: bool, bucket: AnyArray = None) -> None:
        for pipe in self.pipes:
            pipe.send((publishes, bucket))
            receive(pipe)

    def time(self, method: str, push: Callable[[dict[str, AnyArray]], object]) -> list[float]:
        times = []
        for _ in range(self._rounds):
            state = _state_dict(self.tensors)
            with checked_order(self.pipes, method):
                time.sleep(0.05)  # for the engines to be waiting
                start = time.perf_counter()
                push(state)
                for pipe in self.pipes if method != _BUCKET else ():
                    pipe.recv_bytes()
                times.append(time.perf_counter() - start)
        return times

    def ours(
        self, work: str, free: int, push: Callable[[dict[str, AnyArray]], object]
    ) -> Iterator[Timing]:
        first, *later = self.time("xipc", push)
        yield summarise(work, "xipc", later, None if self.place == "cpu" else free - self.free())
        yield summarise(work, "xipc's first transfer", [first])


@contextmanager
def _job(
    dev: xipc.Device,
    quick: bool,
    shapes: Shapes,
    engines: int = 1,
    dtype: str = "bfloat16",
    pooled: bool = False,
) -> Iterator[_Job]:
    torch, place = torch_and_place(dev)
    with shared_pool(None, place) if pooled else nullcontext():
        tensors = numbered(torch, place, shapes, 1)
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(getattr(torch, dtype))
        if on_cpu(dev):  # ordinary host memory cannot be lent
            tensors[name] = torch.from_dlpack(dev.empty(tensor.shape, dtype)).copy_(tensor)
    with ExitStack() as stack:
        pipes = [stack.enter_context(partner(dev, _engine, shapes)) for _ in range(engines)]
        yield _Job(dev, quick, pipes, tensors)
        for pipe in pipes:
            pipe.send(None)


def _many(dev: xipc.Device, quick: bool) -> tuple[str, Shapes]:
    count = 100 if is_small(dev, quick) else 10_000
    return f"{count:,} tensors of 1 MiB", [(MIB // 2,)] * count


def direct(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    model = model_shapes(16 if is_small(dev, quick) else 1)
    cases = [(*_many(dev, quick), False), (size_of(model), model, False)]
    for what, shapes, pooled in cases + [(*_many(dev, quick), True)] * (not on_cpu(dev)):
        with _job(dev, quick, shapes, pooled=pooled) as job:
            work, free = f"{what}, direct{' from shared_pool()' * pooled}", job.free()
            with dev.sender("weights", MIB) as tx:
                job.join(publishes=False)
                yield from job.ours(work, free, partial(tx.send_all, direct=True, timeout=PATIENCE))
                tx.release_mappings()
        yield plain_copies(work, 1, job.torch, job.place, job.tensors)
        del job
        give_memory_back()


def _through_a_bucket(job: _Job, bucket: AnyArray, state: dict[str, AnyArray]) -> None:
    (pipe,), names, used = job.pipes, list[str](), 0

    def flush() -> None:
        drain(job.torch, job.place)
        pipe.send(names)
        pipe.recv_bytes()

    for name, tensor in (pair for pair in state.items()):
        size = tensor.numel()
        if used + size > bucket.numel():
            flush()
            names, used = [], 0
        bucket[used : used + size].copy_(tensor.view(-1))
        names.append(name)
        used += size
    flush()
    pipe.send(None)


def _from_a_generator(tx: xipc.Sender, state: dict[str, AnyArray]) -> None:
    tx.send_all((pair for pair in state.items()), dtype="bfloat16", timeout=PATIENCE)


def generator(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    what, shapes = _many(dev, quick)
    for dtype, how in (("bfloat16", ""), ("float32", ", fp32 to bf16")):
        with _job(dev, quick, shapes, dtype=dtype) as job:
            elements = SLOTS * job.slot_bytes // 2
            bucket = job.torch.empty(elements, dtype=job.torch.bfloat16, device=job.place)
            work, free = f"{what} from a generator{how}", job.free()
            with dev.sender("weights", job.slot_bytes, SLOTS) as tx:
                job.join(False, bucket)
                yield from job.ours(work, free, partial(_from_a_generator, tx))
            times = job.time(_BUCKET, partial(_through_a_bucket, job, bucket))
            yield summarise(work, _BUCKET, times[1:], None if on_cpu(dev) else bucket.nbytes)
        del job, bucket
        give_memory_back()
        dev.empty_cache()


def publish(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    what, shapes = _many(dev, quick)
    for engines, who in ((1, "update"), (4, "four updates")):
        with _job(dev, quick, shapes, engines) as job:
            work, free = f"{what}, publish and {who}", job.free()
            with dev.publisher("weights") as pub:
                job.join(publishes=True)
                yield from job.ours(work, free, partial(pub.publish, timeout=PATIENCE))
        dev.empty_cache()
        yield plain_copies(work, 1 + engines, job.torch, job.place, job.tensors)
        del job
        give_memory_back()
    yield _nothing_new(dev)


def _nothing_new(dev: xipc.Device) -> Timing:
    weights, times, calls = {"w": dev.alloc(8)}, [], range(1000)
    with dev.publisher("weights") as pub, dev.subscriber("weights") as sub:
        pub.publish(weights)
        sub.update(weights, timeout=PATIENCE)
        for _ in range(50):
            start = time.perf_counter()
            if any([sub.update(weights) for _ in calls]):  # noqa: C419 - a generator would be timed
                raise PartnerError("update gave a version twice")
            times.append((time.perf_counter() - start) / len(calls))
    return summarise("update with nothing new", "xipc", times)
