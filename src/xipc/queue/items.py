"""What a queue gives its users to hold: items and replies."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload

from xipc._native import ext
from xipc.backend.errors import InvalidHandleError
from xipc.memory.array import Array
from xipc.queue import sending
from xipc.queue.board import Board
from xipc.queue.rebinding import about_to_be_replaced
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, FrameworkName, Tree
from xipc.service.failures import text_of
from xipc.service.users import Users
from xipc.sharing.protocol import tree

if TYPE_CHECKING:
    import torch

_Held = TypeVar("_Held", bound="Reply")


class Reply(Generic[Data]):
    """What `Request.result` gives. Use it in a `with`, or release it.

    The arrays in `data` are yours, and keep their values after the release.
    """

    __slots__ = (
        "__weakref__",
        "_bare",
        "_board",
        "_data",
        "_entry",
        "_is_loose",
        "_meta",
        "_released",
        "_users",
    )
    _board: Board
    _entry: ext.Entry
    _data: Tree
    _meta: Tree
    _released: bool
    _users: Users | None
    _bare: bool
    """Whether no `with` will end it."""
    _is_loose: bool
    """Its entry was ended early, to make room. Only a reply's can be."""

    def __repr__(self) -> str:
        state = "" if self._entry.holds or self._is_loose else ", released"
        return f"<xipc.{type(self).__name__}{state}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"a queue's {type(self).__name__} cannot be pickled; send its data")

    def __enter__(self) -> Self:
        self._entry.seen, self._bare = True, False
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end(None if error is None else self._text_of(error))

    @property
    def data(self) -> Data:
        """The array, or the tree of them. `None` once it has been released."""
        (entry := self._entry).seen = True
        if self._bare:
            self._note_a_user()
        return self._data if entry.holds or self._is_loose else None  # type: ignore[return-value]

    @property
    def meta(self) -> Any:
        """The plain values that were sent with it."""
        self._entry.seen = True
        if self._bare:
            self._note_a_user()
        return self._meta

    def release(self) -> None:
        """End it as done. Its room returns after its last array, and its stream's work.

        Examples:
            >>> q.put(torch.ones(2))
            >>> q.get().release()
        """
        self._end(None)

    def _note_a_user(self) -> None:
        if self._users:
            self._users.note(ext.run_at(2))
            if self._entry.is_request:
                self._users.keep_the_jobs_text()

    def _text_of(self, error: BaseException) -> bytes | None:
        return self._users.text_of(error) if self._users else text_of(error)

    def _set_aside(self) -> bool:
        if holds := self._entry.holds:
            self._is_loose = True
            self._entry.release(None)
        return holds

    def _end(self, why: bytes | None) -> None:
        self._released |= self._entry.holds
        self._is_loose = False
        self._data = None  # first, so that only the user's arrays keep its room
        self._entry.release(why)


