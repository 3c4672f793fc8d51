"""An import while the exporter runs Python, as a trainer does, beside one while it is idle.

The handles are exported beforehand and the allocation is already mapped, so what differs is only
how long the importer waits for the exporter's interpreter.
"""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import xipc
from xipc.cli.bench.sharing import MIB
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.bench.turns import Outcome, Side, Turn, holds, take_turns
from xipc.cli.partner import receive

_PAUSE = 0.003  # lets a busy exporter's main thread take its interpreter back
_IDLE = "the same, from an idle exporter"


def _methods(side: Side) -> dict[str, Turn]:
    dev, pipe, stamps = side.dev, side.pipe, itertools.count(1)

    def import_each(rounds: int, filled: bool) -> Outcome:
        first, *handles = receive(pipe)
        kept, stamp = dev.import_(first, framework="torch"), next(stamps)  # keeps it mapped
        times, right = [], holds(kept, stamp)
        for handle in handles:
            time.sleep(_PAUSE)
            start = time.perf_counter()
            tensor = dev.import_(handle, framework="torch")
            times.append(time.perf_counter() - start)
            right &= holds(tensor, stamp)
            del tensor
        return Outcome(times, right)

    if not side.producer:
        return {"xipc": import_each, _IDLE: import_each}
    source = side.torch.from_dlpack(dev.empty(side.shape, side.dtype))

    def export_all(busy: bool, rounds: int, filled: bool) -> Outcome:
        source.fill_(next(stamps))
        side.drain()
        pipe.send([dev.export(source, once=True) for _ in range(1 + rounds)])
        while busy and not pipe.poll():  # seldom, because polling lets other threads run
            sum(number * number for number in range(2_000_000))
        return Outcome([])

    return {"xipc": partial(export_all, True), _IDLE: partial(export_all, False)}


def busy(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    rounds, repeats = (3, 1) if quick else (30, 5)
    samples = take_turns(dev, _methods, _methods, 4 * MIB, rounds, repeats)
    return rows("An import while the exporter runs Python", samples)
