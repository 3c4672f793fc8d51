"""A point in a stream that other processes can wait for."""

import threading
from contextlib import nullcontext

from xipc.backend import DriverEvent
from xipc.runtime import fork
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import PER_THREAD, Lane
from xipc.runtime.reaper import Job
from xipc.sync.counter import Counter, Shareable
from xipc.sync.timeline import Word


class Event(Shareable):
    """Make one with `Device.event`. Waits are for the latest record at the time of the call.

    Where the driver has shareable events, each record goes to one of those too. The waits use a
    signal regardless: a stream that waits on a driver's event hangs for good if the recording
    process dies, and nothing can release it.
    """

    def __init__(self, counter: Counter) -> None:
        super().__init__(counter)
        self._last = (0, -1)  # this object's latest record, and its stream

    def __repr__(self) -> str:
        return f"<xipc.Event {f'on {self._counter.word.context}' if self._counter else 'closed'}>"

    @property
    def done(self) -> bool:
        """Whether the latest record has been reached. True if there is none."""
        word = self._open().word
        return word.reached(word.slot.promised(), FOREVER)

    def record(self, stream: object = None) -> None:
        """Mark the work now on `stream`. Records complete in the order that they were made."""
        counter = self._writable("record the event")
        word, lane = counter.word, counter.lane(stream)
        if word.context.driver.stream_capturing(lane.handle):
            raise ValueError("an Event cannot be recorded in a graph; use Signal.set_on")
        # Another thread's wait for this ticket must not get into the stream ahead of its write.
        with nullcontext() if lane.inline else _recording(word.offset):
            self._record(counter, lane)

    def wait(self, timeout: float | None = None) -> None:
        word = self._open().word
        word.wait(word.slot.promised(), Deadline(timeout), self._open)

    def wait_on(self, stream: object = None) -> None:
        """Hold back `stream`'s later work until the latest record."""
        counter = self._open()
        word, lane = counter.word, counter.lane(stream)
        latest = word.slot.promised()
        if word.slot.value() < latest:
            word.wait_on(lane, latest, FOREVER, check_open=self._open)

    def _record(self, counter: Counter, lane: Lane) -> None:
        word = counter.word
        if counter.spare_seat is not None:
            word.seat, counter.spare_seat = counter.spare_seat, None
            word.slot.seat(word.seat, True)
        if counter.native is not None:
            counter.native.event.record(lane.handle)
        ticket = word.slot.ticket()
        try:
            in_order = self._last == (ticket - 1, lane.handle) and lane.handle != PER_THREAD
            if not in_order and word.slot.value() < ticket - 1:
                word.wait_on(lane, ticket - 1, FOREVER)  # or the earlier one would lower the word
            word.write_on(lane, ticket)
        except BaseException:
            word.context.reaper.start(_skip(word, ticket))
            raise
        self._last = ticket, lane.handle


class ForeignEvent(Event):
    """A driver's event that another program made. Nothing can rescue a wait on it."""

    @property
    def done(self) -> bool:
        return self._driver_event().done()

    def record(self, stream: object = None) -> None:
        self._driver_event().record(self._open().lane(stream).handle)

    def wait(self, timeout: float | None = None) -> None:
        Deadline(timeout).poll(lambda: self.done, "another program's event")

    def wait_on(self, stream: object = None) -> None:
        self._driver_event().wait_on(self._open().lane(stream).handle)

    def _driver_event(self) -> DriverEvent:
        native = self._open().native
        assert native is not None
        return native.event

    def _refusal(self) -> str:
        return "it is another program's event; pass on its NativeHandle instead"


@fork.per_process
def _recording(offset: int) -> threading.RLock:
    """By the place in the page, which all imports of one event agree on."""
    return threading.RLock()


def _skip(word: Word, ticket: int) -> Job:
    """Later records wait for this one, so it must complete although it was never enqueued."""
    while word.slot.value() < ticket - 1 and not word.slot.failure():
        yield None
    word.slot.raise_to(ticket)
