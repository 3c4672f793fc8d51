"""What both ends of a channel see. Its steps are in C: see _native/core/ring.h."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from xipc._native import ext
from xipc.memory.buffer import Buffer
from xipc.memory.layout import aligned
from xipc.memory.window import offset_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.service.joining import Positive, TicketWelcome
from xipc.service.words import HostWords
from xipc.sharing.protocol.messages import malformed
from xipc.sync.counter import Counter
from xipc.transfer.area import Area


def answer_to(loan: int, mapped: bool) -> int:
    """What a receiver stores in its READY word, to tell the sender whether it mapped `loan`."""
    return (2 * loan + 2 + (not mapped)) % (1 << 64)


def control_bytes(slots: int) -> int:
    return ext.HEADER_BYTES * (1 + slots)


class ChannelWelcome(TicketWelcome):
    what = "channel"
    data: Buffer
    slots: Annotated[int, Meta(ge=1, le=ext.MAX_SLOTS)]
    slot_bytes: Positive
    max_held: Annotated[int, Meta(ge=0)]
    """0 under the policy `block`."""
    first: Positive
    """The number of the first message that is sent after this receiver has joined."""

    def __post_init__(self) -> None:
        if self.max_held > self.slots:
            raise ValueError("a receiver may hold more slots than there are")


class Ring(Area):
    """The part of an end that is in Python. C calls `follow` when the end changes streams."""

    def set_up(
        self,
        data: Buffer,
        control: Buffer,
        slots: int,
        slot_bytes: int,
        max_held: int,
        counters: Sequence[Counter],
        kept: object = None,
    ) -> "ext.RingFields":
        """Returns the fields of C's `Ring`. `filled` is the first of this end's `counters`."""
        self.slots, self.slot_bytes, self.max_held = slots, slot_bytes, max_held
        self.stride = aligned(slot_bytes)
        if data.nbytes < slots * self.stride or offset_of(data):
            raise malformed("a channel's ring is smaller than its slots")
        self.control = HostWords(control, control_bytes(slots))
        self.filled = counters[0].timeline
        return {
            "memory": self.set_up_area(data, (counter.lifetime for counter in counters)),
            "filled": self.filled,
            "kept": (self.control, counters, kept),
            "control": self.control.address,
            "slot_bytes": slot_bytes,
            "stride": self.stride,
            "slots": slots,
            "max_held": max_held,
        }

    def slot_ptr(self, slot: int) -> int:
        return self.ptr + slot * self.stride

    def follow(self, earlier: StreamRef, stream: StreamRef, deadline: Deadline) -> None:
        StreamMarker(earlier).wait_on(stream, deadline)
