"""Memory for a reader's own copies. A driver's allocation is far too slow to make one for each.

A stream has a pool for each size. Work on one stream is in order, so a piece can be used again as
soon as its last array has gone, as with a framework's caching allocator.
"""

import weakref
from collections.abc import Hashable
from contextlib import suppress

from xipc._native import ext
from xipc.backend.errors import DriverError
from xipc.memory.held import lendable
from xipc.memory.storage import Storage
from xipc.runtime import fork
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import IDLE, Job

_SMALLEST_CHUNK = 1 << 20


class _Chunk:
    """One allocation, cut into pieces of one size."""

    def __init__(self, stream: StreamRef, kind: str, size: int, count: int) -> None:
        storage = Storage.allocate(stream, stream.context.kind(kind), size * count)
        self.memory, self.count, self.used = lendable(storage, size * count), count, True
        self._size, self._fresh = size, iter(range(0, size * count, size))
        self._lent: dict[int, _Piece] = {}
        self._returned: list[_Piece] = []

    @property
    def lent(self) -> int:
        return sum(piece() is not None for piece in self._lent.copy().values())

    def take(self, nbytes: int, stream: StreamRef) -> ext.Holding | None:
        self.used = True
        try:
            offset: int | None = self._returned.pop().offset
        except IndexError:
            offset = next(self._fresh, None)
        if offset is None:
            return None
        if stream.owner is not None:  # the driver may have reused a closed stream's handle
            self.memory.storage.lifetime.track(stream)
        piece = _Piece(ticket := _Ticket(), self._returned.append)
        piece.offset = offset
        self._lent[offset] = piece
        return ext.Holding(self.memory, offset, nbytes, stream, ticket, True)


class _Ticket:
    __slots__ = ("__weakref__",)


class _Piece(weakref.ref[_Ticket]):
    """It returns to its chunk when its ticket goes, by a callback that Ctrl-C cannot cut short."""

    __slots__ = ("offset",)
    offset: int


class _Pools:
    def __init__(self) -> None:
        self._chunks: dict[tuple[Hashable, int], tuple[_Chunk, ...]] = {}
        self._trimming = False

    def take(self, nbytes: int, stream: StreamRef, kind: str) -> ext.Holding:
        step = max(ext.ALIGNMENT, 1 << max(0, nbytes.bit_length() - 4))  # wastes at most an eighth
        size = nbytes + -nbytes % step or step
        for chunk in (chunks := self._chunks.get(key := ((stream.key, kind), size), ())):
            if holding := chunk.take(nbytes, stream):
                return holding
        try:  # each chunk takes a file descriptor on some backends, so they grow with the pool
            count = max(1, _SMALLEST_CHUNK // size, sum(each.count for each in chunks) // 8)
            chunk = _Chunk(stream, kind, size, count)
        except DriverError:
            chunk = self._smallest_chunk(stream, kind, size)
        holding = chunk.take(nbytes, stream)
        assert holding is not None
        self._chunks[key] = (*self._chunks.get(key, ()), chunk)
        if not self._trimming:
            stream.context.reaper.start(self._trim_while_any())
            self._trimming = True  # only now, in case Ctrl-C came first
        return holding

    def trim(self, even_if_used: bool) -> None:
        """A chunk that another thread takes from meanwhile lives on in that holding."""
        for key, chunks in self._chunks.copy().items():
            kept = tuple(each for each in chunks if each.lent or (each.used and not even_if_used))
            for chunk in kept:
                chunk.used = False
            if not kept:
                self._chunks.pop(key, None)
            elif len(kept) < len(chunks):
                self._chunks[key] = kept

    def _smallest_chunk(self, stream: StreamRef, kind: str, size: int) -> _Chunk:
        self.trim(even_if_used=True)
        with suppress(DriverError):
            return _Chunk(stream, kind, size, 1)
        lent = [(size, c.lent) for (_, size), chunks in self._chunks.copy().items() for c in chunks]
        raise DriverError(
            f"cannot copy {size} bytes on {stream.context}: out of memory. This process keeps the "
            f"arrays of {sum(count for _, count in lent)} earlier copies, in "
            f"{sum(size * count for size, count in lent)} bytes. Drop some, and ask again."
        )

    def _trim_while_any(self) -> Job:
        while True:
            yield IDLE
            self.trim(even_if_used=False)
            if not self._chunks:
                self._trimming = False
                if not self._chunks:  # else a `take` came in between, and started no job
                    return
                self._trimming = True


_pools = fork.per_process(_Pools)


def holding_of(nbytes: int, stream: StreamRef, kind: str = "auto") -> ext.Holding:
    """Uninitialised bytes that only this process can reach, for work on `stream`."""
    return _pools().take(nbytes, stream, kind)


def copy_of(ptr: int, nbytes: int, stream: StreamRef, kind: str = "auto") -> ext.Holding:
    """Enqueue a copy of those bytes. The caller must keep them until `stream` has made it."""
    holding = _pools().take(nbytes, stream, kind)
    ext.fill_holdings(stream, [(holding, ptr)])
    return holding


def handed_to(copy: ext.Holding, stream: StreamRef) -> ext.Holding:
    """The same bytes, for work on `stream`. The copy's own stream must have finished with them."""
    copy.memory.storage.track(stream)
    return ext.Holding(copy.memory, copy.offset, copy.nbytes, stream, copy)


def give_back_unused() -> None:
    _pools().trim(even_if_used=True)
