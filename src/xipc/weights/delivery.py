"""A publisher's last wait: until its subscribers can take its last version without it."""

from collections.abc import Callable, Sequence

from xipc._native import ext
from xipc.runtime.deadline import Deadline, await_progress
from xipc.runtime.reaper import GRACE, PATIENCE
from xipc.service.members import TicketHolder, titles
from xipc.weights import pages
from xipc.weights.snapshot import SnapshotMemory


class Delivery:
    def __init__(
        self,
        name: str,
        number: int,
        filled: ext.Cell,
        control: pages.Control,
        snapshots: Sequence[SnapshotMemory],
        subscribers: Callable[[], Sequence[TicketHolder]],
    ) -> None:
        self._filled, self._control = filled, control
        self._snapshots, self._subscribers = snapshots, subscribers
        self._last = filled.promised()
        self._lost = f"version {number} of the publisher {name!r} is lost"

    def wait(self, cleanly: bool) -> None:
        """Raises `WaitTimeoutError` if a subscriber will not get the last version."""
        await_progress(self._unfinished, PATIENCE if cleanly else GRACE, self._the_stream)
        Deadline(GRACE).poll(lambda: not self._without_the_last(), self._the_subscribers)

    def _unfinished(self) -> int:
        return max(0, self._last - self._filled.value()) if self._subscribers() else 0

    def _without_the_last(self) -> list[TicketHolder]:
        version, number = self._control.newest(self._filled.value())
        if not version:
            return []
        word, needed = pages.mapped_word(number), self._snapshots[number].exported_for
        return [member for member in self._subscribers() if member.row.load(word) < needed]

    def _the_stream(self) -> str:
        return f"this process's stream to finish a version; {self._lost}"

    def _the_subscribers(self) -> str:
        return f"{titles(self._without_the_last())} to map the last version; {self._lost} there"
