"""Time-outs, and polling for what cannot be slept on."""

import os
import time
from collections.abc import Callable
from typing import TypeAlias

from xipc._native import ext
from xipc.backend.errors import WaitTimeoutError
from xipc.runtime.arguments import seconds

Awaited: TypeAlias = str | Callable[[], str]
"""What a time-out's message says was awaited, or a function to ask when time runs out."""
_SPIN = 300e-6


class Deadline(ext.TimeLimit):
    __slots__ = ()

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def left(self, at_most: float = 3600.0) -> float:
        return max(0.0, min(at_most, self.start + self.timeout - time.monotonic()))

    def at_least(self, span: float) -> "Deadline":
        """This deadline, or a new one of `span` seconds if that gives more time."""
        return self if self.left() > span else Deadline(span)

    def error(self, awaited: str) -> WaitTimeoutError:
        return WaitTimeoutError(f"timed out after {self.timeout:g} s waiting for {awaited}")

    def poll(self, done: Callable[[], object], awaited: Awaited, longest: float = 1e-3) -> None:
        """Return once `done()`. Unlike a driver's own wait, this answers Ctrl-C."""
        start = time.monotonic()
        while not done():
            if not self.left():
                raise self.error(awaited() if callable(awaited) else awaited)
            waited = time.monotonic() - start
            if waited < _SPIN:
                os.sched_yield()
            else:
                time.sleep(self.left(min(waited / 8, longest)))


def await_progress(left: Callable[[], object], patience: float, awaited: Awaited) -> None:
    """Return once nothing is `left`. Time runs out only if that stays the same for `patience`."""
    while before := left():
        Deadline(patience).poll(lambda: left() != before, awaited, longest=0.01)


FOREVER = Deadline(None)

ext.link(deadline=Deadline, seconds=seconds)
