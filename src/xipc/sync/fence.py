"""How an importer learns that an export is finished: the exporter's stream raises a timeline."""

import threading
from collections import deque
from typing import NamedTuple

from xipc._native import ext
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import IDLE, Job
from xipc.sync.timeline import Timeline


class Fence(NamedTuple):
    """A timeline reaching a value."""

    timeline: Timeline
    value: int

    def done(self) -> bool:
        return self.timeline.cell.value() >= self.value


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
        try:
            fence = Fence(timeline, timeline.cell.promised() + 1)
            timeline.write_on(stream, fence.value)
        finally:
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
            self._context.reaper.start(self._shrink_at_rest())
            self._shrinking = True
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
