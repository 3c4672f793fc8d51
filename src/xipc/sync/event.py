"""A point in a stream that other processes can wait for."""

import threading
from contextlib import nullcontext

from xipc.backend import DriverEvent
from xipc.runtime import fork
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import Job
from xipc.sync.counter import Counter, Shareable
from xipc.sync.timeline import Timeline


class Event(Shareable):
    """A point in a stream that other processes can wait for. Make one with `Device.event`.

    A wait is for the latest record at the time of the call. Where the driver has shareable events,
    each record goes to one of those too, for other programs. xipc's own waits use a signal, because
    a stream that waits on a driver's event hangs for good if the recording process dies.
    """

    def __init__(self, counter: Counter) -> None:
        super().__init__(counter)
        self._last: tuple[int, object] = (0, None)  # this object's latest record, and its stream

    def __repr__(self) -> str:
        counter = self._counter
        return f"<xipc.Event on {counter.timeline.context}>" if counter else "<xipc.Event closed>"

    @property
    def done(self) -> bool:
        """Whether the latest record has been reached. True if there is none."""
        timeline = self._checked().timeline
        return timeline.reached(timeline.cell.promised(), FOREVER)

    def record(self, stream: object = None) -> None:
        """Mark the work that is on a stream now. Records complete in the order they were made.

        Args:
            stream: The stream; `None` is the default one.

        Raises:
            ValueError: The stream is being captured into a graph, or the event is read-only.
            PeerLostError: The event has failed.

        Examples:
            >>> (event := dev.event()).record(dev.stream())
            >>> event.wait(timeout=10)
        """
        counter = self._writable("record the event")
        timeline, ref = counter.timeline, counter.stream(stream)
        if ref.is_capturing():
            raise ValueError("an Event cannot be recorded in a graph; use Signal.set_on")
        # Another thread's wait for this ticket must not get into the stream ahead of its write.
        with nullcontext() if ref.inline else _recording(timeline.offset):
            self._record(counter, ref)

    def wait(self, timeout: float | None = None) -> None:
        """Block until the latest record has been reached.

        Args:
            timeout: Seconds to wait. `None` waits for ever.

        Raises:
            PeerLostError: Its recorder died first.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> dev.event().wait(timeout=10)
        """
        timeline = self._checked().timeline
        timeline.wait(timeline.cell.promised(), timeout, self._checked)

    def wait_on(self, stream: object = None) -> None:
        """Hold back a stream's later work until the latest record has been reached.

        Args:
            stream: The stream; `None` is the default one.

        Raises:
            PeerLostError: Its recorder has died already.

        Examples:
            >>> dev.event().wait_on(dev.stream())
        """
        counter = self._checked()
        timeline, ref = counter.timeline, counter.stream(stream)
        latest = timeline.cell.promised()
        if timeline.cell.value() < latest:
            timeline.wait_on(ref, latest, None, self._checked)

    def _record(self, counter: Counter, stream: StreamRef) -> None:
        timeline = counter.timeline
        if counter.spare_writer_id is not None:
            timeline.writer_id, counter.spare_writer_id = counter.spare_writer_id, None
            timeline.cell.set_writer(timeline.writer_id, True)
        if counter.native is not None:
            counter.native.event.record(stream.handle)
        ticket = timeline.cell.ticket()
        try:
            in_order = self._last == (ticket - 1, stream.key)
            if not in_order and timeline.cell.value() < ticket - 1:
                # If the previous record landed after this one, it would lower the value.
                timeline.wait_on(stream, ticket - 1, None, self._checked)
            timeline.write_on(stream, ticket)
        except BaseException:
            timeline.context.reaper.start(_skip(timeline, ticket))
            raise
        self._last = ticket, stream.key


class ForeignEvent(Event):
    """A driver's event that another program made. Nothing can rescue a wait on it."""

    @property
    def done(self) -> bool:
        return self._driver_event().done()

    def record(self, stream: object = None) -> None:
        self._driver_event().record(self._checked().stream(stream).handle)

    def wait(self, timeout: float | None = None) -> None:
        Deadline(timeout).poll(lambda: self.done, "another program's event")

    def wait_on(self, stream: object = None) -> None:
        self._driver_event().wait_on(self._checked().stream(stream).handle)

    def _driver_event(self) -> DriverEvent:
        native = self._checked().native
        assert native is not None
        return native.event


def export_refusal(shareable: Shareable) -> str | None:
    if isinstance(shareable, ForeignEvent):
        return "it is another program's event; pass on its NativeHandle instead"
    return None


@fork.per_process
def _recording(offset: int) -> threading.RLock:
    """The lock for recording an event, by its cell's offset, which is the same in every import."""
    return threading.RLock()


def _skip(timeline: Timeline, ticket: int) -> Job:
    """Later records wait for this one, so it must complete although it was never enqueued."""
    while timeline.cell.value() < ticket - 1 and not timeline.cell.failure():
        yield None
    timeline.cell.raise_to(ticket)
