"""Holding something for a moment after its last use, in case it is wanted again."""

import time
from collections.abc import Hashable
from typing import Generic, TypeVar

from xipc.runtime.reaper import IDLE, Job, the_reaper

_T = TypeVar("_T")


class IdleCache(Generic[_T]):
    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[float, _T]] = {}
        self._sweeping = False

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, key: Hashable, value: _T) -> None:
        try:
            self._held[key] = time.monotonic() + IDLE, value
            self._start_sweeping()
        except BaseException:  # Ctrl-C
            self._start_sweeping()
            raise

    def _start_sweeping(self) -> None:
        if not self._sweeping:
            the_reaper().start(self._sweep())
            self._sweeping = True  # only now, or Ctrl-C could leave it set with no sweep

    def use(self, key: Hashable) -> _T | None:
        """The value, if it is still held. Using it restarts its idle time."""
        held = self._held.get(key)
        if held is None:
            return None
        self.hold(key, held[1])
        return held[1]

    def drop(self, key: Hashable) -> None:
        self._held.pop(key, None)

    def clear(self) -> None:
        self._held.clear()

    def _sweep(self) -> Job:
        while True:
            yield IDLE / 4
            self._drop_expired()
            if not self._held:
                self._sweeping = False
                if not self._held:  # else a `hold` came in between, and started no sweep
                    return
                self._sweeping = True

    def _drop_expired(self) -> None:
        now = time.monotonic()
        for key, (expiry, _) in self._held.copy().items():
            if expiry <= now:
                self.drop(key)
