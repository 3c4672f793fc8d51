"""One member's side of a queue: its memory, and its errors. See _native/core/moves.c."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from xipc._native import ext
from xipc.backend.errors import (
    ClosedError,
    EndOfStreamError,
    InvalidHandleError,
    PeerLostError,
    RequestFailedError,
    XipcError,
)
from xipc.memory.buffer import Buffer
from xipc.memory.layout import aligned
from xipc.memory.window import host_ptr_of, storage_of
from xipc.queue import pages
from xipc.queue.arena import Arena
from xipc.queue.line import Line
from xipc.queue.welcome import QueueWelcome
from xipc.runtime import exiting
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import GRACE
from xipc.sharing.protocol.messages import malformed, printable
from xipc.sharing.protocol.stats import PeerStats, Stats

if TYPE_CHECKING:
    from concurrent.futures import Executor
from xipc.transfer.area import rejoin


class Board(ext.Board):
    def __init__(self, welcome: QueueWelcome, fetch_replies: Callable[[Deadline], Buffer]) -> None:
        """`fetch_replies` gets the memory for replies, when the first one is wanted."""
        self.max_items, self.number = welcome.max_items, welcome.number
        self.id, self.handle = welcome.id, welcome.handle
        self.capacities = [aligned(welcome.nbytes), aligned(welcome.reply_nbytes)]
        self.control, marks = pages.Control(welcome.control, self.max_items), welcome.marks
        if not (marks_address := host_ptr_of(marks)) or marks_address % 8 or marks.readonly:
            raise malformed("a queue's marks are not in writable host memory")
        if marks.nbytes < ext.queue_bytes(self.max_items)[1]:
            raise malformed("a queue's marks are too few")
        self._marks = storage_of(marks)
        self.items = Arena(welcome.data, self.capacities[0], self._marks.lifetime)
        self.context, block = self.items.context, self.items.storage.block
        self.lasting = bool(block and block.kind.outlives_exporter)
        self._fetch_replies = fetch_replies
        self._fetcher: Executor | None = None
        self.replies: Arena | None = None
        self.lines: weakref.WeakValueDictionary[tuple[int, bool], Line] = (
            weakref.WeakValueDictionary()
        )
        """For each event loop and arena, the line of tasks that wait for room."""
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
            member=self.number,
            lasting=self.lasting,
        )
        exiting.call_before_exit(self)

    def reply_arena(self, deadline: Deadline) -> Arena:
        if self.replies is None:
            arena = Arena(self._fetch_replies(deadline), self.capacities[1], self._marks.lifetime)
            if arena.context is not self.context:
                raise malformed("a queue's replies are on another device")
            self.replies = self.replies or arena  # another thread may have come by
        return self.replies

    async def reply_arena_async(self, deadline: Deadline) -> Arena:
        """Fetch the arena on a new thread: the loop's executor may all be awaiting this request."""
        import asyncio  # slow to import, and already loaded if this runs
        from concurrent.futures import ThreadPoolExecutor

        if self.replies is None:
            fetcher = self._fetcher = self._fetcher or ThreadPoolExecutor(1, "xipc-replies")
            try:
                await asyncio.wrap_future(fetcher.submit(self.reply_arena, deadline))
            finally:
                self._fetcher = None  # its thread ends when the last task has let go of it
        return self.reply_arena(deadline)

    def stats(self) -> Stats:
        totals = self.counts()
        held = [r.holder for r in self.records() if r.state == ext.State.TAKEN and not r.is_reply]
        peers = [
            PeerStats(m.id, m.pid, m.program, held.count(m.number), m.put, m.got)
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
            reply_bytes=totals.reply_units * ext.UNIT,
            held=totals.held,
            done=totals.done,
            failed=totals.failed,
            cancelled=totals.cancelled,
            redelivered=totals.redelivered,
            lost=totals.lost,
            unfinished=totals.unfinished,
        )

    def leave(self, why: bytes | None) -> None:
        """Release this member's items, and cancel its requests.

        An entry that another thread is filling stays with that thread, until its next step fails.
        """
        self.closed = True
        self.wake_all()
        try:
            for entry in self.entries():
                if entry.asks:
                    entry.cancel()
                with suppress(InvalidHandleError):  # damage is no reason to stay
                    entry.release(why)
            self.finish_writing(Deadline(GRACE))
        finally:
            self.control.note_leaving(self.number)

    def finish_writing(self, deadline: Deadline) -> None:
        """Wait for this member's streams to finish writing what it put: exit would kill them."""

        def finished() -> bool:
            ours = (r for r in self.records() if r.holder == self.number)
            return all(record.settled or record.state != ext.State.READY for record in ours)

        with suppress(XipcError):
            deadline.poll(finished, "")

    def prepare_for_exit(self) -> None:
        """Wait for pending writes and dropped items, so that only held items are redelivered."""
        deadline = Deadline(GRACE)
        if not self.closed:
            self.finish_writing(deadline)
        with suppress(XipcError):
            deadline.poll(lambda: not any(entry.dropped for entry in self.entries()), "")
        self.control.note_leaving(self.number)

    # C asks for these by name.

    def rejoin(self, stream: StreamRef, others: list[StreamRef]) -> None:
        rejoin(stream, others, self._marks.lifetime)

    def closed_error(self) -> ClosedError:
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
        how = "after closing it" if self.counts().phase else "without closing it"
        return PeerLostError(f"the queue's owner, {owner}, has gone {how}; join its successor")

    def failed(self, text: bytes) -> RequestFailedError:
        lines = text.decode(errors="replace").splitlines()
        why = "\n".join(printable(line, len(line)) for line in lines)
        return RequestFailedError(why or "the worker released the request without a reply")

    def given_up(self, attempts: int, pid: int) -> RequestFailedError:
        return RequestFailedError(
            f"{attempts} worker(s) died holding the request, the last of them process {pid}"
        )
