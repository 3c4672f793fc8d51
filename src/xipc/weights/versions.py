"""A publisher's side of the shared pages: its subscribers, and which snapshot it may overwrite."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from xipc._native import ext
from xipc.backend.errors import ClosedError, WaitTimeoutError
from xipc.memory.buffer import Buffer, host_buffer
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.exiting import call_before_exit, ends_by_an_exception
from xipc.runtime.interrupts import despite_ctrl_c, uninterrupted
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import IDLE
from xipc.runtime.waking import Blocker
from xipc.runtime.weak import note_weakly, still_alive
from xipc.service.members import READY, TicketHolder, titles
from xipc.service.service import Service, Site
from xipc.service.waiting import until
from xipc.sharing.exporting.manifest import offer_of
from xipc.sharing.exporting.registry import Refused
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello, Terms
from xipc.sharing.protocol.stats import PeerStats, Stats
from xipc.sync.counter import Counter
from xipc.sync.signal import Signal
from xipc.sync.timeline import Timeline
from xipc.weights import pages
from xipc.weights.absences import History
from xipc.weights.delivery import Delivery
from xipc.weights.leaving import Leaving
from xipc.weights.pages import Label
from xipc.weights.snapshot import SnapshotMemory


class Subscription(TicketHolder):
    """A subscriber, as its publisher knows it."""

    role = "subscriber"
    waited = 0.0

    def said_goodbye(self) -> bool:
        return not self.row.load(READY)

    def stats_at(self, version: int) -> PeerStats:
        seen, got, dropped, age = map(
            self.row.load, (pages.SEEN, pages.GOT, pages.DROPPED, pages.AGE)
        )
        return self.stats(max(0, version - seen), got, dropped, age / 1e6, self.waited)


class Versions(Service[Subscription]):
    """One thread at a time may `take` and `commit`."""

    what, patience_with_waiters = "publisher", IDLE  # so that none misses a lone version
    signal: Signal

    def __init__(self, context: Context, site: Site, name: str, snapshots: int) -> None:
        super().__init__(context, site, name)
        self.snapshots = [SnapshotMemory(number, context) for number in range(snapshots)]
        self._pages = host_buffer(pages.control_bytes(snapshots))
        self._control = pages.Control(self._pages, snapshots)
        self._counter = Counter(Timeline.new(context))
        self.filled, self.signal = self._counter.timeline, Signal(self._counter)
        self._nbytes = 0
        self._histories = History(), History()
        """As of the last commit and of the one before, since the last may have been cut short."""
        self._only = 0
        """The version that `take` has withdrawn from a lone snapshot, for `put_back`."""
        self._given_up: set[weakref.ref[Block]] = set()
        """Memory that was pinned when its snapshot was needed. Subscribers' imports keep it."""

    def open_for(self, publisher: object) -> None:
        self.open(publisher, self.offer([self._pages, self.signal]))
        call_before_exit(self)
        with suppress(WaitTimeoutError):  # they are owed a version only once they are ready
            Deadline(IDLE).poll(lambda: all(member.ready for member in self.members), "")

    def check_open(self) -> None:
        fork.check(self._born)
        if self.ended:
            why = ": its name was exported again" if self.replaced else ""
            raise ClosedError(f"this Publisher is closed{why}")

    @property
    def last(self) -> History:
        promised = self.filled.cell.promised()
        return next(each for each in self._histories if each.version <= promised)

    def take(
        self, may_overtake: bool, deadline: Deadline, before_waiting: Callable[[], object]
    ) -> SnapshotMemory:
        """Withdraw a snapshot that nobody is reading, and return it to be filled.

        In place of a pinned one it returns new memory, which `commit` makes that snapshot's.

        Pass `may_overtake` if the copy is one launch that cannot fail half way. A trainer that is
        far ahead of its GPU then overwrites its own last unfinished version, and need not wait.
        """
        control = self._control
        for number in control.snapshots:  # Ctrl-C may have cut a commit short
            if control.version(number) > self.filled.cell.promised():
                control.set_version(number, 0)
        self._only = control.version(0) if len(self.snapshots) == 1 else 0

        blamed, since = set[Subscription](), deadline

        def free() -> SnapshotMemory | None:
            self.check_open()
            found = next(filter(self._withdraw, self._candidates(may_overtake)), None)
            if found is not None and self._pinned(found):
                return SnapshotMemory(found.number, self.context)
            return found

        def step() -> SnapshotMemory | list[Blocker]:
            nonlocal blamed, since
            for member in blamed:
                member.waited += since.elapsed()
            blockers = self._blockers()  # first, so that whatever changes after them ends the sleep
            blamed, since = self._holding_up(), Deadline(None)
            return free() or blockers

        try:
            if (memory := free()) is None:
                before_waiting()
                memory = until(step, deadline, self._what_holds_up)
        except BaseException:
            self._restore()
            raise
        return memory

    def put_back(self, memory: SnapshotMemory, written: bool) -> None:
        """Undo `take`, unless the version that it withdrew has been overwritten."""
        if is_new := memory not in self.snapshots:
            self.site.revoke(memory.handle)
        if is_new or not written:
            self._restore()

    def commit(
        self, memory: SnapshotMemory, catalog: bytes, label: Label, stream: StreamRef
    ) -> None:
        """The version is whole when `stream` has done the work that it has now."""
        assert memory.storage is not None and memory.storage.block is not None
        version, last, (number, header) = self.filled.cell.promised() + 1, self.last, label
        self._histories = (history := last.then(version, number, catalog, header.extra_names)), last
        contents = memory.storage.block.id, memory.nbytes, catalog, history.encoded
        if contents != memory.exported:
            data, readonly = Buffer(memory.storage, 0, memory.nbytes), memory.kind.enforces_readonly
            flat = tree.flatten([data, catalog, history.encoded])
            offer = offer_of(self.context, flat, readonly, ordered=False)
            old = memory.handle
            memory.handle = self.site.export(offer, snapshot_of=self.name)
            memory.exported, memory.exported_for = contents, version
            self.site.revoke(old)
        self._adopt(memory)
        if self.ended:
            self.site.revoke(memory.handle)
        self.check_open()
        memory.version = version
        self._control.write_header(memory.number, memory.handle, number, header)
        self._control.set_version(memory.number, version)
        self._counter.lifetime.track(stream)
        self.filled.write_on(stream, version)
        self._control.use_up(number)
        self._ring_bells()
        self._nbytes += memory.nbytes

    def release(self, deadline: Deadline) -> None:
        """Withdraw every snapshot, or none if a reader stays. Then see the memory back."""
        control, cell, snapshots = self._control, self.filled.cell, [*self.snapshots]
        deadline.poll(lambda: cell.value() >= cell.promised(), "this process's stream")
        offered = [control.version(number) for number in control.snapshots]

        def readers() -> list[Subscription]:
            return [member for number in control.snapshots for member in self._readers(number)]

        def step() -> bool | list[Blocker]:
            self.check_open()
            blockers = self._blockers()
            return not readers() or blockers

        next_number = control.next_number()
        try:
            control.use_up(-1)  # so that no version counts as gone, while it may yet come back
            for number in control.snapshots:
                control.set_version(number, 0)
            until(step, deadline, lambda: f"{titles(readers())} to finish reading")
        except BaseException:
            for number, version in enumerate(offered):
                control.set_version(number, version)
            raise
        finally:
            control.use_up(next_number - 1)
            self._ring_bells()
        leaving = Leaving([each for each in snapshots if not self._pinned(each)])
        uninterrupted(self._give_up_all)
        del snapshots
        leaving.wait(self.context, self.site.folder, self.subscribers, deadline)

    def subscribers(self) -> list[Subscription]:
        return [member for member in self.members if member.ready]

    def note_replacement(self) -> None:
        super().note_replacement()
        self.may_wait = False
        self.context.reaper.soon(partial(self.end, cleanly=True))

    def stats(self) -> Stats:
        version = self.filled.cell.promised()
        peers = [member.stats_at(version) for member in self.subscribers()]
        depth = max((peer.lag for peer in peers), default=0)
        sizes = [snapshot.nbytes for snapshot in self.snapshots if snapshot.storage is not None]
        kept = sum(block.memory.nbytes for block in still_alive(self._given_up))
        capacity = max(sizes, default=0) * len(self.snapshots)
        memory = sum(sizes) + kept, capacity + kept
        return Stats(version, self._nbytes, depth, peers, *memory, self.epoch)

    def who_keeps(self) -> str:
        """For an error about memory: the subscribers that keep old versions, or ""."""
        keepers = [f"{m.title} {kept}" for m in self.members if (kept := pages.kept_in(m.row))]
        return f"{'; '.join(keepers)}. {pages.ADVICE}" if keepers else ""

    def prepare_for_exit(self) -> None:
        if not self.ended:
            self._deliver_the_last(cleanly=True)

    def is_needed(self, waited: float) -> bool:
        return bool(self.subscribers())

    def _candidates(self, may_overtake: bool) -> list[SnapshotMemory]:
        """Snapshots to overwrite, best first. The newest whole version and the next are spared."""
        snapshots, version = self.snapshots, self._control.version
        if len(snapshots) <= 1:
            return snapshots
        filled = self.filled.cell.value()
        whole = self._control.newest(filled)[0]
        free = [s for s in snapshots if version(s.number) < max(whole, 1)]
        pending = sorted((version(s.number), s.number) for s in snapshots)
        pending = [pair for pair in pending if pair[0] > filled]
        # A trainer that has run this far ahead of its GPU replaces its own last version.
        overtaken = [snapshots[pending[-1][1]]] if may_overtake and len(pending) > 1 else []
        return sorted(free, key=lambda s: (self._pinned(s), s.storage is None)) + overtaken

    def _withdraw(self, snapshot: SnapshotMemory) -> bool:
        control, number = self._control, snapshot.number
        version = control.version(number)
        control.set_version(number, 0)
        filled = self.filled.cell.value()
        if len(self.snapshots) > 1 and control.newest(filled)[0] < version <= filled:
            control.set_version(number, version)  # it has become the newest just now
            return False
        return not self._readers(number)

    def _readers(self, snapshot: int) -> list[Subscription]:
        """The members still reading `snapshot`. A dead one counts until its process has exited."""
        word = pages.ticket_word(snapshot)
        return [m for m in self.members if m.row.load(word) > m.cell.value()]

    def _pinned(self, snapshot: SnapshotMemory) -> bool:
        """Only once it has been withdrawn, and has no readers, can no pin be added."""
        word, version = pages.pin_word(snapshot.number), snapshot.version
        return bool(version) and any(m.row.load(word) == version for m in self.members)

    def _blockers(self) -> list[Blocker]:
        """A release is a change, and may leave a ticket for the reader's stream to reach."""
        changed, filled = self._control.next_change(), self.filled.cell
        streams = [(m.cell, m.cell.value()) for m in self.members if m.present]
        streams.append((filled, filled.value()))
        busy = [(cell, at + 1, ext.STREAM_WORD) for cell, at in streams if cell.promised() > at]
        return [*busy, changed]

    def _restore(self) -> None:
        """Only a lone snapshot has a version to offer again."""
        if self._only:
            self._control.set_version(0, self._only)
            self._ring_bells()

    def _adopt(self, memory: SnapshotMemory) -> None:
        snapshots = self.snapshots
        if snapshots and (old := snapshots[memory.number]) is not memory:
            if old.storage is not None and old.storage.block is not None:
                note_weakly(self._given_up, old.storage.block)

            def replace() -> None:
                snapshots[memory.number] = memory
                self.site.revoke(old.handle)

            despite_ctrl_c(replace)

    def _give_up_all(self) -> None:
        for number in self._control.snapshots:
            self._control.write_header(number, "", 0, pages.Header(b"", b"", ()))
            self._adopt(SnapshotMemory(number, self.context))
        self._ring_bells()

    def _holding_up(self) -> set[Subscription]:
        return {m for s in self._candidates(may_overtake=False) for m in self._readers(s.number)}

    def _what_holds_up(self) -> str:
        if not (who := titles(sorted(self._holding_up(), key=lambda member: member.id))):
            return "a free snapshot: this process's stream has yet to copy the earlier versions"
        return f"a free snapshot: {who} must finish reading"

    def _new_member(self, id_: int, who: Hello, terms: Terms) -> Subscription:
        if self.ended:
            raise Refused("stale", "the publisher is closing")
        return Subscription(id_, who, self.context, pages.row_bytes(len(self._control.snapshots)))

    def _welcome(self, member: Subscription) -> pages.PublisherWelcome:
        return pages.PublisherWelcome(
            id=member.id,
            control=self._pages,
            filled=self.signal,
            row=member.row_buffer,
            done=Signal(member.counter),
            backend=self.context.backend,
            epoch=self.epoch,
            snapshots=len(self._control.snapshots),
        )

    def _remove(self, member: Subscription) -> None:
        super()._remove(member)
        self._control.note_change()

    def _ring_bells(self) -> None:
        for member in self.members:
            member.bell.ring()

    def _end(self, cleanly: bool) -> None:
        try:
            self.site.revoke(self.handle)
            self._control.note_change()
            if self.may_wait:
                self._deliver_the_last(cleanly)
        finally:
            cell = self.filled.cell
            self._control.store(0, cleanly and (cell.value() >= cell.promised() or self.replaced))
            self.filled.fail(ext.Cause.OWNER_CLOSED)
            self._ring_bells()
            snapshots, self.snapshots = self.snapshots, []
            for snapshot in snapshots:
                self.site.revoke(snapshot.handle)

    def _deliver_the_last(self, cleanly: bool) -> None:
        """An end that is a failure already waits only briefly, and raises nothing more."""
        if ends_by_an_exception():
            return
        cell, control = self.filled.cell, self._control
        try:
            which = self.name, self.last.number
            Delivery(*which, cell, control, self.snapshots, self.subscribers).wait(cleanly)
        except WaitTimeoutError:
            if cleanly:
                raise
