"""The sender's end of a channel: its receivers and its errors. See _native/channel/sender.c."""

import time

from xipc._native import ext
from xipc.backend.errors import ClosedError, DriverError, PeerLostError
from xipc.channel import sizing
from xipc.channel.loans import Lender
from xipc.channel.options import Options
from xipc.channel.pool import Pool, new_segment
from xipc.channel.ring import Segment
from xipc.memory.buffer import host_buffer
from xipc.memory.layout import aligned
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.runtime.wording import some_of
from xipc.service.members import READY, TicketHolder, titles
from xipc.service.service import Site
from xipc.sharing.protocol.messages import Hello, Terms
from xipc.sync.counter import Counter
from xipc.sync.timeline import Timeline

_DOOR_TIME = 0.02  # a receiver that was turned away asks again every 2 ms
_MAPPING_TIME = 0.25  # it takes a few milliseconds, unless the receiver is stopped
TO_DROP = "Pass require_receiver=False to drop what is sent to nobody"


class Recipient(ext.ReceiverRow, TicketHolder):
    """A receiver, as its sender knows it."""

    role = "receiver"

    def __init__(self, id_: int, who: Hello, context: Context, terms: Terms, blocks: bool) -> None:
        TicketHolder.__init__(self, id_, who, context, ext.ROW_BYTES, for_streams=True)
        super().__init__(
            number=id_,
            done=self.counter.timeline,
            row=self.row.address,
            bell=self.bell.fileno(),
            backlog=0 if blocks else terms.backlog,
            kept=(self.row, self.counter, self.bell),
        )
        self.terms, self.keeps_place = terms, blocks and terms.stage is not None
        self.owed_from = 0
        """Unless it is 0, the messages from this one on that it cannot get count as missed."""
        self.unkept = 0
        """How many were dropped before it came, because only viewers had been there."""
        self.was_given_up = self.has_a_stand_in = self.is_accounted_for = False
        """See vacancies.py and succession.py."""

    @property
    def awaits_a_successor(self) -> bool:
        return self._has_left_its_stage() and not self.row.load(ext.ROW_RETIRED)

    @property
    def has_closed(self) -> bool:
        return self._has_left_its_stage() and bool(self.row.load(ext.ROW_RETIRED))

    def _has_left_its_stage(self) -> bool:
        if self.terms.stage is None or self.backlog or self.present:
            return False
        return self.is_heir or self.has_joined()

    def retire(self) -> None:
        """It is to have no successor, or no other."""
        self.keeps_place, self.is_accounted_for = False, True
        self.row.store(ext.ROW_RETIRED, 1)

    @property
    def present(self) -> bool:
        return super().present and not self.said_goodbye()

    def said_goodbye(self) -> bool:
        return self.ignored or self.cell.promised() == ext.LEFT


