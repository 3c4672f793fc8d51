"""Revoking the unnamed exports that have served their purpose, and that nobody else will revoke.

Such an export has been imported, no import of it is left, and its program has dropped the handle
and the arrays. It then lingers for a moment, as its handle may be on its way to another process.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from xipc._native import ext
from xipc.runtime.reaper import IDLE, Job, the_reaper
from xipc.sharing.protocol.handle import Handle, text_is_held

_LINGERING = 1.5 * IDLE
# A loop can forget exports faster than that. All but the latest few then go early, beyond a budget.
_ALWAYS_LINGER, _BUDGET, _LEAST_BYTES = 2, 256 << 20, 4 << 20
_LEAST_BATCH = 4
_SHARE_OF_THE_TIME = 0.02


class Unused(NamedTuple):
    """An export with no import and no array left."""

    imports: int
    """How many it has had."""
    nbytes: int


class _Lingering(NamedTuple):
    unused: Unused
    until: float


class Forgotten:
    """`look` and `revoke` take an export's secret. Call `drop` when one has ended."""

    def __init__(
        self, look: Callable[[bytes], Unused | None], revoke: Callable[[bytes], object]
    ) -> None:
        self._look, self._revoke = look, revoke
        self._handles: dict[bytes, ext.Anchor] = {}
        self._recent: set[bytes] = set()
        """Those that are looked at as more come. The others wait for their round."""
        self._lingering: dict[bytes, _Lingering] = {}
        self._batch_end, self._watching = _LEAST_BATCH, False

    def follow(self, secret: bytes, handle: Handle) -> None:
        self._handles[secret] = ext.anchor(handle)
        self._recent.add(secret)
        if len(self._recent) >= self._batch_end:
            self._start_a_batch()
            the_reaper().soon(self._review_recent)
        if not self._watching:
            the_reaper().start(self._watch())
            self._watching = True

    def drop(self, secret: bytes) -> None:
        self._handles.pop(secret, None)
        self._recent.discard(secret)
        self._lingering.pop(secret, None)

    def revoke_now(self) -> None:
        """Call it on the reaper's thread."""
        self._review(list(self._handles))
        for secret, lingering in self._lingering.copy().items():
            self._end(secret, lingering)

    def _start_a_batch(self) -> None:
        self._batch_end = len(self._recent) + max(_LEAST_BATCH, len(self._recent) // 4)

    def _review_recent(self) -> None:
        self._review(list(self._recent))
        self._start_a_batch()

    def _watch(self) -> Job:
        pause = 0.0
        while True:
            earlier = self._recent.copy()
            yield max(IDLE / 4, pause)
            start = time.thread_time()
            self._recent.difference_update(earlier)
            self._review(list(self._handles))
            self._start_a_batch()
            pause = (time.thread_time() - start) / _SHARE_OF_THE_TIME
            if not self._handles:
                self._lingering.clear()
                self._watching = False
                if not self._handles:  # else a `follow` came in between, and started no watch
                    return
                self._watching = True

    def _review(self, secrets: list[bytes]) -> None:
        for secret in secrets:
            handle = self._handles.get(secret)
            if handle is None or handle.reached or text_is_held(handle.owner):
                continue
            if secret not in self._lingering and (unused := self._look(secret)):
                self._lingering[secret] = _Lingering(unused, time.monotonic() + _LINGERING)
                self._recent.discard(secret)
        used, now = 0, time.monotonic()
        for later, (secret, lingering) in enumerate(reversed(self._lingering.copy().items())):
            used += max(lingering.unused.nbytes, _LEAST_BYTES)
            if now >= lingering.until or (used > _BUDGET and later >= _ALWAYS_LINGER):
                self._end(secret, lingering)

    def _end(self, secret: bytes, lingering: _Lingering) -> None:
        self._lingering.pop(secret, None)
        if self._look(secret) == lingering.unused:  # else it was imported again, and starts anew
            self._revoke(secret)
