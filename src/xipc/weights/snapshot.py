"""One of a publisher's copies of the weights: its memory, and filling that."""

from xipc.memory.layout import Layout
from xipc.memory.storage import Storage
from xipc.memory.views import View
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.transfer.copies import Packer, Run
from xipc.transfer.intake import Room
from xipc.transfer.placement import place
from xipc.weights.pages import encode_catalog

_MIB = 1 << 20


class SnapshotMemory:
    """A snapshot's memory, allocated when first filled. `exported` is what `handle` describes."""

    def __init__(self, number: int, context: Context) -> None:
        self.number = number
        self.storage: Storage | None = None
        self.handle, self.exported = "", object()
        self.kind = context.lasting_kind
        self.version = self.exported_for = 0
        """The last version that it was given, and the first that had this `handle`."""

    @property
    def nbytes(self) -> int:
        return self.storage.block.memory.nbytes if self.storage and self.storage.block else 0

    def reserve(self, stream: StreamRef, nbytes: int, keep: int = 0) -> int:
        """Give it at least `nbytes`, with the first `keep` as they are. Returns its address."""
        old = self.storage
        if old is not None:
            old.use(stream)
        if old is not None and old.block is not None and nbytes <= self.nbytes:
            return old.ptr
        if old is not None and old.block is not None and self.kind.growable:
            old.block.grow(nbytes)
            return old.ptr
        new = Storage.allocate(stream, self.kind, nbytes)
        assert new.block is not None
        new.block.spare_forked_children()
        if old is not None and keep:
            stream.context.driver.copy(new.ptr, old.ptr, keep, stream.handle)
        self.storage = new
        return new.ptr


class Filling:
    """A snapshot as the `Sink` of a generator, whose size is known only at its end."""

    def __init__(
        self, memory: SnapshotMemory, packer: Packer, stream: StreamRef, deadline: Deadline
    ) -> None:
        self._memory, self._packer, self._deadline = memory, packer, deadline
        self.stream, self.used, self.begun = stream, 0, False
        self._names: list[str] = []
        self._layouts: list[Layout] = []
        self._offsets: list[int] = []

    def switch_to(self, stream: StreamRef) -> None:
        stream.check_not_capturing("publish")
        StreamMarker(self.stream).wait_on(stream, self._deadline)
        self.stream = stream

    def add(self, name: str, view: View, layout: Layout) -> None:
        self.begun, size = True, self._memory.nbytes
        (offset,), needed = place([layout.nbytes], self.used)
        if needed > size:  # grow in steps: small ones cost chunks, large ones waste memory
            needed = max(needed, size + max(_MIB, min(size // 8, 256 * _MIB), size // 32))
        base = self._memory.reserve(self.stream, needed, keep=self.used)
        if layout.nbytes:
            moves = self._packer.prepare([Run(view, offset, layout, 0, layout.nbytes)], inward=True)
            moves.enqueue(self.stream, base, self._deadline)
        self.note([name], [layout], [offset])

    def room(self) -> Room:
        base = self._memory.reserve(self.stream, self.used)
        return Room(base, self.used, self._memory.nbytes)

    def note(self, names: list[str], layouts: list[Layout], offsets: list[int]) -> None:
        self._names += names
        self._layouts += layouts
        self._offsets += offsets
        if names:
            self.used = max(self.used, offsets[-1] + layouts[-1].nbytes)

    def catalog(self) -> bytes:
        return encode_catalog(self._names, self._layouts, self._offsets)
