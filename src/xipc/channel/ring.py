"""What both ends of a channel see. Its steps are in C: see _native/core/ring.h."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated

from msgspec import Meta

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
from xipc.transfer.headers import HEADER_BYTES

MAX_SLOTS = 1024

ABORTED = 2
"""The word of the control block that has the last number of an abandoned transfer."""
TICKET = 2
"""The word of a receiver's row that has its ticket for slot 0."""
LEFT = (1 << 62) - 1
"""What a receiver promises on its signal when it closes."""


class Form(IntEnum):
    MESSAGE = 1
    BEGIN = 2
    PART = 3


def answer_to(loan: int, mapped: bool) -> int:
    """What a receiver stores in its READY word, to tell the sender whether it mapped `loan`."""
    return (2 * loan + 2 + (not mapped)) % (1 << 64)


def row_bytes(slots: int) -> int:
    return 8 * (2 + 2 * slots)


def control_bytes(slots: int) -> int:
    return HEADER_BYTES * (1 + slots)


class ChannelWelcome(TicketWelcome):
    what = "channel"
    data: Buffer
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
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
    ) -> tuple[object, ...]:
        """Returns the fields of C's `Ring`. `filled` is the first of this end's `counters`."""
        self.slots, self.slot_bytes, self.max_held = slots, slot_bytes, max_held
        self.stride = aligned(slot_bytes)
        if data.nbytes < slots * self.stride or offset_of(data):
            raise malformed("a channel's ring is smaller than its slots")
        self.control = HostWords(control, control_bytes(slots))
        self.filled = counters[0].timeline
        return (
            self.set_up_area(data, (counter.lifetime for counter in counters)),
            *(self.filled, (self.control, counters, kept), self.control.address),
            *(slot_bytes, self.stride, slots, max_held),
        )

    def slot_ptr(self, slot: int) -> int:
        return self.ptr + slot * self.stride

    def follow(self, earlier: StreamRef, stream: StreamRef, deadline: Deadline) -> None:
        StreamMarker(earlier).wait_on(stream, deadline)
