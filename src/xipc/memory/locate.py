"""Finding the allocation under an array."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from xipc._native import ext
from xipc.backend import Allocation, Kind
from xipc.memory import dtypes, segments, twins
from xipc.memory.held import Held
from xipc.memory.layout import layout_of
from xipc.memory.storage import CPU, Storage
from xipc.memory.views import Reader, View
from xipc.runtime import fork
from xipc.runtime.arguments import integer
from xipc.runtime.block import Addresses, addresses
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamRef

PAGEABLE = "it is ordinary host memory, which no other process can map"


@dataclass(frozen=True)
class Inspection:
    """What `Device.inspect` found. An importer of any part can reach the whole allocation."""

    kind: str
    """Ordinary host memory is `"pageable"`."""
    base: int
    """The allocation's address."""
    nbytes: int
    """The allocation's size."""
    offset: int
    """Where in it the array starts."""
    device: int | None
    exportable: bool
    reason: str | None
    """Why it cannot be exported."""


_booking = fork.per_process(threading.RLock)


def book_imports() -> None:
    """Make a `Storage` for each import that C made without one, so that searches find it."""
    if ext.any_unbooked():
        with _booking():
            ext.book_imports()


def find_storage(view: View, known: Addresses) -> None:
    """Fill in `view.storage` if a framework's array lies in xipc's own or imported memory."""
    if view.storage is not None:
        return
    low, high = view.ptr + view.layout.low, view.ptr + view.layout.high
    start, blocks = known.find(low)
    if not blocks:
        return
    if any(block.recycled for block in blocks) and (holdings := ext.holdings_at(low)):
        storage, *others = map(Held, holdings)
        _place(view, storage, start, others)
        return
    book_imports()
    blocks = [block for block in blocks if high - start <= block.memory.nbytes]
    found, candidates = twins.candidates(blocks, low - start)
    if found is not None:
        _place(view, found, start, candidates)


def _place(
    view: View, storage: Storage, start: int, others: Sequence[Storage | twins.Twins]
) -> None:
    view.storage, view.twins = storage, others
    view.offset, view.context = view.ptr - start, storage.context
    view.flagged = view.flagged or storage.readonly


def allocation_under(view: View) -> Allocation | None:
    layout = view.layout
    if (ours := segments.allocation_at(view.ptr + layout.low)) or view.context.dlpack_device == CPU:
        return ours
    return view.context.locate(view.ptr + layout.low, layout.high - layout.low)


def refusal(context: Context, allocation: Allocation) -> str | None:
    """Why a framework's allocation cannot be exported, if it cannot."""
    if allocation.reason:
        return allocation.reason
    kind = context.driver.kinds.get(allocation.kind)
    if kind is None:
        return f"{context} cannot share {allocation.kind!r} memory"
    return kind_refusal(kind, allocation.nbytes)


def kind_refusal(kind: Kind, nbytes: int) -> str | None:
    if not kind.exportable:
        return f"it is {kind.name!r} memory: {kind.reason}"
    if kind.max_nbytes is not None and nbytes > kind.max_nbytes:
        return f"it is {nbytes} bytes of {kind.name!r} memory: {kind.reason}"
    return None


def inspect(home: Context, target: AnyArray | int) -> Inspection:
    if isinstance(target, int):
        ptr = integer("the pointer", target, 1 << 64)
        view = View(StreamRef(home), ptr, layout_of(dtypes.BYTE, (), None), None)
    else:
        view = Reader(home).read(target)
    if view.storage is not None:
        base, block = view.ptr - view.offset, view.storage.block
    else:
        base, blocks = addresses().find(view.ptr)
        block = blocks[0] if blocks else None
    if block is not None:
        kind, nbytes = block.kind.name, block.memory.nbytes
        device, reason = block.context.info.index, kind_refusal(block.kind, 0)
    elif not view.layout.nbytes:
        return Inspection("empty", view.ptr, 0, 0, view.context.info.index, True, None)
    elif found := allocation_under(view):
        kind, base, nbytes, device = found[:4]
        reason = refusal(view.context, found)
    else:
        low, high = view.layout.low, view.layout.high
        return Inspection("pageable", view.ptr + low, high - low, -low, None, False, PAGEABLE)
    return Inspection(kind, base, nbytes, view.ptr - base, device, reason is None, reason)
