"""A backend's `Memory`, freed in the background when the last reference to it goes."""

import itertools
import os
import threading
import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol, cast

from msgspec import Struct

from xipc.backend import Descriptor, DeviceInfo, Kind, Memory, VirtualMemory, WholeMemory, fds
from xipc.backend.errors import FDS_OF_A_CALL, check_free_fds
from xipc.backend.memfd import MEMFD
from xipc.runtime import fork
from xipc.runtime import readonly as readonly_memory
from xipc.runtime.context import Context, host
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.pages import PAGE_KINDS, Pages
from xipc.runtime.reaper import Job
from xipc.runtime.weak import note_weakly, still_alive

_ids = itertools.count(1)
_spared: "set[weakref.ref[Block]]" = set()


class Sharer(Protocol):
    """An importing process, which may have a block's mapping in its cache."""

    def evict(self, block_id: int) -> Callable[[], bool]:
        """Ask the process to unmap the block. The function returned says whether it has."""


class Block:
    """One allocation, or one mapping of another process's.

    `adopted` memory belongs to a framework. A mapping's `origin` is the block's id in the exporter.
    """

    __slots__ = (
        "__weakref__",
        "_addresses",
        "_descriptor",
        "_offers",
        "_remains",
        "adopted",
        "context",
        "id",
        "index",
        "kind",
        "memory",
        "origin",
        "recycled",
        "sharers",
        "tokens",
        "users",
    )

    def __init__(
        self, context: Context, kind: Kind, memory: Memory, origin: int = 0, adopted: bool = False
    ) -> None:
        self.context, self.kind, self.memory = context, kind, memory
        self.origin, self.adopted = origin, adopted
        self.id = new_id()
        self.sharers: list[weakref.ref[Sharer]] = []
        self.users: set[weakref.ref[Any]] = set()
        """Its `Storage`s, for tracing an array back to one. memory/twins.py moves imports out."""
        self.index: object = None
        self.tokens: set[weakref.ref[object]] | None = None
        """A token for each live framework array of the block; see `spare_forked_children`.

        `None` if they are not counted, or if the bytes can be reached in some other way.
        """
        self.recycled = False
        """The block holds messages or snapshots, so it is overwritten even while held."""
        self._offers = 0
        self._descriptor: tuple[int, bytes, bytes] | None = None
        """The size that it was made for, and all of it but the fds."""
        self._addresses = addresses()
        wait = not kind.outlives_exporter
        self._remains = _Remains(context, memory, self.id, self.sharers, wait)
        context.reaper.when_dropped(self, self._remains)
        if not adopted:
            self._list_addresses()

    @classmethod
    def allocate(
        cls,
        context: Context,
        kind: Kind,
        nbytes: int,
        max_nbytes: int = 0,
        stream: int = 0,
        adopted: bool = False,
    ) -> "Block":
        driver, nbytes = context.driver, max(nbytes, 1)

        def allocate() -> Memory:
            if kind.name in PAGE_KINDS:
                return Pages(driver, VirtualMemory.allocate(MEMFD, nbytes, nbytes))
            return driver.allocate(kind.name, nbytes, max(nbytes, max_nbytes), stream)

        return uninterrupted(lambda: cls(context, kind, context.with_retry(allocate), 0, adopted))

    @classmethod
    def open(
        cls,
        context: Context,
        kind: Kind,
        descriptor: Descriptor,
        owner: DeviceInfo,
        readonly: bool = False,
        origin: int = 0,
    ) -> "Block":
        def open_memory() -> Memory:
            if kind.name in PAGE_KINDS:
                mapping = VirtualMemory.from_descriptor(MEMFD, descriptor, readonly=False)
                return Pages(context.driver, mapping)
            memory = context.driver.import_memory(kind.name, descriptor, owner, readonly)
            if readonly:
                readonly_memory.add(context, memory)
            return memory

        return uninterrupted(lambda: cls(context, kind, context.with_retry(open_memory), origin))

    def grow(self, nbytes: int) -> None:
        with self._addresses.changing:
            self.context.with_retry(lambda: self.memory.grow(nbytes))
            self._list_addresses()

    def descriptor(self) -> tuple[int, Descriptor]:
        """The size that an importer will map, and the descriptor to map it from."""
        with self._addresses.changing:
            cached = self._descriptor
            if cached is None or cached[0] != self.memory.nbytes:
                has_no_fds = isinstance(self.memory, WholeMemory)
                cached = self._describe() if has_no_fds else uninterrupted(self._describe)
            self._offers += 1
            nbytes, data, extra = cached
            return nbytes, Descriptor(data, self._remains.fds, extra)

    def withdraw_descriptor(self) -> None:
        """Undo one call of `descriptor`, when the export failed before anyone was sent it."""
        with self._addresses.changing:
            self._offers -= 1
            self._withdraw_unless_offered()

    def spare_forked_children(self) -> None:
        """Have forked children unmap this host memory, which they would otherwise keep allocated.

        A child keeps the mapping if a framework's array or a bare address could still reach it.
        """
        if self.context is host() or self.kind.name in PAGE_KINDS:
            self.tokens = set()
            note_weakly(_spared, self)

    def leave_to_forked_children(self) -> None:
        """Let forked children keep the mapping and fds, since the user has the descriptor."""
        self.tokens = None
        fds.keep(self.id, self._remains.fds)

    def _describe(self) -> tuple[int, bytes, bytes]:
        try:
            descriptor = self.context.with_retry(self.memory.export)
        except BaseException:
            self._withdraw_unless_offered()
            raise
        self._remains.fds = tuple(descriptor.fds)
        self._descriptor = self.memory.nbytes, descriptor.data, descriptor.extra
        fds.note(self.id, self._remains.fds)
        return self._descriptor

    def _withdraw_unless_offered(self) -> None:
        if not self._offers:
            fds.forget(self.id, self._remains.fds)
            self._descriptor, self._remains.fds = None, ()
            self.memory.withdraw()

    def _list_addresses(self) -> None:
        for start in {self.memory.ptr, self.memory.host_ptr or self.memory.ptr}:
            if start not in self._remains.starts:
                self._remains.starts += (start,)
            self._addresses.add(start, self.memory.nbytes, self)


