"""One member's side of a queue: its memory, and its errors. See _native/core/moves.c."""

import math
import weakref
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, NoReturn

from xipc._native import ext
from xipc.backend import SIGNAL
from xipc.backend.errors import (
    ClosedError,
    DriverError,
    EndOfStreamError,
    PeerLostError,
    RequestFailedError,
)
from xipc.memory.buffer import Buffer
from xipc.memory.layout import aligned
from xipc.memory.window import host_ptr_of, storage_of
from xipc.queue import pages
from xipc.queue.arena import Arena
from xipc.queue.askers import Askers
from xipc.queue.doors import import_to_read
from xipc.queue.own_replies import OwnReplies
from xipc.queue.shelf import Shelf
from xipc.queue.welcome import QueueWelcome
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.line import Line
from xipc.sharing.protocol.messages import malformed, printable
from xipc.sharing.protocol.stats import PeerStats, Stats

if TYPE_CHECKING:
    from concurrent.futures import Executor


class _Gone:
    """Stands for the memory that a board has let go of."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError("this Queue is closed")


class Board(ext.Board):
    membership: object
    """What acts for this member when it leaves."""

    def __init__(
        self, welcome: QueueWelcome, copy: bool | None, fds: list[int] | None = None
    ) -> None:
        """A member is given the `fds` of the owner's shelf."""
        self.name, self.retries, self.copy = printable(welcome.name), welcome.retries, copy
        self.max_items, self.number = welcome.max_items, welcome.number
        self.id, self.epoch, self.handle = welcome.id, welcome.epoch, welcome.handle
        self.capacities = [aligned(welcome.nbytes), aligned(welcome.reply_nbytes)]
        self.control, marks = pages.Control(welcome.control, self.max_items), welcome.marks
        if not (marks_address := host_ptr_of(marks)) or marks_address % 8 or marks.readonly:
            raise malformed("a queue's marks are not in writable host memory")
        if marks.nbytes < ext.queue_bytes(self.max_items)[1]:
            raise malformed("a queue's marks are too few")
        self._marks = storage_of(marks)
        self.items = Arena(welcome.data, self.capacities[0], self._marks.lifetime)
        self.context, block = self.items.context, self.items.storage.block
        self.on_host = self.items.on_host
        self.lasting = bool(block and block.kind.outlives_exporter)
        self.items.lends_from = self._first_lent(self.retries + 1)
        self.knows_of_failure = False
        """Whether a call has raised for the owner's end."""
        self.reconnects = False
        """If so, a reply to a request whose owner has gone is dropped: its asker has been told."""
        self.fault = ""
        """The driver's error, if this member has left because of a kernel's fault."""
        self._fetcher: Executor | None = None
        self.arenas: list[Arena | None] = [self.items, None, None, None]
        if welcome.replies is not None:
            self._adopt(ext.REPLIES, welcome.replies)
        # Nothing is lent from an overflow, so where GPU memory does not last, host memory will do.
        late_kind = (
            block.kind if block and welcome.replies is None else self.context.kind(SIGNAL.name)
        )
        self.shelf = Shelf(self.context, late_kind, fds)
        self.for_an_item, self.for_room = Line(), defaultdict[tuple[bool, int], Line](Line)
        self.awaits_a_reply, self.askers = False, weakref.WeakValueDictionary[int, Askers]()
        """Where tasks wait: see waiting.py."""
        self.last_words: dict[object, tuple[str, Deadline]] = {}
        """See causes.py."""
        self.replies = OwnReplies(self.max_items)
        self.guards: list[ext.Guard] = []
        super().__init__(
            kept=(self.control, self._marks),
            retirer=self.context.reaper.retirer.queue,
            control=self.control.address,
            marks=marks_address,
            marks_ptr=marks.ptr,
            max_items=self.max_items,
            item_units=self.capacities[0] // ext.UNIT,
            reply_units=self.capacities[1] // ext.UNIT,
            retries=self.retries,
            member=self.number,
            lasting=self.lasting,
        )

    def map_to_read(self, folder: str, handle: str, deadline: Deadline) -> None:
        """For `copy=False`. The first mapping stays, for this member's own puts."""
        block = self.items.storage.block
        if self.copy is False and block and block.kind.enforces_readonly:
            self.items.map_to_read(import_to_read(self.context, folder, handle, deadline))

    def arena(self, index: int) -> Arena:
        nbytes = self.capacities[index % ext.OVERFLOW]
        arena = self.arenas[index] or self._adopt(index, self.shelf.arena(index, nbytes))
        if index >= ext.OVERFLOW:
            self.overflows |= 1 << index - ext.OVERFLOW
        return arena

    async def arena_async(self, index: int) -> Arena:
        """Fetch the arena on a new thread: the loop's executor may all be awaiting this request."""
        import asyncio  # slow to import, and already loaded if this runs

        if self.arenas[index] is None:
            try:
                from concurrent.futures import ThreadPoolExecutor

                fetcher = self._fetcher = self._fetcher or ThreadPoolExecutor(1, "xipc-arenas")
                fetched = fetcher.submit(self.arena, index)
            except RuntimeError:  # Python has no executors once its main thread has ended
                return self.arena(index)
            try:
                await asyncio.wrap_future(fetched)
            finally:
                self._fetcher = None  # its thread ends when the last task has let go of it
        return self.arena(index)

    def address_of(self, entry: ext.Entry, stream: StreamRef) -> int:
        """Where its room is, for work on `stream`."""
        arena = self.arenas[index := entry.arena] or self.arena(index)
        if index >= ext.OVERFLOW:  # calls have routes only in the other two
            arena.track(stream)
        return arena.ptr + entry.start

    def bytes_of(self, entry: ext.Entry, route: ext.Route) -> ext.Holding:
        """What an entry holds: in place if its arena lends that, and else as a copy."""
        if (arena := self.arenas[entry.arena % ext.OVERFLOW]) and arena.lends(entry):
            return entry.lend(arena.to_read)
        return self.copy_of(entry, route.stream)

    def copy_of(self, entry: ext.Entry, stream: StreamRef) -> ext.Holding:
        """This process's own copy of what an entry holds."""
        address, source = self.address_of(entry, stream), self.arena(entry.arena).storage
        arena = self.arena(entry.arena % ext.OVERFLOW)
        return arena.copy_out(source, address, entry.nbytes, stream)

    def let_go(self) -> None:
        """Once nothing is `live`: give up the arenas, and a member's place.

        Finished items and requests still refer to the board, as do tracebacks.
        """
        gone: Any = _Gone()
        self.closed, self.items, self.arenas, self.shelf = (
            True,
            gone,
            [gone] * len(self.arenas),
            gone,
        )
        if self.number != pages.OWNER:
            self.seal()
            self.guards.clear()  # or they would take the end of the connection for the owner's
            self._marks.lifetime.end()

    def only_keeps_arrays(self) -> bool:
        """Whether this member has no item, reply or request that is still to end."""
        return self.live == sum(each.keeps for each in self.entries())

    def has_failed(self) -> bool:
        """Whether its owner has gone without closing it, so that nothing more can be taken."""
        return bool(self.control.arrivals.failure()) and not self.counts().phase

    def stats(self) -> Stats:
        totals = self.counts()
        held = Counter[int]()
        for group in self.groups():
            if group.state == ext.State.TAKEN and not group.is_reply:
                held[group.holder] += group.records
        peers = [
            PeerStats(m.id, m.pid, m.program, held[m.number], m.put, m.got, age=m.age)
            for m in sorted(self.control.members(), key=lambda member: member.id)
            if not m.left
        ]
        return Stats(
            count=totals.put,
            nbytes=totals.nbytes,
            depth=totals.depth,
            peers=peers,
            used_bytes=totals.item_units * ext.UNIT,
            capacity=self.capacities[0],
            epoch=self.epoch,
            reply_bytes=totals.reply_units * ext.UNIT,
            held=totals.held,
            done=totals.done,
            failed=totals.failed,
            cancelled=totals.cancelled,
            redelivered=totals.redelivered,
            lost=totals.lost,
            unfinished=totals.unfinished,
        )

    def _adopt(self, index: int, data: Buffer) -> Arena:
        arena = Arena(data, self.capacities[index % ext.OVERFLOW], self._marks.lifetime)
        if arena.context is not self.context:
            raise malformed("a queue's arenas are on different devices")
        arena.lends_from = self._first_lent(0)
        arena = self.arenas[index] = self.arenas[index] or arena  # another thread may be first
        return arena

    def _first_lent(self, last_attempt: int) -> float:
        """The attempt from which this member takes bytes in place. A reply's attempt is 0."""
        if self.copy is None and self.lasting:
            return last_attempt
        return 0 if self.copy is False else math.inf

    # C asks for these by name.

    def closed_error(self) -> ClosedError | DriverError:
        if self.fault:
            return DriverError(
                f"this process has left the queue {self.name!r}, as its GPU has failed "
                f"({self.fault}); restart it"
            )
        return ClosedError("this Queue is closed")

    def over(self) -> ClosedError:
        return ClosedError(
            "this item has been released; or this request has ended, as it gave its result, timed "
            "out or was cancelled"
        )

    def too_large(self, nbytes: int, arena: int) -> ValueError:
        what, limit = ("reply", "reply_nbytes") if arena else ("item", "nbytes")
        return ValueError(
            f"the {what} has {nbytes} bytes, and the queue has room for {self.capacities[arena]}; "
            f"create it with a larger {limit}"
        )

    def refusal(self, code: int) -> Exception:
        owner = self.control.member(pages.OWNER)
        if code == ext.Refusal.SHUT:
            return EndOfStreamError(f"the queue's owner, {owner}, has closed it")
        if code == ext.Refusal.DRAINED:
            return EndOfStreamError("the queue's owner has closed it, and every item was taken")
        if code == ext.Refusal.TWICE:
            return ValueError("this request has a reply already, or one in the making")
        if code == ext.Refusal.OVER:
            return self.over()
        if code == ext.Refusal.STALE:
            return PeerLostError("the queue's owner has given this member up for dead; join again")
        self.knows_of_failure = not self.reconnects  # whose calls hide this error
        how = "after closing it" if self.counts().phase else "without closing it"
        remedy = "later calls go to" if self.reconnects else "join"
        return PeerLostError(f"the queue's owner, {owner}, has gone {how}; {remedy} its successor")

    def failed(self, text: bytes) -> RequestFailedError:
        lines = text.decode(errors="replace").splitlines()
        why = "\n".join(printable(line, len(line)) for line in lines)
        return RequestFailedError(why or "the worker released the request without a reply")

    def faulted(self, pid: int) -> RequestFailedError:
        return RequestFailedError(
            f"the worker's GPU has failed, as after a device-side assert; see process {pid}"
        )

    def given_up(self, attempts: int, pid: int) -> RequestFailedError:
        return RequestFailedError(
            f"{attempts} worker(s) died holding the request, the last of them process {pid}"
        )
