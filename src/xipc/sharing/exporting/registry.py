"""The exporter's books: which exports there are, and who holds a lease on them.

A lease that was granted over a socket is written down here. One that an importer took for itself
is only a count in the export table, and `_settle` reads both. The usual export of tensors is
at first only a bare record in the table, and `_book` enters it here when someone asks.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from xipc._native import ext
from xipc.backend.errors import NameInUseError, XipcError
from xipc.runtime.block import Block
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.waking import Bell
from xipc.sharing.exporting.expiry import Expiry
from xipc.sharing.exporting.forgotten import Forgotten, Unused
from xipc.sharing.exporting.lineage import Lineage
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.past_names import PastNames
from xipc.sharing.exporting.table import ExportTable
from xipc.sharing.protocol import names, waiters
from xipc.sharing.protocol.messages import Hello, Terms, What
from xipc.sharing.protocol.stats import Stats
from xipc.sharing.protocol.table import NO_ENTRY


class Admission(NamedTuple):
    """What a new member gets: its own offer, any bell, and a call for when it leaves."""

    offer: Offer
    bell: Bell | None
    on_leave: Callable[[], None]
    fds: Sequence[int] = ()
    """What a queue gives in place of a bell."""


class Door(Protocol):
    """For an export that is joined, not imported: each process gets an offer of its own."""

    what: ClassVar[What]

    def admit(self, who: Hello, terms: Terms) -> Admission: ...
    def note_replacement(self) -> None: ...
    def stats(self) -> Stats | None: ...
    def later_blocks(self) -> list[Block]:
        """Memory of its own that is in no export's offer."""


_OPENED_WITH = {
    "export": "import_",
    "channel": "receiver",
    "publisher": "subscriber",
    "queue": "queue",
    "arena": "queue",
}


class Refused(Exception):
    """What to tell an importer: a code of `messages.Refusal`, and a message."""


@dataclass(eq=False, repr=False, slots=True)
class Export:
    offer: Offer | None
    owner: object
    name: str | None
    once: bool
    expires: float | None
    door: Door | None
    secret: bytes = b""
    table: ExportTable | None = None
    """The table in which the export has an entry, or `None` if it has none."""
    revoked: bool = False
    leases: dict[bytes, Hello] = field(default_factory=dict)
    what: What = "export"
    snapshot_of: str | None = None
    """The name of the publisher whose snapshot this is."""
    claimant: bytes | None = None
    """The lease whose import of a `once` export is under way."""
    socket_imports: int = 0
    lineage: Lineage | None = None
    """Set once any process stands by for it."""
    heir_to: str | None = None
    """The name for which this process stands by, or which it has taken over."""

    def imports(self) -> int:
        """How many have succeeded. For one that has ended, only those over the socket count."""
        return self.socket_imports + (self.table.pages.imports(self.secret) if self.table else 0)


class Column(NamedTuple):
    """An importer's place in an export table."""

    table: ExportTable
    number: int
    epoch: int


