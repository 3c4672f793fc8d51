"""One claim on a block, shared by every buffer, array and tensor made from it."""

from collections.abc import Hashable
from typing import Protocol, Self

from xipc.backend import Kind
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER
from xipc.runtime.lifetime import ImportLease, Lifetime, StreamMarker, StreamRef, Streams
from xipc.runtime.weak import note_weakly

CPU = (1, 0)
_MANY_COPIES = 8


class _Token:
    """Holds a storage for one framework's array, so that `Block.tokens` can count those arrays."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: "Storage") -> None:
        self.storage = storage


class _Twins(Protocol):
    """What a storage tells the other imports of the same bytes; see twins.py."""

    def note_streams(self, storage: "Storage") -> None: ...
    def note_copy(self, storage: "Storage") -> None: ...


class Storage:
    """An import has a `lease`, which is None for this process's own. An empty one has no block."""

    __slots__ = (
        "__weakref__",
        "block",
        "context",
        "copies",
        "extents",
        "lease",
        "lifetime",
        "readonly",
        "twin_number",
        "twins",
    )
    extents: list[int]
    """The start and end of each range that an import covers. The exporter may reuse the rest."""
    twin_number: int

    def __init__(
        self,
        context: Context,
        block: Block | None,
        lifetime: Lifetime,
        readonly: bool = False,
        lease: ImportLease | None = None,
    ) -> None:
        self.context, self.block, self.lifetime = context, block, lifetime
        self.readonly, self.lease = readonly, lease
        self.copies: dict[Hashable, StreamMarker] | None = None
        """On each stream, the latest copy that xipc has enqueued into it."""
        self.twins: _Twins | None = None
        if lease is None:
            self.make_findable()
        else:
            self.extents = []

    @classmethod
    def allocate(cls, stream: StreamRef, kind: Kind, nbytes: int, max_nbytes: int = 0) -> Self:
        context = stream.context
        block = Block.allocate(context, kind, nbytes, max_nbytes, stream.handle)
        lifetime = Lifetime(context.reaper, block)
        lifetime.track(stream)
        if block.memory.stream_ordered:
            lifetime.allocated = StreamMarker(stream)
        return cls(context, block, lifetime)

    @property
    def ptr(self) -> int:
        return self.block.memory.ptr if self.block else 0

    @property
    def host_ptr(self) -> int | None:
        if self.block is None:
            return 0 if self.context.dlpack_device == CPU else None
        return self.block.memory.host_ptr

    @property
    def is_private(self) -> bool:
        """Whether its user may write it, and nobody else sees that."""
        return False

    def make_findable(self) -> None:
        """Let `find_storage` trace a framework's array in these bytes back to this storage."""
        if self.block is not None:
            note_weakly(self.block.users, self)

    def token(self) -> object:
        """The object that a framework's new array must hold, to keep this storage alive."""
        if self.block is None or (tokens := self.block.tokens) is None:
            return self
        note_weakly(tokens, token := _Token(self))
        return token

    def streams(self) -> Streams:
        """The streams that have used it."""
        return self.lifetime.streams.copy()

    def use(self, stream: StreamRef) -> None:
        """Make `stream` wait until the memory is ready, and keep the memory for its work."""
        self.lifetime.use(stream)
        if self.twins is not None:
            self.twins.note_streams(self)

    def track(self, stream: StreamRef) -> None:
        """Keep the memory until `stream` is done with it, but make the stream wait for nothing."""
        self.lifetime.track(stream)
        if self.twins is not None:
            self.twins.note_streams(self)

    def note_copy(self, marker: StreamMarker) -> None:
        """Note that xipc has enqueued a copy into it, up to `marker`, for `hand_to` to wait for."""
        earlier = self.copies or {}
        if len(earlier) >= _MANY_COPIES and marker.key not in earlier:
            earlier = {key: copy for key, copy in earlier.items() if not copy.done()}
        self.copies = {**earlier, marker.key: marker}
        if self.twins is not None:
            self.twins.note_copy(self)

    def awaits_a_copy(self) -> bool:
        return not all(copy.done() for copy in (self.copies or {}).values())

    def is_ready_for(self, stream: StreamRef) -> bool:
        """Whether `hand_to` would have nothing to wait for."""
        if not self.copies and self.lifetime.allocated is None:
            return True
        markers = self.lifetime.allocated, *(self.copies or {}).values()
        return all(each.key == stream.key or each.done() for each in markers if each)

    def hand_to(self, stream: StreamRef | None) -> None:
        """As `use`, and also wait for xipc's copies into it. With `None`, this thread waits."""
        copies = list(self.copies.values()) if self.copies else ()
        if stream is None:
            self.lifetime.wait()
            for copy in copies:
                copy.wait(FOREVER)
            return
        self.use(stream)
        if copies and not stream.is_capturing():
            for copy in copies:
                copy.wait_on(stream, FOREVER)
