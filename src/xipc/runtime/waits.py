"""Keeping stream waits apart from the driver calls that they stall: frees, and loading a kernel.

A stalled call holds the driver's lock, so the thread that was to end the wait may never get to.
Each side announces itself and then looks for the other, so they never both go ahead.
"""

import sys
import threading
from collections.abc import Callable

from xipc.runtime.deadline import Deadline

Pending = Callable[[], bool]
_CALL_TIME = 0.25  # however short the time-out, an ordinary free gets to finish


def _any_pending(waits: dict[object, Pending]) -> bool:
    return any(pending() for pending in list(waits.values()))


class StreamWaits:
    def __init__(self) -> None:
        self._all: dict[object, Pending] = {}
        self._foreign: dict[object, Pending] = {}
        self.callers: set[int] = set()
        """The threads that may be inside a call which a wait would stall."""
        self.arriving: set[object] = set()
        """A token for each wait that is about to be pending."""

    def announce(self, word: object, pending: Pending, foreign: bool) -> None:
        """A `foreign` stream is not xipc's own, so it may be ordered with the default stream."""
        self._all[word] = pending
        if foreign:
            self._foreign[word] = pending

    def forget(self, word: object) -> None:
        self._all.pop(word, None)
        self._foreign.pop(word, None)

    def any_foreign(self) -> bool:
        return _any_pending(self._foreign)

    def unless_any(self, call: Callable[[], object]) -> bool:
        """Make the call, unless a stream is waiting. Returns whether it was made."""
        thread = threading.get_ident()
        try:
            self.callers.add(thread)
            if self.arriving or _any_pending(self._all):
                return False
            call()
            return True
        finally:
            self.callers.discard(thread)

    def see_callers_out(self, settled: Callable[[], object], deadline: Deadline) -> None:
        """For an arriving wait, which stalls nothing once it is `settled`."""
        own = {threading.get_ident()}  # a finaliser can run inside a call
        patience = deadline.at_least(_CALL_TIME)
        if not sys.is_finalizing():  # by then, the other threads never return
            patience.poll(lambda: self.callers <= own or settled(), "the driver to finish a free")
