"""A subscriber's side of one publisher's shared pages: mapping snapshots, and holding them."""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from xipc._native import ext
from xipc.backend.errors import (
    EndOfStreamError,
    InvalidHandleError,
    MismatchError,
    PeerLostError,
    StaleHandleError,
    WaitTimeoutError,
    XipcError,
)
from xipc.memory.buffer import Buffer
from xipc.memory.dtypes import DType
from xipc.memory.held import lendable
from xipc.memory.layout import Layout
from xipc.memory.storage import Storage
from xipc.memory.window import offset_of, storage_of
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.hints import Tree
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.runtime.reaper import IDLE
from xipc.service.joining import Joined
from xipc.service.members import READY
from xipc.service.words import HostWords
from xipc.sharing.importing.importer import import_tree
from xipc.sharing.protocol.handle import meant_as_handle
from xipc.sharing.protocol.messages import decode, malformed
from xipc.sync.counter import counter_of
from xipc.weights import absences, pages
from xipc.weights.absences import Absences


class Mapped(NamedTuple):
    """One export of a snapshot."""

    storage: Storage
    catalog: bytes
    names: list[str]
    layouts: list[Layout]
    offsets: list[int]
    narrowed: dict[int, DType]
    absences: Absences
    nbytes: int
    lendable: ext.Lendable | None
    """Set if the user may have it in place: it is read-only, and outlives its publisher."""


class Keeper:
    """A holding's `kept`. It goes when no array and no stream can reach the snapshot any more."""

    __slots__ = ("__weakref__",)


class Hold:
    """A reader's hold on a version. It exists before `claim` fills it, so Ctrl-C loses no claim."""

    link: "Link | None" = None
    stream: StreamRef | None = None
    """Set once work that reads the snapshot may have been enqueued there."""
    holding: ext.Holding | None = None
    """Set, with its `keeper`, once the user may have arrays of the snapshot."""
    keeper: Keeper | None = None
    snapshot: int
    version: int
    number: int
    epoch: int
    age: float
    mapped: Mapped


Wish: TypeAlias = Callable[["Link"], tuple[int, int]]
"""Chooses a whole version, and gives it with its snapshot. The version is 0 if none will do."""


