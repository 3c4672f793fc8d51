"""Putting an item or a reply: waiting for room, filling it, and publishing it."""

from collections.abc import Sequence
from typing import Generic, TypeAlias

from xipc._native import ext
from xipc.backend.errors import PeerLostError
from xipc.memory import held
from xipc.queue import waiting
from xipc.queue.arena import Arena, Payload
from xipc.queue.board import Board
from xipc.runtime import waking
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import AnyArray, Data, Tree
from xipc.runtime.lifetime import lead
from xipc.transfer import headers


class _Filled:
    """A reservation's bytes, as a message to copy in. The user may still be able to write them."""

    def __init__(self, holding: ext.Holding, body: bytes, on_host: bool) -> None:
        self.body, self.nbytes, self.stream = body, holding.nbytes, holding.stream
        self.holds_the_caller = on_host and bool(holding.tokens)
        self._holding, self._others = holding, holding.others
        self._token = holding.token()  # the alias may go before the copy is made

    def copy_to(self, ptr: int, deadline: Deadline) -> None:
        """Any later write comes after the copy: from the host, or on a stream that had `out`."""
        self._holding.rejoin()
        self._holding.copy_to(ptr)
        lead(self.stream, self._others)
        if self.holds_the_caller and not self.stream.inline:
            self.stream.synchronize(deadline)


_Message: TypeAlias = Payload | _Filled


