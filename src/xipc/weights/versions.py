"""A publisher's side of the shared pages: its subscribers, and which snapshot it may overwrite."""

import itertools
import threading
from collections.abc import Callable
from functools import partial

from xipc.backend.errors import ClosedError, XipcError
from xipc.channel import ring as r
from xipc.channel.sender_ring import Member
from xipc.memory.buffer import Buffer, host_buffer
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import GRACE, IDLE, Job
from xipc.runtime.retirer import log
from xipc.sharing.exporting import server
from xipc.sharing.exporting.manifest import Offer, offer_of
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello
from xipc.sharing.protocol.stats import PeerStats, Stats
from xipc.sync.counter import Counter
from xipc.sync.signal import Signal
from xipc.sync.timeline import Cause, Timeline
from xipc.weights import pages
from xipc.weights.snapshot import SnapshotMemory


class Versions:
    """One thread at a time may `take` and `commit`."""

    def __init__(self, context: Context, snapshots: int, folder: str, owner: object) -> None:
        self.context, self._folder, self._owner = context, folder, owner
        self.snapshots = [SnapshotMemory(number, context) for number in range(snapshots)]
        self._pages = host_buffer(r.control_bytes(snapshots))
        self._control = pages.Control(self._pages, snapshots)
        self._counter = Counter(Timeline.new(context))
        self.filled, self._signal = self._counter.timeline, Signal(self._counter)
        self.members: tuple[Member, ...] = ()
        self._name, self._nbytes = "", 0
        self._joining, self._numbers = threading.RLock(), itertools.count(1)
        self._handle, self._born = "", fork.generation
        self._only = 0
        self.why_closed: str | None = None
        self._siblings: set[Versions] = set()

    def open(self, name: str, siblings: "set[Versions]") -> None:
        """Export the publisher under `name`. It is listed in `siblings` until it ends."""
        self._name = name
        self._handle = server.server_in(self._folder).export(
            self._owner,
            self._offer(),
            name,
            admit=self._admit,
            on_replaced=self._note_replacement,
            what="publisher",
            stats=self.stats,
        )
        self._siblings = siblings
        siblings.add(self)

    def check_open(self) -> None:
        fork.check(self._born)
        if self.why_closed is not None:
            raise ClosedError(f"this Publisher is closed{self.why_closed}")

    def take(
        self, certain: bool, deadline: Deadline, before_waiting: Callable[[], object]
    ) -> SnapshotMemory:
        """Withdraw a snapshot that nobody is reading, and return it to be filled.

        `certain` says that filling it will not fail, so it may replace a version still in the
        making.
        """
        control, taken = self._control, list[SnapshotMemory]()
        for number in control.snapshots:  # Ctrl-C may have cut a commit short
            if control.version(number) > self.filled.cell.promised():
                control.set_version(number, 0)
        self._only = control.version(0) if len(self.snapshots) == 1 else 0

        def found() -> bool:
            self.check_open()
            taken.extend(itertools.islice(filter(self._withdraw, self._candidates(certain)), 1))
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
            memory.handle = server.server_in(self._folder).export(
                self._owner, offer, None, snapshot_of=self._name
            )
            memory.exported = contents
            self._revoke(old)
        if self.why_closed is not None:
            self._revoke(memory.handle)
        self.check_open()
        version = self.filled.cell.promised() + 1
        self._control.write_header(memory.number, memory.handle, meta)
        self._control.set_version(memory.number, version)
        self._counter.lifetime.track(stream)
        self.filled.write_on(stream, version)
        self._ring_bells()
        self._nbytes += memory.nbytes
        return version

    def end(self, cleanly: bool) -> None:
        if self._born == fork.generation:
            ending = self._ending(cleanly, "")
            Deadline(None).poll(lambda: next(ending, True), "subscribers")

    def end_once_unheard(self) -> Job:
        """End the publisher once it has no subscribers.

        Any sooner, and they would take a Publisher that an error dropped for a finished job.
        """
        while self.why_closed is None and self.subscribers():
            yield IDLE / 4
        yield from self._ending(True, "")

    def subscribers(self) -> list[Member]:
        return [member for member in self.members if member.present and member.row.load(r.READY)]

    def stats(self) -> Stats:
        version, seen = self.filled.cell.promised(), pages.seen_word(len(self._control.snapshots))
        peers = [
            PeerStats(m.number, m.who.pid, m.who.program, max(0, version - m.row.load(seen)))
            for m in self.subscribers()
        ]
        sizes = [snapshot.nbytes for snapshot in self.snapshots if snapshot.storage is not None]
        depth, most = max((peer.lag for peer in peers), default=0), max(sizes, default=0)
        return Stats(version, self._nbytes, depth, peers, sum(sizes), most * len(self.snapshots))

    def _candidates(self, certain: bool) -> list[SnapshotMemory]:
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
        overtaken = [snapshots[pending[-1][1]]] if certain and len(pending) > 1 else []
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

    def _readers(self, snapshot: int) -> list[Member]:
        """The members still reading `snapshot`. A dead one counts until its process has exited."""
        word = pages.ticket_word(snapshot)
        return [m for m in self.members if m.row.load(word) > m.done.cell.value()]

    def _what_holds_up(self) -> str:
        candidates = self._candidates(certain=False)
        readers = dict.fromkeys(m for s in candidates for m in self._readers(s.number))
        who = [f"subscriber {member.number} ({member})" for member in readers]
        if not who:
            return "a free snapshot: this process's stream has yet to copy the earlier versions"
        return f"a free snapshot: {' and '.join(who)} must finish reading"

    def _offer(self, **personal: object) -> Offer:
        root = {
            "backend": self.context.backend,
            "snapshots": len(self._control.snapshots),
            "control": self._pages,
            "filled": self._signal,
            **personal,
        }
        return offer_of(self.context, tree.flatten(root), watched=self._signal, ordered=False)

    def _admit(self, who: Hello) -> Admission:
        """Runs on the thread that serves the new subscriber."""
        if self.why_closed is not None:
            raise Refused("stale", "the publisher is closing")
        try:
            self.context.driver.enter_background()
            member = Member(next(self._numbers), who, self.context, len(self._control.snapshots))
            offer = self._offer(id=member.number, row=member.buffer, done=Signal(member.counter))
        except XipcError as error:
            raise Refused("limit", str(error)) from None
        with self._joining:
            self.members = (*self.members, member)
        log.info("publisher %r: subscriber %d (%s) has joined", self._name, member.number, member)
        return Admission(offer, member.bell, partial(self._forget, member))

    def _forget(self, member: Member) -> None:
        with self._joining:
            self.members = tuple(other for other in self.members if other is not member)
        how = "died" if member.row.load(r.READY) else "left"
        log.info("publisher %r: subscriber %d (%s) has %s", self._name, member.number, member, how)

    def _ring_bells(self) -> None:
        for member in self.members:
            member.bell.ring()

    def _note_replacement(self) -> None:
        self.context.reaper.start(
            self._ending(True, ": its name was exported again", patient=False)
        )

    def _ending(self, cleanly: bool, why: str, patient: bool = True) -> Job:
        """Close. If `patient`, first let subscribers map the last version, to take it later."""
        if self.why_closed is not None:
            return
        self.why_closed, deadline = why, Deadline(GRACE if patient else 0)
        try:
            self._revoke(self._handle)
            while deadline.left() and not self._all_have_the_last():
                yield None
        finally:
            self._control.store(0, cleanly)
            self.filled.fail(Cause.OWNER_CLOSED)
            self._ring_bells()
            snapshots, self.snapshots = self.snapshots, []
            for snapshot in snapshots:
                self._revoke(snapshot.handle)
            self._siblings.discard(self)

    def _all_have_the_last(self) -> bool:
        cell, subscribers = self.filled.cell, self.subscribers()
        version, snapshot = self._control.newest(cell.promised())
        mapped = (member.row.load(pages.mapped_word(snapshot)) for member in subscribers)
        return not subscribers or (cell.value() >= version and min(mapped) >= version)

    def _revoke(self, handle: str) -> None:
        if handle:
            server.revoke(self._folder, handle)
