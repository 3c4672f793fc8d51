"""The sender's end of the ring: its receivers, which slot is free, and publishing."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from xipc.backend.errors import ClosedError, PeerLostError, XipcError
from xipc.channel import ring as r
from xipc.channel.ring import HostWords, Ring
from xipc.memory.buffer import Buffer
from xipc.memory.layout import aligned
from xipc.memory.storage import Storage
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.registry import Refused
from xipc.sync.counter import Counter
from xipc.sync.signal import Signal
from xipc.sync.timeline import SLICE, Cause, Timeline

_DOOR_TIME = 0.02  # a receiver that was turned away asks again every 2 ms
_CLAIM_TIME = 0.1


class Member:
    """A receiver. Its signal counts the releases whose GPU work has finished."""

    def __init__(self, number: int, context: Context, slots: int) -> None:
        self.number = number
        self.buffer = r.host_buffer(r.row_bytes(slots))
        self.row = HostWords(self.buffer, self.buffer.nbytes)
        self.counter = Counter(Timeline.new(context))
        self.done = self.counter.timeline
        self.first_seq = 0
        self.ignored = False
        """It was disconnected, or its lease has ended."""

    @property
    def present(self) -> bool:
        slot = self.done.cell
        return not (self.ignored or slot.failure() or slot.promised() == r.LEFT)


class SenderRing:
    def __init__(
        self,
        context: Context,
        slots: int,
        slot_bytes: int,
        max_receivers: int | None,
        max_held: int,
    ) -> None:
        """`max_held` is 0 for the policy `block`."""
        nbytes = slots * aligned(slot_bytes)
        data = Buffer(Storage.allocate(StreamRef(context), context.kind("auto"), nbytes), 0, nbytes)
        control = r.host_buffer(r.control_bytes(slots))
        self.ring = Ring(data, control, slots, slot_bytes)
        self.counter = Counter(Timeline.new(context))
        self.filled = self.counter.timeline
        self.members: tuple[Member, ...] = ()
        self.published = 0
        self.ended = self._in_transfer = self._joiner_waits = False
        self.lock = threading.RLock()
        self._max_receivers, self._max_held = max_receivers, max_held
        self._newest_slot = -1
        self._tracked: StreamRef | None = None
        self._numbers = itertools.count(1)
        self._signal = Signal(self.counter)
        self._common = {
            "version": r.CHANNEL_VERSION,
            "slots": slots,
            "slot_bytes": slot_bytes,
            "max_held": max_held,
            "data": data,
            "control": control,
            "filled": self._signal,
        }

    def offer(self, **personal: object) -> Offer:
        root = {**self._common, **personal}
        return Offer(self.ring.context, root, watched=self._signal, ordered=False)

    def admit(self) -> tuple[Offer, Callable[[], None]]:
        """Runs on the thread that serves the new receiver."""
        context = self.ring.context
        try:
            context.driver.enter_background()
            with self.lock:
                self._check_room()
                member = Member(next(self._numbers), context, self.ring.slots)
                member.first_seq = self.published + 1
                offer = self.offer(
                    id=member.number,
                    first=member.first_seq,
                    row=member.buffer,
                    done=Signal(member.counter),
                )
                self.members += (member,)
                self._joiner_waits = False
        except XipcError as error:
            raise Refused("limit", str(error)) from None
        return offer, lambda: self._forget(member)

    def _check_room(self) -> None:
        if self._in_transfer:
            self._joiner_waits = True
            raise Refused("busy", "receivers join only between transfers")
        counted = [member for member in self.members if not member.ignored and self._counts(member)]
        if self._max_receivers is not None and len(counted) >= self._max_receivers:
            if not all(member.present for member in counted):
                raise Refused("busy", "a receiver is still leaving")
            raise Refused("limit", f"the channel already has its {len(counted)} max_receivers")

    def _counts(self, member: Member) -> bool:
        """One that has left counts until its GPU work is done, as that still holds slots."""
        if member.done.cell.promised() != r.LEFT:
            return True
        tickets = member.row.words[r.TICKET :: 2]
        return bool(self._max_held) and member.done.cell.value() < max(tickets)

    def _forget(self, member: Member) -> None:
        member.ignored = True
        with self.lock:
            self.members = tuple(other for other in self.members if other is not member)

    @contextmanager
    def transfer(self) -> Iterator[None]:
        """No receiver joins meanwhile. One that was turned away last time is let in first."""
        door = Deadline(_DOOR_TIME)
        while self._joiner_waits and door.left():
            time.sleep(1e-3)
        try:
            with self.lock:
                self._in_transfer, self._joiner_waits = True, False
            yield
        except BaseException:
            self.ring.control.store(r.ABORTED, self.published)
            raise
        finally:
            self._in_transfer = False

    def disconnect(self, member: Member) -> None:
        member.ignored = True
        member.done.fail(Cause.OWNER_CLOSED)

    def acquire(
        self, stream: StreamRef, deadline: Deadline, check_open: Callable[[], object]
    ) -> int:
        """A slot that work enqueued on `stream` from now on may overwrite."""
        self.ring.switch_to(stream, deadline)
        if self._max_held:
            return self._take_unheld()
        slot, previous = self._next_slot()
        for member in self.members:
            if member.first_seq > previous:
                continue
            words = member.row.words
            if member.row.load(r.RELEASED + 2 * slot) < previous:
                self._await_release(member, slot, previous, deadline, check_open)
            ticket = words[r.TICKET + 2 * slot]
            if member.done.cell.value() < ticket and not member.ignored:
                self._await_ticket(member, stream, ticket, deadline, check_open)
        return slot

    def would_block(self, on_the_cpu: bool) -> bool:
        """A sender that fills the slot `on_the_cpu` must wait for the receivers' streams too."""
        slot, previous = self._next_slot()
        return not self._max_held and any(
            self._owes(member, slot, previous) or (on_the_cpu and self._reads(member, slot))
            for member in self.members
            if member.first_seq <= previous
        )

    def _reads(self, member: Member, slot: int) -> bool:
        return not member.ignored and member.done.cell.value() < member.row.load(
            r.TICKET + 2 * slot
        )

    def _next_slot(self) -> tuple[int, int]:
        """Under `block`: the slot of the next message, and the number of the one now in it."""
        slots = self.ring.slots
        return self.published % slots, self.published + 1 - slots

    def _owes(self, member: Member, slot: int, seq: int) -> bool:
        left = member.done.cell.promised() == r.LEFT
        return not (member.ignored or left or member.row.load(r.RELEASED + 2 * slot) >= seq)

    def _await_release(
        self,
        member: Member,
        slot: int,
        seq: int,
        deadline: Deadline,
        check_open: Callable[[], object],
    ) -> None:
        start = time.monotonic()
        while True:
            promised = member.done.cell.promised()
            if not self._owes(member, slot, seq):
                return
            check_open()
            if not deadline.left():
                raise deadline.error(f"receiver {member.number} to release message {seq}")
            if member.done.cell.failure():  # its kernels may run until its lease has ended
                time.sleep(deadline.left(1e-3))
            else:
                member.done.promises.wait(
                    promised + 1, deadline.left(SLICE), time.monotonic() - start
                )

    def _await_ticket(
        self,
        member: Member,
        stream: StreamRef,
        ticket: int,
        deadline: Deadline,
        check_open: Callable[[], object],
    ) -> None:
        member.counter.lifetime.track(stream)
        try:
            member.done.wait_on(stream, ticket, deadline, capturable=False, check_open=check_open)
        except PeerLostError:
            deadline.poll(
                lambda: member.ignored, f"the process of receiver {member.number} to exit"
            )

    def _take_unheld(self) -> int:
        """Each side announces itself and then looks for the other, so they never both win."""
        control, slots, stuck = self.ring.control, self.ring.slots, None
        for step in itertools.count(self._newest_slot + 1):
            slot = step % slots
            if step >= 2 * slots and not slot:
                self._pause_or_expel(stuck := stuck or Deadline(_CLAIM_TIME))
            if slot == self._newest_slot:
                continue
            control.store(r.SLOT_SEQ + slot, 0)
            index = r.TICKET + 2 * slot
            if all(m.ignored or m.row.load(index) <= m.done.cell.value() for m in self.members):
                break
        return slot

    def _pause_or_expel(self, stuck: Deadline) -> None:
        """Only claims in passing can fill the ring, unless a receiver's row is damaged."""
        os.sched_yield()
        for member in () if stuck.left() else self.members:
            done = member.done.cell.value()
            if sum(ticket > done for ticket in member.row.words[r.TICKET :: 2]) > self._max_held:
                self.disconnect(member)

    def publish(
        self, slot: int, stream: StreamRef, form: int, body: bytes, meta: bytes = b""
    ) -> int:
        self.ring.write_header(slot, form, body, meta)
        if stream is not self._tracked:
            self.counter.lifetime.track(stream)
            self._tracked = stream
        with self.lock:
            if self.ended:
                raise ClosedError("this Sender was closed before the message could be sent")
            seq = self.published + 1
            self.filled.submit_write(stream, seq)
            if self._max_held:
                self._newest_slot = slot
                self.ring.control.store(r.SLOT_SEQ + slot, seq)
                self.ring.control.store(r.NEWEST, seq << r.SLOT_BITS | slot)
            self.published = seq
            self.filled.cell.promise(seq)
        return seq
