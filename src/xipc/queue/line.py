"""The line in which one event loop's tasks wait for room in one arena."""

from collections.abc import Callable

from xipc.runtime.deadline import Deadline

_FRESH_FOR = 0.5


class Line:
    def __init__(self) -> None:
        import asyncio  # slow to import, and already loaded if this runs

        self.turn, self._words, self._fresh = asyncio.Lock(), "", Deadline(0)

    def words(self, awaited: Callable[[], str]) -> str:
        """The time-out's words, cached: they scan every record, and tasks may time out together."""
        if not self._fresh.left():
            self._words, self._fresh = awaited(), Deadline(_FRESH_FOR)
        return self._words
