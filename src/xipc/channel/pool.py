"""A sender's slots beyond the first: adding more or larger ones, and giving them back."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial

import msgspec

from xipc._native import ext
from xipc.backend import Kind
from xipc.backend.errors import DriverError
from xipc.channel import sizing
from xipc.channel.ring import FIRST_SEGMENT, Ring, Segment
from xipc.memory.buffer import host_buffer, new_buffer
from xipc.memory.layout import aligned
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.reaper import IDLE, Job
from xipc.service.service import Site
from xipc.sharing.exporting.manifest import offer_of
from xipc.sharing.exporting.session import open_sessions
from xipc.sharing.protocol import tree


def new_segment(context: Context, kind: Kind, count: int, slot_bytes: int) -> Segment:
    data = new_buffer(context, kind.name, count * aligned(slot_bytes))
    return Segment(data, host_buffer(count * ext.HEADER_BYTES), count, slot_bytes)


class Pool(ext.Sending, Ring):
    """C calls `grow` when no slot is free, and `resize_for` when they do not fit a message."""

    def set_up_pool(self, site: Site, name: str, kind: Kind, fixed: bool) -> None:
        self.site, self.name, self._kind = site, name, kind
        self._sizing = None if fixed else sizing.Sizing()
        self._need = sizing.Need(1, 8)
        self.most_bytes = self.first.slot_bytes if fixed else sizing.LARGEST
        self.generation = 0
        """What a receiver must have caught up with, to have mapped every slot."""
        self.shortage = ""
        """Why the last try to add a slot failed."""
        self._handles: dict[int, str] = {}
        self._serials, self._retry, self._trimming = itertools.count(2), Deadline(0), False
        self.add_segment(self.first.fields(FIRST_SEGMENT), "")
        self.use_slots_of(self.first.slot_bytes)

    @property
    def capacity(self) -> int:
        return sum(segment.nbytes for segment in (self.first, *self.added.copy().values()))

    def too_large(self, nbytes: int) -> ValueError:
        if self._sizing:
            return ValueError(f"the message has {nbytes} bytes, and the most is {self.most_bytes}")
        return ValueError(
            f"the message has {nbytes} bytes, and a slot has {self.most_bytes}; leave slot_bytes "
            "out, raise it, or use send_all"
        )

    def room_for_parts(self, nbytes: int | None) -> int:
        """How much of a slot a transfer fills. A generator's size is not known."""
        if not self._sizing:
            return self.most_bytes
        return sizing.size_for(
            min(sizing.TRANSFER_SLOT, sizing.LARGEST if nbytes is None else nbytes)
        )

    def resize_for(self, nbytes: int) -> None:
        assert self._sizing is not None
        self.refit = False
        uninterrupted(self._resize, self._sizing.choose(nbytes, self.slot_bytes), nbytes)

    def grow(self) -> bool:
        """Whether there is another slot now. Each segment takes fds, so they grow with the pool."""
        if self._retry.left() and any(member.active for member in self.members):
            return False
        if self._sizing and self._sizing.would_waste(self.latest_bytes, before := self.slot_bytes):
            self.resize_for(self.latest_bytes)
            if self.slot_bytes != before:
                return True
        self._need.note_growth()
        extra = self.total - self.slots
        if self._add_some(max(1, -extra, extra // 4), self.slot_bytes):
            return True
        self._retry = Deadline(IDLE)
        return False

    def revoke_added(self) -> None:
        while self._handles:
            self.site.revoke(self._handles.popitem()[1])

    def give_back_idle(self) -> bool:
        """Close the segments that were not needed since the last call. True if any are left."""
        self.survey()
        (largest, needed), self.largest, self.needed = (self.largest, self.needed), 0, 0
        spare = self.total - (self._need.peak(needed) or self.total)
        if self._sizing:
            self.refit = self._sizing.should_shrink(largest, self.slot_bytes)
            spare = self.total if self._sizing.should_give_all_back() else spare
        before = self.total
        self._close(spare)
        self._need.gave_back |= self.total < before
        self._trimming = False
        if self.added:  # asked last, since an `_add` before that line would have started no job
            self._trimming = True
        return self._trimming

    def _close(self, spare: int) -> None:
        """The segments of another size, and up to `spare` slots of this one."""
        for number, segment in reversed(self.added.copy().items()):
            count = segment.count * (segment.slot_bytes == self.slot_bytes)
            if self.close_segment(number, count <= max(spare, 0)):
                spare -= count
                del self.added[number]
                self.site.revoke(self._handles.pop(number, ""))
                _nudge_receivers()

    def _resize(self, size: int, nbytes: int) -> None:
        """The old slots go first, as the new may need their memory. If there is none even so, the
        channel keeps its size, and `grow` replaces them."""
        before = self.slot_bytes
        self.use_slots_of(size)
        self.survey()
        self._close(0)
        if self.total < self.slots:
            self._add_some(self.slots - self.total, size)
        if self.total:
            return
        self.use_slots_of(before)
        if nbytes > before:
            raise DriverError(
                f"the channel {self.name!r} cannot make a slot for a message of {nbytes} bytes: "
                f"{self.shortage}"
            )

    def _add_some(self, wanted: int, slot_bytes: int) -> bool:
        for count in sorted({1, wanted}, reverse=True):
            try:
                uninterrupted(partial(self._add, count, slot_bytes))
            except DriverError as error:
                self.shortage = str(error)
            else:
                return True
        return False

    def _add(self, count: int, slot_bytes: int) -> None:
        number = next(self._serials) * ext.POOL_SLOTS + self._gap_for(count)
        segment = new_segment(self.context, self._kind, count, slot_bytes)
        offer = offer_of(self.context, tree.flatten(msgspec.structs.asdict(segment)), ordered=False)
        handle = self._handles[number] = self.site.export(offer, self.name)
        self.note_added(number, segment)
        self.generation = self.add_segment(segment.fields(number), str(handle))
        _nudge_receivers()
        if not self._trimming:
            self._trimming = True
            self.context.reaper.start(_trim(weakref.WeakMethod(self.give_back_idle)))

    def _gap_for(self, count: int) -> int:
        start = self.slots
        for first, taken in sorted(
            (n % ext.POOL_SLOTS, s.count) for n, s in self.added.copy().items()
        ):
            if first - start >= count:
                break
            start = first + taken
        if start + count > ext.POOL_SLOTS:
            raise DriverError(f"a channel has at most {ext.POOL_SLOTS} slots")
        return start


def _nudge_receivers() -> None:
    """They map a segment at once, as its sender may have gone by their next call."""
    for session in open_sessions():
        session.nudge()


def _trim(ref: Callable[[], Callable[[], bool] | None]) -> Job:
    while True:
        yield IDLE
        if not ((give_back := ref()) and give_back()):
            return
        del give_back
