"""A channel in its sender's process: who may join it, how far behind they are, and its end."""

import weakref
from collections.abc import Callable

import msgspec

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.channel import delivery
from xipc.channel import ring as r
from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.memory.layout import aligned
from xipc.runtime import exiting
from xipc.runtime.reaper import IDLE
from xipc.runtime.wording import some_of
from xipc.service.joining import Welcome
from xipc.service.members import lags
from xipc.service.service import Service, Site
from xipc.sharing.exporting.registry import Refused
from xipc.sharing.protocol.messages import Hello, Terms
from xipc.sharing.protocol.stats import Stats
from xipc.sync.signal import Signal


class Channel(Service[Recipient]):
    """It outlives a Sender that is dropped, for as long as it has receivers or owes a message."""

    what, patience_with_waiters = "channel", IDLE  # so that each gets the first message
    signal: Signal

    def __init__(self, ring: SenderRing, site: Site, max_receivers: int | None) -> None:
        super().__init__(ring.context, site, ring.name)
        self.ring, self.signal, self._max_receivers = ring, Signal(ring.counter), max_receivers
        self._on_end: Callable[[], Callable[[], object] | None] = lambda: None

    def open_for(self, sender: object, on_end: Callable[[], object]) -> None:
        """`on_end` must be a method of `sender`, and is held weakly."""
        self._on_end, first = weakref.WeakMethod(on_end), self.ring.first
        self.open(
            sender, self.offer([first.data, first.headers, self.ring.control_buffer, self.signal])
        )
        exiting.call_before_exit(self)

    def note_replacement(self) -> None:
        super().note_replacement()
        self.end_once_unneeded()

    def stats(self) -> Stats:
        ring = self.ring
        ring.survey()
        depth, peers = lags(self._present(), self._lag)
        depth, stride = max(depth, ring.unheard), aligned(ring.slot_bytes)
        return Stats(
            ring.sent, ring.sent_bytes, depth, peers, ring.busy * stride, ring.total * stride
        )

    def is_needed(self, waited: float) -> bool:
        return bool(self._present() or (self.ring.survey() and not self.replaced))

    def prepare_for_exit(self) -> None:
        if exiting.ends_by_an_exception():
            return
        if not self.ended:
            delivery.see_delivered(self.ring)
        if not (self.ring.first.outlives_its_sender or self.ring.max_held):
            delivery.await_readers(self.ring)

    def _present(self) -> list[Recipient]:
        return [member for member in self.members if member.present]

    def _new_member(self, id_: int, who: Hello, terms: Terms) -> Recipient:
        if self.ring.transfer_from and self._present():
            raise self._between_transfers()
        counted = [member for member in self.members if not member.said_goodbye()]
        if self._max_receivers is not None and len(counted) >= self._max_receivers:
            if not all(member.present for member in counted):
                raise Refused("busy", "a receiver is still leaving")
            named = some_of([member.title for member in counted], spell=str)
            raise Refused("full", f"it already has its {len(counted)} max_receivers: {named}")
        return Recipient(id_, who, self.context, blocks=not self.ring.max_held)

    def _welcome(self, member: Recipient) -> r.ChannelWelcome:
        ring = self.ring
        return r.ChannelWelcome(
            id=member.id,
            epoch=self.epoch,
            control=ring.control_buffer,
            filled=self.signal,
            row=member.row_buffer,
            done=Signal(member.counter),
            segment=ring.first,
            max_held=ring.max_held,
            first=member.first_seq,
        )

    def _tree_of(self, welcome: Welcome) -> dict[str, object]:
        """The segment comes first: see its `data`."""
        rest = super()._tree_of(welcome)
        del rest["segment"]
        return {"segment": msgspec.structs.asdict(self.ring.first), **rest}

    def _add(self, member: Recipient) -> None:
        if not self.ring.set_members((*self.members, member)):
            raise self._between_transfers()
        super()._add(member)
        self.ring.joiner_waits = False

    def _remove(self, member: Recipient) -> None:
        member.ignored = True
        super()._remove(member)
        self.ring.set_members(self.members)
        member.cell.raise_to(member.cell.value() + 1)  # a send may be sleeping on it

    def _end(self, cleanly: bool) -> None:
        ring = self.ring
        try:
            ring.end(cleanly)
            if on_end := self._on_end():
                on_end()
            self._finish(cleanly)
        except BaseException:
            cleanly = False
            raise
        finally:
            self.site.revoke(self.handle)
            ring.revoke_added()
            ring.lender.close()
            if not cleanly:
                ring.filled.fail(ext.Cause.OWNER_CLOSED)
                ring.ring_bells()

    def _finish(self, cleanly: bool) -> None:
        ring = self.ring
        if cleanly and self.may_wait:
            delivery.see_delivered(ring)
        elif cleanly:
            try:
                delivery.check_nothing_lost(ring)
            except XipcError as error:
                exiting.fail_at_exit(error)
        elif self._present():
            delivery.hurry(ring)

    def _between_transfers(self) -> Refused:
        self.ring.joiner_waits = True
        return Refused("busy", "receivers join only between transfers")

    def _lag(self, member: Recipient) -> int:
        if not self.ring.max_held:
            return member.active
        return self.ring.published - min(
            self.ring.published, max(member.first_seq - 1, member.newest_released)
        )
