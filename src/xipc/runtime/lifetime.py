"""Keeping things alive until nothing refers to them and their streams have moved on."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from xipc.backend.errors import ClosedError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.reaper import Job, Reaper, log

_MANY_LANES = 8
PER_THREAD = 2
"""DLPack's number for the calling thread's own default stream."""


class Lane(NamedTuple):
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
            Mark(self).wait(deadline)


class Prerequisite(Protocol):
    """Work that must finish before some memory is touched."""

    def done(self) -> bool: ...
    def wait(self, deadline: Deadline) -> None: ...
    def wait_on(self, lane: Lane, deadline: Deadline) -> None: ...


class Mark:
    """The work on one of this process's streams, up to now."""

    __slots__ = ("_event", "_lane")

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._event = lane.context.take_event()
        self._event.record(lane.handle)

    def __del__(self) -> None:
        if hasattr(self, "_event"):
            self._lane.context.spare_events.append(self._event)

    def done(self) -> bool:
        return self._event.done()

    def wait(self, deadline: Deadline) -> None:
        deadline.poll(self._event.done, "a stream's work")

    def wait_on(self, lane: Lane, deadline: Deadline) -> None:
        ours = self._lane.context
        # The event's driver would take another device's default stream for its own.
        ambiguous = lane.context is not ours and lane.handle <= PER_THREAD
        if ambiguous or lane.context.backend != ours.backend or lane.inline:
            self.wait(deadline)
        elif lane[:2] != self._lane[:2] or lane.handle == PER_THREAD:
            self._event.wait_on(lane.handle)


class Lifetime:
    """Holds `kept`, and puts off `release`, until it is dropped and its streams have drained."""

    __slots__ = ("__weakref__", "_reaper", "_will", "lanes", "on_lost", "prerequisites")

    def __init__(
        self, reaper: Reaper, kept: object = None, release: Callable[[], object] | None = None
    ) -> None:
        self._reaper = reaper
        self.lanes: dict[tuple[Context, int], Lane] = {}
        self.prerequisites: list[Prerequisite] = []
        self.on_lost: list[Callable[[Any], object]] = []
        """The user's callback, here so that a cycle through it can be collected."""
        job = _retire(self.lanes, [kept, self.prerequisites], release)
        self._will = reaper.when_dropped(self, job)

    def end(self) -> None:
        self._reaper.start(self._will)

    @property
    def usable(self) -> bool:
        """Whether xipc's own finalisers may wait on or write to what it holds."""
        ours = self._reaper.born == fork.generation
        return ours and self._will() is not None and not sys.is_finalizing()

    def check_usable(self) -> None:
        fork.check(self._reaper.born)
        # The collector starts a cycle's clean-up before its finalisers. At exit, nothing is freed.
        if self._will() is None and not sys.is_finalizing():
            raise ClosedError(
                "this object was dropped as part of a reference cycle, and is being freed, so "
                "__del__ cannot use it; finish with it in a close() method instead"
            )

    def track(self, lane: Lane) -> None:
        key = lane[:2]
        if key not in self.lanes and len(self.lanes) >= _MANY_LANES:
            for old in list(self.lanes.values()):
                if getattr(old.owner, "xipc_stream_closed", False) and old.idle():
                    self.lanes.pop(old[:2], None)
        if key not in self.lanes or lane.owner is not None:
            self.lanes[key] = lane

    def use(self, lane: Lane, deadline: Deadline = FOREVER) -> None:
        """Order `lane` after the prerequisites, and outlast what it is given from now on."""
        # A graph cannot depend on work outside its capture.
        if self.prerequisites and not lane.context.driver.stream_capturing(lane.handle):
            for prerequisite in self.prerequisites:
                if not prerequisite.done():
                    prerequisite.wait_on(lane, deadline)
        self.track(lane)

    def wait(self, deadline: Deadline = FOREVER) -> None:
        """Wait on the host for the prerequisites."""
        for prerequisite in self.prerequisites:
            prerequisite.wait(deadline)


def others_among(lanes: Iterable[Lane], lane: Lane) -> list[Lane]:
    """The distinct ones that are not `lane`, nor the calling thread."""
    others = {other[:2]: other for other in lanes if other is not lane and not other.inline}
    others.pop(lane[:2], None)
    return list(others.values())


def follow(lane: Lane, others: Iterable[Lane]) -> None:
    """Put `lane`'s later work behind what the others have now."""
    for other in others:
        Mark(other).wait_on(lane, FOREVER)


def lead(lane: Lane, others: Sequence[Lane]) -> None:
    """Put the others' later work behind what `lane` has now, such as a copy of their arrays."""
    if others and not lane.inline:
        mark = Mark(lane)
        for other in others:
            mark.wait_on(other, FOREVER)


def keep_alive(lane: Lane, keepers: list[object]) -> None:
    """Until `lane` has finished the work that it has now."""
    if keepers and not lane.inline:
        Lifetime(lane.context.reaper, keepers).track(lane)


def _retire(
    lanes: dict[tuple[Context, int], Lane], kept: list[object], release: Callable[[], object] | None
) -> Job:
    yield from drain(lanes)
    kept.clear()
    if release is not None:
        release()


def drain(lanes: dict[tuple[Context, int], Lane]) -> Job:
    """Ends when the streams have finished the work that they have now."""
    left = [(lane, _drain(lane)) for lane in list(lanes.values())]
    while left := [(lane, job) for lane, job in left if _step(lane, job)]:
        yield None


def _step(lane: Lane, job: Job) -> bool:
    try:
        next(job)
    except StopIteration:
        return False
    except Exception as error:  # a dead context or stream runs nothing more
        log.warning("cannot follow stream %#x of %s: %s", lane.handle, lane.context, error)
        return False
    return True


def _drain(lane: Lane) -> Job:
    if lane.handle == PER_THREAD:  # another thread's; but the default stream waits for them all
        lane = Lane(lane.context)
    if lane.inline:
        return
    driver = lane.context.driver
    driver.enter_background()
    while True:
        if not lane.handle and lane.context.reaper.stream_waits.any_foreign():
            # A mark here would hold every blocking stream behind that wait, its writer included.
            if lane.idle():
                return
        elif not driver.stream_capturing(lane.handle):
            mark = Mark(lane)
            if not driver.stream_capturing(lane.handle):  # else the capture took the mark
                break
        yield None
    while not mark.done():
        yield None
