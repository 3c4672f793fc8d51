"""The exporter's books: which exports there are, and who holds a lease on them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from xipc.runtime.deadline import Deadline
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.protocol.messages import Hello
from xipc.sharing.protocol.names import Claim

Admit: TypeAlias = Callable[[], tuple[Offer, Callable[[], None]]]
"""A channel's: gives a new receiver its own offer, and what to call when its lease ends."""


class Refused(Exception):
    """What to tell an importer: a code of `wire.Refusal`, and a message."""


@dataclass(eq=False, repr=False, slots=True)
class Export:
    secret: bytes
    offer: Offer | None
    owner: object
    name: str | None
    once: bool
    expires: float | None
    admit: Admit | None
    revoked: bool = False
    leases: dict[bytes, Hello] = field(default_factory=dict)
    claimant: bytes | None = None
    """The lease whose import of a `once` export is under way."""


class Registry:
    def __init__(self, folder: str, socket: str) -> None:
        self._folder, self._socket = folder, socket
        # Re-entrant, as a user's finaliser may call back in from the garbage collector.
        self.changed = threading.Condition(threading.RLock())
        self._claiming = threading.RLock()
        self._by_secret: dict[bytes, Export] = {}
        self._by_name: dict[str, tuple[Export, Claim]] = {}
        self._by_lease: dict[bytes, Export] = {}

    def add(self, export: Export) -> None:
        name = export.name
        if name is None:
            self._by_secret[export.secret] = export
            return
        with self._claiming:  # a claim may wait, so not under the lock that serving needs
            with self.changed:
                if held := self._by_name.get(name):
                    self._by_secret[export.secret], self._by_name[name] = export, (export, held[1])
                    self.revoke(held[0])
                    return
            claim = Claim(self._folder, name, self._socket)
            with self.changed:
                self._by_secret[export.secret], self._by_name[name] = export, (export, claim)

    def named(self, name: str) -> list[Export]:
        """The export under a name, and those revoked or replaced that are still held."""
        return [export for export in list(self._by_secret.values()) if export.name == name]

    def find(self, secret: bytes | None, name: str | None = None) -> Export | None:
        if secret is not None:
            return self._by_secret.get(secret)
        held = self._by_name.get(name or "")
        return held[0] if held else None

    def leased(self, lease: bytes) -> Export | None:
        return self._by_lease.get(lease)

    def owned_by(self, owner: object) -> list[Export]:
        return [export for export in list(self._by_secret.values()) if export.owner is owner]

    def __bool__(self) -> bool:
        return bool(self._by_secret)

    def snapshot(self) -> list[tuple[Export, Offer, list[Hello]]]:
        with self.changed:
            exports = list(self._by_secret.values())
            return [(e, e.offer, list(e.leases.values())) for e in exports if e.offer is not None]

    def revoke(self, export: Export) -> None:
        with self.changed:
            export.revoked = True
            if export.name is not None and self.find(None, export.name) is export:
                self._by_name.pop(export.name)[1].release()
            self._settle(export)

    def expire(self, secret: bytes) -> None:
        if export := self.find(secret):
            self.revoke(export)

    def lease(
        self, lease: bytes, holder: Hello, secret: bytes | None, name: str | None, as_receiver: bool
    ) -> Export:
        with self.changed:
            export = self.find(secret, name)
            expired = export and export.expires is not None and time.monotonic() >= export.expires
            if export is None or export.revoked or expired:
                raise Refused("stale", "it was revoked, has expired, or was for one import only")
            if as_receiver != (export.admit is not None):
                use = "not a channel; use import_" if as_receiver else "a channel; use receiver"
                raise Refused("invalid", f"that name is {use}")
            if export.claimant is not None:
                raise Refused("busy", "another import of this once=True export is under way")
            self._add_lease(lease, holder, export)
            if export.once:
                export.claimant = lease
            return export

    def sublease(self, lease: bytes, holder: Hello, parent: bytes) -> Export:
        with self.changed:
            export = self.leased(parent)
            if export is None:
                raise Refused("stale", "the process that passed it on has let go of it")
            self._add_lease(lease, holder, export)
            return export

    def commit(self, lease: bytes) -> None:
        with self.changed:
            export = self.leased(lease)
            if export is not None and export.claimant == lease:
                self.revoke(export)

    def release(self, lease: bytes) -> None:
        with self.changed:
            export = self._by_lease.pop(lease)
            del export.leases[lease]
            if export.claimant == lease:
                export.claimant = None
            self._settle(export)

    def wait_released(self, export: Export, deadline: Deadline) -> None:
        with self.changed:
            while export.leases or (export.once and not export.revoked):
                if not deadline.left():
                    count = len(export.leases)
                    raise deadline.error(f"{count} import(s) to end" if count else "its one import")
                self.changed.wait(deadline.left(0.25))

    def _add_lease(self, lease: bytes, holder: Hello, export: Export) -> None:
        if lease in self._by_lease:
            raise Refused("invalid", "the lease's id is in use")
        self._by_lease[lease] = export
        export.leases[lease] = holder

    def _settle(self, export: Export) -> None:
        if not export.leases:
            if export.revoked:
                self._by_secret.pop(export.secret, None)
                export.offer = export.admit = None
            self.changed.notify_all()
