"""Telling the user, through `on_lost`, that an import's memory can no longer be trusted."""

import threading
import weakref

from xipc.backend.errors import PeerLostError
from xipc.sharing.importing.client import OnLost
from xipc.sharing.importing.mapping import Mappings


def watch(mappings: Mappings, on_lost: OnLost) -> None:
    """Call `on_lost` once, if an owner of the memory goes. One that only passed it on may go."""
    held, lifetime = mappings.leases.held, weakref.ref(mappings.leases.lifetime)
    mappings.leases.lifetime.on_lost.append(on_lost)
    once = threading.Lock()
    exporter_owns = len(held) == 1 or any(mapped.lease is held[0] for mapped in mappings.regions)

    def report(error: PeerLostError) -> None:
        if (alive := lifetime()) is None:
            return
        callbacks = alive.on_lost
        del alive  # the callback may wait for the import to end
        if callbacks and once.acquire(blocking=False):
            callbacks.pop()(error)

    for lease in held if exporter_owns else held[1:]:
        lease.connection.on_lost[lease] = report
        if lease.connection.lost:
            lease.connection.report_loss(lease)
