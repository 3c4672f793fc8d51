"""Keeping things alive until nothing refers to them and their streams have moved on."""

import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol

from xipc._native import ext
from xipc.backend.errors import ClosedError, PeerLostError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.reaper import Reaper
from xipc.runtime.weak import note_weakly, still_alive


class StreamRef(ext.StreamRef):
    """A stream, with the device that it belongs to and the object that keeps it alive.

    Two that have the same `key` are the same stream.
    """

    __slots__ = ()
    context: Context

    def idle(self) -> bool:
        return self.state() == ext.IS_IDLE

    def check_not_capturing(self, doing: str) -> None:
        if self.is_capturing():
            raise ValueError(f"cannot {doing} on a stream that is being captured into a graph")

    def synchronize(self, deadline: Deadline = FOREVER) -> None:
        """Wait for what is on the stream now."""
        if not self.context.driver.stream_done(self.handle):
            StreamMarker(self).wait(deadline)


Streams = dict[Hashable, StreamRef]
"""Streams by their `key`."""


class StreamHolder(Protocol):
    def forget(self, keeper: "StreamKeeper") -> None: ...


class StreamKeeper:
    """Keeps a driver's stream alive, for its user and for all the memory that was used on it.

    Once the stream is closed and its work has finished, that memory drops the keeper.
    """

    _numbers = itertools.count(1)

    def __init__(self, context: Context, handle: int) -> None:
        self.context, self.handle, self.closed = context, handle, False
        self.key = StreamRef(context, handle).key
        self.xipc_number = next(self._numbers)
        self._holders: set[weakref.ref[StreamHolder]] = set()

    def held_by(self, holder: StreamHolder) -> None:
        note_weakly(self._holders, holder)
        if self.closed:  # by another thread, in the middle of this call
            self.close()

    def close(self) -> None:
        self.closed = True
        if self._holders:
            stream = StreamRef(self.context, self.handle, self)
            self.context.reaper.retirer.after({self.key: stream}, self._be_forgotten)

    def _be_forgotten(self) -> None:
        for holder in still_alive(self._holders):
            holder.forget(self)


class _Connection(Protocol):
    lost: bool

    def has_ended(self) -> bool: ...


class ImportLease(Protocol):
    """An import's hold on its export. The class is `Lease` in sharing/importing/lease.py."""

    @property
    def connection(self) -> _Connection: ...
    @property
    def id(self) -> bytes: ...
    @property
    def address(self) -> tuple[str, str]:
        """The exporter's socket and folder."""


class StreamMarker:
    """The work on one of this process's streams, up to now. It does not keep the stream alive."""

    __slots__ = ("_context", "_event", "key")

    def __init__(self, stream: StreamRef) -> None:
        self._context, self.key = stream.context, stream.key
        self._event = stream.context.take_event()
        self._event.record(stream.handle)

    def __del__(self) -> None:
        if hasattr(self, "_event"):
            self._context.spare_events.append(self._event)

    def done(self) -> bool:
        return self._event.done()

    def wait(self, deadline: Deadline) -> None:
        deadline.poll(self._event.done, "a stream's work")

    def wait_on(self, stream: StreamRef, deadline: Deadline) -> None:
        ours = self._context
        # The event's driver would take another device's default stream for its own.
        ambiguous = stream.context is not ours and stream.handle <= ext.PER_THREAD
        if ambiguous or stream.context.backend != ours.backend or stream.inline:
            self.wait(deadline)
        elif stream.key != self.key:
            self._event.wait_on(stream.handle)


class Lifetime:
    """When this has been dropped and its streams have drained, `kept` goes and `release` runs."""

    __slots__ = ("__weakref__", "_reaper", "allocated", "on_lost", "retirement", "streams")

    def __init__(
        self, reaper: Reaper, kept: object = None, release: Callable[[], object] | None = None
    ) -> None:
        self._reaper = reaper
        self.streams: Streams = {}
        self.allocated: StreamMarker | None = None
        """Where stream-ordered memory begins to exist. No stream may touch it before that."""
        self.on_lost: list[Callable[[PeerLostError], object]] = []
        """The user's callbacks. The connection holds them weakly, so cycles can be collected."""
        self.retirement = reaper.retirer.when_dropped(self, self.streams, release, kept)

    def end(self) -> None:
        self._reaper.retirer.start(self.retirement)

    @property
    def usable(self) -> bool:
        """Whether xipc's own finalisers may still wait on, or write to, the memory held."""
        ours = self._reaper.born == fork.generation
        return ours and self.retirement() is not None and not sys.is_finalizing()

    def check_usable(self) -> None:
        if self._reaper.born != fork.generation:
            raise fork.inherited()
        # The collector starts a cycle's clean-up before its finalisers. At exit, nothing is freed.
        if self.retirement() is None and not sys.is_finalizing():
            raise ClosedError(
                "this object was dropped as part of a reference cycle, and is being freed, so "
                "__del__ cannot use it; finish with it in a close() method instead"
            )

    def track(self, stream: StreamRef) -> None:
        if stream.thread:  # a thread's own stream may end with it, and the default one covers it
            stream = StreamRef(stream.context)
        known, owner = self.streams.get(stream.key), stream.owner
        if known is None or (owner is not None and owner is not known.owner):
            self.streams[stream.key] = stream
            if isinstance(owner, StreamKeeper):
                owner.held_by(self)

    def forget(self, keeper: StreamKeeper) -> None:
        self.streams.pop(keeper.key, None)

    def use(self, stream: StreamRef) -> None:
        """Order `stream` after the allocation, and keep the memory until its work is done."""
        allocated = self.allocated
        # A graph cannot depend on work outside its capture.
        ordered = allocated and not stream.is_capturing()
        if allocated and ordered and not allocated.done():
            allocated.wait_on(stream, FOREVER)
        self.track(stream)

    def wait(self) -> None:
        """Wait on the host for the allocation."""
        if self.allocated is not None:
            self.allocated.wait(FOREVER)


def others_among(streams: Iterable[StreamRef], stream: StreamRef) -> list[StreamRef]:
    """The distinct `streams`, without `stream` itself and those that run on the calling thread."""
    others = {other.key: other for other in streams if other is not stream and not other.inline}
    others.pop(stream.key, None)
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
    """Hold `keepers` until `stream` has finished the work that it has now."""
    if keepers:
        stream.context.reaper.retirer.queue.keep(stream, keepers)
