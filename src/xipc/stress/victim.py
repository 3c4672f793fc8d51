"""A process that is killed at a chosen moment, and notes when."""

import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import TypeVar

from xipc import WaitTimeoutError
from xipc.contract.peer import DEADLINE, Peer

_T = TypeVar("_T")

TIMER = "by a timer"
_LATEST = 3.0  # seconds until the timer kills a victim whose moment never comes
_HANDSHAKE = ("client.py", "lease.py", "registry.py", "session.py", "transport.py")


def holding_a_slot() -> None:
    """A role calls this to mark the moment."""


def streams_waiting() -> None:
    """A role calls this to mark the moment."""


def _in_the_handshake(frame: FrameType, event: str) -> bool:
    return frame.f_code.co_filename.endswith(_HANDSHAKE)


def _between_fd_batches(frame: FrameType, event: str) -> bool:
    name = frame.f_code.co_name
    sending = name == "_packets" and frame.f_locals.get("i") == 0
    return event == "call" and (sending or (name == "_next_packet" and frame.f_locals["fds"] != []))


def _at(marker: Callable[[], None]) -> Callable[[FrameType, str], bool]:
    return lambda frame, event: event == "call" and frame.f_code is marker.__code__


# What counts as a step towards the kill, and the most steps to take. Python reports a step at each
# call and return, of C functions too. A timer lands inside the driver's calls as well.
MOMENTS: dict[str, tuple[Callable[[FrameType, str], bool], int]] = {
    "at any step": (lambda frame, event: True, 6000),
    "mid-handshake": (_in_the_handshake, 120),
    "between fd batches": (_between_fd_batches, 2),
    "holding a slot": (_at(holding_a_slot), 8),
    "with stream waits pending": (_at(streams_waiting), 8),
    TIMER: (lambda frame, event: False, 1),
}


def _stamp(moment: str) -> bytes:
    return f"{time.monotonic()} {moment}\n".encode()


def _arm(moment: str, steps: int, path: Path) -> None:
    counts, note = MOMENTS[moment][0], os.open(path, os.O_WRONLY | os.O_APPEND)

    def step(frame: FrameType, event: str, argument: object) -> None:
        nonlocal steps
        steps -= counts(frame, event)
        if steps <= 0:
            os.write(note, _stamp(moment))
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(step)
    sys.setprofile(step)


def _play(fuse: tuple[str, int, Path], role: Callable[..., None], *args: object) -> None:
    _arm(*fuse)
    try:
        role(*args)
    finally:  # it failed, and a later kill must not hide that
        sys.setprofile(None)
        traceback.print_exc()
        os._exit(1)


class Victim:
    def __init__(self, peer: Peer, moment: str, chance: random.Random, note: Path) -> None:
        self.peer, self.moment, self._note = peer, moment, note
        self._steps = chance.randint(1, MOMENTS[moment][1])
        self._timer = threading.Timer(
            chance.uniform(0, 0.1) if moment == TIMER else _LATEST, self._kill
        )
        note.write_text("")

    def play(self, role: Callable[..., None], *args: object) -> None:
        """Run `role(dev, *args)` over there. It must go on until the kill."""
        self.peer.begin(_play, (self.moment, self._steps, self._note), role, self.peer.dev, *args)
        self._timer.start()

    @property
    def dead(self) -> bool:
        return self.peer.process.poll() is not None

    def meet(self, attempt: Callable[[], _T]) -> _T | None:
        """Repeat a call that times out until the victim is there. `None` if it dies first."""
        while not self.dead:
            with suppress(WaitTimeoutError):
                return attempt()
        return None

    def death(self) -> tuple[float, str]:
        """When it was killed, and at which kind of moment."""
        status = self.peer.process.wait(DEADLINE)
        assert status == -signal.SIGKILL, f"it ended by itself:\n{self.peer.output()}"
        when, _, moment = self._note.read_text().splitlines()[0].partition(" ")
        return float(when), moment

    def close(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        self.peer.close()

    def _kill(self) -> None:
        with open(self._note, "ab") as note:
            note.write(_stamp(TIMER))
        self.peer.process.kill()