def send(
    board: Board,
    arena: Arena,
    message: _Message,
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
        if (at_once := entry.place(False)) is True and entry.arena < ext.OVERFLOW:
            message.copy_to(arena.ptr + entry.start, deadline)
            entry.publish(message.body, encoded, message.nbytes > 0, asks)
        elif at_once is not False and (
            at_once is True
            or waiting.until_placed(board, entry, request is not None, False, deadline)
        ):
            _fill_after_waiting(board, entry, message, encoded, asks, deadline)
        else:
            entry.cancel()
    except BaseException as error:
        entry.cancel()
        if not _goes_unheard(error, board, request):
            raise
    return entry


async def send_async(
    board: Board,
    message: _Message,
    meta: Tree,
    deadline: Deadline,
    asks: bool = False,
    request: ext.Entry | None = None,
) -> ext.Entry:
    encoded = ext.encode_meta(meta, len(message.body), ext.ITEM_HEADER_ROOM)
    entry = board.entry(message.nbytes, message.stream, request)
    try:
        if await waiting.until_placed_async(board, entry, request is not None, False, deadline):
            await waking.until_callable(message.stream, message.holds_the_caller, deadline)
            _fill_after_waiting(board, entry, message, encoded, asks, deadline)
        else:
            entry.cancel()
    except BaseException as error:
        entry.cancel()
        if not _goes_unheard(error, board, request):
            raise
    return entry


def _goes_unheard(error: BaseException, board: Board, request: ext.Entry | None) -> bool:
    return board.reconnects and request is not None and isinstance(error, PeerLostError)


def _fill_after_waiting(
    board: Board, entry: ext.Entry, message: _Message, meta: bytes, asks: bool, deadline: Deadline
) -> None:
    address = board.address_of(entry, message.stream)
    if isinstance(message, ext.Usual):
        message.read_again()
    message.copy_to(address, deadline)
    entry.publish(message.body, meta, message.nbytes > 0, asks)


class Reservation(Generic[Data]):
    """Room that the user fills in a `with` block. It is sent unless the block raises.

    If an alias of the block's array outlasts it, that room stays the user's, and a copy is sent.
    """

    __slots__ = (
        "_arena",
        "_board",
        "_body",
        "_entry",
        "_holding",
        "_layouts",
        "_meta",
        "_offsets",
        "_out",
        "_queue",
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
        queue: object = None,
    ) -> None:
        """It holds its `queue`, whose memory would go if that were dropped."""
        self._queue = queue
        plan = headers.one_array(tuple(shape) if type(shape) is list else shape, dtype)
        self._layouts, self._offsets, self._body = plan
        if (nbytes := self._layouts[0].nbytes) > board.capacities[request is not None]:
            raise board.too_large(nbytes, request is not None)
        self._meta = ext.encode_meta(meta, len(self._body), ext.ITEM_HEADER_ROOM)
        self._board, self._arena, self._request, self._timeout = board, arena, request, timeout
        self._route = arena.route(framework, stream)
        self._entry: ext.Entry | None = None
        self._holding: ext.Holding | None = None
        self._out: AnyArray = None

    def __enter__(self) -> Data:
        entry, deadline = self._begin()
        try:
            with ext.traced("xipc.reserve"):
                if entry.place(True) is not True:
                    waiting.until_placed(
                        self._board, entry, self._request is not None, True, deadline
                    )
                return self._array_of(entry, deadline)
        except BaseException as error:
            if (scrap := self._give_up(entry, error, deadline)) is None:
                raise
            return scrap

    async def __aenter__(self) -> Data:
        entry, deadline = self._begin()
        maker, stream = self._route.maker, self._route.stream
        try:
            with ext.traced("xipc.reserve"):
                await waiting.until_placed_async(
                    self._board, entry, self._request is not None, True, deadline
                )
                await waking.until_callable(stream, self._arena.on_host and bool(maker), deadline)
                return self._array_of(entry, deadline)
        except BaseException as error:
            if (scrap := self._give_up(entry, error, deadline)) is None:
                raise
            return scrap

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        with ext.traced("xipc.put" if self._request is None else "xipc.reply"):
            if filled := self._end(error_type is None):
                meta = ext.decode_meta(self._meta)
                send(self._board, self._arena, filled, meta, self._timeout, False, self._request)

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        with ext.traced("xipc.put" if self._request is None else "xipc.reply"):
            if filled := self._end(error_type is None):
                meta, deadline = ext.decode_meta(self._meta), Deadline(self._timeout)
                await send_async(self._board, filled, meta, deadline, False, self._request)

    def _begin(self) -> tuple[ext.Entry, Deadline]:
        if self._entry is not None:
            raise ValueError("this reservation is in use; make another")
        (stream := self._route.stream).check_not_capturing("reserve")
        entry = self._board.entry(self._layouts[0].nbytes, stream, self._request)
        return entry, Deadline(self._timeout)

    def _give_up(self, entry: ext.Entry, error: BaseException, deadline: Deadline) -> Data | None:
        """For a reply that goes unheard, it gives an array to fill in vain."""
        self._entry = self._holding = self._out = None
        entry.cancel()
        if not _goes_unheard(error, self._board, self._request):
            return None
        holding = self._arena.private_holding(self._layouts[0].nbytes, self._route.stream)
        return self._array_in(holding, deadline)

    def _array_in(self, holding: ext.Holding, deadline: Deadline) -> Data:
        arrays: list[Data] = ext.make_arrays(
            holding, self._route, self._layouts, self._offsets, deadline
        )
        return arrays[0]

    def _array_of(self, entry: ext.Entry, deadline: Deadline) -> Data:
        if entry.lendable:
            holding = entry.lend(self._arena.lendable)
        else:
            holding = self._arena.private_holding(entry.nbytes, self._route.stream)
        holding.reserved = True
        out = self._array_in(holding, deadline)
        self._entry, self._holding, self._out = entry, holding, out
        return out

    def _end(self, sends: bool) -> _Filled | None:
        """Publish it. If an alias has its room, give instead what is to be sent from elsewhere."""
        entry, holding, self._entry, self._holding = self._entry, self._holding, None, None
        if entry is None or holding is None:
            return None
        holding.reserved, maker, emptied = False, self._route.maker, None
        try:
            if held.take_back(self._out, maker):
                emptied = self._out
            self._out = None
            if not sends:
                return None
            if entry.lendable and not holding.tokens:
                holding.rejoin()
                entry.publish(self._body, self._meta, False, False)
                return None
            filled = _Filled(holding, self._body, self._arena.on_host)
            if entry.lendable:
                return filled
            deadline = Deadline(self._timeout)
            _fill_after_waiting(self._board, entry, filled, self._meta, False, deadline)
            return None
        except PeerLostError as error:
            if not _goes_unheard(error, self._board, self._request):
                raise
            return None
        finally:
            entry.cancel()
            if maker and emptied is not None:
                maker.mark_sent(emptied, self._layouts[0])
