"""A member's own replies, when they stand in the way of what it is waiting for.

A program may make all of its requests before it takes any result, and keep every reply. So a call
that waits sets them aside: it copies out those not yet taken, and leaves the room of the others to
their arrays. But while one thread or task goes on taking the results of another's requests, that
*reader* is left to hold the other back, as a slow consumer would.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from xipc._native import ext
from xipc.backend.errors import ClosedError, DriverError, PeerLostError
from xipc.runtime.waking import Blocker, running_task

_T = TypeVar("_T")
PATIENCE = 1.0
"""For a reader to take its next result."""
_BETWEEN_SURVEYS = 0.01


class _Holder(Protocol):
    """A Request or a Reply."""

    def _set_aside(self) -> bool: ...


def caller() -> int:
    """A number for this task, or else for this thread."""
    return id(task) if (task := running_task()) else threading.get_ident()


class OwnReplies:
    """Its board is passed in each time, as a cycle would keep the queue's memory."""

    def __init__(self, max_items: int) -> None:
        self._max_items = max_items
        self.requests: dict[int, weakref.ref[_Holder]] = {}
        """The last that this member made with each record."""
        self.in_place: set[weakref.ref[Any]] = set()
        """The Replies that hold room, and some that have ended since."""
        self._reader = 0
        self._read_at = self._surveyed_at = -math.inf
        self.is_watched = self.is_taking = False
        """See rescue.py."""

    def note_reading(self, maker: int) -> None:
        """The caller is taking the result of a request that `maker` made."""
        self.is_taking = True
        if (reader := caller()) != maker:
            self._reader, self._read_at = reader, time.monotonic()

    def making_room(
        self, board: ext.Board, step: Callable[[], _T | list[Blocker]], request: int | None = None
    ) -> Callable[[], _T | list[Blocker]]:
        """The same step, but taken again if it was blocked and room has been made."""

        def twice() -> "_T | list[Blocker]":
            got = step()
            return step() if isinstance(got, list) and self.make_room(board, request) else got

        return twice

    def make_room(self, board: ext.Board, request: int | None) -> bool:
        """`request` is the record of the one whose reply the caller waits for, if any."""
        try:
            return (
                bool(self.requests)
                and self._are_in_the_way(board, request)
                and self.set_all_aside()
            )
        except (ClosedError, PeerLostError):  # the caller's next step raises these
            return False

    def _are_in_the_way(self, board: ext.Board, request: int | None) -> bool:
        now = time.monotonic()
        is_read = now < self._read_at + PATIENCE
        if request is None:
            if is_read and self._reader != caller():
                return False
            if self._is_full(board):
                return True
        if now < self._surveyed_at + _BETWEEN_SURVEYS:
            return False
        self._surveyed_at = now
        return (not is_read and self._is_full(board)) or a_worker_waits(board, request)

    def _is_full(self, board: ext.Board) -> bool:
        return board.counts().in_use >= self._max_items

    def set_all_aside(self) -> bool:
        made_room = False
        try:
            for ref in [*self.in_place.copy(), *self.requests.copy().values()]:
                if holder := ref():
                    made_room |= holder._set_aside()  # noqa: SLF001
        except DriverError:
            if not made_room:
                raise
        return made_room


def a_worker_waits(board: ext.Board, request: int | None) -> bool:
    """Whether one has no room for its reply. If a worker holds `request`, only that one counts."""
    waiting = {g.holder for g in board.groups() if g.is_reply and g.state < ext.State.FILLING}
    if waiting and request is not None:
        for record in board.records(request):
            if record.state == ext.State.TAKEN:
                return record.holder in waiting
    return bool(waiting)