class SenderRing(Pool):
    members: tuple[Recipient, ...]

    def __init__(self, context: Context, site: Site, name: str, options: Options) -> None:
        self.policy, kind = options.policy, options.kind
        first = new_segment(context, kind, options.slots, options.slot_bytes or sizing.SMALLEST)
        self.control_buffer = control = host_buffer(ext.CONTROL_BYTES)
        self.counter = counter = Counter(Timeline.new(context))
        fields = self.set_up(
            first, control, options.max_held, counter.timeline, [counter.lifetime], counter
        )
        super().__init__(fields, options.require_receiver, self.policy == "latest")
        self.set_up_pool(site, name, kind, fixed=options.slot_bytes is not None)
        self.lender = Lender(context, site)
        self.joiner_waits = False
        """Whether a receiver was turned away during a transfer, and is asking again."""
        self._mapping_time = Deadline(0)
        self._would_keep, self._is_for_all = self.keeps_unheard, False

    def note_that_all_is_wanted(self) -> int:
        """A receiver has joined that is to get every message, or a transfer begins.

        It returns how many would have been kept for that receiver, had no viewer come and gone.
        """
        missed = self.unkept if self._would_keep and not self._is_for_all else 0
        self.keeps_unheard, self._is_for_all = self._would_keep, True
        return missed

    def note_that_a_viewer_went(self) -> None:
        """If its receivers have all skipped messages, no send is to wait for the next."""
        if not self._is_for_all:
            self.keeps_unheard = False

    def loan_answers(self) -> set[int]:
        """The distinct READY words of the receivers that are present. See `ring.answer_to`."""
        return {member.row.load(READY) for member in self.members if member.present}

    def would_wait(self) -> bool:
        """Whether a send would wait for another thread's turn, or for a receiver."""
        return self.blockers(False) is not None

    def admit_transfers(self) -> None:
        """From now on, no receiver joins that may skip: it could drop part of a transfer."""
        before, self.carries_transfers = self.carries_transfers, True
        skipping = [member for member in self.members if member.present and member.backlog]
        if skipping or self.policy == "latest":
            self.carries_transfers = before
            whose = f", of {titles(skipping)}," if skipping else ""
            raise ValueError(
                f'send_all needs policy="block": "latest"{whose} could drop part of it'
            )
        self.note_that_all_is_wanted()

    def let_a_joiner_in(self) -> None:
        """Pause before a transfer, so that a receiver turned away during the last one can join."""
        door = Deadline(_DOOR_TIME)
        while self.joiner_waits and door.left():
            time.sleep(1e-3)
        self.joiner_waits = False

    def has_mapped_all(self, member: Recipient) -> bool:
        return member.ready and member.row.load(ext.ROW_MAPPED) >= self.generation

    def awaits_mappings(self, deadline: Deadline) -> bool:
        """A message would die with this process, if it lay in a slot that they had yet to map."""
        if self.unmapped:
            owed = (member for member in self.members if member.present and not member.backlog)
            mapping_time = self._mapping_time
            if mapping_time.left() and not all(map(self.has_mapped_all, owed)):
                return bool(deadline.left())
            self.unmapped = self._mapping_time is not mapping_time  # another thread may add more
        return False

    async def until_mapped(self, deadline: Deadline) -> None:
        import asyncio  # slow to import, and already loaded if this runs

        while self.awaits_mappings(deadline):
            await asyncio.sleep(1e-3)

    def note_added(self, number: int, segment: Segment) -> None:
        super().note_added(number, segment)
        self._mapping_time, self.unmapped = Deadline(_MAPPING_TIME), True

    # C asks for the rest by name.

    def let_receivers_map(self, deadline: Deadline) -> None:
        FOREVER.poll(lambda: not self.awaits_mappings(deadline), "")

    def follow(self, earlier: StreamRef, stream: StreamRef, deadline: Deadline) -> None:
        StreamMarker(earlier).wait_on(stream, deadline)

    def disconnect(self, member: Recipient) -> None:
        member.row.store(ext.ROW_LEFT_AT, self.published + 1)  # so what it has not read is no loss
        member.retire()
        member.ignored = True
        member.counter.timeline.fail(ext.Cause.OWNER_CLOSED)
        self.ring_bells()

    def awaited(self) -> str:
        self.survey()
        if self.unheard:
            return (
                f"a receiver to join the channel {self.name!r}, whose slots are full of messages "
                f"that are kept for the first. {TO_DROP}"
            )
        blocking = (member for member in self.members if not member.backlog)
        slowest = max(blocking, key=lambda member: member.active, default=None)
        if slowest is None or not slowest.active:
            return "a free slot"
        behind = f"receiver {slowest.id} to release message {slowest.oldest} ({slowest})"
        awaited = f"{behind}, and for its stream to finish with that"
        return f"{awaited}. {self.out_of_slots()}" if self.control.load(ext.STARVED) else awaited

    def out_of_slots(self) -> DriverError:
        keepers = [
            (m.title, count)
            for m in self.members
            if (count := m.keeps + m.active * bool(m.backlog))
        ]
        keepers += [("this sender, by aliases of reservations,", self.own)] if self.own else []
        stride = aligned(self.slot_bytes)
        kept = [f"{who} keeps {count} slot(s), {count * stride} bytes" for who, count in keepers]
        return DriverError(
            f"the channel {self.name!r} cannot add a slot: {self.shortage}. Arrays of earlier "
            f"messages are still in use: {some_of(kept, 4, str)}"
        )

    def closed_error(self) -> ClosedError:
        return ClosedError("this Sender is closed")

    def unheard_error(self) -> PeerLostError:
        return PeerLostError(f"the channel {self.name!r} has no receiver, so nothing was sent")

    def deserted(self) -> PeerLostError:
        return PeerLostError(
            f"the last receiver of the channel {self.name!r} went in the middle of the transfer, "
            f"so nobody has it whole; send it again. {TO_DROP}"
        )

    def reentered(self) -> ValueError:
        return ValueError("this thread is in the middle of another message of this Sender")
