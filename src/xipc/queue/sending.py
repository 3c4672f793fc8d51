"""Putting an item or a reply: waiting for room, filling it, and publishing it."""

from collections.abc import Sequence
from functools import partial
from typing import Generic

from xipc._native import ext
from xipc.queue import waiting
from xipc.queue.arena import Arena, Payload
from xipc.queue.board import Board
from xipc.runtime import waking
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, Tree
from xipc.service.waiting import until
from xipc.transfer import headers


def send(
    board: Board,
    arena: Arena,
    message: Payload,
    meta: Tree,
    timeout: float | None,
    asks: bool = False,
    request: ext.Entry | None = None,
) -> ext.Entry:
    """`asks` makes it a request. With a `request`, it is the reply to that."""
    deadline = Deadline(timeout)
    encoded = ext.encode_meta(meta, len(message.body), ext.ITEM_HEADER_ROOM)
    entry = board.entry(message.nbytes, message.stream, request)
    try:
        if isinstance(wanted := entry.place(False), list):
            awaited = partial(waiting.for_room, board, request is not None)
            wanted = until(partial(entry.place, False), deadline, awaited)
        if wanted:
            message.copy_to(arena.ptr + entry.start, deadline)
            entry.publish(message.body, encoded, message.nbytes > 0, asks)
        else:
            entry.cancel()
    except BaseException:
        entry.cancel()
        raise
    return entry


async def send_async(
    board: Board,
    arena: Arena,
    message: Payload,
    meta: Tree,
    deadline: Deadline,
    asks: bool = False,
    request: ext.Entry | None = None,
) -> ext.Entry:
    encoded = ext.encode_meta(meta, len(message.body), ext.ITEM_HEADER_ROOM)
    entry = board.entry(message.nbytes, message.stream, request)
    try:
        if await waiting.until_placed(board, entry, request is not None, False, deadline):
            await waking.until_callable(message.stream, message.holds_the_caller, deadline)
            message.copy_to(arena.ptr + entry.start, deadline)
            entry.publish(message.body, encoded, message.nbytes > 0, asks)
        else:
            entry.cancel()
    except BaseException:
        entry.cancel()
        raise
    return entry


class Reservation(Generic[Data]):
    """Room that the user fills in a `with` block. It is sent unless the block raises."""

    __slots__ = (
        "_arena",
        "_board",
        "_body",
        "_entry",
        "_layouts",
        "_meta",
        "_offsets",
        "_request",
        "_route",
        "_timeout",
    )

    def __init__(
        self,
        board: Board,
        arena: Arena,
        shape: int | Sequence[int],
        dtype: object,
        meta: Tree,
        framework: str | None,
        stream: object,
        timeout: float | None,
        request: ext.Entry | None = None,
    ) -> None:
        plan = headers.one_array(tuple(shape) if type(shape) is list else shape, dtype)
        self._layouts, self._offsets, self._body = plan
        if (nbytes := self._layouts[0].nbytes) > board.capacities[request is not None]:
            raise board.too_large(nbytes, request is not None)
        self._meta = ext.encode_meta(meta, len(self._body), ext.ITEM_HEADER_ROOM)
        self._board, self._arena, self._request, self._timeout = board, arena, request, timeout
        self._route = arena.route(framework, stream)
        self._entry: ext.Entry | None = None

    def __enter__(self) -> Data:
        entry, deadline = self._begin()
        try:
            if isinstance(entry.place(True), list):
                until(partial(entry.place, True), deadline, self._awaited)
            return self._array_of(entry, deadline)
        except BaseException:
            self._entry = None
            entry.cancel()
            raise

    async def __aenter__(self) -> Data:
        entry, deadline = self._begin()
        maker, stream = self._route.maker, self._route.stream
        try:
            await waiting.until_placed(
                self._board, entry, self._request is not None, True, deadline
            )
            await waking.until_callable(stream, self._arena.on_host and bool(maker), deadline)
            return self._array_of(entry, deadline)
        except BaseException:
            self._entry = None
            entry.cancel()
            raise

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        entry, self._entry = self._entry, None
        try:
            if entry is not None and error_type is None:
                entry.publish(self._body, self._meta, False, False)
        finally:
            if entry is not None:
                entry.cancel()

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self.__exit__(error_type, error, traceback)

    def _begin(self) -> tuple[ext.Entry, Deadline]:
        if self._entry is not None:
            raise ValueError("this reservation is in use; make another")
        (stream := self._route.stream).check_not_capturing("reserve")
        entry = self._board.entry(self._layouts[0].nbytes, stream, self._request)
        return entry, Deadline(self._timeout)

    def _array_of(self, entry: ext.Entry, deadline: Deadline) -> Data:
        arrays: list[Data] = self._arena.arrays_of(
            entry, self._route, self._layouts, self._offsets, deadline
        )
        self._entry = entry
        return arrays[0]

    def _awaited(self) -> str:
        return waiting.for_room(self._board, self._request is not None)