class Link:
    def __init__(
        self, context: Context, folder: str, joined: Joined[pages.PublisherWelcome]
    ) -> None:
        welcome = joined.welcome
        if welcome.backend != context.backend:
            raise InvalidHandleError(
                f"the publisher uses the backend {welcome.backend!r}, and this Device "
                f"{context.backend!r}; open the same one"
            )
        self.id, self.bell, self.publisher = welcome.id, joined.bell, joined.connection.exporter
        self._context, self._folder, self._epoch = context, folder, welcome.epoch
        self._control = pages.Control(welcome.control, welcome.snapshots)
        self._row = HostWords(welcome.row, pages.row_bytes(welcome.snapshots))
        self._filled, self._done = counter_of(welcome.filled), counter_of(welcome.done)
        self.cell = self._filled.timeline.cell
        self._mapped: dict[int, tuple[bytes, Mapped | XipcError]] = {}
        """Each snapshot's handle, and its mapping or error. Only the follower's thread adds any."""
        self._lock = threading.RLock()
        self._holds: set[Hold] = set()
        self._pins: dict[object, tuple[int, int, int]] = {}
        """For each hold whose arrays have outlived it: its version, snapshot and bytes."""
        self._tickets = 0
        self._latest_stream: StreamRef | None = None
        self.applied = 0
        """The last version that `update` wrote."""
        self.seen = 0
        """The last version that `update` or `latest` gave."""
        self._excused = self._gone_at_first = max(0, self.cell.value() - 1)
        """The versions up to this one had gone when it joined, or it has been told of them."""
        self.waited_for = 0
        """The last version that was still unmapped after a call had waited for it."""
        self._row.store(READY, 1)
        context.faults.tell(self)

    def newest(self) -> tuple[int, int]:
        """The highest whole version, or 0, and its snapshot."""
        while True:
            found = self._control.newest(filled := self.cell.value())
            if self.cell.value() == filled:  # or the publisher may have reused one meanwhile
                return found

    def newest_from(self, least: int) -> tuple[int, int]:
        return newest if (newest := self.newest())[0] >= least else (0, 0)

    def numbered(self, number: int) -> tuple[int, int]:
        """A `Wish` for that one version. It raises if a live publisher can no longer give it."""
        control, next_number = self._control, self._control.next_number()
        for snapshot in control.snapshots:
            if (version := control.version(snapshot)) and self.number_of(version) == number:
                return (version, snapshot) if version <= self.cell.value() else (0, 0)
        if next_number > number and not self.cell.failure():
            raise StaleHandleError(
                f"version {number} has gone: it was overwritten, released or never published, and "
                f"the last of {self.publisher} is {next_number - 1}"
            )
        return 0, 0

    def number_of(self, version: int) -> int | None:
        """`None` if no snapshot has it any more."""
        control = self._control
        for snapshot in control.snapshots:
            if version and control.version(snapshot) == version:
                number = control.number(snapshot)
                return number if control.version(snapshot) == version else None
        return None

    def offers(self, wish: Wish) -> int:
        """The version wished for; or 0 if there is none, or it has gone with its publisher."""
        version, snapshot = wish(self)
        gone = self.cell.failure() and not isinstance(self.mapping_of(snapshot), Mapped)
        return 0 if gone else version

    def mapping_of(self, snapshot: int) -> Mapped | XipcError | None:
        handle, mapped = self._mapped.get(snapshot, (b"", None))
        return mapped if handle == self._control.handle(snapshot) else None

    def claim(self, hold: Hold, wish: Wish) -> bool:
        """Hold the version wished for, if there is one and it is mapped."""
        with self._lock:
            while (chosen := wish(self))[0]:
                hold.version, hold.snapshot = chosen
                hold.link = self
                self._holds.add(hold)
                self._row.store(pages.ticket_word(hold.snapshot), ext.HELD)
                if self._control.version(hold.snapshot) != hold.version:
                    self.release(hold)
                    continue
                hold.number, hold.epoch = self._control.number(hold.snapshot), self._epoch
                hold.age = self._control.age(hold.snapshot)
                if isinstance(mapped := self.mapping_of(hold.snapshot), Mapped):
                    hold.mapped = mapped
                    return True
                self.release(hold)
                if mapped is None:
                    break
                self._mapped.pop(hold.snapshot, None)
                self.bell.ring()  # for the follower to try again
                raise type(mapped)(f"cannot map version {hold.number}: {mapped}{self._keeping()}")
        return False

    def note_seen(self, hold: Hold) -> None:
        row, before = self._row, max(self.seen, self._gone_at_first)
        self.seen = max(self.seen, hold.version)
        row.store(pages.SEEN, self.seen)
        if hold.version > before:
            row.store(pages.GOT, row.load(pages.GOT) + 1)
            row.store(pages.DROPPED, row.load(pages.DROPPED) + hold.version - before - 1)
            row.store(pages.AGE, int(1e6 * hold.age))

    def plain_values(self, hold: Hold) -> tuple[Tree, dict[str, Tree]]:
        return self._control.plain_values(hold.snapshot)

    def unapplied(self) -> list[str]:
        """The names in the versions since `applied`. Call it before `leave`."""
        version, snapshot = self.newest()
        if version > self.applied and isinstance(last := self.mapping_of(snapshot), Mapped):
            return [*last.names, *last.absences.after(self.applied)]
        return []

    def check_nothing_was_skipped(self, hold: Hold) -> None:
        """For `latest`, which cannot know which arrays are wanted, and so says it only once."""
        if lost := hold.mapped.absences.lost_after(max(self.seen, self._excused), None):
            self._excused = hold.version
            raise MismatchError(f"{lost}. {absences.ADVICE}. The next call gives the newest.")

    def release(self, hold: Hold) -> None:
        """Let the publisher have the snapshot, once the hold's stream has done its work."""
        with self._lock:
            if hold not in self._holds:
                return
            if (holding := hold.holding) is not None and holding.tokens:
                self._pin(hold)
            elif holding is not None and holding.memory.storage.lifetime.usable:
                holding.rejoin()
                holding.settle()
            hold.holding = hold.keeper = holding = None
            if hold.stream is not None and not self._done.timeline.cell.failure():
                self._raise_ticket(hold.stream)
            if not any(other.snapshot == hold.snapshot for other in self._holds - {hold}):
                self._row.store(pages.ticket_word(hold.snapshot), self._tickets)
            self._control.note_change()
            self._holds.discard(hold)

    def map_what_is_new(self) -> bool:
        """Import the snapshots whose handles are new. Returns whether any must be tried again."""
        again, control = False, self._control
        for snapshot in control.snapshots:
            version, handle = control.version(snapshot), control.handle(snapshot)
            if not (version or handle):  # it was released, or has never been used
                self._mapped.pop(snapshot, None)
                self._row.store(pages.mapped_word(snapshot), 0)
            if not version or control.version(snapshot) != version:
                continue
            if self._mapped.get(snapshot, (b"",))[0] != handle:
                try:
                    self._mapped[snapshot] = handle, self._import(handle.decode(errors="replace"))
                except (StaleHandleError, WaitTimeoutError):  # replaced, gone or stopped
                    again = True
                    continue
                except XipcError as error:
                    self._mapped[snapshot] = handle, type(error)(str(error))
            self._row.store(pages.mapped_word(snapshot), version)
        return again

    def keep_only_the_last(self) -> None:
        """Unmap a dead publisher's snapshots, since its successor may need the memory.

        The newest stays, if it has not been applied and its memory outlives the publisher.
        """
        version, snapshot = self.newest()
        handle, last = self._mapped.get(snapshot, (b"", None))
        block = last.storage.block if isinstance(last, Mapped) else None
        lasts = block is not None and block.kind.outlives_exporter and version > self.applied
        self._mapped = {snapshot: (handle, last)} if lasts and last else {}

    def leave(self) -> None:
        self._row.store(READY, 0)
        self._control.note_change()
        self._mapped = {}

    def note_fault(self, fault: str) -> None:
        """Its streams will reach no ticket, and read no more."""
        for snapshot in self._control.snapshots:
            self._row.store(pages.ticket_word(snapshot), 0)
        self._control.note_change()

    def ending(self) -> XipcError:
        following = "This subscriber will follow the next publisher of that name."
        version, snapshot = self.newest()
        last = self.number_of(version)
        if self._control.load(0) != 1:
            what = "went without closing" + ("" if last is None else f", after version {last}")
        elif version > self.seen and not isinstance(self.mapping_of(snapshot), Mapped):
            what = f"closed before this subscriber could take its last version, {last}"
        else:
            return EndOfStreamError(f"the publisher has closed. {following}")
        return PeerLostError(
            f"the publisher {what}. The weights here are as they were. {following}"
        )

    def awaited(self, wish: Wish) -> str:
        """What a wait for that version is held up by."""
        if version := self.offers(wish):
            return f"{self.publisher} to let this process map version {self.number_of(version)}"
        if (promised := self.cell.promised()) > self.cell.value():
            return f"the stream of {self.publisher} to finish version {self.number_of(promised)}"
        return f"a version from {self.publisher}"

    def _pin(self, hold: Hold) -> None:
        """Its undoing is arranged first, so that Ctrl-C can leave no pin behind."""
        block, pin = hold.mapped.storage.block, object()
        unpin = partial(self._unpin, pin, hold.snapshot)
        self._context.reaper.retirer.when_dropped(hold.keeper, {}, unpin)
        self._pins[pin] = hold.version, hold.snapshot, block.memory.nbytes if block else 0
        self._show_pins(hold.snapshot)

    def _unpin(self, pin: object, snapshot: int) -> None:
        with self._lock:
            self._pins.pop(pin, None)
            self._show_pins(snapshot)

    def _show_pins(self, snapshot: int) -> None:
        """Of a snapshot's pins, only the newest can be of the memory that it has now."""
        pins = set(self._pins.values())
        newest = max((version for version, of, _ in pins if of == snapshot), default=0)
        self._row.store(pages.pin_word(snapshot), newest)
        self._row.store(pages.KEPT_VERSIONS, len(pins))
        self._row.store(pages.KEPT_BYTES, sum(nbytes for _, _, nbytes in pins))

    def _keeping(self) -> str:
        kept = pages.kept_in(self._row)
        return f". This subscriber {kept}. {pages.ADVICE}" if kept else ""

    def _raise_ticket(self, stream: StreamRef) -> None:
        done, latest = self._done.timeline, self._latest_stream
        if latest is not None and latest.key != stream.key and done.writes_pending():
            if stream.inline:  # the CPU is done with it, and need not wait for that stream
                stream = latest
            else:
                StreamMarker(latest).wait_on(stream, FOREVER)
        self._latest_stream = stream
        self._done.lifetime.track(stream)
        done.write_on(stream, self._tickets + 1)
        self._tickets += 1

    def _import(self, handle: str) -> Mapped:
        if not meant_as_handle(handle):
            raise malformed("a snapshot with no handle")
        context = self._context
        index, deadline = context.info.index, Deadline(IDLE)
        match import_tree(
            context, self._folder, handle, deadline, device=index, only_to_read=True
        ).root:
            case [Buffer() as data, bytes(catalog), bytes(absent)] if not offset_of(data):
                storage, nbytes = storage_of(data), data.nbytes
            case _:
                raise malformed("a snapshot that is no buffer and catalog")
        if storage.context is not context:
            raise malformed("a snapshot in another backend's memory")
        storage.readonly = True
        names, layouts, offsets, narrowed = pages.decode_catalog(catalog, nbytes)
        used = max((at + each.nbytes for at, each in zip(offsets, layouts, strict=True)), default=0)
        kind = storage.block.kind if storage.block else None
        safe = kind is not None and kind.enforces_readonly and kind.outlives_exporter
        memory = lendable(storage, used) if safe else None
        gone = decode(absences.DECODER, absent)
        return Mapped(storage, catalog, names, layouts, offsets, narrowed, gone, used, memory)
