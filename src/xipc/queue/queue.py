"""The Queue: what its owner and every other member put into and get from."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, overload

from xipc._native import ext
from xipc.backend.errors import ClosedError, WaitTimeoutError
from xipc.channel.iteration import Messages
from xipc.channel.waiting import Waitable
from xipc.memory.array import Array
from xipc.queue import sending, waiting
from xipc.queue.arena import Route
from xipc.queue.board import Board
from xipc.queue.items import Batch, Item, Request, opened, text_of
from xipc.queue.owner import Owner
from xipc.runtime import fork, waking
from xipc.runtime.arguments import integer
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, FrameworkName
from xipc.sharing.protocol.stats import Stats

if TYPE_CHECKING:
    import torch


class Queue(Waitable, Generic[Data]):
    """Made by `Device.queue`. Any thread or event loop may put into it and get from it."""

    def __init__(self, board: Board, owner: Owner | None = None) -> None:
        self._board: Board | None = board
        self._owner, self._born = owner, fork.generation
        self._id, self._nbytes, self._max_items = board.id, board.capacities[0], board.max_items
        self._doorbell: waiting.Doorbell | None = None
        reaper = board.context.reaper
        self._when_dropped = (
            reaper.when_dropped(self, owner.close_once_unheard()) if owner else None
        )

    def __repr__(self) -> str:
        return f"<xipc.Queue of {self._nbytes} bytes{'' if self._board else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)

    def __reduce__(self) -> Any:
        raise TypeError("a Queue is pickled only by multiprocessing; elsewhere, send its name")

    def __iter__(self) -> Iterator[Item[Data]]:
        return iter(self.items())

    def __aiter__(self) -> AsyncIterator[Item[Data]]:
        return aiter(self.items())

    @property
    def id(self) -> int:
        """This member's number in `stats().peers`. The owner's is 1."""
        return self._id

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def max_items(self) -> int:
        return self._max_items

    def put(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        """Copy an array, or a tree of them, into the queue. This waits while it is full."""
        board = self._board or self._checked()
        sending.send(board, board.items, board.items.read(obj, stream, "put"), meta, timeout)

    async def put_async(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        """Like `put`, without blocking the event loop. If it is cancelled, nothing was put."""
        board, deadline = self._checked(), Deadline(timeout)
        message = board.items.read(obj, stream, "put")
        await sending.send_async(board, board.items, message, meta, deadline)

    @overload
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> sending.Reservation[Array]: ...
    @overload
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: Literal["torch"] = ...,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> "sending.Reservation[torch.Tensor]": ...
    @overload
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = ...,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> sending.Reservation[Any]: ...
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> sending.Reservation[Any]:
        """An item to fill in place, in a `with` or `async with`. It is put unless that raises."""
        board = self._board or self._checked()
        return sending.Reservation(
            board, board.items, shape, dtype, meta, framework, stream, timeout
        )

    def request(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> Request:
        """Put an item that its consumer is to reply to. `timeout` covers the wait for room."""
        board = self._board or self._checked()
        message = board.items.read(obj, stream, "request")
        if board.replies is None:
            board.reply_arena(Deadline(timeout))
        return Request(board, sending.send(board, board.items, message, meta, timeout, True))

    async def request_async(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> Request:
        """Like `request`, without blocking the event loop."""
        board, deadline = self._checked(), Deadline(timeout)
        message = board.items.read(obj, stream, "request")
        await board.reply_arena_async(deadline)
        entry = await sending.send_async(board, board.items, message, meta, deadline, True)
        return Request(board, entry)

    def get(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Item[Data]:
        """The next item, with no copy. Use it on `stream`, in a `with` or until you release it."""
        board, deadline = self._board or self._checked(), Deadline(timeout)
        route: Route = board.items.route(framework, stream)
        entry = item = None
        try:
            while item is None:
                if isinstance(entry := board.take(route[2]), list):
                    awaited = partial(waiting.for_an_item, board)
                    entry = waiting.until(lambda: board.take(route[2]), deadline, awaited)
                item = self._open(board, entry, route, deadline)
        except BaseException:
            _put_back(entry)
            raise
        return item

    async def get_async(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Item[Data]:
        """Like `get`, without blocking the event loop. If it is cancelled, nothing was taken."""
        board, deadline = self._checked(), Deadline(timeout)
        route: Route = board.items.route(framework, stream)
        awaited, entry, item = partial(waiting.for_an_item, board), None, None
        await waking.until_callable(route[2], board.items.on_host and bool(framework), deadline)
        try:
            while item is None:
                entry = await waiting.until_async(lambda: board.take(route[2]), deadline, awaited)
                item = self._open(board, entry, route, deadline)
        except BaseException:
            _put_back(entry)
            raise
        return item

    def get_many(
        self,
        max_items: int,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Batch[Data]:
        """Wait for one item, and take with it those that are there, up to `max_items` in all."""
        count, items, first = integer("max_items", max_items, least=1), Batch[Data](), None
        try:
            items.append(first := self.get(framework, timeout, stream=stream))
            self._add_more(items, count, framework, stream)
        except BaseException:
            _put_back(first, *items)
            raise
        return items

    async def get_many_async(
        self,
        max_items: int,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Batch[Data]:
        """Like `get_many`, without blocking the event loop."""
        count, items, first = integer("max_items", max_items, least=1), Batch[Data](), None
        try:
            items.append(first := await self.get_async(framework, timeout, stream=stream))
            self._add_more(items, count, framework, stream)
        except BaseException:
            _put_back(first, *items)
            raise
        return items

    def items(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Messages[Item[Data]]:
        """For `for` and `async for`, until the end. Each is released when the next is asked for."""
        return Messages(self.get, self.get_async, framework, timeout, stream)

    def poll(self, timeout: float | None = 0) -> Literal["item"] | None:
        """Whether an item comes within `timeout` seconds. Another consumer may yet take it.

        At the queue's end, or after a failure, it raises as `get` would.
        """
        board = self._checked()
        try:
            waiting.until(partial(board.take, None), Deadline(timeout), str)
        except WaitTimeoutError:
            return None
        finally:
            if self._doorbell is not None:
                self._doorbell.set_bell()
        return "item"

    def fileno(self) -> int:
        """A file descriptor for `select` and event loops, readable when there may be an item.

        That includes the queue's end or failure. Call `poll` to find out; do not read from it.
        """
        doorbell = self._doorbell_of(self._checked())
        doorbell.set_bell()
        return doorbell.bell.fileno()

    def stats(self) -> Stats:
        """What has become of the items so far, and who the members are."""
        return self._checked().stats()

    def close(self) -> None:
        """Release what it holds, cancel its requests, and leave.

        If this is the owner, nothing more can be put. Consumers get what is left, and then
        `EndOfStreamError`.
        """
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        board, owner, doorbell = self._board, self._owner, self._doorbell
        self._board = self._owner = self._doorbell = None
        if board is None or self._born != fork.generation:
            return
        why = text_of(error)
        try:
            board.leave(why)
        finally:
            if owner is not None:
                owner.close(cleanly=why is None)
            if self._when_dropped is not None:  # it holds the owner, and so the memory
                board.context.reaper.start(self._when_dropped)
            if doorbell is not None:
                doorbell.bell.ring()

    def _checked(self) -> Board:
        fork.check(self._born)
        if (board := self._board) is None:
            raise ClosedError("this Queue is closed")
        return board

    def _ringer(self) -> waiting.Doorbell | None:
        fork.check(self._born)
        return None if (board := self._board) is None else self._doorbell_of(board)

    def _doorbell_of(self, board: Board) -> waiting.Doorbell:
        if (doorbell := self._doorbell) is None:
            made = waiting.Doorbell(board)
            doorbell = self._doorbell = self._doorbell or made  # another thread may have come by
        return doorbell

    def _open(
        self, board: Board, entry: ext.Entry, route: Route, deadline: Deadline
    ) -> Item[Data] | None:
        """`None` for a request that the framework refuses: a client must not stop every worker."""
        try:
            item = opened(Item, board, board.items, entry, route, deadline)
        except ValueError as error:
            if not entry.is_request:
                raise
            entry.release(text_of(error))
            return None
        if self._doorbell is not None:
            self._doorbell.set_bell()
        return item

    def _add_more(
        self, items: Batch[Data], count: int, framework: FrameworkName | None, stream: object
    ) -> None:
        """An error with one of these is left for the next call, which meets it again."""
        board, at_once, entry = items[0]._board, Deadline(0), None
        try:
            route: Route = board.items.route(framework, stream)
            while len(items) < count and not isinstance(entry := board.take(route[2]), list):
                if item := self._open(board, entry, route, at_once):
                    items.append(item)
                entry = None
        except BaseException as error:
            _put_back(entry)
            if not isinstance(error, Exception):
                raise


def _put_back(*taken: object) -> None:
    for each in taken:
        if isinstance(entry := getattr(each, "_entry", each), ext.Entry):
            entry.put_back()
