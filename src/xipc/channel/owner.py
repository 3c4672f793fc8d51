"""A channel in its sender's process: who may join it, how far behind they are, and its end."""

import weakref
from collections.abc import Callable

import msgspec

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.channel import delivery, vacancies
from xipc.channel import ring as r
from xipc.channel.options import NO_BACKLOG, Options
from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.channel.succession import Succession
from xipc.runtime import exiting
from xipc.runtime.context import Context
from xipc.runtime.reaper import IDLE
from xipc.runtime.wording import some_of
from xipc.service.joining import Welcome
from xipc.service.service import Service, Site
from xipc.sharing.exporting.registry import Refused
from xipc.sharing.protocol.messages import Hello, Terms
from xipc.sharing.protocol.stats import PeerStats, Stats
from xipc.sync.signal import Signal


class Channel(Service[Recipient]):
    """It outlives a Sender that is dropped, for as long as it has receivers or owes a message."""

    what, patience_with_waiters = "channel", IDLE  # so that each gets the first message
    signal: Signal

    def __init__(self, context: Context, site: Site, name: str, options: Options) -> None:
        super().__init__(context, site, name)
        self.ring = SenderRing(context, site, name, options)
        self.signal, self._max_receivers = Signal(self.ring.counter), options.max_receivers
        self._succession = Succession(self.ring)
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
        peers = [self._stats_of(member) for member in self._present()]
        depth = max([ring.unheard, *(peer.lag for peer in peers)])
        memory = ring.busy_bytes(), ring.capacity
        return Stats(ring.sent, ring.sent_bytes, depth, peers, *memory, self.epoch)

    def is_needed(self, waited: float) -> bool:
        return bool(self._present() or (self.ring.survey() and not self.replaced))

    def prepare_for_exit(self) -> None:
        if exiting.ends_by_an_exception():
            return
        if not self.ended:
            delivery.see_delivered(self.ring)
        if not self.ring.first.outlives_its_sender:
            delivery.await_readers(self.ring)

    def _present(self) -> list[Recipient]:
        return [member for member in self.members if member.present]

    def _new_member(self, id_: int, who: Hello, terms: Terms) -> Recipient:
        blocks = (terms.policy or self.ring.policy) == "block"
        if blocks and terms.backlog > 1:
            raise Refused("terms", f'its policy is "block", and {NO_BACKLOG}')
        if self.ring.carries_transfers and not blocks:
            raise Refused("terms", 'it carries transfers, of which "latest" could drop a part')
        if self.ring.transfer_from and self._present():
            raise self._between_transfers()
        counted = [member for member in self.members if not member.said_goodbye()]
        if self._max_receivers is not None and len(counted) >= self._max_receivers:
            if not all(member.present for member in counted):
                raise Refused("busy", "a receiver is still leaving")
            named = some_of([member.title for member in counted], spell=str)
            raise Refused("full", f"it already has its {len(counted)} max_receivers: {named}")
        return Recipient(id_, who, self.context, terms, blocks)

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
            backlog=member.backlog,
            max_held=ring.max_held,
            first=member.first_seq,
            missed=max(0, member.first_seq - member.owed_from)
            if member.owed_from
            else member.unkept,
        )

    def _tree_of(self, welcome: Welcome) -> dict[str, object]:
        """The segment comes first: see its `data`."""
        rest = super()._tree_of(welcome)
        del rest["segment"]
        return {"segment": msgspec.structs.asdict(self.ring.first), **rest}

    def _add(self, member: Recipient) -> None:
        predecessor = self._succession.predecessor_of(member)
        if not self._show((*self.members, member)):
            raise self._between_transfers()
        super()._add(member)
        if not member.backlog:
            member.unkept = self.ring.note_that_all_is_wanted()
        if predecessor is not None:
            self._succession.replace(predecessor, member)
            self._show(self.members)
        self.ring.joiner_waits = False

    def _remove(self, member: Recipient) -> None:
        member.ignored = member.exited = True
        if member.backlog and member.has_joined():
            self.ring.note_that_a_viewer_went()
        super()._remove(member)
        self._show(self.members)
        member.cell.raise_to(member.cell.value() + 1)  # a send may be sleeping on it
        if member in self.ring.members:
            self.context.reaper.start(vacancies.keep_for_a_while(member, weakref.ref(self.ring)))

    def _show(self, members: tuple[Recipient, ...]) -> bool:
        """Tell the ring of them, and of those who have gone but whose places are open."""
        self._succession.note_closed()
        gone = (member for member in vacancies.open_among(self.ring) if member.exited)
        return self.ring.set_members((*gone, *members))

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
            vacancies.give_up_all(ring)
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

    def _stats_of(self, member: Recipient) -> PeerStats:
        got, dropped, age = member.figures
        unread = self.ring.published + 1 - member.next if member.backlog else 0
        dropped += max(0, unread - member.backlog)  # which it has yet to find out
        return member.stats(member.active + unread, got, dropped, age, member.waited)