def check_room_for(blocks: Iterable[Block], spare: int = FDS_OF_A_CALL) -> None:
    """Raise if exporting `blocks` would run out of fds. Not every driver can undo an export."""
    virtual = [block for block in blocks if isinstance(block.memory, VirtualMemory)]
    if needed := sum(cast(VirtualMemory, block.memory).fds_to_export for block in virtual):
        action = f"export {needed} more chunk(s) of virtual memory"
        virtual[0].context.with_retry(
            partial(uninterrupted, check_free_fds, action, needed + spare)
        )


def _drop_inherited() -> None:
    for block in still_alive(_spared):
        if block.tokens is not None and not block.tokens:
            fds.forget(block.id, block._remains.fds)  # noqa: SLF001
            readonly_memory.remove(block.memory)
            (block.memory.mapping if isinstance(block.memory, Pages) else block.memory).free()
    _spared.clear()
    fds.close_inherited()


os.register_at_fork(after_in_child=_drop_inherited)


def new_id() -> int:
    return next(_ids)


@fork.per_process
def being_freed() -> set[int]:
    """The ids of the blocks that have been dropped, and whose memory is not back yet."""
    return set()


class _Remains(Struct, gc=False):
    """What outlives a Block, and the job that frees it.

    A model can have thousands of blocks, and each object that the collector tracks brings its next
    walk of the whole heap nearer. So this has tuples and methods, and no lists or closures.
    """

    context: Context
    memory: Memory
    block_id: int
    sharers: list[weakref.ref[Sharer]]
    wait_for_sharers: bool
    starts: tuple[int, ...] = ()
    fds: tuple[int, ...] = ()
    """Those of its descriptor."""

    def __iter__(self) -> Job:
        being_freed().add(self.block_id)
        try:
            for start in self.starts:
                addresses().remove(start)
            unmapped = [sharer.evict(self.block_id) for ref in self.sharers if (sharer := ref())]
            while self.wait_for_sharers and not all(check() for check in unmapped):
                yield None
        except Exception:
            being_freed().discard(self.block_id)  # its memory stays, and nothing may wait for it
            raise
        if self.memory.free_stalls:
            self.context.reaper.when_no_stream_waits(self._free)
        else:
            self._free()

    def _free(self) -> None:
        try:
            self.context.driver.enter_background()
            fds.forget(self.block_id, self.fds)
            readonly_memory.remove(self.memory)
            self.memory.free()
        finally:
            being_freed().discard(self.block_id)
        self.context.trim_later()


class Addresses:
    """Which block lies at an address. Drivers cannot say this of imported memory."""

    def __init__(self) -> None:
        self.changing = threading.RLock()
        """Held while any block's memory grows or is exported."""
        self._lock = threading.RLock()
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}
        self._blocks: dict[int, list[weakref.ref[Block]]] = {}

    def add(self, start: int, nbytes: int, block: Block) -> None:
        # Opening one handle twice can give one address, so a range may have several blocks.
        ref = weakref.ref(block)
        with self._lock:
            self._ends[start] = start + nbytes
            if start in self._blocks:
                self._blocks[start] = [ref, *(r for r in self._blocks[start] if r is not ref)]
            else:
                self._blocks[start] = [ref]
                insort(self._starts, start)

    def remove(self, start: int) -> None:
        with self._lock:
            if start in self._blocks and not any(ref() for ref in self._blocks[start]):
                del self._starts[bisect_left(self._starts, start)]
                del self._blocks[start], self._ends[start]

    def find(self, ptr: int) -> tuple[int, list[Block]]:
        """The start of the range that holds `ptr`, and its blocks."""
        with self._lock:
            if index := bisect_right(self._starts, ptr):
                start = self._starts[index - 1]
                if ptr < self._ends[start]:
                    return start, [block for ref in self._blocks[start] if (block := ref())]
        return 0, []


addresses = fork.per_process(Addresses)
