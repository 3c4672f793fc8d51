"""Telling the user, through `on_lost`, that an import's memory can no longer be trusted."""

import threading
import weakref
from functools import partial

from xipc.backend.errors import PeerLostError
from xipc.sharing.importing.client import OnLost
from xipc.sharing.importing.mapping import Mappings


def watch(mappings: Mappings, on_lost: OnLost) -> None:
    """Call `on_lost` once, if an owner of the memory goes.

    An exporter that only forwarded the memory matters while its own work on it is unfinished.
    """
    held, lifetime = mappings.leases.held, weakref.ref(mappings.leases.lifetime)
    mappings.leases.lifetime.on_lost.append(on_lost)
    first, once = held[0], threading.Lock()
    exporter_owns = len(held) == 1 or any(mapped.lease is first for mapped in mappings.regions)

    def report(owns: bool, error: PeerLostError) -> None:
        if (alive := lifetime()) is None:
            return
        unfinished, callbacks = not all(w.done() for w in alive.prerequisites), alive.on_lost
        del alive  # the callback may wait for the import to end
        if (owns or unfinished) and callbacks and once.acquire(blocking=False):
            callbacks.pop()(error)

    for lease in held:
        lease.connection.on_lost[lease] = partial(report, exporter_owns or lease is not first)
        if lease.connection.lost:
            lease.connection.report_loss(lease)
