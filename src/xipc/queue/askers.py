"""The tasks of one event loop that await replies. One watches the queue, and wakes the others."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xipc._native import ext
from xipc.queue.own_replies import OwnReplies
from xipc.runtime import waking
from xipc.runtime.deadline import Deadline

if TYPE_CHECKING:
    from asyncio import Future


_HIGHEST = (1 << 64) - 1  # which only damage reaches


class Askers:
    def __init__(self, board: ext.Board, answers: ext.Cell, replies: OwnReplies) -> None:
        self._board, self._answers, self._seen = board, answers, answers.promised()
        self._replies = replies
        self._asleep: dict[int, tuple[ext.Entry, Future[None]]] = {}
        """By their requests' records."""
        self._is_watched = False
        self._next_glance = Deadline(waking.GLANCE)

    async def wait(self, request: ext.Entry, deadline: Deadline) -> None:
        """Return once the request `is_due`, or the time is up."""
        try:
            while not request.is_due and deadline.left():
                await (self._sleep if self._is_watched else self._watch)(request, deadline)
        finally:
            if not self._is_watched and self._asleep:  # the newest is likely to stay the longest
                waking.wake(self._asleep.popitem()[1][1])

    async def _sleep(self, request: ext.Entry, deadline: Deadline) -> None:
        import asyncio  # slow to import, and already loaded if this runs

        loop, record, timer = asyncio.get_running_loop(), request.record, None
        self._wake([record])  # a request that another thread has cancelled may have had it
        ours = request, (future := loop.create_future())
        try:
            self._asleep[record] = ours
            if deadline.timeout < math.inf:
                timer = loop.call_later(deadline.left(), waking.wake, future)
            await future
        finally:
            if timer is not None:
                timer.cancel()
            if self._asleep.get(record) is ours:
                del self._asleep[record]

    async def _watch(self, request: ext.Entry, deadline: Deadline) -> None:
        try:
            self._is_watched = True
            news = self._answers, min(self._seen + 1, _HIGHEST), ext.PROMISE
            await waking.sleep_for_any([news], deadline.left(self._next_glance.left()))
        finally:
            self._is_watched = False
        seen, self._seen = self._seen, self._answers.promised()
        records: Iterable[int] | None = self._board.recent(seen, self._seen)
        if records is None or not self._next_glance.left():
            self._board.counts()  # which finishes any step that a stopped peer left half done
            records = [record for record, (entry, _) in self._asleep.items() if entry.is_due]
            self._next_glance = Deadline(waking.GLANCE)
        self._wake(records)
        self._replies.make_room(self._board, request.record)

    def _wake(self, records: Iterable[int]) -> None:
        for record in records:
            if sleeper := self._asleep.get(record):
                waking.wake(sleeper[1])
                del self._asleep[record]
