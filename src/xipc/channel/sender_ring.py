"""The sender's end of the ring: its memory and its errors. See _native/channel/sender.c."""

import time

from xipc._native import ext
from xipc.backend.errors import ClosedError, PeerLostError
from xipc.channel import ring as r
from xipc.channel.loans import Lender
from xipc.channel.ring import Ring
from xipc.memory.buffer import host_buffer, new_buffer
from xipc.memory.layout import aligned
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.service.members import READY, TicketHolder
from xipc.service.service import Site
from xipc.sharing.protocol.messages import Hello
from xipc.sync.counter import Counter
from xipc.sync.timeline import Timeline

_DOOR_TIME = 0.02  # a receiver that was turned away asks again every 2 ms


class Recipient(ext.ReceiverRow, TicketHolder):
    """A receiver, as its sender knows it."""

    role = "receiver"

    def __init__(self, id_: int, who: Hello, context: Context, slots: int) -> None:
        TicketHolder.__init__(self, id_, who, context, ext.row_bytes(slots))
        kept = self.row, self.counter, self.bell
        super().__init__(id_, self.counter.timeline, self.row.address, self.bell.fileno(), kept)

    @property
    def present(self) -> bool:
        return super().present and not self.said_goodbye()

    def said_goodbye(self) -> bool:
        return self.ignored or self.cell.promised() == ext.LEFT

    def track(self, stream: StreamRef) -> None:
        """C calls this before it makes `stream` wait for one of this receiver's tickets."""
        self.counter.lifetime.track(stream)


class SenderRing(ext.Sending, Ring):
    members: tuple[Recipient, ...]

    def __init__(
        self, context: Context, site: Site, name: str, slots: int, slot_bytes: int, max_held: int
    ) -> None:
        """`max_held` is 0 for the policy `block`."""
        self.data = new_buffer(context, "auto", slots * aligned(slot_bytes))
        self.control_buffer = control = host_buffer(r.control_bytes(slots))
        self.counter = Counter(Timeline.new(context))
        fields = self.set_up(self.data, control, slots, slot_bytes, max_held, [self.counter])
        super().__init__(fields, context.reaper.retirer.queue)
        self.lender, self.name = Lender(context, site), name
        self.joiner_waits = False
        """Whether a receiver was turned away during a transfer, and is asking again."""

    def loan_answers(self) -> set[int]:
        """The distinct READY words of the receivers that are present. See `ring.answer_to`."""
        return {member.row.load(READY) for member in self.members if member.present}

    def would_wait(self) -> bool:
        """Whether a send would wait for another thread's turn, or for a slot's release."""
        return self.blocker(False) is not None

    def let_a_joiner_in(self) -> None:
        """Pause before a transfer, so that a receiver turned away during the last one can join."""
        door = Deadline(_DOOR_TIME)
        while self.joiner_waits and door.left():
            time.sleep(1e-3)
        self.joiner_waits = False

    def disconnect(self, member: Recipient) -> None:
        member.ignored = True
        member.counter.timeline.fail(ext.Cause.OWNER_CLOSED)
        self.ring_bells()

    def closed_error(self) -> ClosedError:
        return ClosedError("this Sender is closed")

    def unheard(self) -> PeerLostError:
        return PeerLostError(f"the channel {self.name!r} has no receiver, so nothing was sent")

    def reentered(self) -> ValueError:
        return ValueError("this thread is in the middle of another message of this Sender")
