"""The driver's own handles, for programs that do not use xipc. They carry no lease."""

from dataclasses import dataclass, field, replace

from xipc._native import ext
from xipc.backend import Descriptor
from xipc.backend.errors import BackendUnavailableError, InvalidHandleError, NotExportableError
from xipc.memory.buffer import Buffer
from xipc.memory.locate import find_storage
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.runtime.arguments import integer
from xipc.runtime.block import Block, addresses
from xipc.runtime.context import Context, context_of, device_with, host
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import Lifetime, StreamRef
from xipc.sharing.exporting.spots import spots_of
from xipc.sync.counter import Counter, NativeEvent, counter_of
from xipc.sync.event import Event, ForeignEvent
from xipc.sync.timeline import Timeline

_EVENT = "event"
_NOT_OURS = "another program owns it, and xipc holds no lease that it could pass on"


@dataclass(frozen=True)
class NativeHandle:
    """What the driver's import calls need. `docs/interop.md` gives `data` and `fds` by kind.

    One that `Device.export_native` made keeps its memory and `fds` alive while it is held.
    """

    kind: str
    data: bytes = field(default=b"", repr=False)
    fds: tuple[int, ...] = ()
    offset: int = 0
    """From the start of the allocation to the first byte."""
    nbytes: int | None = None
    """`None` is the rest of the allocation."""
    device: str | None = None
    """The owning GPU's `Device.uuid`. `None` is the importing Device's own."""
    _kept: object = field(default=None, repr=False, compare=False)


def export_native(home: Context, source: AnyArray | Event) -> NativeHandle:
    if isinstance(source, Event):
        counter = counter_of(source)
        if counter.native is None:
            raise NotExportableError(
                f"{counter.timeline.context} has no driver event that can be shared"
            )
        native = counter.native
        return NativeHandle(_EVENT, native.data, device=native.context.info.uuid, _kept=counter)
    view = Reader(home).read(source)
    find_storage(view, addresses())
    if not view.layout.nbytes:
        raise ValueError("an empty array has no memory, and so no handle")
    spot = spots_of([view], readonly=False)[view]
    if isinstance(spot, str):
        raise NotExportableError(f"the driver has no handle for this memory: {spot}")
    block, layout = spot.block, view.layout
    if block.origin:
        raise NotExportableError("only the process that allocated memory can get its driver handle")
    descriptor = block.descriptor()[1]
    block.leave_to_forked_children()
    return NativeHandle(
        block.kind.name,
        descriptor.data,
        tuple(descriptor.fds),
        spot.offset + layout.low,
        layout.high - layout.low,
        block.context.info.uuid,
        (spot, ext.anchor(view.keeper)),
    )


def import_native(home: Context, handle: NativeHandle) -> Buffer | Event:
    if not isinstance(handle, NativeHandle):
        raise TypeError(f"expected an xipc.NativeHandle, not {type(handle).__name__}")
    data = bytes(memoryview(handle.data))
    context = _owner(home, handle.device)
    if handle.kind == _EVENT:
        if not context.driver.ipc_events:
            raise BackendUnavailableError(f"{context} cannot import the driver's events")
        counter = Counter(Timeline.new(context))
        counter.native = NativeEvent.open(context, data)
        return ForeignEvent(counter)
    kind = context.kind(handle.kind)
    if not kind.exportable:
        raise ValueError(f"there are no handles for {kind.name!r} memory: {kind.reason}")
    offset = integer("offset", handle.offset)
    nbytes = None if handle.nbytes is None else integer("nbytes", handle.nbytes)
    if kind.max_nbytes is not None and (nbytes is None or offset + nbytes > kind.max_nbytes):
        raise ValueError(f"give nbytes, of at most {kind.max_nbytes}: {kind.reason}")
    descriptor = Descriptor(data, [integer("an fd", fd, 1 << 31) for fd in handle.fds])
    foreign = replace(kind, exportable=False, growable=False, reason=_NOT_OURS)
    block = Block.open(context, foreign, descriptor, context.info)
    mapped = block.memory.nbytes
    if offset + (nbytes or 0) > mapped:
        del block
        raise InvalidHandleError(
            f"the handle claims bytes up to {offset + (nbytes or 0)} of memory that has {mapped}"
        )
    storage = Storage(context, block, Lifetime(context.reaper, block))
    storage.lifetime.track(StreamRef(context))
    return Buffer(storage, 0, mapped)[offset : None if nbytes is None else offset + nbytes]


def _owner(home: Context, uuid: str | None) -> Context:
    if uuid is None:
        return home
    if uuid == host().info.uuid:
        return host()
    return context_of(home.backend, device_with(home.backend, uuid).index)
