"""What `Signal` and `Event` have in common: a word, and who keeps it alive."""

import weakref
from contextlib import suppress
from typing import Any

from xipc.backend import DriverEvent
from xipc.backend.errors import ClosedError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.exportable import Exportable
from xipc.runtime.lifetime import Lane, Lifetime
from xipc.runtime.reaper import Job
from xipc.sync.stream import Stream, lane_of
from xipc.sync.timeline import Word


class NativeEvent:
    """A driver's shareable event, closed in the background. `data` is its handle."""

    def __init__(self, context: Context, event: DriverEvent, data: bytes = b"") -> None:
        self.context, self.event = context, event
        context.reaper.when_dropped(self, _close_event(context, event))
        self.data = data or event.export()
        _native_events()[self.data] = self

    @classmethod
    def open(cls, context: Context, data: bytes) -> "NativeEvent":
        """Drivers refuse to open a handle in the process that made it."""
        return _native_events().get(data) or cls(context, context.driver.import_event(data), data)


def _close_event(context: Context, event: DriverEvent) -> Job:
    def close() -> None:
        context.driver.enter_background()
        event.close()

    context.reaper.when_no_stream_waits(close)
    yield from ()


@fork.per_process
def _native_events() -> weakref.WeakValueDictionary[bytes, NativeEvent]:
    return weakref.WeakValueDictionary()


class Counter:
    """Held by the user's object and by each export of it. `loan` is an import's lease."""

    def __init__(
        self,
        word: Word,
        readonly: bool = False,
        loan: Any = None,
        lease_lifetime: Lifetime | None = None,
    ) -> None:
        self.word, self.readonly, self.loan = word, readonly, loan
        self.native: NativeEvent | None = None
        self.native_handle = b""
        self.spare_seat: int | None = None
        """An imported event's seat, taken at its first record."""
        self.lent_seats: set[int] = set()
        """The seats that the owner's importers have been given."""
        self.makers_exports: set[weakref.ref[Counter]] | None = None
        """The counters that fail when the `Device` that made this one closes."""
        self._default, self._latest = Lane(word.context), Lane(word.context)
        kept = [lease_lifetime]

        def release() -> None:
            word.retire()  # first: the seat and the socket go with the lease
            kept.clear()

        self.lifetime = Lifetime(word.context.reaper, release=release)
        if loan is None:
            word.context.reaper.when_dropped(self, _abandon(word, self.lifetime))

    def lane(self, stream: object) -> Lane:
        latest = self._latest
        if (
            (stream._lane is latest)
            if type(stream) is Stream
            else (stream is None and latest is self._default)
        ):
            return latest  # the hot path: a loop on one stream
        lane = self._default if stream is None else lane_of(self.word.context, stream)
        self.lifetime.track(lane)
        self._latest = lane
        return lane

    def abandon(self) -> Job:
        yield from self.word.abandon(shared=True)


def _abandon(word: Word, lifetime: Lifetime) -> Job:
    yield from word.abandon(shared=False)
    del lifetime


class Shareable(Exportable):
    """The base of `Signal` and `Event`."""

    def __init__(self, counter: Counter) -> None:
        self._counter: Counter | None = counter

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._note_exit(error)
        self.close()

    @property
    def readonly(self) -> bool:
        return self._open().readonly

    def close(self) -> None:
        """Let go of it. An importer that may write must close, or its end fails the others."""
        try:
            counter = self._open()
        except ClosedError:
            return
        self._counter = None
        counter.word.leave_seat()

    def _note_exit(self, error: BaseException | None) -> None:
        """An importer that an error took away has not written all that was expected of it."""
        if isinstance(error, GeneratorExit | None) or (
            isinstance(error, SystemExit) and not error.code
        ):
            return
        with suppress(ClosedError):
            self._open().word.desert()

    def _open(self) -> Counter:
        counter = self._counter
        if counter is None:
            raise ClosedError(f"this {type(self).__name__} is closed")
        counter.lifetime.check_usable()
        return counter

    def _refusal(self) -> str | None:
        """Why it cannot be exported, its kind apart."""
        return None

    def _writable(self, doing: str) -> Counter:
        counter = self._open()
        if counter.readonly:
            raise ValueError(f"cannot {doing}: this {type(self).__name__} was exported read-only")
        if counter.word.slot.failure():
            raise counter.word.lost(doing)
        return counter
