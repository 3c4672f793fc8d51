"""A Request: waiting for its reply, and taking that in place or as a copy."""

import threading
import weakref
from functools import partial
from typing import Any, TypeAlias

from xipc._native import ext
from xipc.backend.errors import (
    InvalidHandleError,
    RequestFailedError,
    WaitTimeoutError,
    XipcError,
)
from xipc.memory import private
from xipc.queue import causes, rescue, waiting
from xipc.queue.board import Board
from xipc.queue.items import Reply, opened
from xipc.queue.own_replies import caller
from xipc.runtime import fork, waking
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import FrameworkName
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import GRACE
from xipc.service.waiting import until
from xipc.sync.stream import spare_stream
from xipc.transfer.area import route_for

_MOST_IN_PLACE = 32
_Aside: TypeAlias = "tuple[ext.ItemHeader, ext.Holding | None] | XipcError"
"""What a request came to, once that has been taken out of the queue."""


@fork.per_process
def _moving() -> threading.RLock:
    """Held while a reply is set aside."""
    return threading.RLock()


def _leaves_room(board: Board, nbytes: int) -> bool:
    """Replies that a program collects must leave room for other members' requests."""
    count = 1
    if board.live > 1:  # else it has no other
        for ref in (in_place := board.replies.in_place).copy():
            if (reply := ref()) and (entry := reply._entry).holds:  # noqa: SLF001
                count, nbytes = count + 1, nbytes + entry.nbytes
            else:
                in_place.discard(ref)
    is_few = count <= _MOST_IN_PLACE and 2 * count <= board.max_items
    return is_few and 2 * nbytes <= board.capacities[1]


