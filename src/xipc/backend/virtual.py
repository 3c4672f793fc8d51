"""The `virtual` kind for any vendor: chunks of memory mapped side by side in one range."""

import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self, TypeAlias

from xipc.backend.errors import InvalidHandleError, XipcError
from xipc.backend.interface import Descriptor, Memory

_ADDRESS_SPACE = 1 << 47
_Step: TypeAlias = tuple[Literal["release", "unreserve", "unmap"], tuple[int, ...]]
"""A call that undoes another. It is plain data, which the collector does not track."""


class VirtualCalls(ABC):
    """The driver calls behind `VirtualMemory`. A chunk is an int of the vendor's choosing."""

    granularity: int
    """The minimum. Every size passed in is a multiple of it."""
    step: int = 0
    """If new chunks are to be coarser than that, their sizes are multiples of this."""
    allows_from_start: bool = False
    """`allow` must be given all that is mapped in the range, and not the new chunk alone."""
    host_visible: bool = False
    free_stalls: bool = False
    chunks_are_fds: bool = False
    """Importers can be sent the chunk itself, which saves a second fd for each."""
    exports_again: bool = False
    """A chunk can be exported anew after its fd was closed."""

    @abstractmethod
    def create(self, nbytes: int) -> int: ...

    @abstractmethod
    def export_chunk(self, chunk: int) -> int:
        """A new fd, which the caller owns. Unless `exports_again`, called once for a chunk."""

    @abstractmethod
    def import_chunk(self, fd: int, nbytes: int) -> int:
        """`fd` stays the caller's, and stays open until the chunk has been made accessible."""

    @abstractmethod
    def release(self, chunk: int) -> None:
        """Drop this reference to the chunk. Its memory must last while it is still mapped."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int: ...

    @abstractmethod
    def unreserve(self, ptr: int, nbytes: int) -> None: ...

    @abstractmethod
    def map(self, ptr: int, nbytes: int, chunk: int) -> None:
        """Must fail if the chunk is smaller than `nbytes`."""

    @abstractmethod
    def unmap(self, ptr: int, nbytes: int) -> None: ...

    @abstractmethod
    def allow(self, ptr: int, nbytes: int, readonly: bool) -> None:
        """Make the chunk that was mapped last accessible."""


class VirtualMemory(Memory):
    """Build one with `allocate`, `from_descriptor` or `from_chunks`."""

    def __init__(self, calls: VirtualCalls) -> None:
        self.ptr = self.nbytes = self._reserved = 0
        self.free_stalls = calls.free_stalls
        self._calls = calls
        self._chunks: list[tuple[int, int]] = []  # (chunk, nbytes)
        self._fds: list[int] = []
        self._undo: tuple[_Step, ...] = ()

    @classmethod
    def allocate(cls, calls: VirtualCalls, nbytes: int, max_nbytes: int) -> Self:
        self = cls(calls)
        self._extend(nbytes, max_nbytes)
        return self

    @classmethod
    def from_descriptor(cls, calls: VirtualCalls, descriptor: Descriptor, readonly: bool) -> Self:
        sizes = _chunk_sizes(descriptor, calls.granularity)
        self = cls(calls)
        with self._attempt() as undo:
            ptr = self._reserve(undo, sum(sizes))
            end = ptr
            for fd, nbytes in zip(descriptor.fds, sizes, strict=True):
                chunk = calls.import_chunk(fd, nbytes)
                try:
                    self._map(undo, ptr, end, nbytes, chunk, readonly)
                finally:
                    calls.release(chunk)
                end += nbytes
            self._commit(undo, ptr, end - ptr)
        return self

    @classmethod
    def from_chunks(cls, calls: VirtualCalls, ptr: int, chunks: Iterable[tuple[int, int]]) -> Self:
        """Take over `(chunk, nbytes)` references to what someone else mapped at `ptr`."""
        self = cls(calls)
        with self._attempt() as undo:
            for chunk, nbytes in chunks:
                undo.append(("release", (chunk,)))
                self._chunks.append((chunk, nbytes))
            self._commit(undo, ptr, sum(nbytes for _, nbytes in self._chunks))
        return self

    def grow(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            self._extend(nbytes, 2 * nbytes)

    def exchange_for_a_copy(self, copy: Callable[[int, int, int], None]) -> None:
        """Put a new, writable chunk with the same bytes under an import's addresses.

        `copy` takes a destination, a source and a size, and returns when it has finished.
        """
        calls, ptr, nbytes = self._calls, self.ptr, self.nbytes
        with self._attempt() as undo:
            chunk = calls.create(nbytes)
            undo.append(("release", (chunk,)))
            with self._attempt() as aside:
                other = self._reserve(aside, nbytes)
                self._map(aside, other, other, nbytes, chunk, readonly=False)
                copy(other, ptr, nbytes)
            mapped = [step for step in self._undo if step[0] == "unmap"]
            self._undo = tuple(step for step in self._undo if step[0] != "unmap")
            self._take_back(mapped)
            self._map(undo, ptr, ptr, nbytes, chunk, readonly=False)
            self._chunks, self._reserved = [(chunk, nbytes)], nbytes
            self._commit(undo, ptr, nbytes)

    @property
    def fds_to_export(self) -> int:
        """How many new fds a call of `export` would open."""
        return 0 if self._calls.chunks_are_fds else len(self._chunks) - len(self._fds)

    def export(self) -> Descriptor:
        chunks, sizes = [chunk for chunk, _ in self._chunks], [size for _, size in self._chunks]
        while self.fds_to_export:
            self._fds.append(self._calls.export_chunk(chunks[len(self._fds)]))
        fds = chunks if self._calls.chunks_are_fds else self._fds
        return Descriptor(struct.pack(f"<{len(sizes)}Q", *sizes), tuple(fds))

    def withdraw(self) -> None:
        if self._calls.exports_again:
            self._close_fds()

    def free(self) -> None:
        try:
            self._close_fds()
        finally:
            steps, self._undo = [*self._undo], ()
            self._take_back(steps)

    @contextmanager
    def _attempt(self) -> Iterator[list[_Step]]:
        """The steps that the block has not committed are taken back."""
        undo: list[_Step] = []
        try:
            yield undo
        finally:
            self._take_back(undo)

    def _take_back(self, steps: list[_Step]) -> None:
        try:
            while steps:
                call, arguments = steps.pop()
                getattr(self._calls, call)(*arguments)
        finally:
            if steps:  # one that fails does not stop the rest
                self._take_back(steps)

    def _close_fds(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _extend(self, nbytes: int, room: int) -> None:
        calls = self._calls
        step = calls.step or calls.granularity
        nbytes += -nbytes % step
        added = nbytes - self.nbytes
        ptr, reserved = self.ptr, self._reserved
        with self._attempt() as undo:
            chunk = calls.create(added)
            undo.append(("release", (chunk,)))
            if nbytes > reserved:
                reserved = max(nbytes, room + -room % step)
                ptr = end = self._reserve(undo, reserved)
                for old, size in self._chunks:
                    self._map(undo, ptr, end, size, old, readonly=False)
                    end += size
            self._map(undo, ptr, ptr + self.nbytes, added, chunk, readonly=False)
            self._chunks.append((chunk, added))
            self._reserved = reserved
            self._commit(undo, ptr, nbytes)

    def _reserve(self, undo: list[_Step], nbytes: int) -> int:
        ptr = self._calls.reserve(nbytes)
        undo.append(("unreserve", (ptr, nbytes)))
        return ptr

    def _map(
        self, undo: list[_Step], start: int, ptr: int, nbytes: int, chunk: int, readonly: bool
    ) -> None:
        try:
            self._calls.map(ptr, nbytes, chunk)
        except KeyboardInterrupt:
            # It may be mapped. Freeing its addresses would then fail, and hide the interrupt.
            with suppress(XipcError):
                self._calls.unmap(ptr, nbytes)
            raise
        undo.append(("unmap", (ptr, nbytes)))
        first = start if self._calls.allows_from_start else ptr
        self._calls.allow(first, ptr + nbytes - first, readonly)

    def _commit(self, undo: list[_Step], ptr: int, nbytes: int) -> None:
        steps, undo[:] = tuple(undo), []
        self._undo += steps
        self.ptr, self.nbytes = ptr, nbytes
        self.host_ptr = ptr if self._calls.host_visible else None


def _chunk_sizes(descriptor: Descriptor, granularity: int) -> tuple[int, ...]:
    count = len(descriptor.fds)
    if not count or len(descriptor.data) != 8 * count:
        raise InvalidHandleError(
            f"the exporter sent {count} chunks and {len(descriptor.data)} bytes of sizes for them"
        )
    sizes = struct.unpack(f"<{count}Q", descriptor.data)
    for nbytes in sizes:
        if not nbytes or nbytes % granularity:
            raise InvalidHandleError(
                f"the exporter sent a chunk of {nbytes} bytes, which is not a positive multiple "
                f"of the granularity, {granularity}"
            )
    if sum(sizes) > _ADDRESS_SPACE:
        raise InvalidHandleError(
            f"the exporter's chunks add up to {sum(sizes)} bytes, which overflows the address space"
        )
    return sizes
