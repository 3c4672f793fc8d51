"""Shared memory that holds messages, in a ring or a queue. See _native/arrays/message_memory.h."""

from collections.abc import Iterable

from xipc._native import ext
from xipc.backend import PINNED
from xipc.memory import fleeting, frameworks, private, sources
from xipc.memory.buffer import Buffer
from xipc.memory.storage import CPU, Storage
from xipc.memory.window import storage_of
from xipc.runtime.context import Context
from xipc.runtime.lifetime import Lifetime, StreamRef
from xipc.sync.stream import stream_of


class Area:
    """The part of an area that is in Python. C calls its methods by name."""

    def set_up_area(self, data: Buffer, written: Iterable[Lifetime]) -> "ext.MemoryFields":
        """Returns the fields of C's `MessageMemory`.

        `written` has the lifetimes of other memory that the area's streams write or wait on.
        """
        self.storage = storage = storage_of(data)
        self.context, self.ptr = storage.context, data.ptr
        self.on_host = storage.host_ptr is not None
        pinned = storage.block is not None and storage.block.kind.name == PINNED.name
        self.private_kind = PINNED.name if pinned else "auto"
        """For copies of its arrays, which must be on the same side of the bus as those are."""
        self._lifetimes = [storage.lifetime, *written]
        return {
            "device": CPU if self.on_host else self.context.dlpack_device,
            "on_host": self.on_host,
        }

    def resolve(self, framework: str | None, stream: object) -> ext.Route:
        return route_for(self.context, self.on_host, framework, stream)

    def source_of(self, cls: type) -> sources.Source | None:
        """A GPU's stream copies pinned memory, which is for `Outgoing` to order."""
        pinned = self.on_host and self.context.dlpack_device != CPU
        return None if pinned else sources.source_of(cls, self.context)

    def private_holding(self, nbytes: int, stream: StreamRef) -> ext.Holding:
        return private.holding_of(nbytes, stream, self.private_kind)

    def copy_out(self, source: Storage, ptr: int, nbytes: int, stream: StreamRef) -> ext.Holding:
        return fleeting.copy_out(source, ptr, nbytes, stream, self.private_kind)

    def track(self, stream: StreamRef) -> None:
        for lifetime in self._lifetimes:
            lifetime.track(stream)


def route_for(context: Context, on_host: bool, framework: str | None, stream: object) -> ext.Route:
    """A call's framework and stream, and whether C may use that answer again.

    C may do so if it can tell by itself when the current stream has changed.
    """
    if framework is None:
        return ext.Route(None, stream_of(context, stream), stream is None)
    maker = frameworks.named(framework)
    context.admit(framework)
    frameworks.torch()  # so that it knows xipc, if it is given one of these arrays
    if stream is not None:
        return ext.Route(maker, stream_of(context, stream))
    ref, from_dlpack = maker.current_stream(context), maker.plain_from_dlpack(context)
    if context.dlpack_device == CPU:
        return ext.Route(maker, ref, True, from_dlpack)
    if not on_host and (only := maker.only_stream(context)):
        return ext.Route(maker, only, True, from_dlpack, lambda: only.handle)
    current = maker.current_handle(context)
    exchanges = maker.exchange and context.conventions.cuda_protocols and not on_host
    reusable = bool(current or exchanges) and not (ref.owner or ref.thread)
    return ext.Route(maker, ref, reusable, from_dlpack, current)
