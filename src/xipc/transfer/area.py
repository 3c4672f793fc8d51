"""Shared memory that holds messages, in a ring or a queue. See _native/arrays/message_memory.h."""

from collections.abc import Iterable, Sequence

from xipc._native import ext
from xipc.memory import frameworks
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout
from xipc.memory.storage import CPU, Storage
from xipc.memory.window import storage_of
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import Lifetime, StreamMarker, StreamRef
from xipc.sync.stream import stream_of


class SlotUse(Storage):
    """The area's storage, as one message's arrays see it. Consumers wait for its `stream`."""

    __slots__ = ("others", "stream")

    def __init__(self, area: Storage, stream: StreamRef) -> None:
        super().__init__(area.context, None, area.lifetime, area.readonly, area.lease)
        self.block, self.stream = area.block, stream  # set late, to stay out of `block.users`
        self.others: list[StreamRef] = []

    def use(self, stream: StreamRef) -> None:
        self.track(stream)
        if stream.key != self.stream.key:
            StreamMarker(self.stream).wait_on(stream, FOREVER)
            if all(stream.key != other.key for other in self.others):
                self.others.append(stream)

    def hand_to(self, stream: StreamRef | None) -> None:
        if stream is None:
            self.stream.synchronize()
        else:
            self.use(stream)

    def rejoin(self) -> None:
        """Make the message's stream wait for every other one that was handed its arrays."""
        rejoin(self.stream, self.others, self.lifetime)


def rejoin(stream: StreamRef, others: list[StreamRef], lifetime: Lifetime) -> None:
    while others and lifetime.usable:
        StreamMarker(others[0]).wait_on(stream, FOREVER)
        del others[0]  # only now, so that an interrupted call can be made again


class Area:
    """The part of an area that is in Python. C calls `resolve`, `track` and `arrays`."""

    def set_up_area(self, data: Buffer, written: Iterable[Lifetime]) -> "ext.MemoryFields":
        """Returns the fields of C's `MessageMemory`.

        `written` has the lifetimes of other memory that the area's streams write or wait on.
        """
        self.storage = storage = storage_of(data)
        if storage.block is not None:
            storage.block.recycled = True
        self.context, self.ptr = storage.context, data.ptr
        self.on_host = storage.host_ptr is not None
        self.default_stream = StreamRef(self.context)
        self._lifetimes = [storage.lifetime, *written]
        return {
            "storage": storage,
            "ptr": self.ptr,
            "tensor_ptr": storage.host_ptr or self.ptr,
            "device": CPU if self.on_host else self.context.dlpack_device,
            "on_host": self.on_host,
        }

    def resolve(self, framework: str | None, stream: object) -> ext.Route:
        """A call's framework, exchange API and stream, and whether C may cache that answer.

        C may do so if it can tell by itself when the current stream has changed.
        """
        maker = None if framework is None else frameworks.named(framework)
        exchange = None if maker is None else maker.exchange
        if framework is not None:
            self.context.admit(framework)
        if stream is not None:
            return ext.Route(maker, exchange, stream_of(self.context, stream), False)
        if maker is None:
            return ext.Route(None, None, self.default_stream, True)
        ref = maker.current_stream(self.context)
        exchanges = exchange is not None and self.context.conventions.cuda_protocols
        askable = exchanges and not self.on_host and not (ref.owner or ref.thread)
        return ext.Route(maker, exchange, ref, askable or self.context.dlpack_device == CPU)

    def track(self, stream: StreamRef) -> None:
        for lifetime in self._lifetimes:
            lifetime.track(stream)

    def arrays(
        self,
        start: int,
        stream: StreamRef,
        maker: Framework | None,
        layouts: Sequence[Layout],
        offsets: Sequence[int],
        deadline: Deadline,
    ) -> tuple[list[AnyArray], SlotUse]:
        use = SlotUse(self.storage, stream)
        return self.arrays_in(use, start, maker, layouts, offsets, deadline), use

    def arrays_in(
        self,
        use: SlotUse,
        start: int,
        maker: Framework | None,
        layouts: Sequence[Layout],
        offsets: Sequence[int],
        deadline: Deadline,
    ) -> list[AnyArray]:
        if self.on_host and maker is not None and not use.stream.inline:
            use.stream.synchronize(deadline)  # the framework would wait too, but with no time-out
        places = zip(offsets, layouts, strict=True)
        arrays = [Array(use, start + offset, layout) for offset, layout in places]
        return arrays if maker is None else list(map(maker.convert, arrays))
