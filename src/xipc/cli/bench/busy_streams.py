"""A slot and a reply, where both streams have work in flight when the slot changes hands.

The producer uploads into the start of the frame, and the consumer downloads that part again. The
reply says that both copies have finished. Neither is a kernel, so the GPU need not switch between
the processes.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial

import xipc
from xipc.cli.bench.sharing import MIB, needs_a_gpu, torch_and_place
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.bench.turns import WARM_UP, Outcome, Side, Step, Turn, holds, take_turns, timed
from xipc.cli.partner import PATIENCE
from xipc.runtime.hints import AnyArray, Foreign

_PART = MIB // 16  # 256 KiB of int32: a much smaller copy could end before its call returns
_VALUES = (1, 2, 3)  # one more than the slots, so that a slot's last contents are always wrong
_PROBES = 200


def _pinned(torch: Foreign, value: int) -> AnyArray:
    return torch.full((_PART,), value, dtype=torch.int32).pin_memory()


def _producer(side: Side) -> dict[str, Turn]:
    sources = itertools.cycle([_pinned(side.torch, value) for value in _VALUES])
    reply, numbers = side.shared(side.dev.signal), itertools.count(1)
    tx, frame = side.sender("frames", slots=2), side.frame()
    part = frame[:_PART]

    def through_the_channel() -> None:
        with tx.reserve(side.shape, side.dtype, framework="torch") as out:
            out[:_PART].copy_(next(sources), non_blocking=True)
        reply.wait(next(numbers), PATIENCE)

    def through_the_pipe() -> None:
        part.copy_(next(sources), non_blocking=True)
        side.drain()  # PyTorch does not order a tensor whose storage the consumer still holds
        side.pipe.send(frame)
        side.pipe.recv_bytes()

    def turn(step: Step, rounds: int, filled: bool) -> Outcome:
        return Outcome(timed(step, rounds))

    return {
        "xipc": partial(turn, through_the_channel),
        "torch.multiprocessing": partial(turn, through_the_pipe),
    }


def _consumer(side: Side) -> dict[str, Turn]:
    landed, values = _pinned(side.torch, 0), itertools.cycle(_VALUES)
    reply, rx = side.shared(side.dev.signal), side.receiver("frames")

    def from_the_channel() -> None:
        with rx.recv("torch", PATIENCE) as message:
            landed.copy_(message.data[:_PART], non_blocking=True)
            reply.set_on(None, message.seq)

    def from_the_pipe() -> AnyArray:
        frame = side.pipe.recv()
        landed.copy_(frame[:_PART], non_blocking=True)
        side.drain()
        side.pipe.send_bytes(b".")
        return frame

    def turn(step: Step, rounds: int, filled: bool) -> Outcome:
        right, total = True, WARM_UP + rounds
        for number, value in enumerate(itertools.islice(values, total), 1):
            _kept = step()  # until the next, so that PyTorch need not map it again
            if filled or number == total:
                side.drain()
                right &= holds(landed, value)
        return Outcome([], right)

    return {
        "xipc": partial(turn, from_the_channel),
        "torch.multiprocessing": partial(turn, from_the_pipe),
    }


def _busy_share(dev: xipc.Device) -> float:
    """How often an idle stream is still busy just after one of these copies: the lower of two."""
    torch, place = torch_and_place(dev)
    host, stream = _pinned(torch, 0), torch.cuda.current_stream()
    device = host.to(place)

    def is_busy_after(target: AnyArray, source: AnyArray) -> bool:
        stream.synchronize()
        target.copy_(source, non_blocking=True)
        return not stream.query()

    directions = (device, host), (host, device)
    counts = [sum(is_busy_after(*pair) for _ in range(_PROBES)) for pair in directions]
    stream.synchronize()
    return min(counts) / _PROBES


def slot_busy(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    needs_a_gpu(dev)
    rounds, repeats = (10, 1) if quick else (400, 5)
    share = _busy_share(dev)
    samples = take_turns(dev, _producer, _consumer, 24 * MIB, rounds, repeats)
    for timing in rows("A 24 MiB slot and a reply, with busy streams", samples):
        yield dataclasses.replace(timing, busy_share=share)
