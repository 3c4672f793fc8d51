"""Waiting until the snapshots that a publisher has released are back with the driver."""

from collections.abc import Callable, Sequence

from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.service.members import TicketHolder, titles
from xipc.sharing import caches
from xipc.sharing.exporting import server
from xipc.weights import pages
from xipc.weights.snapshot import SnapshotMemory


class Leaving:
    """It keeps none of their memory alive."""

    def __init__(self, snapshots: Sequence[SnapshotMemory]) -> None:
        self._handles = {each.number: each.handle for each in snapshots if each.handle}
        blocks = (each.storage.block for each in snapshots if each.storage)
        self._sharers = [block.sharers for block in blocks if block]

    def wait(
        self,
        context: Context,
        folder: str,
        subscribers: Callable[[], Sequence[TicketHolder]],
        deadline: Deadline,
    ) -> None:
        def slow() -> list[TicketHolder]:
            words = [pages.mapped_word(number) for number in self._handles]
            return [member for member in subscribers() if any(map(member.row.load, words))]

        deadline.poll(lambda: not slow(), lambda: f"{titles(slow())} to unmap the snapshots")
        for handle in self._handles.values():
            server.wait_released(folder, handle, deadline)
        caches.empty(context, deadline, {ref() for refs in self._sharers for ref in refs})
