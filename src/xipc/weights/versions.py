"""A publisher's side of the shared pages: its subscribers, and which snapshot it may overwrite."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from xipc._native import ext
from xipc.backend.errors import ClosedError, WaitTimeoutError
from xipc.memory.buffer import Buffer, host_buffer
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import GRACE
from xipc.service.members import READY, TicketHolder, lags
from xipc.service.service import Service, Site
from xipc.sharing.exporting.manifest import offer_of
from xipc.sharing.exporting.registry import Refused
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello
from xipc.sharing.protocol.stats import Stats
from xipc.sync.counter import Counter
from xipc.sync.signal import Signal
from xipc.sync.timeline import Timeline
from xipc.weights import pages
from xipc.weights.snapshot import SnapshotMemory


class Subscription(TicketHolder):
    """A subscriber, as its publisher knows it."""

    role = "subscriber"

    def said_goodbye(self) -> bool:
        return not self.row.load(READY)


class Versions(Service[Subscription]):
    """One thread at a time may `take` and `commit`."""

    what = "publisher"
    signal: Signal

    def __init__(self, context: Context, site: Site, name: str, snapshots: int) -> None:
        super().__init__(context, site, name)
        self.snapshots = [SnapshotMemory(number, context) for number in range(snapshots)]
        self._pages = host_buffer(pages.control_bytes(snapshots))
        self._control = pages.Control(self._pages, snapshots)
        self._counter = Counter(Timeline.new(context))
        self.filled, self.signal = self._counter.timeline, Signal(self._counter)
        self._nbytes = 0
        self._only = 0
        """The version that `take` has withdrawn from a lone snapshot, for `put_back`."""

    def open_for(self, publisher: object) -> None:
        self.open(publisher, self.offer([self._pages, self.signal]))

    def check_open(self) -> None:
        fork.check(self._born)
        if self.ended:
            why = ": its name was exported again" if self.replaced else ""
            raise ClosedError(f"this Publisher is closed{why}")

    def take(
        self, may_overtake: bool, deadline: Deadline, before_waiting: Callable[[], object]
    ) -> SnapshotMemory:
        """Withdraw a snapshot that nobody is reading, and return it to be filled.

        Pass `may_overtake` if the copy is one launch that cannot fail half way. A trainer that is
        far ahead of its GPU then overwrites its own last unfinished version, and need not wait.
        """
        control, taken = self._control, list[SnapshotMemory]()
        for number in control.snapshots:  # Ctrl-C may have cut a commit short
            if control.version(number) > self.filled.cell.promised():
                control.set_version(number, 0)
        self._only = control.version(0) if len(self.snapshots) == 1 else 0

        def found() -> bool:
            self.check_open()
            taken.extend(
                itertools.islice(filter(self._withdraw, self._candidates(may_overtake)), 1)
            )
            return bool(taken)

        try:
            if not found():
                before_waiting()
                deadline.poll(found, self._what_holds_up)
        except BaseException:
            self.put_back()
            raise
        return taken[0]

    def put_back(self) -> None:
        """Undo `take`, if nothing was written. Only a lone snapshot has a version to restore."""
        if self._only:
            self._control.set_version(0, self._only)
            self._ring_bells()

    def commit(self, memory: SnapshotMemory, catalog: bytes, meta: bytes, stream: StreamRef) -> int:
        """The version is whole when `stream` has done the work that it has now."""
        assert memory.storage is not None and memory.storage.block is not None
        contents = memory.storage.block.id, memory.nbytes, catalog
        if contents != memory.exported:
            data, readonly = Buffer(memory.storage, 0, memory.nbytes), memory.kind.enforces_readonly
            offer = offer_of(self.context, tree.flatten([data, catalog]), readonly, ordered=False)
            old = memory.handle
            memory.handle = self.site.export(offer, snapshot_of=self.name)
            memory.exported = contents
            self.site.revoke(old)
        if self.ended:
            self.site.revoke(memory.handle)
        self.check_open()
        version = self.filled.cell.promised() + 1
        self._control.write_header(memory.number, memory.handle, meta)
        self._control.set_version(memory.number, version)
        self._counter.lifetime.track(stream)
        self.filled.write_on(stream, version)
        self._ring_bells()
        self._nbytes += memory.nbytes
        return version

    def subscribers(self) -> list[Subscription]:
        return [member for member in self.members if member.ready]

    def note_replacement(self) -> None:
        super().note_replacement()
        self.may_wait = False
        self.context.reaper.soon(partial(self.end, cleanly=True))

    def stats(self) -> Stats:
        version, seen = self.filled.cell.promised(), pages.seen_word(len(self._control.snapshots))
        depth, peers = lags(self.subscribers(), lambda m: max(0, version - m.row.load(seen)))
        sizes = [snapshot.nbytes for snapshot in self.snapshots if snapshot.storage is not None]
        capacity = max(sizes, default=0) * len(self.snapshots)
        return Stats(version, self._nbytes, depth, peers, sum(sizes), capacity)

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
        return sorted(free, key=lambda snapshot: snapshot.storage is None) + overtaken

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

    def _what_holds_up(self) -> str:
        candidates = self._candidates(may_overtake=False)
        readers = dict.fromkeys(m for s in candidates for m in self._readers(s.number))
        who = [member.title for member in readers]
        if not who:
            return "a free snapshot: this process's stream has yet to copy the earlier versions"
        return f"a free snapshot: {' and '.join(who)} must finish reading"

    def _new_member(self, id_: int, who: Hello) -> Subscription:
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
            snapshots=len(self._control.snapshots),
        )

    def _ring_bells(self) -> None:
        for member in self.members:
            member.bell.ring()

    def _end(self, cleanly: bool) -> None:
        """First let subscribers map the last version, so that they can take it later."""
        try:
            self.site.revoke(self.handle)
            with suppress(WaitTimeoutError):
                Deadline(GRACE if self.may_wait else 0).poll(self._all_have_the_last, "subscribers")
        finally:
            self._control.store(0, cleanly)
            self.filled.fail(ext.Cause.OWNER_CLOSED)
            self._ring_bells()
            snapshots, self.snapshots = self.snapshots, []
            for snapshot in snapshots:
                self.site.revoke(snapshot.handle)

    def _all_have_the_last(self) -> bool:
        cell, subscribers = self.filled.cell, self.subscribers()
        version, snapshot = self._control.newest(cell.promised())
        mapped = (member.row.load(pages.mapped_word(snapshot)) for member in subscribers)
        return not subscribers or (cell.value() >= version and min(mapped) >= version)
