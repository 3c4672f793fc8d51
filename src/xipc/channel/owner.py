"""A channel in its sender's process: who may join it, how far behind they are, and its end."""

import weakref
from collections.abc import Callable
from contextlib import suppress

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.channel import ring as r
from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.runtime.reaper import GRACE
from xipc.service.members import lags
from xipc.service.service import Service, Site
from xipc.sharing.exporting.registry import Refused
from xipc.sharing.protocol.messages import Hello
from xipc.sharing.protocol.stats import Stats
from xipc.sync.signal import Signal


class Channel(Service[Recipient]):
    """It outlives a Sender that is dropped, for as long as it has receivers."""

    what = "channel"
    signal: Signal

    def __init__(self, ring: SenderRing, site: Site, max_receivers: int | None) -> None:
        super().__init__(ring.context, site, ring.name)
        self.ring, self.signal, self._max_receivers = ring, Signal(ring.counter), max_receivers
        self._on_end: Callable[[], Callable[[], object] | None] = lambda: None

    def open_for(self, sender: object, on_end: Callable[[], object]) -> None:
        """`on_end` must be a method of `sender`, and is held weakly."""
        self._on_end = weakref.WeakMethod(on_end)
        self.open(sender, self.offer([self.ring.data, self.ring.control_buffer, self.signal]))

    def note_replacement(self) -> None:
        super().note_replacement()
        self.end_once_unneeded()

    def stats(self) -> Stats:
        ring = self.ring
        depth, peers = lags(self._present(), self._lag)
        used, capacity = min(depth, ring.slots) * ring.stride, ring.slots * ring.stride
        return Stats(ring.sent, ring.sent_bytes, depth, peers, used, capacity)

    def is_needed(self, waited: float) -> bool:
        return bool(self._present())

    def _present(self) -> list[Recipient]:
        return [member for member in self.members if member.present]

    def _new_member(self, id_: int, who: Hello) -> Recipient:
        if self.ring.in_transfer:
            raise self._between_transfers()
        counted = [member for member in self.members if not member.ignored and self._counts(member)]
        if self._max_receivers is not None and len(counted) >= self._max_receivers:
            if not all(member.present for member in counted):
                raise Refused("busy", "a receiver is still leaving")
            raise Refused("limit", f"the channel already has its {len(counted)} max_receivers")
        return Recipient(id_, who, self.context, self.ring.slots)

    def _welcome(self, member: Recipient) -> r.ChannelWelcome:
        ring = self.ring
        return r.ChannelWelcome(
            id=member.id,
            control=ring.control_buffer,
            filled=self.signal,
            row=member.row_buffer,
            done=Signal(member.counter),
            data=ring.data,
            slots=ring.slots,
            slot_bytes=ring.slot_bytes,
            max_held=ring.max_held,
            first=member.first_seq,
        )

    def _add(self, member: Recipient) -> None:
        if not self.ring.set_members((*self.members, member)):
            raise self._between_transfers()
        super()._add(member)
        self.ring.joiner_waits = False

    def _remove(self, member: Recipient) -> None:
        member.ignored = True
        super()._remove(member)
        self.ring.set_members(self.members)
        self.ring.filled.cell.interrupt()

    def _end(self, cleanly: bool) -> None:
        ring = self.ring
        if on_end := self._on_end():
            on_end()
        ring.end(cleanly)
        self.site.revoke(self.handle)
        ring.lender.close()
        if self._present():
            with suppress(XipcError):  # the process may be about to exit, which kills its streams
                ring.filled.wait(ring.published, GRACE, None)
        if not cleanly:
            ring.filled.fail(ext.Cause.OWNER_CLOSED)
            ring.ring_bells()

    def _between_transfers(self) -> Refused:
        self.ring.joiner_waits = True
        return Refused("busy", "receivers join only between transfers")

    def _counts(self, member: Recipient) -> bool:
        """Whether `member` counts towards `max_receivers`.

        Under `latest`, one that has left counts until its GPU work is done, as that holds slots.
        """
        if member.cell.promised() != ext.LEFT:
            return True
        tickets = member.row.words[ext.ticket_words(self.ring.slots)]
        return bool(self.ring.max_held) and member.cell.value() < max(tickets)

    def _lag(self, member: Recipient) -> int:
        slots, newest = self.ring.slots, self.ring.published
        released = member.row.words[ext.released_words(slots)]
        if self.ring.max_held:
            return max(0, newest - max(member.first_seq - 1, *released))
        in_ring = range(max(member.first_seq, newest - slots + 1), newest + 1)
        return sum(released[(seq - 1) % slots] < seq for seq in in_ring)
