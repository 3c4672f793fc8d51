"""What both ends of a channel see. The layout is a released format: see docs/formats.md.

The steps of the ring are in C, and _native/ring.h gives their protocol.
"""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from xipc._native import ext
from xipc.memory import frameworks
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout, aligned
from xipc.memory.storage import CPU, Storage
from xipc.runtime.context import host
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.sharing.protocol.messages import malformed
from xipc.sync.counter import Counter
from xipc.sync.stream import stream_of

CHANNEL_VERSION = 1
MAX_SLOTS = 1024
HEADER_BYTES = 256 * 1024
HEADER_ROOM = HEADER_BYTES - 12  # after the form, and the sizes of the body and of the metadata

ABORTED = 2
"""The word of the control block that has the last number of an abandoned transfer."""
READY, TICKET = 0, 2
"""In a receiver's row: its ability, which is 0 until it is ready, and the first slot's ticket."""
TAKES_LOANS = 2
"""The least ability of a receiver that knows of ties and loans. Release 0.1 says 1."""
LEFT = (1 << 62) - 1
"""What a receiver promises on its signal when it closes."""


class Form(IntEnum):
    MESSAGE = 1
    BEGIN = 2
    PART = 3


def answer_to(loan: int, mapped: bool) -> int:
    """The ability of a receiver that has tried to map that loan."""
    return (4 * loan + TAKES_LOANS + (not mapped)) % (1 << 64)


def host_buffer(nbytes: int) -> Buffer:
    context = host()
    return Buffer(Storage.allocate(StreamRef(context), context.kind("device"), nbytes), 0, nbytes)


def row_bytes(slots: int, with_bell: bool) -> int:
    """With a bell, the row ends with the word by which the receiver asks for it to be rung."""
    return 8 * (1 + 2 * slots + with_bell)


def control_bytes(slots: int) -> int:
    return HEADER_BYTES * (1 + slots)


class HostWords:
    """Host memory as bytes and as 64-bit words. `load` and `store` are sequentially consistent."""

    def __init__(self, buffer: object, nbytes: int) -> None:
        if not isinstance(buffer, Buffer) or not buffer._host_ptr or buffer.nbytes < nbytes:
            raise malformed("a channel's control memory is missing or too small")
        if buffer.readonly or buffer._host_ptr % 8:
            raise malformed("a channel's control memory is read-only or misaligned")
        self._storage, self.address = buffer._checked(), buffer._host_ptr
        self.bytes = memoryview((ctypes.c_char * nbytes).from_address(self.address)).cast("B")
        self.words = self.bytes.cast("Q")

    def load(self, index: int) -> int:
        return ext.load_word(self.address + 8 * index)

    def store(self, index: int, value: int) -> None:
        ext.store_word(self.address + 8 * index, value)


class SlotUse(Storage):
    """The ring, as one message's arrays see it: their consumers wait for that message's stream."""

    __slots__ = ("others", "stream")

    def __init__(self, ring: Storage, stream: StreamRef) -> None:
        super().__init__(ring.context, None, ring.lifetime, ring.readonly, ring.lease)
        self.block, self.stream = ring.block, stream  # set here, so as not to be listed as its user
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
        while self.others and self.lifetime.usable:
            StreamMarker(self.others[0]).wait_on(self.stream, FOREVER)
            del self.others[0]  # only now, so that an interrupted call can be made again


class Ring:
    """The part of an end that is in Python. C calls `resolve`, `track`, `follow` and `arrays`."""

    def set_up(
        self,
        data: Buffer,
        control: object,
        slots: int,
        slot_bytes: int,
        max_held: int,
        counters: Sequence[Counter],
        kept: object = None,
    ) -> tuple[object, ...]:
        """Returns the fields of C's `Ring`. `filled` is the first of this end's `counters`."""
        self.slots, self.slot_bytes, self.max_held = slots, slot_bytes, max_held
        self.stride = aligned(slot_bytes)
        if data.nbytes < slots * self.stride or data._offset:
            raise malformed("a channel's ring is smaller than its slots")
        self.storage = storage = data._checked()
        self.context, self.ptr = storage.context, data.ptr
        self.control = HostWords(control, control_bytes(slots))
        self.filled = counters[0].timeline
        self.on_host = storage.host_ptr is not None
        self.default_stream = StreamRef(self.context)
        self._lifetimes = [storage.lifetime, *(counter.lifetime for counter in counters)]
        device = CPU if self.on_host else self.context.dlpack_device
        return (
            *(self.filled, storage, (self.control, counters, kept), self.control.address),
            *(self.ptr, storage.host_ptr or self.ptr, slot_bytes, self.stride, device),
            *(slots, max_held, self.on_host),
        )

    def resolve(
        self, framework: str | None, stream: object
    ) -> tuple[Framework | None, ext.Exchange | None, StreamRef, bool]:
        """A call's framework and stream. The last says whether C can tell when they change."""
        maker = None if framework is None else frameworks.named(framework)
        exchange = None if maker is None else maker.exchange
        if framework is not None:
            self.context.admit(framework)
        if stream is not None:
            return maker, exchange, stream_of(self.context, stream), False
        if maker is None:
            return None, None, self.default_stream, True
        ref = maker.current_stream(self.context)
        exchanges = exchange is not None and self.context.conventions.cuda_protocols
        askable = exchanges and not self.on_host and not (ref.owner or ref.thread)
        return maker, exchange, ref, askable or self.context.dlpack_device == CPU

    def slot_ptr(self, slot: int) -> int:
        return self.ptr + slot * self.stride

    def track(self, stream: StreamRef) -> None:
        for lifetime in self._lifetimes:
            lifetime.track(stream)

    def follow(self, earlier: StreamRef, stream: StreamRef, deadline: Deadline) -> None:
        StreamMarker(earlier).wait_on(stream, deadline)

    def arrays(
        self,
        slot: int,
        stream: StreamRef,
        maker: Framework | None,
        layouts: Sequence[Layout],
        offsets: Sequence[int],
        deadline: Deadline,
    ) -> tuple[list[Any], SlotUse]:
        if self.on_host and maker is not None and not stream.inline:
            stream.synchronize(deadline)  # the framework would wait too, but with no time-out
        use, base = SlotUse(self.storage, stream), slot * self.stride
        places = zip(offsets, layouts, strict=True)
        arrays = [Array(use, base + offset, layout) for offset, layout in places]
        return arrays if maker is None else list(map(maker.convert, arrays)), use
