"""Keeping things alive until nothing refers to them and their streams have moved on."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from xipc.backend.errors import ClosedError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.reaper import Job, Reaper, log

_MANY_STREAMS = 8
PER_THREAD = 2
"""DLPack's number for the calling thread's own default stream."""


class StreamRef(NamedTuple):
    """A stream, with the device that it belongs to and the object that keeps it alive."""

    context: Context
    handle: int = 0
    owner: object = None

    @property
    def inline(self) -> bool:
        return not self.handle and self.context.driver.inline_default_stream

    def idle(self) -> bool:
        driver = self.context.driver
        return not driver.stream_capturing(self.handle) and driver.stream_done(self.handle)

    def synchronize(self, deadline: Deadline = FOREVER) -> None:
        """Wait for what is on the stream now."""
        if not self.context.driver.stream_done(self.handle):
            StreamMarker(self).wait(deadline)


class Prerequisite(Protocol):
    """Work that must finish before some memory is touched."""

    def done(self) -> bool: ...
    def wait(self, deadline: Deadline) -> None: ...
    def wait_on(self, stream: StreamRef, deadline: Deadline) -> None: ...


class StreamMarker:
    """The work on one of this process's streams, up to now."""

    __slots__ = ("_event", "_ref")

    def __init__(self, stream: StreamRef) -> None:
        self._ref = stream
        self._event = stream.context.take_event()
        self._event.record(stream.handle)

    def __del__(self) -> None:
        if hasattr(self, "_event"):
            self._ref.context.spare_events.append(self._event)

    def done(self) -> bool:
        return self._event.done()

    def wait(self, deadline: Deadline) -> None:
        deadline.poll(self._event.done, "a stream's work")

    def wait_on(self, stream: StreamRef, deadline: Deadline) -> None:
        ours = self._ref.context
        # The event's driver would take another device's default stream for its own.
        ambiguous = stream.context is not ours and stream.handle <= PER_THREAD
        if ambiguous or stream.context.backend != ours.backend or stream.inline:
            self.wait(deadline)
        elif stream[:2] != self._ref[:2] or stream.handle == PER_THREAD:
            self._event.wait_on(stream.handle)


class Lifetime:
    """Holds `kept`, and puts off `release`, until it is dropped and its streams have drained."""

    __slots__ = ("__weakref__", "_finalizer", "_reaper", "on_lost", "prerequisites", "streams")

    def __init__(
        self, reaper: Reaper, kept: object = None, release: Callable[[], object] | None = None
    ) -> None:
        self._reaper = reaper
        self.streams: dict[tuple[Context, int], StreamRef] = {}
        self.prerequisites: list[Prerequisite] = []
        self.on_lost: list[Callable[[Any], object]] = []
        """The user's callback, here so that a cycle through it can be collected."""
        job = _retire(self.streams, [kept, self.prerequisites], release)
        self._finalizer = reaper.when_dropped(self, job)

    def end(self) -> None:
        self._reaper.start(self._finalizer)

    @property
    def usable(self) -> bool:
        """Whether xipc's own finalisers may wait on or write to what it holds."""
        ours = self._reaper.born == fork.generation
        return ours and self._finalizer() is not None and not sys.is_finalizing()

    def check_usable(self) -> None:
        fork.check(self._reaper.born)
        # The collector starts a cycle's clean-up before its finalisers. At exit, nothing is freed.
        if self._finalizer() is None and not sys.is_finalizing():
            raise ClosedError(
                "this object was dropped as part of a reference cycle, and is being freed, so "
                "__del__ cannot use it; finish with it in a close() method instead"
            )

    def track(self, stream: StreamRef) -> None:
        key = stream[:2]
        if key not in self.streams and len(self.streams) >= _MANY_STREAMS:
            for old in list(self.streams.values()):
                if getattr(old.owner, "xipc_stream_closed", False) and old.idle():
                    self.streams.pop(old[:2], None)
        if key not in self.streams or stream.owner is not None:
            self.streams[key] = stream

    def use(self, stream: StreamRef, deadline: Deadline = FOREVER) -> None:
        """Order `stream` after the prerequisites, and outlast what it is given from now on."""
        # A graph cannot depend on work outside its capture.
        if self.prerequisites and not stream.context.driver.stream_capturing(stream.handle):
            for prerequisite in self.prerequisites:
                if not prerequisite.done():
                    prerequisite.wait_on(stream, deadline)
        self.track(stream)

    def wait(self, deadline: Deadline = FOREVER) -> None:
        """Wait on the host for the prerequisites."""
        for prerequisite in self.prerequisites:
            prerequisite.wait(deadline)


def others_among(streams: Iterable[StreamRef], stream: StreamRef) -> list[StreamRef]:
    """The distinct ones that are not `stream`, nor the calling thread."""
    others = {other[:2]: other for other in streams if other is not stream and not other.inline}
    others.pop(stream[:2], None)
    return list(others.values())


def follow(stream: StreamRef, others: Iterable[StreamRef]) -> None:
    """Put `stream`'s later work behind what the others have now."""
    for other in others:
        StreamMarker(other).wait_on(stream, FOREVER)


def lead(stream: StreamRef, others: Sequence[StreamRef]) -> None:
    """Put the others' later work behind what `stream` has now, such as a copy of their arrays."""
    if others and not stream.inline:
        marker = StreamMarker(stream)
        for other in others:
            marker.wait_on(other, FOREVER)


def keep_alive(stream: StreamRef, keepers: list[object]) -> None:
    """Until `stream` has finished the work that it has now."""
    if keepers and not stream.inline:
        Lifetime(stream.context.reaper, keepers).track(stream)


def _retire(
    streams: dict[tuple[Context, int], StreamRef],
    kept: list[object],
    release: Callable[[], object] | None,
) -> Job:
    yield from drain(streams)
    kept.clear()
    if release is not None:
        release()


def drain(streams: dict[tuple[Context, int], StreamRef]) -> Job:
    """Ends when the streams have finished the work that they have now."""
    left = [(stream, _drain(stream)) for stream in list(streams.values())]
    while left := [(stream, job) for stream, job in left if _step(stream, job)]:
        yield None


def _step(stream: StreamRef, job: Job) -> bool:
    try:
        next(job)
    except StopIteration:
        return False
    except Exception as error:  # a dead context or stream runs nothing more
        log.warning("cannot follow stream %#x of %s: %s", stream.handle, stream.context, error)
        return False
    return True


def _drain(stream: StreamRef) -> Job:
    if stream.handle == PER_THREAD:  # another thread's; but the default stream waits for them all
        stream = StreamRef(stream.context)
    if stream.inline:
        return
    driver = stream.context.driver
    driver.enter_background()
    while True:
        if not stream.handle and stream.context.reaper.stream_waits.any_foreign():
            # A mark here would hold every blocking stream behind that wait, its writer included.
            if stream.idle():
                return
        elif not driver.stream_capturing(stream.handle):
            marker = StreamMarker(stream)
            if not driver.stream_capturing(stream.handle):  # else the capture took the mark
                break
        yield None
    while not marker.done():
        yield None
