"""Queues, beside `torch.multiprocessing.Queue`: a request and its reply, and a pool of workers."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.sharing import MIB, is_small, torch_and_place
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.bench.turns import Outcome, Side, Turn, holds, take_turns
from xipc.cli.partner import PATIENCE, check, orders, partner, receive
from xipc.runtime.hints import AnyArray, Foreign

_TORCH = "torch.multiprocessing.Queue"
_DEFAULT, _READING = "xipc", "xipc, with copy=False"
_COPIED = "xipc, with copy=False and the reply copied in"
_ASKED, _ANSWERED = (3, 224, 224), (1000,)
_DEPTH = 32


def _requester(there: Foreign, back: Foreign, side: Side) -> dict[str, Turn]:
    q, numbers = side.dev.queue("requests", create=True, nbytes=8 * MIB), itertools.count(1)
    side.pipe.send("opened")
    pixels, kept = side.torch.empty(_ASKED, device=side.place), [None]

    def by_xipc(number: int, filled: bool) -> bool:
        with q.request(pixels, number, timeout=PATIENCE).result("torch", PATIENCE) as reply:
            return reply.meta == number and _is(reply.data, _ANSWERED, -number, filled)

    def by_torch(number: int, filled: bool) -> bool:
        there.put((pixels, number), timeout=PATIENCE)
        kept[0], echoed = back.get(timeout=PATIENCE)  # which lets PyTorch keep its memory mapped
        return echoed == number and _is(kept[0], _ANSWERED, -number, filled)

    def turn(call: Callable[[int, bool], bool], rounds: int, filled: bool) -> Outcome:
        times, right = [], True
        for number in itertools.islice(numbers, rounds):
            if filled:
                pixels.fill_(number)
            start = time.perf_counter()
            right &= call(number, filled)
            times.append(time.perf_counter() - start)
        return Outcome(times, right)

    calls = {_DEFAULT: by_xipc, _READING: by_xipc, _COPIED: by_xipc, _TORCH: by_torch}
    return {method: partial(turn, call) for method, call in calls.items()}


def _worker(there: Foreign, back: Foreign, side: Side) -> dict[str, Turn]:
    receive(side.pipe)
    default, reader = side.dev.queue("requests"), side.dev.queue("requests", copy=False)
    logits, kept = side.torch.empty(_ANSWERED, device=side.place), [None]

    def answer(pixels: AnyArray, number: int, out: AnyArray, filled: bool) -> bool:
        if filled:
            out.fill_(-number)
        return _is(pixels, _ASKED, number, filled)

    def in_place(q: xipc.Queue, filled: bool) -> bool:
        with (
            q.get("torch", PATIENCE) as item,
            item.reserve_reply(_ANSWERED, "float32", item.meta, "torch") as out,
        ):
            return answer(item.data, item.meta, out, filled)

    def copied(filled: bool) -> bool:
        with reader.get("torch", PATIENCE) as item:
            right = answer(item.data, item.meta, logits, filled)
            item.reply(logits, item.meta)
        return right

    def by_torch(filled: bool) -> bool:
        kept[0], number = there.get(timeout=PATIENCE)
        right = answer(kept[0], number, logits, filled)
        back.put((logits, number), timeout=PATIENCE)
        return right

    def turn(serve: Callable[[bool], bool], rounds: int, filled: bool) -> Outcome:
        verdicts = [serve(filled) for _ in range(rounds)]
        return Outcome([], all(verdicts))

    ways: dict[str, Callable[[bool], bool]] = {
        _DEFAULT: partial(in_place, default),
        _READING: partial(in_place, reader),
        _COPIED: copied,
        _TORCH: by_torch,
    }
    return {method: partial(turn, serve) for method, serve in ways.items()}


def _is(tensor: AnyArray, shape: tuple[int, ...], value: int, filled: bool) -> bool:
    return tensor.shape == shape and (not filled or holds(tensor, value))


def request(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    rounds, repeats = (10, 1) if quick else (400, 5)
    there, back = [multiprocessing.get_context("spawn").Queue() for _ in range(2)]
    sides = partial(_requester, there, back), partial(_worker, there, back)
    samples = take_turns(dev, *sides, MIB, rounds, repeats)
    return rows("A request and its reply, no kernels", samples)


def _member(pipe: Connection, dev: xipc.Device, queue: Foreign, produces: bool) -> None:
    """A producer fills each item with a kernel, and a consumer adds it up with one."""
    with dev.queue("pool") as q, dev.queue("pool", copy=False) as reader:
        torch, place = torch_and_place(dev)
        total = torch.zeros(_ASKED, dtype=torch.int32, device=place)
        pipe.send("ready")
        for method, count in orders(pipe):
            for number in range(count):
                if produces:
                    pixels = torch.full(_ASKED, number, dtype=torch.int32, device=place)
                    (queue if method == _TORCH else q).put(pixels, timeout=PATIENCE)
                elif method == _TORCH:
                    total += (pixels := queue.get(timeout=PATIENCE))  # kept, so it stays mapped
                else:
                    with (reader if method == _READING else q).get("torch", PATIENCE) as item:
                        total += item.data
            pipe.send((int(total.min()), int(total.max())))
            total.zero_()


def pool(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    torch_and_place(dev)
    producers, consumers = (1, 1) if quick else (4, 2)
    each, repeats = (4, 1) if quick else (50 if is_small(dev, quick) else 500, 3)
    queue = multiprocessing.get_context("spawn").Queue(_DEPTH)
    samples: dict[str, list[float]] = {_DEFAULT: [], _READING: [], _TORCH: []}
    counts = [each] * producers + [each * producers // consumers] * consumers
    with (
        dev.queue("pool", create=True, nbytes=_DEPTH * MIB, max_items=_DEPTH),
        ExitStack() as stack,
    ):
        roles = [number < producers for number in range(len(counts))]
        pipes = [stack.enter_context(partner(dev, _member, queue, role)) for role in roles]
        for pipe in pipes:
            receive(pipe)
        for method in list(samples) * (1 + repeats):
            start = time.perf_counter()
            for pipe, count in zip(pipes, counts, strict=True):
                pipe.send((method, count))
            sums = [sum(ends) for ends in zip(*map(receive, pipes), strict=True)]
            samples[method].append((time.perf_counter() - start) / (each * producers))
            check(sums == [producers * sum(range(each))] * 2, method)
        for pipe in pipes:
            pipe.send(None)
    plural = "" if quick else "s"
    work = f"{producers} producer{plural} and {consumers} consumer{plural}, a kernel on each item"
    return rows(work, samples, warm_up=1)
