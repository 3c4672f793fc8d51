"""What both ends of a channel see. The layout is a released format: see docs/formats.md."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from xipc._native import ext
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout, aligned
from xipc.memory.storage import Storage
from xipc.memory.views import View
from xipc.runtime.context import host
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.sharing.protocol.messages import malformed
from xipc.sync.stream import stream_of

CHANNEL_VERSION = 1
MAX_SLOTS = 1024
HEADER_BYTES = 256 * 1024
_HEAD = struct.Struct("<III")  # the form, then the sizes of the body and of the metadata
HEADER_ROOM = HEADER_BYTES - _HEAD.size

# Words of the control block. The sequence number in each slot follows them.
NEWEST, END, ABORTED, SLOT_SEQ = range(4)
SLOT_BITS = 10

# A receiver's row is its `READY` word, then for each slot `RELEASED` and `TICKET`.
READY, RELEASED, TICKET = range(3)
HELD = 1 << 62
"""The ticket of a slot that is in use: one that the receiver's signal never reaches."""
LEFT = HELD - 1
"""What a receiver promises on its signal when it closes."""


class Form(IntEnum):
    MESSAGE = 1
    BEGIN = 2
    PART = 3


def host_buffer(nbytes: int) -> Buffer:
    context = host()
    return Buffer(Storage.allocate(StreamRef(context), context.kind("device"), nbytes), 0, nbytes)


def row_bytes(slots: int) -> int:
    return 8 * (1 + 2 * slots)


def control_bytes(slots: int) -> int:
    return HEADER_BYTES * (1 + slots)


def catching_up(stream: StreamRef, on_the_cpu: bool) -> Callable[[], bool]:
    """An end that touches its slot `on_the_cpu` must first see out the work now on its stream."""
    return StreamMarker(stream).done if on_the_cpu and not stream.inline else lambda: True


class HostWords:
    """Host memory as bytes and as 64-bit words. `load` and `store` are sequentially consistent."""

    def __init__(self, buffer: object, nbytes: int) -> None:
        if not isinstance(buffer, Buffer) or not buffer._host_ptr or buffer.nbytes < nbytes:
            raise malformed("a channel's control memory is missing or too small")
        if buffer.readonly or buffer._host_ptr % 8:
            raise malformed("a channel's control memory is read-only or misaligned")
        self._storage, self._address = buffer._checked(), buffer._host_ptr
        self.bytes = memoryview((ctypes.c_char * nbytes).from_address(self._address)).cast("B")
        self.words = self.bytes.cast("Q")

    def load(self, index: int) -> int:
        return ext.load_word(self._address + 8 * index)

    def store(self, index: int, value: int) -> None:
        ext.store_word(self._address + 8 * index, value)


class SlotUse(Storage):
    """The ring, as one message's arrays see it: their consumers wait for that message's stream."""

    __slots__ = ("others", "stream")

    def __init__(self, ring: Storage, stream: StreamRef) -> None:
        super().__init__(ring.context, None, ring.lifetime, ring.readonly, ring.lease)
        self.block, self.stream = ring.block, stream  # set here, so as not to be listed as its user
        self.others: list[StreamRef] = []

    def use(self, stream: StreamRef) -> None:
        self.lifetime.track(stream)
        if stream[:2] != self.stream[:2]:
            StreamMarker(self.stream).wait_on(stream, FOREVER)
            if all(stream[:2] != other[:2] for other in self.others):
                self.others.append(stream)

    def hand_to(self, stream: StreamRef | None) -> None:
        if stream is None:
            self.stream.synchronize()
        else:
            self.use(stream)

    def rejoin(self) -> None:
        """Make the message's stream wait for every other one that was handed its arrays."""
        while self.others and self.lifetime.usable:
            StreamMarker(self.others.pop()).wait_on(self.stream, FOREVER)


class Ring:
    def __init__(self, data: Buffer, control: object, slots: int, slot_bytes: int) -> None:
        self.slots, self.slot_bytes = slots, slot_bytes
        self.stride = aligned(slot_bytes)
        if data.nbytes < slots * self.stride or data._offset:
            raise malformed("a channel's ring is smaller than its slots")
        self.storage = data._checked()
        self.context, self.ptr = self.storage.context, data.ptr
        self.control = HostWords(control, control_bytes(slots))
        self.on_host = self.storage.host_ptr is not None
        self._latest = self._default = StreamRef(self.context)

    def stream(self, stream: object, framework: Framework | None) -> StreamRef:
        if stream is None:
            return self._default if framework is None else framework.current_stream(self.context)
        return stream_of(self.context, stream)

    def stream_for(self, stream: object, views: Sequence[View]) -> StreamRef:
        """The named stream, else the current one of the first array that is on this device."""
        if stream is None:
            return next(
                (v.stream for v in views if v.stream.context is self.context), self._default
            )
        return stream_of(self.context, stream)

    def slot_ptr(self, slot: int) -> int:
        return self.ptr + slot * self.stride

    def switch_to(self, stream: StreamRef, deadline: Deadline = FOREVER) -> None:
        """This end has one signal, so its streams must write it in turn."""
        if stream.handle != self._latest.handle:
            self.storage.lifetime.track(stream)
            if not self._latest.inline:
                StreamMarker(self._latest).wait_on(stream, deadline)
            self._latest = stream

    def array(
        self, use: SlotUse | None, offset: int, layout: Layout, framework: Framework | None
    ) -> Any:
        """`use` may be `None` only if `Ring.use` gave that."""
        if use is None:
            assert framework is not None
            return framework.make(self.storage, offset, layout)
        array = Array(use, offset, layout)
        return array if framework is None else framework.convert(array)

    def use(
        self, stream: StreamRef, framework: Framework | None, layouts: Any, deadline: Deadline
    ) -> SlotUse | None:
        """`None` when the framework's arrays can be made without asking it for a stream."""
        if self.on_host and framework is not None and not stream.inline:
            stream.synchronize(deadline)  # the framework would wait too, but with no time-out
        direct = framework is not None and all(map(framework.can_make, layouts))
        return (
            None
            if direct and (not self.on_host or stream.inline)
            else SlotUse(self.storage, stream)
        )

    def write_header(self, slot: int, form: int, body: bytes, meta: bytes) -> None:
        header = _HEAD.pack(form, len(body), len(meta)) + body + meta
        start = HEADER_BYTES * (1 + slot)
        self.control.bytes[start : start + len(header)] = header

    def read_header(self, slot: int) -> tuple[int, bytes, bytes]:
        memory, start = self.control.bytes, HEADER_BYTES * (1 + slot)
        form, body, meta = _HEAD.unpack_from(memory, start)
        if body + meta > HEADER_ROOM:
            raise malformed(f"a message's header claims {body + meta} bytes")
        start += _HEAD.size
        middle = start + body
        return (
            form,
            bytes(memory[start:middle]),
            bytes(memory[middle : middle + meta]) if meta else b"",
        )
