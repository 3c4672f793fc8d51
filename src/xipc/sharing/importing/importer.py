"""The steps of one import, from a handle or a name to the exporter's object in this process."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from xipc._native import ext
from xipc.backend.errors import StaleHandleError
from xipc.memory import frameworks
from xipc.memory.buffer import Buffer
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.runtime.context import Context, context_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Tree
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.lifetime import Lifetime
from xipc.runtime.waking import Bell
from xipc.sharing.importing import arrival, loss, warm
from xipc.sharing.importing.client import Connection, OnLost
from xipc.sharing.importing.discovery import holders_of
from xipc.sharing.importing.lease import Lease, Unmapped
from xipc.sharing.importing.leasing import Leases
from xipc.sharing.importing.mapping import Mappings
from xipc.sharing.importing.rebuild import Rebuilder
from xipc.sharing.protocol import messages, tree
from xipc.sharing.protocol.handle import Address, meant_as_handle, open_handle, stem_of, trimmed
from xipc.sync.counter import Shareable


class Imported(NamedTuple):
    root: Tree
    skeleton: object
    closables: list[Buffer | Shareable]
    """The leaves that close with their Device."""
    lifetime: Lifetime
    connection: Connection
    bell: Bell | None
    """What a channel or a publisher rings for this member."""
    storages: list[Storage]


def import_tree(
    home: Context,
    folder: str,
    target: str,
    deadline: Deadline,
    check_open: Callable[[], object] = lambda: None,
    *,
    what: messages.What = "export",
    framework: str | None = None,
    device: int | None = None,
    stream: object = None,
    on_lost: OnLost | None = None,
    only_to_read: bool = False,
    terms: messages.Terms = messages.NO_TERMS,
) -> Imported:
    """`target` is a handle or a name of a `what`. `check_open` raises to end a wait.

    With `only_to_read`, the first region is mapped read-only if its kind can enforce that.
    """
    maker = None if framework is None else frameworks.named(framework)
    peer = None if device is None else context_of(home.backend, device)
    reader = Reader(home, stream)
    leases = Leases(home, folder, deadline)
    mappings = Mappings(leases, peer, what, only_to_read)
    rebuilder = Rebuilder(mappings, maker, reader)
    try:
        if by_handle := meant_as_handle(target):
            lease = _claim_or_take(mappings, what, terms, *open_handle(target), None)
        else:
            with closing(holders_of(folder, target, what, deadline, check_open)) as holders:
                for address in holders:
                    with suppress(StaleHandleError):
                        lease = _claim_or_take(mappings, what, terms, address, None, target)
                        break
        if lease.claimed is None:
            uninterrupted(mappings.map_all, lease)
        if mappings.unfinished:
            arrival.wait(mappings.unfinished, lease.connection, deadline, check_open)
        root = tree.rebuild(lease.manifest.tree, rebuilder.leaves(lease.manifest))
    except BaseException:  # let go at once, since the exception's frames would keep it all alive
        if not (rebuilder.storages or rebuilder.closables):
            leases.give_up()
        rebuilder.clear()
        mappings.clear()
        leases.lifetime.end()
        raise
    rebuilder.commit()
    if what == "export":
        lease.commit()
    if on_lost is not None:
        loss.watch(mappings, on_lost)
    exchange = maker and maker.exchange
    if by_handle and exchange and not peer and len(lease.grant.manifest) <= ext.GRANT_ROOM:
        mapped = [(m.region, m.block) for m in mappings.regions if m.lease is lease]
        stem = stem_of(trimmed(target))
        warm.remember(home, lease.connection, stem, exchange, mapped + mappings.fence_pages)
    skeleton, bell, lease.bell = lease.manifest.tree, lease.bell, None
    for held in leases.held:
        del held.grant, held.manifest
    closables, storages = rebuilder.closables, list(rebuilder.storages.values())
    return Imported(root, skeleton, closables, leases.lifetime, lease.connection, bell, storages)


def _claim_or_take(
    mappings: Mappings,
    what: messages.What,
    terms: messages.Terms,
    address: Address,
    secret: bytes | None,
    name: str | None,
) -> Lease:
    """Claim the lease in the table if its memory is mapped already; else ask the exporter."""
    leases = mappings.leases
    lease = leases.new(address)
    if what == "export" and lease.claim(secret, name):
        try:
            mappings.map_regions(lease)
            mappings.map_fences(lease)
            leases.lifetime.retirement.claim = lease.claimed
            return lease
        except Unmapped:
            lease.unclaim()
            mappings.clear()
    return uninterrupted(leases.take, lease, lambda new: new.request(secret, name, what, terms))
