"""The Queue: what its owner and every other member put into and get from."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, overload

from xipc._native import ext
from xipc.backend.errors import ClosedError, WaitTimeoutError, XipcError
from xipc.memory.array import Array
from xipc.queue import causes, sending
from xipc.queue.board import Board
from xipc.queue.items import Batch, Item, excuse_the_previous, opened, put_back
from xipc.queue.leaving import Membership
from xipc.queue.owner import Owner
from xipc.queue.requests import Request
from xipc.runtime import fork, waking
from xipc.runtime.arguments import integer
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, FrameworkName
from xipc.service.failures import text_of
from xipc.service.iteration import Messages
from xipc.service.waiting import Doorbell, Waitable, until
from xipc.sharing.protocol.stats import Stats

if TYPE_CHECKING:
    import torch


class Queue(Waitable, Generic[Data]):
    """A member's view of a queue, from `Device.queue`. Any thread or loop may put and get.

    `for item in q` and `async for item in q` stand for `q.items()`. To have `item.data` checked,
    say what is put: `q: xipc.Queue[torch.Tensor] = dev.queue(name)`.
    """

    def __init__(self, board: Board, owner: Owner | None = None) -> None:
        self._board: Board | None = board
        self._owner, self._born = owner, fork.generation
        self._id, self._nbytes, self._max_items = board.id, board.capacities[0], board.max_items
        self._doorbell: Doorbell | None = None
        if owner is not None:
            owner.open_for(self)
        self._membership = Membership(board, self)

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
        """The size of the arena in which items lie."""
        return self._nbytes

    @property
    def max_items(self) -> int:
        """How many items it can hold."""
        return self._max_items

    def put(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        """Copy an array, or a tree of them, into the queue. This waits while there is no room.

        Args:
            obj: What to put.
            meta: Plain values that go with it.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for room.

        Raises:
            ValueError: It can never fit.
            EndOfStreamError: The owner has closed the queue.
            PeerLostError: The owner has died or failed.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> q.put({"tokens": torch.arange(5)}, meta={"user": 3})
        """
        board = self._board or self._checked()
        with ext.traced("xipc.put"):
            sending.send(board, board.items, board.items.read(obj, stream, "put"), meta, timeout)

    async def put_async(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        """As `put`, without blocking the event loop. If it is cancelled, nothing was put.

        Examples:
            >>> asyncio.run(q.put_async(torch.ones(2)))
        """
        board, deadline = self._checked(), Deadline(timeout)
        with ext.traced("xipc.put"):
            await sending.send_async(board, board.items.read(obj, stream, "put"), meta, deadline)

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
        """Lend an item to fill in place, in a `with` or `async with`. It is put unless that raises.

        After the block, its array can no longer change the item. Its errors are those of `put`.

        Args:
            shape: An int, or a tuple of them.
            dtype: A name such as `"bfloat16"`, or a framework's dtype.
            meta: Plain values that go with it.
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for room.

        Examples:
            >>> with q.reserve(4, "float32", framework="torch") as out:
            ...     out[:] = 1
        """
        board = self._board or self._checked()
        return sending.Reservation(
            board, board.items, shape, dtype, meta, framework, stream, timeout, queue=self
        )

    def request(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> Request:
        """Put an item that its consumer is to reply to. Its errors are those of `put`.

        Args:
            obj: What to put.
            meta: Plain values that go with it.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for room, not for the reply.

        Examples:
            >>> request = q.request(torch.ones(3))
            >>> with q.get("torch") as item:
            ...     item.reply(item.data.sum())
            >>> with request.result("torch") as reply:
            ...     reply.data.item()
            3.0
        """
        board = self._board or self._checked()
        if board.arenas[ext.REPLIES] is None:
            board.arena(ext.REPLIES)
        with ext.traced("xipc.request"):
            message = board.items.read(obj, stream, "request")
            return Request(board, sending.send(board, board.items, message, meta, timeout, True))

    async def request_async(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> Request:
        """As `request`, without blocking the event loop.

        Examples:
            >>> request = asyncio.run(q.request_async(torch.ones(3)))
        """
        board, deadline = self._checked(), Deadline(timeout)
        with ext.traced("xipc.request"):
            message = board.items.read(obj, stream, "request")
            await board.arena_async(ext.REPLIES)
            return Request(board, await sending.send_async(board, message, meta, deadline, True))

    def get(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Item[Data]:
        """Take the next item. Use it in a `with`, or release it.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait. `None` waits for ever.
            stream: The stream to work in. By default, the current one of the framework in use.

        Raises:
            EndOfStreamError: The owner has closed the queue, and it is empty.
            PeerLostError: The owner has died or failed.
            ValueError: The framework cannot take the item, which is then still the next. Such a
                request fails instead, and the call goes on.
            DriverError: There is no memory for a copy of the item, which is still the next.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> q.put(torch.arange(3))
            >>> with q.get("torch") as item:
            ...     item.data.tolist()
            [0, 1, 2]
        """
        board, deadline = self._board or self._checked(), Deadline(timeout)
        route = board.items.route(framework, stream)
        entry = item = None
        try:
            with ext.traced("xipc.get"):
                while item is None:
                    if isinstance(entry := board.take(route.stream), list):
                        awaited = partial(causes.for_an_item, board)
                        entry = until(_taking(board, route), deadline, awaited)
                    item = self._open(board, entry, route, deadline)
        except BaseException:
            put_back(entry)
            excuse_the_previous()
            raise
        return item

    async def get_async(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Item[Data]:
        """As `get`, without blocking the event loop. If it is cancelled, nothing was taken.

        Examples:
            >>> q.put(torch.ones(2))
            >>> asyncio.run(q.get_async("torch")).release()
        """
        board, deadline = self._checked(), Deadline(timeout)
        route = board.items.route(framework, stream)
        awaited, entry, item = partial(causes.for_an_item, board), None, None
        await waking.until_callable(route.stream, board.items.on_host and bool(framework), deadline)
        try:
            with ext.traced("xipc.get"):
                while item is None:
                    entry = await board.for_an_item.until(_taking(board, route), deadline, awaited)
                    if entry.arena >= ext.OVERFLOW:
                        await board.arena_async(entry.arena)
                    item = self._open(board, entry, route, deadline)
        except BaseException:
            put_back(entry)
            excuse_the_previous()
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
        """Wait for one item, and take with it those that are there, for dynamic batching.

        Its errors are those of `get`.

        Args:
            max_items: The most to take.
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait. `None` waits for ever.
            stream: The stream to work in. By default, the current one of the framework in use.

        Returns:
            A list. Use it in a `with`, or release each item.

        Examples:
            >>> q.put(torch.ones(2))
            >>> with q.get_many(8, "torch") as items:
            ...     len(items)
            1
        """
        count, first = integer("max_items", max_items, least=1), None
        items: Batch[Data] = Batch()
        try:
            items.append(first := self.get(framework, timeout, stream=stream))
            self._add_more(items, count, framework, stream)
        except BaseException:
            put_back(first, *items)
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
        """As `get_many`, without blocking the event loop.

        Examples:
            >>> q.put(torch.ones(2))
            >>> asyncio.run(q.get_many_async(8))[0].release()
        """
        count, first = integer("max_items", max_items, least=1), None
        items: Batch[Data] = Batch()
        try:
            items.append(first := await self.get_async(framework, timeout, stream=stream))
            self._add_more(items, count, framework, stream)
        except BaseException:
            put_back(first, *items)
            raise
        return items

    def items(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Messages[Item[Data]]:
        """Iterate with `for` or `async for`, until the owner closes the queue and it is empty.

        Each item is ended as by a `with` around the loop's body: done, unless an exception leaves
        the loop. Other errors are those of `get`.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait for each item.
            stream: The stream to work in. By default, the current one of the framework in use.

        Examples:
            >>> worker = dev.queue("jobs")
            >>> q.put(torch.ones(2), meta="only")
            >>> q.close()
            >>> [item.meta for item in worker.items("torch")]
            ['only']
        """
        return Messages(self.get, self.get_async, framework, timeout, stream)

    def poll(self, timeout: float | None = 0) -> Literal["item"] | None:
        """Say whether there is an item, without taking it. Another consumer may get there first.

        Args:
            timeout: Seconds to wait. `None` waits for ever.

        Returns:
            `"item"`, or `None` if none has come in time.

        Raises:
            EndOfStreamError: The owner has closed the queue, and it is empty.
            PeerLostError: The owner has died or failed.

        Examples:
            >>> q.put(torch.ones(2))
            >>> q.poll(timeout=10)
            'item'
        """
        board = self._checked()
        try:
            until(
                board.replies.making_room(board, partial(board.take, None)),
                Deadline(timeout),
                str,
            )
        except WaitTimeoutError:
            return None
        finally:
            if self._doorbell is not None:
                self._doorbell.set_bell()
        return "item"

    def fileno(self) -> int:
        """Give a file descriptor for `select` and event loops, readable when there may be news.

        That includes the queue's end or failure. Call `poll` to find out; do not read from it.

        Examples:
            >>> q.put(torch.ones(2))
            >>> select.select([q], [], [], 10)[0] == [q]
            True
        """
        doorbell = self._doorbell_of(self._checked())
        doorbell.set_bell()
        return doorbell.bell.fileno()

    def stats(self) -> Stats:
        """Say what has become of the items so far, and who the members are.

        Examples:
            >>> q.put(torch.ones(2))
            >>> q.stats().count
            1
        """
        return self._checked().stats()

    def close(self) -> None:
        """Give back the items that it holds, cancel its requests in the queue, and leave.

        It waits for its streams to write what it has put. If this is the owner, nothing more can
        be put: consumers get what is left, and then `EndOfStreamError`.

        Raises:
            PeerLostError: Items were lost: they ran out of retries, or no consumer came for them.
            WaitTimeoutError: Its streams made no progress for a minute.

        Examples:
            >>> q.close()
        """
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        board, owner, doorbell = self._board, self._owner, self._doorbell
        self._board = self._owner = self._doorbell = None
        if board is None or self._born != fork.generation:
            return
        why = text_of(error)
        with ExitStack() as last_first:
            if owner is not None:
                last_first.callback(owner.end, cleanly=why is None)
            if doorbell is not None:
                last_first.callback(doorbell.bell.ring)
            self._membership.leave(board, why)

    def _checked(self) -> Board:
        fork.check(self._born)
        if (board := self._board) is None:
            raise ClosedError("this Queue is closed")
        return board

    def _ringer(self) -> Doorbell | None:
        fork.check(self._born)
        return None if (board := self._board) is None else self._doorbell_of(board)

    def _doorbell_of(self, board: Board) -> Doorbell:
        if (doorbell := self._doorbell) is None:
            made = Doorbell(partial(board.take, None))
            doorbell = self._doorbell = self._doorbell or made  # another thread may have come by
        return doorbell

    def _open(
        self,
        board: Board,
        entry: ext.Entry,
        route: ext.Route,
        deadline: Deadline,
        copy: ext.Holding | None = None,
    ) -> Item[Data] | None:
        """`None` for a request that the framework refuses: a client must not stop every worker."""
        try:
            item = opened(Item, board, entry, route, deadline, copy)
        except ValueError as error:
            if not entry.is_request or route.stream.is_capturing():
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
        at_once, entry, taken = Deadline(0), None, deque[ext.Entry]()
        try:
            board = self._checked()
            route = board.items.route(framework, stream)
            with suppress(XipcError):
                for _ in range(count - len(items)):
                    if isinstance(entry := board.take(route.stream), list):
                        break
                    taken.append(entry)
            copies, entry = board.items.copies_of(taken, route.stream), None
            while taken:
                if item := self._open(board, taken[0], route, at_once, copies.get(taken[0])):
                    items.append(item)
                taken.popleft()
        except BaseException as error:
            put_back(*taken, entry)
            if not isinstance(error, Exception):
                raise


def _taking(board: Board, route: ext.Route) -> Callable[[], ext.Entry | list[waking.Blocker]]:
    def take() -> "ext.Entry | list[waking.Blocker]":
        return board.take(route.stream)

    return board.replies.making_room(board, take) if board.replies.requests else take


def board_of(queue: Queue[Data]) -> Board:
    """Raises `ClosedError` if the queue is closed."""
    return queue._checked()  # noqa: SLF001
