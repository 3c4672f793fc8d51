"""A one-way stream of small dicts, each with two new tensors of changing size.

A sample is a turn's time for each item, from making the first until the consumer has finished with
the last. Timed tensors are left unfilled, and only their shapes are checked: with a kernel on each
side for every item, the GPU's switches between the processes would be all that was measured.
"""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial

import xipc
from xipc.cli.bench.sharing import MIB, is_small
from xipc.cli.bench.timing import Timing, summarise
from xipc.cli.bench.turns import Outcome, Side, Turn, holds, take_turns
from xipc.cli.partner import PATIENCE, receive
from xipc.runtime.hints import AnyArray, Foreign, Tree

_DEPTH = 8  # of the ring, and of the queues
_SEND, _PUT, _EXPORT, _QUEUE = "tx.send", "q.put", "dev.export", "torch.multiprocessing.Queue"
_READ = "q.put, for copy=False"


def _shapes(number: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (3, 224, 224 + number % 97), (1 + number % 500,)


def _is_item(item: dict[str, AnyArray], number: int, filled: bool) -> bool:
    pixels, ids = item["pixels"], item["ids"]
    if item["n"] != number or (pixels.shape, ids.shape) != _shapes(number):
        return False
    return not filled or (holds(pixels, number) and holds(ids, number))


def _producer(queue: Foreign, side: Side) -> dict[str, Turn]:
    torch, dev, numbers = side.torch, side.dev, itertools.count(1)
    q = dev.queue("queued", create=True, nbytes=_DEPTH * MIB, max_items=_DEPTH)
    place, tx = torch.device(side.place), side.sender("items", _DEPTH)
    copy = False if side.on_gpu else None  # torch.multiprocessing copies CPU tensors too

    def turn(send: Callable[[Tree], object], rounds: int, filled: bool) -> Outcome:
        start = time.perf_counter()
        for number in itertools.islice(numbers, rounds):
            pixels_shape, ids_shape = _shapes(number)
            pixels = torch.empty(pixels_shape, device=place)
            ids = torch.empty(ids_shape, dtype=torch.int64, device=place)
            if filled:
                pixels.fill_(number)
                ids.fill_(number)
            send({"pixels": pixels, "ids": ids, "n": number})
        receive(side.pipe)
        return Outcome([(time.perf_counter() - start) / rounds])

    def export(item: Tree) -> None:
        queue.put(dev.export(item, once=True, copy=copy), timeout=PATIENCE)

    return {
        _SEND: partial(turn, partial(tx.send, timeout=PATIENCE)),
        _PUT: partial(turn, partial(q.put, timeout=PATIENCE)),
        _READ: partial(turn, partial(q.put, timeout=PATIENCE)),
        _EXPORT: partial(turn, export),
        _QUEUE: partial(turn, partial(queue.put, timeout=PATIENCE)),
    }


def _consumer(queue: Foreign, side: Side) -> dict[str, Turn]:
    rx, numbers = side.receiver("items"), itertools.count(1)
    default, reader = side.dev.queue("queued"), side.dev.queue("queued", copy=False)

    def from_the_channel(rounds: int) -> Iterator[Tree]:
        for _ in range(rounds):
            with rx.recv("torch", PATIENCE) as message:
                yield message.data

    def got(q: xipc.Queue, rounds: int) -> Iterator[Tree]:
        for _ in range(rounds):
            with q.get("torch", PATIENCE) as item:
                yield item.data

    def from_the_queue(rounds: int) -> Iterator[Tree]:
        return (queue.get(timeout=PATIENCE) for _ in range(rounds))

    def imported(rounds: int) -> Iterator[Tree]:
        return (side.dev.import_(handle, framework="torch") for handle in from_the_queue(rounds))

    def turn(items: Callable[[int], Iterator[Tree]], rounds: int, filled: bool) -> Outcome:
        # Each item is kept until the next has come, which lets PyTorch keep its memory mapped.
        verdicts = [_is_item(item, next(numbers), filled) for item in items(rounds)]
        side.drain()
        side.pipe.send("finished")
        return Outcome([], all(verdicts))

    return {
        _SEND: partial(turn, from_the_channel),
        _PUT: partial(turn, partial(got, default)),
        _READ: partial(turn, partial(got, reader)),
        _EXPORT: partial(turn, imported),
        _QUEUE: partial(turn, from_the_queue),
    }


def fresh(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    rounds, repeats = (10, 1) if quick else (100 if is_small(dev, quick) else 1000, 5)
    queue = multiprocessing.get_context("spawn").Queue(_DEPTH)
    sides = partial(_producer, queue), partial(_consumer, queue)
    samples = take_turns(dev, *sides, MIB, rounds, repeats)
    ways = {_SEND: "through a channel", _PUT: "through a queue", _EXPORT: "by export"}
    for method, how in ways.items():
        work = f"A dict of two new tensors, {how}"
        yield summarise(work, "xipc", samples[method])
        if method == _PUT:
            yield summarise(work, "xipc, with copy=False", samples[_READ])
        yield summarise(work, _QUEUE, samples[_QUEUE])
