"""The sender's end of the ring: who its receivers are. See _native/channel/sender.c."""

import itertools
import threading
import time
from functools import partial

from xipc._native import ext
from xipc.backend.errors import ClosedError, PeerLostError, XipcError
from xipc.channel import ring as r
from xipc.channel.loans import Lender
from xipc.channel.ring import Ring
from xipc.memory.buffer import host_buffer, new_buffer
from xipc.memory.layout import aligned
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.retirer import log
from xipc.runtime.waking import Bell
from xipc.service.words import HostWords
from xipc.sharing.exporting.manifest import Offer, offer_of
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello
from xipc.sharing.protocol.stats import PeerStats, Stats
from xipc.sync.counter import Counter
from xipc.sync.signal import Signal
from xipc.sync.timeline import Cause, Timeline

_DOOR_TIME = 0.02  # a receiver that was turned away asks again every 2 ms


class Member(ext.ReceiverRow):
    """A receiver. Its signal counts the releases whose GPU work has finished."""

    done: Timeline

    def __init__(self, number: int, who: Hello, context: Context, slots: int) -> None:
        self.who = who
        self.buffer = host_buffer(r.row_bytes(slots))
        self.row = HostWords(self.buffer, self.buffer.nbytes)
        self.counter = Counter(Timeline.new(context))
        self.bell = Bell()
        fd, kept = self.bell.fileno(), (self.row, self.counter, self.bell)
        super().__init__(number, self.counter.timeline, self.row.address, fd, kept)

    @property
    def present(self) -> bool:
        cell = self.done.cell
        return not (self.ignored or cell.failure() or cell.promised() == r.LEFT)

    def __str__(self) -> str:
        return f"process {self.who.pid}, {self.who.program}"

    def track(self, stream: StreamRef) -> None:
        self.counter.lifetime.track(stream)


class SenderRing(ext.Sending, Ring):
    members: tuple[Member, ...]

    def __init__(
        self,
        context: Context,
        slots: int,
        slot_bytes: int,
        max_receivers: int | None,
        max_held: int,
    ) -> None:
        """`max_held` is 0 for the policy `block`."""
        data = new_buffer(context, "auto", slots * aligned(slot_bytes))
        control = host_buffer(r.control_bytes(slots))
        counter = Counter(Timeline.new(context))
        fields = self.set_up(data, control, slots, slot_bytes, max_held, [counter])
        super().__init__(fields, context.reaper.retirer.queue)
        self.lender, self.name = Lender(context), ""
        self._joining = threading.Lock()
        """Held while the members change. Sending never takes it."""
        self._joiner_waits = False
        self._max_receivers = max_receivers
        self._numbers = itertools.count(1)
        self._signal = Signal(counter)
        self._common = {
            "slots": slots,
            "slot_bytes": slot_bytes,
            "max_held": max_held,
            "data": data,
            "control": control,
            "filled": self._signal,
        }

    def offer(self, **personal: object) -> Offer:
        root = {**self._common, **personal}
        return offer_of(self.context, tree.flatten(root), watched=self._signal, ordered=False)

    def admit(self, who: Hello) -> Admission:
        """Runs on the thread that serves the new receiver."""
        member = None
        try:
            self.context.driver.enter_background()
            with self._joining:
                self._check_room()
                member = Member(next(self._numbers), who, self.context, self.slots)
                if not self.set_members((*self.members, member)):
                    raise self._between_transfers()
                self._joiner_waits = False
            row, done = member.buffer, Signal(member.counter)
            offer = self.offer(id=member.number, first=member.first_seq, row=row, done=done)
        except XipcError as error:
            if member is not None:
                self._forget(member)
            raise Refused("limit", str(error)) from None
        log.info("channel %r: receiver %d (%s) has joined", self.name, member.number, member)
        return Admission(offer, member.bell, partial(self._dismiss, member))

    def stats(self) -> Stats:
        peers = [
            PeerStats(member.number, member.who.pid, member.who.program, self._lag(member))
            for member in self.members
            if member.present
        ]
        depth = max((peer.lag for peer in peers), default=0)
        used, capacity = min(depth, self.slots) * self.stride, self.slots * self.stride
        return Stats(self.sent, self.sent_bytes, depth, peers, used, capacity)

    def loan_answers(self) -> set[int]:
        """The distinct READY words of the receivers that are present. See `ring.answer_to`."""
        return {member.row.load(r.READY) for member in self.members if member.present}

    def would_wait(self) -> bool:
        """Whether a send would wait for another thread's turn, or for a slot's release."""
        return self.blocker(False) is not None

    def let_a_joiner_in(self) -> None:
        """Pause before a transfer, so that a receiver turned away during the last one can join."""
        door = Deadline(_DOOR_TIME)
        while self._joiner_waits and door.left():
            time.sleep(1e-3)
        self._joiner_waits = False

    def disconnect(self, member: Member) -> None:
        member.ignored = True
        member.done.fail(Cause.OWNER_CLOSED)
        self.ring_bells()

    def closed_error(self) -> ClosedError:
        return ClosedError("this Sender is closed")

    def unheard(self) -> PeerLostError:
        return PeerLostError(f"the channel {self.name!r} has no receiver, so nothing was sent")

    def reentered(self) -> ValueError:
        return ValueError("this thread is in the middle of another message of this Sender")

    def _between_transfers(self) -> Refused:
        self._joiner_waits = True
        return Refused("busy", "receivers join only between transfers")

    def _check_room(self) -> None:
        if self.in_transfer:
            raise self._between_transfers()
        counted = [member for member in self.members if not member.ignored and self._counts(member)]
        if self._max_receivers is not None and len(counted) >= self._max_receivers:
            if not all(member.present for member in counted):
                raise Refused("busy", "a receiver is still leaving")
            raise Refused("limit", f"the channel already has its {len(counted)} max_receivers")

    def _counts(self, member: Member) -> bool:
        """Whether `member` counts towards `max_receivers`.

        Under `latest`, one that has left counts until its GPU work is done, as that holds slots.
        """
        if member.done.cell.promised() != r.LEFT:
            return True
        tickets = member.row.words[r.TICKET :: 2]
        return bool(self.max_held) and member.done.cell.value() < max(tickets)

    def _lag(self, member: Member) -> int:
        released, newest = member.row.words[1 : 2 * self.slots : 2], self.published
        if self.max_held:
            return max(0, newest - max(member.first_seq - 1, *released))
        in_ring = range(max(member.first_seq, newest - self.slots + 1), newest + 1)
        return sum(released[(seq - 1) % self.slots] < seq for seq in in_ring)

    def _dismiss(self, member: Member) -> None:
        left = member.ignored or member.done.cell.promised() == r.LEFT
        self._forget(member)
        how = "left" if left else "died"
        log.info("channel %r: receiver %d (%s) has %s", self.name, member.number, member, how)

    def _forget(self, member: Member) -> None:
        member.ignored = True
        with self._joining:
            self.set_members(tuple(other for other in self.members if other is not member))
        self.filled.cell.interrupt()
