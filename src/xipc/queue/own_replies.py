"""A member's own replies, when they stand in the way of what it is waiting for.

A program may make all of its requests before it takes any result, and keep every reply. So a call
that waits sets them aside: it copies out those not yet taken, and leaves the room of the others to
their arrays. It does neither while another thread or task goes on taking results, so that a slow
reader still holds back whoever makes the requests.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from xipc._native import ext
from xipc.backend.errors import ClosedError, PeerLostError
from xipc.runtime.waking import Blocker

_T = TypeVar("_T")
_PATIENCE = 1.0
"""For another thread or task to take its next result."""
_BETWEEN_SURVEYS = 0.01


class _Holder(Protocol):
    """A Request or a Reply."""

    def _set_aside(self) -> bool: ...


class OwnReplies:
    """Its board is passed in each time, as a cycle would keep the queue's memory."""

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self.requests: dict[int, weakref.ref[_Holder]] = {}
        """The last that this member made with each record."""
        self.in_place: list[weakref.ref[Any]] = []
        """The Replies that hold room, and some that have ended since."""
        self._reader: int | None = None
        self._read_at = self._surveyed_at = -math.inf

    def note_reading(self, by_a_task: bool) -> None:
        self._reader = None if by_a_task else threading.get_ident()
        self._read_at = time.monotonic()

    def step(
        self, board: ext.Board, step: Callable[[], _T | list[Blocker]], request: int | None
    ) -> _T | list[Blocker]:
        """Take a step; and again, if it was blocked and room has been made."""
        got = step()
        return step() if isinstance(got, list) and self.make_room(board, request) else got

    def make_room(self, board: ext.Board, request: int | None) -> bool:
        """For a call that waits for the reply to the `request` of that record, or else for room."""
        if not self.requests:
            return False
        if self._reader != threading.get_ident() and time.monotonic() < self._read_at + _PATIENCE:
            return False
        with suppress(ClosedError, PeerLostError):  # the caller's next step raises these
            lacks_a_record = request is None and board.counts().in_use >= self._max_items
            if lacks_a_record or self._a_worker_waits(board, request):
                holders = (ref() for ref in [*self.requests.copy().values(), *self.in_place])
                return sum(each._set_aside() for each in holders if each) > 0  # noqa: SLF001
        return False

    def _a_worker_waits(self, board: ext.Board, request: int | None) -> bool:
        """Whether one has no room for its reply. If a worker holds `request`, only that counts."""
        if (now := time.monotonic()) < self._surveyed_at + _BETWEEN_SURVEYS:
            return False
        self._surveyed_at = now
        waiting = {g.holder for g in board.groups() if g.is_reply and g.state < ext.State.FILLING}
        if waiting and request is not None:
            for record in board.records(request):
                if record.state == ext.State.TAKEN:
                    return record.holder in waiting
        return bool(waiting)