class Item(Reply[Data]):
    """What `Queue.get` gives. Use it in a `with`, or release it.

    The arrays in `data` are yours, and keep their values after the release. If an exception leaves
    its `with` or its loop, it is delivered again. Dropping it ends it in the same way.
    """

    __slots__ = ()

    @property
    def attempt(self) -> int:
        """1, and one more for each consumer that has raised, closed or died holding it."""
        return self._entry.attempt

    @property
    def is_request(self) -> bool:
        """Whether it came from `Queue.request`, and so wants a reply."""
        return self._entry.is_request

    def confirm(self, timeout: float | None = None) -> None:
        """Check that the queue is still there. The data is good in any case.

        Args:
            timeout: Accepted as for a message. An item is given out only when its producer has
                finished writing it, so this never has to wait.

        Raises:
            PeerLostError: The queue's owner has died or failed.
            ClosedError: The Queue was closed before the item was released.

        Examples:
            >>> q.put(torch.ones(2))
            >>> with q.get() as item:
            ...     item.confirm()
        """
        Deadline(timeout)
        self._entry.seen = True
        if self._bare:
            self._note_a_user()
        self._board.check_owner()
        if not (self._entry.holds or self._released):
            raise self._board.closed_error()

    def reply(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        """Copy the reply to where the requester will read it. A cancelled request ignores it.

        Args:
            obj: An array, or a tree of them.
            meta: Plain values that go with it.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for room.

        Raises:
            ValueError: The item is no request, or the reply can never fit.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> request = q.request(torch.ones(3))
            >>> with q.get("torch") as item:
            ...     item.reply(item.data * 2)
        """
        board, request = self._board, self._request()
        arena = board.arenas[ext.REPLIES] or board.arena(ext.REPLIES)
        with ext.traced("xipc.reply"):
            sending.send(
                board, arena, arena.read(obj, stream, "reply"), meta, timeout, False, request
            )

    async def reply_async(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        """As `reply`, without blocking the event loop while there is no room.

        Examples:
            >>> request = q.request(torch.ones(3))
            >>> with q.get("torch") as item:
            ...     asyncio.run(item.reply_async(item.data * 2))
        """
        board, request, deadline = self._board, self._request(), Deadline(timeout)
        message = board.items.read(obj, stream, "reply")  # now: tasks may change the current stream
        arena = await board.arena_async(ext.REPLIES)
        arena.track(message.stream)
        with ext.traced("xipc.reply"):
            await sending.send_async(board, message, meta, deadline, False, request)

    @overload
    def reserve_reply(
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
    def reserve_reply(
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
    def reserve_reply(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = ...,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> sending.Reservation[Any]: ...
    def reserve_reply(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> sending.Reservation[Any]:
        """Lend a reply to fill in place, in a `with` or `async with`.

        It is sent unless the block raises. This saves the copy of `reply`, and has the same errors.
        After the block, its array can no longer change the reply.

        Args:
            shape: An int, or a tuple of them.
            dtype: A name such as `"bfloat16"`, or a framework's dtype.
            meta: Plain values that go with it.
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for room.

        Examples:
            >>> request = q.request(torch.ones(3))
            >>> with q.get("torch") as item, item.reserve_reply(3, "float32", None, "torch") as out:
            ...     result = torch.mul(item.data, 2, out=out)
        """
        board, request = self._board, self._request()
        arena = board.arenas[ext.REPLIES] or board.arena(ext.REPLIES)
        return sending.Reservation(
            board, arena, shape, dtype, meta, framework, stream, timeout, request
        )

    def _request(self) -> ext.Entry:
        if not (entry := self._entry).is_request:
            raise ValueError("this item takes no reply: it came from put, not from request")
        entry.seen = True
        return entry


def opened(
    cls: type[_Held],
    board: Board,
    entry: ext.Entry,
    route: ext.Route,
    deadline: Deadline,
    holding: ext.Holding | None = None,
    header: "ext.ItemHeader | None" = None,
) -> _Held:
    """Make the user's object for an entry that has been taken.

    `holding` has its bytes, if they are lent or copied already. An ended one needs its `header`.

    An entry with a damaged header is released, since nobody could read it. After any other error
    the caller must put it back.
    """
    try:
        held = cls()
        (layouts, offsets, skeleton), held._meta = header or entry.header()
        if layouts:
            holding = holding or board.bytes_of(entry, route)
            arrays = ext.make_arrays(holding, route, layouts, offsets, deadline)
        else:
            arrays = []
        held._data, held._board, held._entry = tree.rebuild(skeleton, arrays), board, entry
        held._users, held._bare, held._is_loose = None, True, False
        if cls is Item:
            held._users = entry.users = Users(ext.run_at(3))
    except InvalidHandleError as error:
        entry.release(text_of(error))
        raise
    held._released, entry.delivered = False, True
    return held


def put_back(*taken: object) -> None:
    """Undo the taking of those that are items or entries, after a get has failed."""
    for each in taken:
        entry = each._entry if isinstance(each, Item) else each  # noqa: SLF001
        if isinstance(entry, ext.Entry):
            entry.put_back()


def excuse_the_previous() -> None:
    """After a failed `item = q.get()`, the last round's item must not count as unfinished."""
    for previous in about_to_be_replaced():
        if isinstance(previous, Item):
            previous._entry.excuse()  # noqa: SLF001


class Batch(list[Item[Data]]):
    """What `Queue.get_many` gives: a list. A `with` ends all of its items, as each one's would."""

    def __iter__(self) -> Iterator[Item[Data]]:
        return _BatchLoop(self)

    def __enter__(self) -> Self:
        for item in super().__iter__():
            item.__enter__()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        why = text_of(error)
        for item in super().__iter__():
            item._end(why)  # noqa: SLF001


class _Blame:
    """After an exception in a batch's loop, its items have failed if they are only dropped."""

    def __init__(self, batch: Batch[Data]) -> None:
        self._batch = batch

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if why := text_of(error):
            for item in self._batch[:]:
                item._entry.why = why  # noqa: SLF001


class _BatchLoop(ext.Loop, Generic[Data]):
    __slots__ = ("_items",)

    def __init__(self, batch: Batch[Data]) -> None:
        self._items: Iterator[Item[Data]] = list.__iter__(batch)
        self.held = _Blame(batch)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item[Data]:
        if (item := next(self._items, None)) is None:
            self.end_held()
            raise StopIteration
        return item
