"""Ordering a hand-off: the exporter's stream raises a timeline, and the importer's waits for it."""

import threading
from collections import deque

from xipc._native import ext
from xipc.backend.errors import PeerLostError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import IDLE, Job
from xipc.sync.timeline import Timeline


class Fence:
    """A timeline reaching a value. Unless `ordered`, `wait_on` blocks the calling thread."""

    __slots__ = ("_ordered", "timeline", "value")

    def __init__(self, timeline: Timeline, value: int, ordered: bool = True) -> None:
        self.timeline, self.value, self._ordered = timeline, value, ordered

    def done(self) -> bool:
        return self.timeline.cell.value() >= self.value

    def wait(self, deadline: Deadline) -> None:
        try:
            self.timeline.wait(self.value, deadline, None)
        except PeerLostError:
            raise PeerLostError(
                "the exporter went before the work that fills this memory had finished, so the "
                "contents are incomplete. Drop this import, and import a new export."
            ) from None

    def wait_on(self, stream: StreamRef, deadline: Deadline) -> None:
        on_stream = self._ordered and stream.context is self.timeline.context and not stream.inline
        if on_stream and not (self.timeline.host_waits or self.timeline.cell.failure()):
            self.timeline.wait_on(stream, self.value, deadline, None)
        else:
            self.wait(deadline)


class _Timelines:
    """A device's pool of timelines for fences.

    One is reused once its write has landed. That is safe, as a higher value ends old waits too.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._timelines: deque[Timeline] = deque()
        self._lock = threading.RLock()
        self._takes, self._shrinking = 0, False

    def raise_on(self, stream: StreamRef) -> Fence:
        with self._lock:
            timeline = self._take()
        fence = Fence(timeline, timeline.cell.promised() + 1)
        timeline.write_on(stream, fence.value)
        self._timelines.append(timeline)
        return fence

    def _take(self) -> Timeline:
        self._takes += 1
        for _ in range(min(len(self._timelines), 4)):
            timeline = self._timelines.popleft()
            if timeline.writes_pending():
                self._timelines.append(timeline)
            elif not timeline.cell.failure():
                return timeline
        if not self._shrinking:
            self._shrinking = True
            self._context.reaper.start(self._shrink_at_rest())
        return Timeline.new(self._context)

    def _shrink_at_rest(self) -> Job:
        """Once idle, drop all the timelines but one, since each keeps its page mapped."""
        while True:
            takes = self._takes
            yield IDLE
            with self._lock:
                held = self._timelines.copy()
                if takes == self._takes and not any(map(Timeline.writes_pending, held)):
                    for timeline in sorted(held, key=lambda timeline: timeline.block.id)[1:]:
                        self._timelines.remove(timeline)
                    self._shrinking = False
                    return


_timelines = fork.per_process(_Timelines)


def fence_after(stream: StreamRef) -> Fence | None:
    """A fence that is reached when `stream` has done its present work; `None` if it is idle."""
    state = stream.state()
    if state == ext.IS_CAPTURING:
        raise ValueError("cannot export from a stream that is being captured into a graph")
    return _timelines(stream.context).raise_on(stream) if state == ext.IS_BUSY else None