class Registry:
    def __init__(self, folder: str, socket: str) -> None:
        self._folder, self._socket = folder, socket
        # Re-entrant, as a user's finaliser may call back in from the garbage collector.
        self.lock = threading.RLock()
        self._released = threading.Condition(self.lock)
        self._waiters = 0
        self._claiming = threading.RLock()
        self._by_secret: dict[bytes, Export] = {}
        self._by_name: dict[str, tuple[Export, names.Lock]] = {}
        self._by_lease: dict[bytes, Export] = {}
        self.past_names = PastNames()
        self._expiry = Expiry(self.revoke_by_secret)
        self.forgotten = Forgotten(self._unused, self.revoke_by_secret)
        self.table: ExportTable | None = None

    def add(self, export: Export, secrets: list[bytes]) -> None:
        """Register `export` and set its secret. It replaces any of this process's with its name.

        The secret is in `secrets` as soon as there is something to revoke.
        """
        name = export.name
        if name is None:
            with self.lock:
                self._enter(export, secrets)
            return
        with self._claiming:  # a claim may wait, so not under the lock that serving needs
            if held := self._by_name.get(name):
                held[1].renew()
            with self.lock:
                self._collect()
                if held := self._by_name.get(name):
                    self._by_name[name] = export, held[1]
                    try:
                        self._enter(export, secrets)
                    except BaseException:
                        self._by_name[name] = held
                        raise
                    if held[0].door is not None:
                        held[0].door.note_replacement()
                    self.withdraw(held[0])
                    return
            claim = names.Lock(self._folder, name, self._socket)
            with self.lock:
                try:
                    self._enter(export, secrets)
                except BaseException:
                    claim.release()
                    raise
                self._by_name[name] = export, claim
        if export.door is None:  # a service calls them itself
            waiters.call(self._folder, name)

    def inherit(self, export: Export, name: str) -> bool:
        """Give a standby's export the name, if that is free and the export has not ended."""
        assert export.lineage is not None
        with self._claiming:
            if name in self._by_name:
                return False
            try:
                claim = names.Lock(self._folder, name, self._socket, patience=0)
            except NameInUseError:
                return False
            with self.lock:
                if export.revoked or export.lineage.is_withdrawn():
                    claim.release()
                    return False
                export.name, self._by_name[name] = name, (export, claim)
        waiters.call(self._folder, name)
        return True

    def has_its_names(self) -> bool:
        return all(claim.intact for _, claim in list(self._by_name.values()))

    def renew_names(self) -> XipcError | None:
        """Recreate the name files that were removed. Returns the error if one cannot be."""
        failure = None
        for _, claim in list(self._by_name.values()):
            try:
                claim.renew(patience=0)
            except XipcError as error:
                failure = error
        return failure

    def named(self, name: str) -> list[Export]:
        """The export under a name, its standbys, and those revoked or replaced but still held."""
        return [e for e in list(self._by_secret.values()) if name in (e.name, e.heir_to)]

    def find(self, secret: bytes | None, name: str | None = None) -> Export | None:
        if secret is not None:
            self._book()
            return self._by_secret.get(secret)
        held = self._by_name.get(name or "")
        return held[0] if held else None

    def leased(self, lease: bytes) -> Export | None:
        if (export := self._by_lease.get(lease)) or (table := self.table) is None:
            return export
        secret = table.pages.leased(lease)
        return self.find(secret) if secret else None

    def owned_by(self, owner: object) -> list[Export]:
        self._book()
        return [export for export in list(self._by_secret.values()) if export.owner is owner]

    def open_ones(self, owner: object) -> list[Export]:
        """The exports of `owner` that are not revoked, nor used up by their one import."""
        with self.lock:
            exports = [export for export in self.owned_by(owner) if not export.revoked]
            for export in exports:
                self._settle(export)
            return [export for export in exports if not export.revoked]

    def __bool__(self) -> bool:
        self._book()
        return bool(self._by_secret)

    def snapshot(self) -> list[tuple[Export, Offer, list[Hello]]]:
        with self.lock:
            self._book()
            self._collect()
            exports = list(self._by_secret.values())
            return [(e, e.offer, self._holders(e)) for e in exports if e.offer is not None]

    def revoke(self, export: Export) -> None:
        with self.lock:
            if export.table is not None:
                export.table.pages.close(export.secret)
            self._mark_revoked(export)
            self._settle(export)

    def withdraw(self, export: Export) -> None:
        """Revoke it, and let no standby offer it again."""
        with self.lock:
            if export.lineage is not None and not export.revoked:
                export.lineage.withdrawal.ring()
            self.revoke(export)

    def revoke_by_secret(self, secret: bytes) -> None:
        """It may also be that of an export whose entering was interrupted."""
        with self.lock:
            if export := self.find(secret):
                self.revoke(export)
            elif self.table is not None and not secret.startswith(NO_ENTRY):
                self.table.pages.set_record(secret, None)

    def release_name(self, export: Export) -> None:
        """Give up the export's name. Its handle goes on working."""
        with self.lock:
            if export.name is not None and self.find(None, export.name) is export:
                self.past_names.add(export.name)
                self._by_name.pop(export.name)[1].release()

    def lease(
        self, lease: bytes, holder: Hello, secret: bytes | None, name: str | None, what: What
    ) -> Export:
        with self.lock:
            if export := self.find(secret, name):
                self._settle(export)
            expired = export and export.expires is not None and time.monotonic() >= export.expires
            if export is None or export.revoked or expired:
                raise Refused("stale", "it was revoked, has expired, or was for one import only")
            if what != export.what:
                known = f"not a {what}" if export.door is None else f"a {export.what}"
                raise Refused("invalid", f"that name is {known}; use {_OPENED_WITH[export.what]}")
            self._check_unused(lease)
            if export.once:
                table = export.table
                if export.claimant is not None or (
                    table and not table.pages.reserve(export.secret)
                ):
                    raise Refused("busy", "another import of this once=True export is under way")
                export.claimant = lease
            export.socket_imports += export.door is not None  # a member commits nothing
            self._by_lease[lease], export.leases[lease] = export, holder
            return export

    def sublease(self, lease: bytes, holder: Hello, parent: bytes) -> Export:
        with self.lock:
            export = self.leased(parent)
            if export is None:
                raise Refused("stale", "the process that passed it on has let go of it")
            self._check_unused(lease)
            self._by_lease[lease], export.leases[lease] = export, holder
            return export

    def commit(self, lease: bytes) -> None:
        with self.lock:
            if (export := self._by_lease.get(lease)) is None:
                return
            export.socket_imports += 1
            if export.claimant == lease:
                self.revoke(export)

    def release(self, lease: bytes) -> None:
        with self.lock:
            export = self._by_lease.pop(lease)
            del export.leases[lease]
            if export.claimant == lease:
                export.claimant = None
                if export.table is not None:
                    export.table.pages.reopen(export.secret)
            self._settle(export)

    def wait_released(self, export: Export, deadline: Deadline) -> None:
        with self.lock:
            while awaited := self._unreleased(export):
                if not deadline.left():
                    raise deadline.error(awaited)
                try:
                    self._waiters += 1
                    self._released.wait(deadline.left(0.25))
                finally:
                    self._waiters -= 1
            self._settle(export)

    def awaited_work(self) -> bool:
        """Whether an import is waiting for one of this process's streams."""
        return any(
            holders and not all(fence.done() for fence, _ in offer.fences)
            for _, offer, holders in self.snapshot()
        )

    def open_column(self, importer: Hello) -> Column | None:
        with self.lock:
            table = self.table
            given = table.admit(importer) if table else None
            return Column(table, *given) if table and given else None

    def close_column(self, column: Column) -> None:
        with self.lock:
            column.table.dismiss(column.number)
            self._collect()

    def drop_table(self) -> None:
        """The next export makes a new one."""
        with self.lock:
            if self.table is not None and self.table.pages.stop():
                self.table = None

    def _enter(self, export: Export, secrets: list[bytes]) -> None:
        assert export.offer is not None
        grant = None if export.door else export.offer.table_grant()
        if grant is not None:
            table = self.table or uninterrupted(self._new_table)
            self._collect()
            name = 0 if export.name is None else names.digest(export.name)
            if secret := table.pages.enter(
                export, grant, export.once, name, export.expires or 0, secrets
            ):
                export.secret, export.table = secret, table
        if not export.secret:
            export.secret = NO_ENTRY + os.urandom(ext.SECRET_BYTES - len(NO_ENTRY))
            secrets.append(export.secret)
        self._by_secret[export.secret] = export
        if export.expires is not None:
            self._expiry.add(export.secret, export.expires)

    def _new_table(self) -> ExportTable:
        self.table = ExportTable(self._collect)
        return self.table

    def _unused(self, secret: bytes) -> Unused | None:
        with self.lock:
            export = self.find(secret)
            if export is None or (offer := export.offer) is None:
                self.forgotten.drop(secret)
                return None
            if self._unreleased(export) or offer.sources.reached():
                return None
            nbytes = sum(offered.region.nbytes for offered in offer.regions.values())
            return Unused(export.imports(), nbytes)

    def _book(self) -> None:
        with self.lock:
            table = self.table
            for secret, record in table.pages.bare_records() if table else ():
                owner, once, grant, allocations, keepers, fences = record
                offer = Offer.of_record(grant, allocations, keepers, fences)
                export = Export(offer, owner, None, once, None, None, secret, table)
                self._by_secret[secret] = export
                if not (table and table.pages.set_record(secret, export)):  # it has just ended
                    del self._by_secret[secret]

    def _collect(self) -> None:
        """Take note of what importers have done in the table."""
        with self.lock:
            for export in self.table.pages.changes() if self.table else ():
                self._settle(export)

    def _check_unused(self, lease: bytes) -> None:
        if lease in self._by_lease:
            raise Refused("invalid", "the lease's id is in use")

    def _holders(self, export: Export) -> list[Hello]:
        holders, table = list(export.leases.values()), export.table
        for column, importer in list(table.importers.items()) if table else ():
            assert table is not None
            holders += [importer] * table.pages.leases(export.secret, column)
        return holders

    def _mark_revoked(self, export: Export) -> None:
        export.revoked = True
        self._expiry.cancel(export.secret)
        self.release_name(export)
        if export.lineage is not None:
            export.lineage.leave()

    def _count(self, export: Export) -> int:
        """Count the export's leases. An entry that its `once` import closed marks it revoked."""
        if export.table is None:
            return len(export.leases)
        pages = export.table.pages
        closed, shared = pages.look(export.secret)
        if closed and not export.revoked:
            self._mark_revoked(export)
        elif export.revoked and not closed:  # just now, by a finaliser, or the entry is damaged
            pages.close(export.secret)
            shared = pages.look(export.secret)[1]
        return shared + len(export.leases)

    def _unreleased(self, export: Export) -> str | None:
        """What must still happen before the exporter may overwrite the memory."""
        imported = export.imports()  # read first: an import is counted while it has its lease
        if count := self._count(export):
            return f"{count} import(s) to end"
        if export.revoked or (imported and not export.once):
            return None
        return "its first import. If none is to come, revoke the export."

    def _settle(self, export: Export) -> None:
        if self._count(export):
            return
        if export.revoked:
            if (table := export.table) is not None:
                export.table = None
                table.pages.set_record(export.secret, None)
            self._by_secret.pop(export.secret, None)
            self.forgotten.drop(export.secret)
            export.offer = export.door = export.lineage = None
        if self._waiters:
            self._released.notify_all()
