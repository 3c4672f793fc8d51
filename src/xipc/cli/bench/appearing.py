"""How soon a process that waits for a name has it, beside an import of a name that is there."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.partner import PATIENCE, check, orders, partner, receive

_THERE = "the same, with no wait"
_PAUSE = 0.03  # for the other process to fall asleep


def _import_each(pipe: Connection, dev: xipc.Device) -> None:
    for name in orders(pipe):
        start = time.monotonic()
        value = dev.import_(name, timeout=PATIENCE)
        pipe.send((value, start, time.monotonic()))


def appear(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    samples: dict[str, list[float]] = {"xipc": [], _THERE: []}
    with partner(dev, _import_each) as pipe:
        for number in range(4 if quick else 100):
            pipe.send(name := f"bench/{dev.uuid}/{time.monotonic_ns()}")
            time.sleep(_PAUSE)
            exported = time.monotonic()
            dev.export(number, name)
            value, _, end = receive(pipe)
            samples["xipc"].append(end - exported)
            time.sleep(_PAUSE)
            pipe.send(name)
            again, start, end = receive(pipe)
            samples[_THERE].append(end - start)
            check(value == again == number, "an import by name")
            dev.revoke(name)
        pipe.send(None)
    return rows("From a name's export until a process that waits for it has it", samples, warm_up=1)
