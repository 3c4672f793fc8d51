"""Ordering a hand-off: the exporter's stream raises a word, and the importer's waits for it."""

import threading
from collections import deque

from xipc.backend.errors import PeerLostError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import Lane
from xipc.sync.timeline import Word


class Fence:
    """A word reaching a value. Only streams of `ordered` devices can wait for it themselves."""

    __slots__ = ("_ordered", "value", "word")

    def __init__(self, word: Word, value: int, ordered: bool = True) -> None:
        self.word, self.value, self._ordered = word, value, ordered

    def done(self) -> bool:
        return self.word.slot.value() >= self.value

    def wait(self, deadline: Deadline) -> None:
        try:
            self.word.wait(self.value, deadline)
        except PeerLostError:
            raise PeerLostError(
                "the exporter went before the work that fills this memory had finished, so the "
                "contents are incomplete. Drop this import, and import a new export."
            ) from None

    def wait_on(self, lane: Lane, deadline: Deadline) -> None:
        on_stream = self._ordered and lane.context is self.word.context and not lane.inline
        if on_stream and not self.word.slot.failure():
            self.word.wait_on(lane, self.value, deadline)
        else:
            self.wait(deadline)


class _Words:
    """A word is used again once its write has landed; a higher value satisfies old waits too."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._words: deque[Word] = deque()
        self._lock = threading.RLock()

    def raise_on(self, lane: Lane) -> Fence:
        with self._lock:
            word = self._take()
        word.write_on(lane, word.written + 1)
        fence = Fence(word, word.written)
        self._words.append(word)
        return fence

    def _take(self) -> Word:
        for _ in range(min(len(self._words), 4)):
            word = self._words.popleft()
            if word.writes_pending():
                self._words.append(word)
            elif not word.slot.failure():
                return word
        return Word.new(self._context)


_words = fork.per_process(_Words)


def fence_after(lane: Lane) -> Fence | None:
    """A fence behind the work now on `lane`, unless there is none."""
    driver = lane.context.driver
    if driver.stream_capturing(lane.handle):
        raise ValueError("cannot export from a stream that is being captured into a graph")
    if driver.stream_done(lane.handle):
        return None
    return _words(lane.context).raise_on(lane)
