"""What both ends of a channel see. Its steps are in C: see _native/core/ring.h."""

from collections.abc import Iterable
from typing import Annotated, TypeAlias

import msgspec

from xipc._native import ext
from xipc.memory.buffer import Buffer
from xipc.memory.held import lendable
from xipc.memory.layout import aligned
from xipc.memory.window import offset_of, storage_of
from xipc.runtime.lifetime import Lifetime, StreamRef
from xipc.service.joining import Positive, TicketWelcome
from xipc.service.words import HostWords
from xipc.sharing.protocol.messages import Count, malformed
from xipc.sync.timeline import Timeline
from xipc.transfer.area import Area

FIRST_SEGMENT = ext.POOL_SLOTS
"""The number of the segment that a channel starts with, and keeps. See `SlotWords.segment`."""
_MOST_HELD = 64
"""The messages that a receiver which may skip can hold, unless its sender gave `max_held`."""

_SlotCount: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=ext.MAX_SLOTS)]


def answer_to(loan: int, mapped: bool) -> int:
    """What a receiver stores in its READY word, to tell the sender whether it mapped `loan`."""
    return (2 * loan + 2 + (not mapped)) % (1 << 64)


class Segment(msgspec.Struct, forbid_unknown_fields=True):
    """Some slots of one size. It travels as an exported dict."""

    data: Buffer
    """It comes first, so that a receiver can ask for it to be mapped read-only."""
    headers: Buffer
    count: _SlotCount
    slot_bytes: Positive

    @property
    def nbytes(self) -> int:
        return self.count * aligned(self.slot_bytes)

    @property
    def outlives_its_sender(self) -> bool:
        block = storage_of(self.data).block
        return block is not None and block.kind.outlives_exporter

    def fields(self, number: int) -> "ext.SegmentFields":
        if self.data.nbytes < self.nbytes or offset_of(self.data):
            raise malformed("a channel's memory is smaller than its slots")
        headers = HostWords(self.headers, self.count * ext.HEADER_BYTES)
        return {
            "number": number,
            "count": self.count,
            "memory": lendable(storage_of(self.data), self.nbytes),
            "stride": aligned(self.slot_bytes),
            "slot_bytes": self.slot_bytes,
            "headers": headers.address,
            "kept": headers,
        }


class ChannelWelcome(TicketWelcome):
    what = "channel"
    segment: Segment
    backlog: Annotated[int, msgspec.Meta(ge=0, le=ext.MOST_BACKLOG)]
    """0 under the policy `block`."""
    max_held: _SlotCount | None
    first: Positive
    """The number of the first message that is for this receiver."""
    missed: Count
    """The messages before that which its predecessor had not taken."""


class Ring(Area):
    """The part of an end that is in Python."""

    def set_up(
        self,
        first: Segment,
        control: Buffer,
        max_held: int | None,
        filled: Timeline,
        written: Iterable[Lifetime],
        kept: object,
    ) -> "ext.RingFields":
        """Returns the fields of C's `Ring`. `written` is as for `set_up_area`."""
        self.first, self.slots, self.max_held = first, first.count, max_held
        self.control, self.filled = HostWords(control, ext.CONTROL_BYTES), filled
        self.added: dict[int, Segment] = {}
        """The segments beside the first, by their numbers."""
        return {
            "memory": self.set_up_area(first.data, written),
            "filled": filled,
            "kept": (self.control, kept),
            "control": self.control.address,
            "slots": self.slots,
            "max_held": max_held or _MOST_HELD,
        }

    def track(self, stream: StreamRef) -> None:
        super().track(stream)
        for segment in self.added.copy().values():
            storage_of(segment.data).track(stream)

    def note_added(self, number: int, segment: Segment) -> None:
        """Call this before C gets the segment, so that its memory outlasts this end's streams."""
        self.added[number] = segment
        for stream in self.storage.streams().values():
            storage_of(segment.data).track(stream)
