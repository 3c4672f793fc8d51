"""Crashes while an import waits for its exporter's stream. See roles.py for the form."""

import itertools
import random
import time
from contextlib import suppress

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import Inbox, eventually, hold
from xipc.stress.roles import FRAME, GLANCE, KINDS_OF_FRAME, check_frame, new_frames
from xipc.stress.victim import Victim, holding_a_slot, streams_waiting


class _Filler:
    """Exports frames that its stream has yet to write."""

    def __init__(self, dev: Device) -> None:
        self.dev, self._frames = dev, new_frames(dev)
        self._stream, self._gate = dev.stream(), dev.signal()

    def export(self, number: int, name: str | None, once: bool) -> str:
        buffer = self.dev.alloc(FRAME, self.dev._context.lasting_kind.name)
        hold(self.dev, self._stream, self._gate, number)
        self.dev.copy(buffer, self._frames[number % KINDS_OF_FRAME], self._stream)
        return self.dev.export([number, buffer], name, once=once, stream=self._stream)

    def finish(self, number: int) -> None:
        self._gate.set(number)
        self._stream.synchronize(DEADLINE)


def slow_exporter(dev: Device) -> None:
    filler = _Filler(dev)
    for number in itertools.count(1):
        filler.export(number, "victim", once=False)
        time.sleep(GLANCE / 2)
        streams_waiting()
        filler.finish(number)
        holding_a_slot()


def outlive_slow_exporter(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    victim.play(slow_exporter)
    inbox, lasting = Inbox(), dev._context.lasting_kind.outlives_exporter
    with suppress(xipc.PeerLostError):
        if (
            first := victim.meet(lambda: dev.import_("victim", timeout=GLANCE, on_lost=inbox))
        ) is None:
            return None
        while not inbox.errors:
            with suppress(xipc.WaitTimeoutError, xipc.StaleHandleError):
                number, buffer = dev.import_("victim", timeout=GLANCE)
                if lasting:  # other memory may not be touched once its owner has gone
                    check_frame(buffer.read(), number)
        del first
    return time.monotonic()


def waiting_importer(dev: Device, handle: str) -> None:
    while True:
        with suppress(xipc.WaitTimeoutError):
            dev.import_(handle, timeout=GLANCE / 5)
        streams_waiting()
        holding_a_slot()


def outlive_waiting_importer(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    """The victim's claims on a `once` export must not use it up."""
    filler = _Filler(dev)
    victim.play(waiting_importer, handle := filler.export(1, None, once=True))
    eventually(lambda: victim.dead, "it is killed", DEADLINE)
    filler.finish(1)
    number, buffer = dev.import_(handle, timeout=DEADLINE)
    check_frame(buffer.read(), number)
    return time.monotonic()
