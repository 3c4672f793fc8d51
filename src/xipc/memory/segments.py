"""xipc's own memory as the source of a framework's caching allocator.

The framework asks for *segments*, and divides them among its arrays as it always does. xipc cuts
those from a few large *chunks*, since an importer's cost is in the number of allocations. A chunk's
bytes are handed out once, and it is freed when the framework has given back all of its segments.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xipc._native import ext
from xipc.backend import Allocation
from xipc.backend.errors import BackendUnavailableError, DriverError
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.daemons import start_daemon
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.lifetime import Lifetime, StreamRef

ALIGNMENT = 2 << 20
_SMALLEST, _LARGEST = 64 << 20, 1 << 30
_GROWTH = 4
"""A new chunk has this fraction of the unexpected bytes so far. The last one's rest is unused."""
_ROUNDING = 64
"""A framework's segments come to about this fraction more than its arrays."""


class _Chunk:
    def __init__(self, context: Context, nbytes: int) -> None:
        self.block = Block.allocate(context, context.lasting_kind, nbytes, adopted=True)
        self.block.descriptor()  # the slowest step of a first export
        self.lifetime, self.used = Lifetime(context.reaper, self.block), 0

    @property
    def room(self) -> int:
        return self.block.memory.nbytes - self.used


class _Source:
    """The chunks from which one device's segments are being cut."""

    def __init__(self, context: Context) -> None:
        self.context, self.users, self.expected = context, 0, 0
        self.chunks: list[_Chunk] = []

    def chunk_for(self, nbytes: int) -> _Chunk:
        if roomy := [chunk for chunk in self.chunks if chunk.room >= nbytes]:
            return min(roomy, key=lambda chunk: chunk.room)
        usual = (sum(chunk.used for chunk in self.chunks) - self.expected) // _GROWTH
        try:
            return self.add(max(nbytes, min(max(usual, _SMALLEST), _LARGEST)))
        except DriverError:
            return self.add(nbytes)

    def add(self, nbytes: int) -> _Chunk:
        self.chunks.append(chunk := _Chunk(self.context, nbytes + -nbytes % ALIGNMENT))
        _state().chunks[chunk.block.memory.ptr] = chunk
        return chunk


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sources: dict[int, _Source] = {}
        """By device index, while a framework is to allocate there."""
        self.segments: dict[int, _Chunk] = {}
        self.chunks: weakref.WeakValueDictionary[int, _Chunk] = weakref.WeakValueDictionary()
        """By address. They are not in `addresses`, as they count as the framework's memory."""
        self.collecting = False


_state = fork.per_process(_State)
in_use = False


@contextmanager
def serving(context: Context, nbytes: int) -> Iterator[None]:
    """Answer `ext.segment_functions_at` for this device. `nbytes` is how much is expected, or 0."""
    global in_use
    if not context.lasting_kind.outlives_exporter:
        raise BackendUnavailableError(
            f"{context} has no memory that outlives its process; `xipc doctor` shows its kinds"
        )
    state, in_use = _state(), True
    with state.lock:
        if not state.collecting:
            start_daemon("xipc-segments", _collect_for_ever)
            state.collecting = True
        source = state.sources.setdefault(context.info.index, _Source(context))
        source.users += 1
    try:
        if nbytes:
            with state.lock:
                source.expected += source.add(nbytes + nbytes // _ROUNDING).room
        yield
    finally:
        with state.lock:
            source.users -= 1
            if not source.users:
                del state.sources[context.info.index]
                source.chunks.clear()


def allocation_at(ptr: int) -> Allocation | None:
    """The chunk there. Its `identity` is its block."""
    for ref in _state().chunks.valuerefs() if in_use else ():
        if (chunk := ref()) and 0 <= ptr - (memory := chunk.block.memory).ptr < memory.nbytes:
            kind, device = chunk.block.kind.name, chunk.block.context.info.index
            return Allocation(kind, memory.ptr, memory.nbytes, device, chunk.block, None)
    return None


def collect() -> None:
    """Take note of the segments that have been given back."""
    while in_use and (ptr := ext.pop_freed_segment()):
        _state().segments.pop(ptr, None)


def _collect_for_ever() -> None:
    while True:
        ext.await_freed_segment()
        collect()


def _take(nbytes: int, device: int, stream: int) -> int:
    """0 tells the framework that the memory has run out."""
    state, nbytes = _state(), nbytes + -nbytes % ALIGNMENT
    collect()
    with state.lock, suppress(DriverError):
        if (source := state.sources.get(device)) is not None:
            return uninterrupted(_cut, source, nbytes, stream)
    return 0


def _cut(source: _Source, nbytes: int, stream: int) -> int:
    """A framework gives a segment back while its stream may still be working on it."""
    chunk = source.chunk_for(nbytes)
    chunk.lifetime.track(StreamRef(source.context, stream))
    ptr = chunk.block.memory.ptr + chunk.used
    _state().segments[ptr], chunk.used = chunk, chunk.used + nbytes
    return ptr


ext.link(take_segment=_take)
