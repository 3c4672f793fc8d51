"""A sender's slots beyond the first: adding them for those that are kept, and giving them back."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial

import msgspec

from xipc._native import ext
from xipc.backend.errors import DriverError
from xipc.channel.ring import Ring, Segment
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


def new_segment(context: Context, count: int, slot_bytes: int) -> Segment:
    data = new_buffer(context, context.lasting_kind.name, count * aligned(slot_bytes))
    return Segment(data, host_buffer(count * ext.HEADER_BYTES), count, slot_bytes)


class Pool(ext.Sending, Ring):
    """C calls `grow` when no slot is free."""

    def set_up_pool(self, site: Site, name: str) -> None:
        self.site, self.name = site, name
        self.generation = 0
        """What a receiver must have caught up with, to have mapped every slot."""
        self.shortage = ""
        """Why the last try to add a slot failed."""
        self._handles: dict[int, str] = {}
        self._serials, self._retry, self._trimming = itertools.count(2), Deadline(0), False

    def grow(self) -> bool:
        """Whether there is another slot now. Each segment takes fds, so they grow with the pool."""
        if self._retry.left() and any(member.active for member in self.members):
            return False
        for count in sorted({1, max(1, (self.total - self.slots) // 4)}, reverse=True):
            try:
                uninterrupted(partial(self._add, count))
            except DriverError as error:
                self.shortage = str(error)
            else:
                return True
        self._retry = Deadline(IDLE)
        return False

    def revoke_added(self) -> None:
        while self._handles:
            self.site.revoke(self._handles.popitem()[1])

    def give_back_idle(self) -> bool:
        """Close the segments that were not needed since the last call. True if any are left."""
        self.survey()
        spare, self.needed = self.total - self.needed, 0
        for number, segment in reversed(self.added.copy().items()):
            if self.close_segment(number, segment.count <= spare):
                spare -= segment.count
                del self.added[number]
                self.site.revoke(self._handles.pop(number, ""))
                _nudge_receivers()
        self._trimming = False
        if self.added:  # asked last, since an `_add` before that line would have started no job
            self._trimming = True
        return self._trimming

    def _add(self, count: int) -> None:
        number = next(self._serials) * ext.POOL_SLOTS + self._gap_for(count)
        segment = new_segment(self.context, count, self.slot_bytes)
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
