"""Giving an import that C made the lease and storages that any other has from the start."""

from xipc._native import ext
from xipc.memory.storage import Storage
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.importing.client import Connection
from xipc.sharing.importing.leasing import Leases
from xipc.sharing.importing.mapping import Mappings
from xipc.sharing.importing.rebuild import Rebuilder, layouts_in
from xipc.sharing.protocol import messages


def book(
    home: Context, connection: Connection, claimed: ext.Claim, stream: StreamRef | None
) -> list[Storage]:
    leases = Leases(home, connection.address.folder, FOREVER)
    connection.use(lease := leases.add(connection))
    lease.adopt(claimed)
    mappings = Mappings(leases, None, "export")
    mappings.map_regions(lease)
    rebuilder, layouts = Rebuilder(mappings, None, None), layouts_in(lease.manifest)
    for leaf in lease.manifest.leaves:
        assert isinstance(leaf, messages.ArrayLeaf)
        rebuilder.storage(leaf, layouts[leaf.layout].low, layouts[leaf.layout].high)
    rebuilder.ties(lease.manifest)
    if stream is not None:
        leases.lifetime.track(stream)
    rebuilder.commit()
    del lease.grant, lease.manifest
    return list(rebuilder.storages.values())
