"""An importer's lease: asking for it, mapping what it grants, and giving it back."""

import os
import time
from typing import TypeAlias, TypeVar

from xipc._native import ext
from xipc.backend import Descriptor, DeviceInfo
from xipc.backend.errors import (
    BackendUnavailableError,
    DriverError,
    InvalidHandleError,
    NotExportableError,
    StaleHandleError,
    XipcError,
)
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import interruptible
from xipc.runtime.waking import Bell
from xipc.sharing.exporting.server import local_servers
from xipc.sharing.importing.client import Connection
from xipc.sharing.protocol import messages, names, table
from xipc.sharing.protocol.transport import close_all

_ANSWER_TIME = 0.25  # however short the time-out, a live exporter gets to answer
_REFUSALS: dict[str, type[Exception]] = {
    "stale": StaleHandleError,
    "limit": DriverError,
    "invalid": InvalidHandleError,
    "unfit": NotExportableError,
    "terms": ValueError,
}
_Request: TypeAlias = messages.Import | messages.Borrow | messages.StandBy
_Answer = TypeVar("_Answer", messages.Grant, messages.Bequest)


class Unmapped(Exception):
    """A lease from the export table names memory that only the exporter's fds can map."""


class Lease:
    """One import's hold on an export. Call `end` once, even if `claim` or `take` fails."""

    __slots__ = (
        "_fds",
        "_fds_taken",
        "_id",
        "address",
        "bell",
        "blocks",
        "claimed",
        "connection",
        "grant",
        "manifest",
        "service_fds",
    )

    def __init__(self, connection: Connection) -> None:
        self.connection, self.address = connection, connection.address
        self.claimed: ext.Claim | None = None
        """Its place in the export table, if it was taken there."""
        self.bell: Bell | None = None
        self.service_fds: list[int] = []
        self.blocks: list[Block] = []
        self._id = b""
        self._fds: list[int] = []
        self._fds_taken = 0

    @property
    def id(self) -> bytes:
        if self.claimed is not None:
            return self.claimed.id()
        if not self._id:
            self._id = os.urandom(16)
        return self._id

    def claim(self, secret: bytes | None, name: str | None) -> bool:
        """Try to take the lease in the export table, with no help from the exporter."""
        if (pages := self.connection.table) is None:
            return False
        claimed = pages.claim(secret) if secret else pages.claim_name(names.digest(name or ""))
        if claimed is not None:
            self.adopt(claimed)
        return claimed is not None

    def adopt(self, claimed: ext.Claim) -> None:
        self.claimed, self.grant = claimed, messages.decode(messages.GRANT, claimed.grant)
        self.manifest = messages.decode(messages.MANIFEST, self.grant.manifest)
        if self.grant.writer_ids or self.grant.seat or self.manifest.origins:
            raise messages.malformed("an entry of the export table that needs the exporter")

    def unclaim(self) -> None:
        if self.claimed is not None:
            self.claimed.end()
        self.claimed = None

    def request(
        self, secret: bytes | None, name: str | None, what: messages.What, terms: messages.Terms
    ) -> messages.Import:
        # A process's imports of its own exports use the originals, so they have no use for a table.
        table_id = None if self.address.socket in local_servers() else self.connection.table_id
        return messages.Import(self.id, secret, name, what, table_id, terms)

    def take(self, request: messages.Import | messages.Borrow, deadline: Deadline) -> None:
        """Ask the exporter for the lease, over the socket."""
        self.grant, self._fds = self.ask(request, messages.Grant, deadline)
        if isinstance(request, messages.Import) and request.what == "queue":
            self.service_fds = self._fds[-messages.QUEUE_FDS :]
            del self._fds[-messages.QUEUE_FDS :]
        self._take_bell_and_table(self.grant)
        self.manifest = messages.decode(messages.MANIFEST, self.grant.manifest)

    def commit(self) -> None:
        """The import has succeeded. That uses up a `once` export."""
        if self.claimed is not None:
            self.claimed.commit()
        else:
            self.connection.transport.post(messages.encode(messages.Commit(self.id)))

    def _take_bell_and_table(self, grant: messages.Grant) -> None:
        if len(self._fds) < grant.bell + (grant.seat is not None):
            raise messages.malformed("no fd for its bell or its table")
        if grant.bell:
            self.bell = Bell(self._fds.pop())
        if (seat := grant.seat) is not None:
            connection = self.connection
            socket = connection.transport.socket.fileno()
            connection.table = table.attach(self._fds[-1], seat.column, seat.epoch, socket)
            connection.table_id = seat.table_id
            os.close(self._fds.pop())

    def ask(
        self, request: _Request, answer: type[_Answer], deadline: Deadline
    ) -> tuple[_Answer, list[int]]:
        """The caller owns the fds."""
        while True:
            reply, fds = self.connection.ask(request, deadline.at_least(_ANSWER_TIME))
            if isinstance(reply, answer):
                return reply, fds
            close_all(fds)
            if not isinstance(reply, messages.Refusal):
                raise messages.malformed(f"{type(reply).__name__} is no answer to an import")
            message = messages.printable(reply.message)
            if reply.code != "busy":
                advice = ". Ask for a new handle." if reply.code == "stale" else ""
                raise _REFUSALS.get(reply.code, XipcError)(
                    f"{self._refused(request)}: {message}{advice}"
                )
            if not deadline.left():
                raise deadline.error(f"its turn: {message}")
            interruptible(time.sleep, 2e-3)

    def _refused(self, request: _Request) -> str:
        exporter = self.connection.exporter
        if isinstance(request, messages.StandBy):
            return f"cannot keep {request.name!r}, of {exporter}"
        if isinstance(request, messages.Borrow) or request.what == "export":
            return f"the exporter, {exporter}, refused the import"
        named = "" if request.name is None else f" {request.name!r}"
        return f"cannot join the {request.what}{named} of {exporter}"

    def map(
        self, region: messages.Region, context: Context, owner: DeviceInfo, readonly: bool
    ) -> Block:
        """Regions must be mapped in the order in which they were sent."""
        key = region.id, region.nbytes, context, readonly
        block = self.connection.mapped.get(key)
        if self.claimed is None:
            first, self._fds_taken = self._fds_taken, self._fds_taken + region.fds
            if self._fds_taken > len(self._fds):
                raise messages.malformed("fewer fds than its regions need")
            block = block or self._alias(region, context, readonly)
        elif block is None:
            raise Unmapped
        if block is None:
            descriptor = Descriptor(region.data, self._fds[first : self._fds_taken], region.extra)
            block = _map_anew(region, descriptor, context, owner, readonly)
            with self.connection.mapping:  # if another thread mapped it first, use that mapping
                block = self.connection.mapped.setdefault(key, block)
        self.blocks.append(block)
        return block

    def close_fds(self) -> None:
        """Those of its regions. What follows them is a lifeline: see exporting/lineage.py."""
        mapped, self._fds = self._fds[: self._fds_taken], self._fds[self._fds_taken :]
        self._fds_taken = 0
        close_all(mapped)

    def end(self) -> None:
        connection = self.connection
        close_all(self._fds)
        close_all(self.service_fds)
        connection.on_lost.pop(self, None)
        while self.blocks:
            if self.blocks[-1].origin and not connection.lost:
                connection.idle.hold(self.blocks[-1].origin, self.blocks[-1])
            self.blocks.pop()
        self.unclaim()
        if self._id:
            connection.transport.post(messages.encode(messages.Release(self._id)))
        connection.done(self)

    def _alias(self, region: messages.Region, context: Context, readonly: bool) -> Block | None:
        """Drivers refuse to open a process's own handles, so those imports use the original."""
        server = local_servers().get(self.address.socket)
        export = server.exports.leased(self.id) if server else None
        offered = export.offer.regions.get(region.id) if export and export.offer else None
        if offered is None or offered.block is None or readonly:
            return None
        offered.block.tokens = None  # the import's tensors reach it without a token
        if offered.block.context is context:
            return offered.block
        if offered.fds and offered.block.kind.outlives_exporter:
            return None  # a mapping of its own, for the other device
        context.driver.enable_peer(region.kind, offered.block.context.info)
        return offered.block


def _map_anew(
    region: messages.Region,
    descriptor: Descriptor,
    context: Context,
    owner: DeviceInfo,
    readonly: bool,
) -> Block:
    kind = context.driver.kinds.get(region.kind)
    if kind is None or not kind.exportable:
        raise BackendUnavailableError(f"{context} cannot import {region.kind!r} memory here")
    if kind.max_nbytes is not None and region.nbytes > kind.max_nbytes:
        raise InvalidHandleError(f"cannot import {region.nbytes} bytes: {kind.reason}")
    if not region.id or (readonly and not kind.enforces_readonly):
        raise messages.malformed(f"an impossible region of {kind.name!r} memory")
    block = Block.open(context, kind, descriptor, owner, readonly, region.id)
    if (real := block.memory.nbytes) < region.nbytes:
        del block
        raise InvalidHandleError(
            f"the exporter claims {region.nbytes} bytes of memory that has {real}"
        )
    return block
