"""The leases of one import: its exporter's, and one from each owner of forwarded memory."""

from collections.abc import Callable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import StaleHandleError
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.lifetime import Lifetime
from xipc.runtime.reaper import IDLE
from xipc.sharing.importing.client import Connection, connect
from xipc.sharing.importing.lease import Lease
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.handle import Address


class Leases:
    """All of them end with `lifetime`, which everything that is made of the import holds."""

    def __init__(self, home: Context, folder: str, deadline: Deadline) -> None:
        self.home, self.folder, self.deadline = home, folder, deadline
        self.held: list[Lease] = []
        """The exporter's comes first."""
        self.lifetime = Lifetime(home.reaper, release=partial(_end_all, self.held))
        self.writer_ids: dict[tuple[Lease, int, int], int] = {}
        """For each writable signal, by its lease, region id and offset."""

    def new(self, address: Address) -> Lease:
        """A lease that has yet to be claimed or taken."""
        return connect(self.folder, address, self.deadline, self.add)

    def add(self, connection: Connection) -> Lease:
        self.held.append(lease := Lease(connection))
        return lease

    def give_up(self) -> None:
        """End them now, so that the next try finds a `once` export free. Nothing may use them."""
        uninterrupted(_end_all, self.held)

    def take(
        self,
        lease: Lease,
        request: Callable[[Lease], messages.Import | messages.Borrow],
        again: bool = True,
    ) -> Lease:
        """Ask the exporter for the newest lease. The result is another if it had to reconnect."""
        try:
            lease.take(request(lease), self.deadline)
        except StaleHandleError:
            self.held.pop().end()  # there may be another try
            if again and lease.connection.lost:  # a live exporter hangs up after some refusals
                return self.take(self.new(lease.address), request, again=False)
            raise
        if any(writer_id >= ext.MAX_WRITERS // 2 for _, _, writer_id in lease.grant.writer_ids):
            # Closed imports keep their writer ids until the background has ended their leases.
            self.home.reaper.retirer.catch_up(self.deadline.left(IDLE))
        for region, offset, writer_id in lease.grant.writer_ids:
            self.writer_ids[lease, region, offset] = writer_id
        return lease


def _end_all(leases: list[Lease]) -> None:
    while leases:
        leases.pop().end()
