"""A member that follows its queue's name from one owner to the next."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Literal, Self

from xipc.backend.errors import (
    ClosedError,
    InvalidHandleError,
    PeerLostError,
    WaitTimeoutError,
    XipcError,
)
from xipc.queue import sending
from xipc.queue.board import Board
from xipc.queue.items import Batch, Item
from xipc.queue.joining import join_queue
from xipc.queue.leaving import unwritten
from xipc.queue.queue import Queue
from xipc.queue.requests import Request
from xipc.runtime import exiting, fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, FrameworkName
from xipc.runtime.retirer import log
from xipc.service.failures import text_of
from xipc.service.reconnecting import Links
from xipc.service.waiting import Doorbell
from xipc.sharing.protocol.messages import Terms
from xipc.sharing.protocol.stats import Stats


class _Link:
    def __init__(self, board: Board) -> None:
        self.board, self.epoch, self.queue = board, board.epoch, Queue[Any](board)
        board.reconnects = True

    def is_over(self) -> bool:
        board = self.board
        with suppress(ClosedError):
            return bool(
                board.superseded or board.control.arrivals.failure() or board.counts().phase
            )
        return True

    def is_spent(self, newest: Self) -> bool:
        board = self.board
        with suppress(ClosedError):
            if not self.is_over() or board.fault:
                return False
            counts, ours = board.counts(), board.control.member(board.number)
            only_puts = ours.put and not ours.consumes
            return bool(only_puts or board.has_failed() or not (counts.depth or counts.held))
        return not board.fault

    def is_ended_by(self, error: Exception) -> bool:
        return self.is_over()

    def give_way(self) -> None:
        self.board.superseded = True
        if not self.board.closed:
            self.board.wake_all(self.board.number)

    def look(self) -> object:
        return self.board.take(None)

    def is_unused(self) -> bool:
        with suppress(ClosedError, InvalidHandleError):
            return not unwritten(self.board) and self.board.only_keeps_arrays()
        return True

    def close(self, error: BaseException | None) -> None:
        self.queue.__exit__(type(error), error, None)


class Owners(Links[_Link]):
    user, holder = "Queue", "owner"

    def __init__(self, context: Context, folder: str, name: str, copy: bool | None) -> None:
        super().__init__(context, folder, name)
        self.copy, self.sizes = copy, (0, 0, 0)
        """The `id`, `nbytes` and `max_items` with the latest owner."""
        self._losses: list[str] = []

    def answer(self) -> None:
        """Raise, once, for the items that have been lost with owners."""
        _debtors().discard(self)
        losses, self._losses = self._losses, []
        if losses:
            more = f"; and so with {len(losses) - 1} later owner(s)" if losses[1:] else ""
            raise PeerLostError(losses[0] + more)

    def prepare_for_exit(self) -> None:
        if not exiting.ends_by_an_exception():
            self.answer()

    def _join(self, deadline: Deadline, check_open: Callable[[], object]) -> _Link:
        place, terms = (self.context, self.folder, self.name), Terms(after=self._epoch)
        board = join_queue(*place, self.copy, deadline, check_open, terms)
        self.sizes = board.id, board.capacities[0], board.max_items
        return _Link(board)

    def _note_parting(self, link: _Link) -> None:
        with suppress(ClosedError, InvalidHandleError):
            if link.board.has_failed() and (left := link.board.counts().depth):
                log.warning("queue %r: %d item(s) were lost with its owner", self.name, left)

    def _close_quietly(self, link: _Link) -> None:
        try:
            link.close(None)
        except XipcError as error:
            self._losses.append(str(error))
            _debtors().add(self)
            exiting.call_before_exit(self)


@fork.per_process
def _debtors() -> set[Owners]:
    """It keeps them for the exit, even if their Queues have been dropped."""
    return set()


class ReconnectingQueue(Queue[Data]):
    def __init__(self, owners: Owners) -> None:
        self.owners = owners
        owners.follow_for(self)

    def __repr__(self) -> str:
        state = "closed" if self.owners.closed else "reconnecting"
        return f"<xipc.Queue of {self.nbytes} bytes, {state}>"

    @property
    def id(self) -> int:
        return self.owners.sizes[0]

    @property
    def nbytes(self) -> int:
        return self.owners.sizes[1]

    @property
    def max_items(self) -> int:
        return self.owners.sizes[2]

    def put(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        self.owners.call(
            lambda link, left: link.queue.put(obj, meta, stream=stream, timeout=left), timeout, True
        )

    async def put_async(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> None:
        await self.owners.call_async(
            lambda link, left: link.queue.put_async(obj, meta, stream=stream, timeout=left),
            timeout,
            True,
        )

    def reserve(  # type: ignore[override]
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> "_Reservation[Any]":
        def reserve(link: _Link, left: float | None) -> sending.Reservation[Any]:
            return link.queue.reserve(shape, dtype, meta, framework, stream=stream, timeout=left)

        return _Reservation(self, reserve, timeout)

    def request(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> Request:
        return self.owners.call(
            lambda link, left: link.queue.request(obj, meta, stream=stream, timeout=left),
            timeout,
            True,
        )

    async def request_async(
        self, obj: Data, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> Request:
        return await self.owners.call_async(
            lambda link, left: link.queue.request_async(obj, meta, stream=stream, timeout=left),
            timeout,
            True,
        )

    def get(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Item[Data]:
        return self.owners.call(
            lambda link, left: link.queue.get(framework, left, stream=stream), timeout
        )

    async def get_async(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Item[Data]:
        return await self.owners.call_async(
            lambda link, left: link.queue.get_async(framework, left, stream=stream), timeout
        )

    def poll(self, timeout: float | None = 0) -> Literal["item"] | None:
        with suppress(WaitTimeoutError):
            return self.owners.call(lambda link, left: link.queue.poll(left), timeout)
        return None

    def fileno(self) -> int:
        return self.owners.fileno()

    def stats(self) -> Stats:
        self.owners.check_open()
        if not (links := self.owners.links):
            raise PeerLostError(f"there are no figures until {self.owners.next_holder()} comes")
        return links[-1].queue.stats()

    def _add_more(
        self, items: Batch[Data], count: int, framework: FrameworkName | None, stream: object
    ) -> None:
        for link in self.owners.links[:1]:
            link.queue._add_more(items, count, framework, stream)  # noqa: SLF001
        self.owners.refresh()

    def _end(self, error: BaseException | None) -> None:
        self.owners.close(error)
        if text_of(error) is None:
            self.owners.answer()
        else:
            _debtors().discard(self.owners)

    def _ringer(self) -> Doorbell | None:
        return self.owners.doorbell()


class _Reservation(Generic[Data]):
    """Only the wait for room goes on to another owner. If that one goes too, the item fails."""

    def __init__(
        self,
        queue: ReconnectingQueue[Any],
        reserve: Callable[[_Link, float | None], sending.Reservation[Data]],
        timeout: float | None,
    ) -> None:
        self._queue, self._reserve, self._timeout = queue, reserve, timeout

    def __enter__(self) -> Data:
        return self._queue.owners.call(lambda *at: self._new(*at).__enter__(), self._timeout, True)

    async def __aenter__(self) -> Data:
        owners = self._queue.owners
        return await owners.call_async(lambda *at: self._new(*at).__aenter__(), self._timeout, True)

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._made.__exit__(error_type, error, traceback)

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        await self._made.__aexit__(error_type, error, traceback)

    def _new(self, link: _Link, left: float | None) -> sending.Reservation[Data]:
        self._made = self._reserve(link, left)
        return self._made
