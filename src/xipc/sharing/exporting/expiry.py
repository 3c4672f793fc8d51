"""Revoking exports when their `ttl` runs out."""

import threading
import time
from collections.abc import Callable
from functools import partial

from xipc.runtime.reaper import IDLE, Job, the_reaper


class Expiry:
    """The reaper's timers cannot be cancelled, so an export gets one only in its last second."""

    def __init__(self, expire: Callable[[bytes], object]) -> None:
        self._expire = expire
        self._distant: dict[bytes, float] = {}
        self._watching = threading.Lock()

    def add(self, secret: bytes, when: float) -> None:
        if (left := when - time.monotonic()) <= IDLE:
            the_reaper().soon(partial(self._expire, secret), max(0.0, left))
            return
        self._distant[secret] = when
        if self._watching.acquire(blocking=False):
            the_reaper().start(self._watch())

    def cancel(self, secret: bytes) -> None:
        self._distant.pop(secret, None)

    def _watch(self) -> Job:
        while True:
            yield IDLE / 2
            self._start_timers()
            self._watching.release()  # first, or an `add` just now would start no watcher
            if not (self._distant and self._watching.acquire(blocking=False)):
                return

    def _start_timers(self) -> None:
        horizon = time.monotonic() + IDLE
        for secret, when in self._distant.copy().items():
            if when <= horizon:
                self.cancel(secret)
                self.add(secret, when)