class Request:
    """What `Queue.request` gives. Dropping it cancels the request."""

    __slots__ = ("__weakref__", "_aside", "_awaiting", "_board", "_entry", "_maker", "_moved")

    def __init__(self, board: Board, entry: ext.Entry) -> None:
        self._board = board
        self._entry: ext.Entry | None = entry
        self._aside: _Aside | None = None
        self._awaiting, self._maker = False, caller()
        self._moved = False
        """Whether setting it aside may have begun. Until then, `result` takes no lock."""
        board.replies.requests[entry.record] = weakref.ref(self)
        if not board.replies.is_watched:
            rescue.stand_by(board)

    def __repr__(self) -> str:
        is_open = self._aside or (self._entry and self._entry.asks)
        return f"<xipc.Request{'' if is_open else ', ended'}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Request cannot be pickled; its reply comes to the process that made it")

    def done(self) -> bool:
        """Say whether `result` would return or raise at once.

        Examples:
            >>> q.request(torch.ones(3)).done()
            False
        """
        try:
            if not isinstance((entry := self._checked()).collect(None), list):
                return True
        except XipcError:
            return True
        self._board.replies.make_room(self._board, entry.record)
        return False

    def cancel(self) -> None:
        """Give it up, and free its room. A worker that has it already goes on, unheard.

        Examples:
            >>> q.request(torch.ones(3)).cancel()
        """
        with _moving():
            self._aside = None
            if (entry := self._entry) is not None:
                entry.cancel()

    def result(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Reply:
        """Wait for the reply, and take it where it lies. Use it in a `with`, or release it.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait. `None` waits for ever.
            stream: The stream to work in. By default, the current one of the framework in use.

        Raises:
            RequestFailedError: There will be no reply. If an exception left the worker's `with` or
                loop, this has its text.
            PeerLostError: The queue's owner has died or failed.
            WaitTimeoutError: The time-out passed, which cancels the request.

        Examples:
            >>> request = q.request(torch.ones(3))
            >>> with q.get("torch") as item:
            ...     item.reply(item.data.sum(), meta="summed")
            >>> with request.result("torch", timeout=10) as reply:
            ...     reply.meta
            'summed'
        """
        entry, route, deadline = self._begin(framework, timeout, stream)
        try:
            self._awaiting = True
            with ext.traced("xipc.result"):
                if (
                    not (self._moved and self._is_aside())
                    and entry.collect(route.stream) is not True
                ):
                    board, collect = self._board, partial(entry.collect, route.stream)
                    step = board.replies.making_room(board, collect, entry.record)
                    until(step, deadline, self._awaited)
                reply = self._reply(entry, route, deadline)
        except BaseException as error:
            self._undo(entry, isinstance(error, WaitTimeoutError))
            raise
        self._entry = self._aside = None
        return reply

    async def result_async(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Reply:
        """As `result`, without blocking the event loop. Cancelling it cancels the request.

        Examples:
            >>> request = q.request(torch.ones(3))
            >>> with q.get("torch") as item:
            ...     item.reply(item.data)
            >>> asyncio.run(request.result_async()).release()
        """
        from asyncio import CancelledError

        entry, route, deadline = self._begin(framework, timeout, stream)
        try:
            self._awaiting = True
            await waking.until_callable(
                route.stream, self._board.on_host and bool(framework), deadline
            )
            with ext.traced("xipc.result"):
                if not (self._moved and self._is_aside()):
                    await waiting.until_collected_async(
                        self._board, entry, route.stream, deadline, self._awaited
                    )
                    if entry.arena >= ext.OVERFLOW:
                        await self._board.arena_async(entry.arena)
                reply = self._reply(entry, route, deadline)
        except BaseException as error:
            self._undo(entry, isinstance(error, WaitTimeoutError | CancelledError))
            raise
        self._entry = self._aside = None
        return reply

    def _checked(self) -> ext.Entry:
        if (entry := self._entry) is None:
            raise self._board.over()
        return entry

    def _begin(
        self, framework: FrameworkName | None, timeout: float | None, stream: object
    ) -> tuple[ext.Entry, ext.Route, Deadline]:
        entry, board, deadline = self._checked(), self._board, Deadline(timeout)
        if self._aside is None:
            route = (board.arenas[ext.REPLIES] or board.arena(ext.REPLIES)).route(framework, stream)
        else:  # the queue may have closed since, and let go of its arenas
            fork.check(board.context.reaper.born)
            route = route_for(board.context, board.on_host, framework, stream)
        if self._awaiting:
            raise ValueError("another thread or task is waiting for this request's result")
        board.replies.note_reading(self._maker)
        return entry, route, deadline

    def _is_aside(self) -> bool:
        """Once `_awaiting` is set, the answer cannot change."""
        with _moving():
            return self._aside is not None

    def _set_aside(self) -> bool:
        """If its outcome has come and nobody awaits it, take that out of the queue."""
        if (entry := self._entry) is None or not (entry.asks and entry.is_due):
            return False
        self._board.arena(ext.REPLIES).track(stream := spare_stream(self._board.context))
        with _moving():
            self._moved = True  # before the look at `_awaiting`, which `result` sets before its own
            if self._awaiting or not entry.asks:
                return False
            try:
                if isinstance(entry.collect(stream), list):
                    return False
                self._copy_out(entry, stream)
            except RequestFailedError as error:
                self._aside = error.with_traceback(None)
            finally:
                self._let_go_of(entry)
        return True

    def _copy_out(self, entry: ext.Entry, stream: StreamRef) -> None:
        self._moved = True
        try:
            header = entry.header()
            copy = self._board.copy_of(entry, stream) if header[0][0] else None
            if entry.holds:  # else another thread has closed the queue, and freed its room
                self._aside = header, copy
        except InvalidHandleError as error:
            self._aside = error.with_traceback(None)
        entry.release(None)

    def _reply(self, entry: ext.Entry, route: ext.Route, deadline: Deadline) -> Reply:
        board, stream = self._board, route.stream
        if self._aside is None:
            arena = board.arenas[ext.REPLIES] or board.arena(ext.REPLIES)
            if arena.lends(entry) and _leaves_room(board, entry.nbytes):
                reply = opened(Reply, board, entry, route, deadline, entry.lend(arena.to_read))
                in_place = board.replies.in_place
                in_place.add(weakref.ref(reply, in_place.discard))
                return reply
            self._copy_out(entry, stream)
        if (aside := self._aside) is None:  # another thread has cancelled it
            raise board.over()
        if isinstance(aside, XipcError):
            self._aside = None
            raise type(aside)(*aside.args)
        header, copy = aside
        if copy is not None and copy.stream.key != stream.key:
            copy.stream.synchronize(deadline.at_least(GRACE))
            copy = private.handed_to(copy, stream)
        reply = opened(Reply, board, entry, route, deadline, copy, header)
        reply._is_loose = True  # noqa: SLF001
        return reply

    def _let_go_of(self, entry: ext.Entry) -> None:
        """A reply that has not been copied stays in the queue, for the next call."""
        if self._aside is None:
            entry.put_back()
        else:
            entry.release(None)

    def _undo(self, entry: ext.Entry, give_up: bool) -> None:
        try:
            with _moving():
                self._let_go_of(entry)
        finally:
            self._awaiting = False
        if give_up:
            self.cancel()

    def _awaited(self) -> str:
        awaited = causes.for_a_reply(self._board, self._checked().record)
        return f"{awaited}. The request is now cancelled"
