"""One claim on a block, shared by every buffer, array and tensor made from it."""

from typing import Any, Self

from xipc.backend import Kind
from xipc.backend.errors import ClosedError
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER
from xipc.runtime.exportable import Exportable
from xipc.runtime.lifetime import Lane, Lifetime, Mark
from xipc.runtime.weak import note_weakly

CPU = (1, 0)


class Storage:
    """`loan` is an import's lease. An imported empty array has no block."""

    __slots__ = ("__weakref__", "block", "context", "copies", "lifetime", "loan", "readonly")

    def __init__(
        self,
        context: Context,
        block: Block | None,
        lifetime: Lifetime,
        readonly: bool = False,
        loan: Any = None,
    ) -> None:
        self.context, self.block, self.lifetime = context, block, lifetime
        self.readonly, self.loan = readonly, loan
        self.copies: dict[tuple[Context, int], Mark] | None = None
        """On each stream, the latest copy that xipc has enqueued into it."""
        if block is not None:
            note_weakly(block.users, self)

    @classmethod
    def allocate(cls, lane: Lane, kind: Kind, nbytes: int, max_nbytes: int = 0) -> Self:
        context = lane.context
        block = Block.allocate(context, kind, nbytes, max_nbytes, lane.handle)
        lifetime = Lifetime(context.reaper, block)
        lifetime.track(lane)
        if block.memory.stream_ordered:
            lifetime.prerequisites.append(Mark(lane))
        return cls(context, block, lifetime)

    @property
    def ptr(self) -> int:
        return self.block.memory.ptr if self.block else 0

    @property
    def host_ptr(self) -> int | None:
        if self.block is None:
            return 0 if self.context.dlpack_device == CPU else None
        return self.block.memory.host_ptr

    def use(self, lane: Lane) -> None:
        """Order `lane` after the memory's arrival, and outlast its work."""
        self.lifetime.use(lane)

    def hand_to(self, lane: Lane | None) -> None:
        """Order a consumer after all that xipc has enqueued. `None` is the CPU."""
        copies = list(self.copies.values()) if self.copies else ()
        if lane is None:
            self.lifetime.wait()
            for copy in copies:
                copy.wait(FOREVER)
            return
        self.use(lane)
        if copies and not lane.context.driver.stream_capturing(lane.handle):
            for copy in copies:
                copy.wait_on(lane, FOREVER)


class Window(Exportable):
    """The base of `Buffer` and `Array`: a place in a storage."""

    __slots__ = ("__weakref__", "_host_ptr", "_offset", "_ptr", "_storage")

    def __init__(self, storage: Storage, offset: int, parent: "Window | None" = None) -> None:
        """`offset` counts from `parent`, whose range may be older than the block's."""
        self._storage: Storage | None = storage
        if parent is None:
            start, ptr, host_ptr = 0, storage.ptr, storage.host_ptr
        else:
            start, ptr, host_ptr = parent._offset, parent._ptr, parent._host_ptr
        self._offset: int = start + offset
        self._ptr: int = ptr + offset
        self._host_ptr: int | None = None if host_ptr is None else host_ptr + offset

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def ptr(self) -> int:
        """The address that this device's kernels use."""
        self._open()
        return self._ptr

    @property
    def kind(self) -> str:
        storage = self._open()
        return (storage.block.kind if storage.block else storage.context.kind("auto")).name

    @property
    def readonly(self) -> bool:
        return self._open().readonly

    @property
    def device(self) -> int:
        """The index of the device that it is mapped for."""
        return self._open().context.info.index

    def close(self) -> None:
        """Let go of it. The memory stays while views, tensors, exports or streams use it."""
        self._storage = None

    def _open(self) -> Storage:
        storage = self._storage
        if storage is None:
            raise ClosedError(f"this {type(self).__name__} is closed")
        storage.lifetime.check_usable()
        return storage

    def _whereabouts(self) -> str:
        storage = self._storage
        if storage is None:
            return "closed"
        kind = f"{storage.block.kind.name} " if storage.block else ""
        return f"{kind}on {storage.context}{', read-only' if storage.readonly else ''}"
