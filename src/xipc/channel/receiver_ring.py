"""A receiver's end of the ring: waiting for a slot, holding it, and letting go."""

import threading
import time
from collections.abc import Callable
from typing import Any

from xipc.backend.errors import ClosedError, EndOfStreamError, InvalidHandleError, PeerLostError
from xipc.channel import ring as r
from xipc.channel.ring import HostWords, Ring, SlotUse
from xipc.memory.buffer import Buffer
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef, drain
from xipc.runtime.reaper import Job
from xipc.sharing.protocol.messages import malformed
from xipc.sync.counter import Counter
from xipc.sync.signal import Signal
from xipc.sync.timeline import SLICE, Cause, Timeline


def _field(welcome: Any, key: str, cls: type, low: int = 0, high: int = 1 << 62) -> Any:
    value: Any = welcome.get(key) if isinstance(welcome, dict) else None
    in_range = not isinstance(value, int) or low <= value <= high
    if type(value) is not cls or not in_range:
        raise malformed(f"a channel's {key} is missing or wrong")
    return value


def _leave_when_idle(done: Counter) -> Job:
    """A view can keep the lease alive, but a receiver that is gone must not hold up the sender."""
    yield from drain(done.lifetime.streams)
    done.timeline.cell.promise(r.LEFT)


class ReceiverRing:
    def __init__(self, welcome: Any) -> None:
        if (version := _field(welcome, "version", int, 1)) > r.CHANNEL_VERSION:
            raise InvalidHandleError(
                f"the channel has the newer format {version}; upgrade xipc here"
            )
        slots = _field(welcome, "slots", int, 1, r.MAX_SLOTS)
        slot_bytes = _field(welcome, "slot_bytes", int, 1)
        self.ring = Ring(_field(welcome, "data", Buffer), welcome.get("control"), slots, slot_bytes)
        self.id: int = _field(welcome, "id", int)
        self.max_held: int = _field(welcome, "max_held", int)
        self.next_seq: int = _field(welcome, "first", int, 1)
        self.dropped = 0
        self.held: dict[int, tuple[int, StreamRef]] = {}
        """By slot: the message's number, and the stream that uses it."""
        self.uses: dict[int, SlotUse | None] = {}
        """By slot: what knows of the other streams that were handed its arrays."""
        self._releasing = threading.RLock()
        self._filled_counter: Counter = _field(welcome, "filled", Signal)._checked()
        self._done_signal: Signal = _field(welcome, "done", Signal)
        self._done_counter: Counter = self._done_signal._checked()
        self.filled: Timeline = self._filled_counter.timeline
        self._done: Timeline = self._done_counter.timeline
        self._row = HostWords(welcome.get("row"), r.row_bytes(slots))
        self._tickets = 0
        self._left = False
        self._tracked: StreamRef | None = None
        if self.max_held and self.next_seq > 1:
            self.next_seq -= 1  # the newest message is still there
        self.ring.context.reaper.when_dropped(self, _leave_when_idle(self._done_counter))
        self._row.store(r.READY, 1)

    @property
    def next_slot(self) -> int:
        """Under `block`, where the next message will be."""
        return (self.next_seq - 1) % self.ring.slots

    def arrived(self) -> bool:
        """Whether `peek` would return at once. Raises if it never will."""
        failed = self.filled.cell.failure()  # read first, as a message may come just before it
        promised = self.filled.cell.promised()
        end = self.ring.control.words[r.END]
        self.check_connected()
        if end and self.next_seq >= end:
            raise EndOfStreamError("the sender has closed the channel, and all was received")
        if failed and self.filled.cell.value() < self.next_seq:
            raise self._lost(self.next_seq)
        if promised < self.next_seq:
            return False
        unfinished = self._tickets + len(self.held) - self._done.cell.value()
        # With the sender gone, nothing is overwritten, and this side's signal no longer counts.
        return not self.max_held or unfinished < self.max_held or bool(self._done.cell.failure())

    def landed(self) -> bool:
        """Whether the sender's stream has filled the next message, or never will."""
        return self.filled.cell.value() >= self.next_seq or bool(self.filled.cell.failure())

    def peek(self, deadline: Deadline, check: Callable[[], object]) -> tuple[int, int]:
        """The next message's slot and number. Under `latest`, `take` must follow."""
        if self.held and self.holds_too_many():
            self.check_connected()
            raise ValueError(
                f"this receiver still holds {len(self.held)} message(s), so the next cannot come; "
                "release one first, or give the sender more slots or a higher max_held"
            )
        start = time.monotonic()
        while True:
            # Read before looking, so that a change in between ends the wait below at once.
            promised, done = self.filled.cell.promised(), self._done.cell.value()
            if self.arrived():
                break
            check()
            if not deadline.left():
                raise deadline.error(f"message {self.next_seq} of the channel")
            waited = time.monotonic() - start
            if promised < self.next_seq:
                self.filled.promises.wait(self.next_seq, deadline.left(SLICE), waited)
            else:  # for this receiver's own GPU work on an earlier message
                self._done.cell.wait(done + 1, deadline.left(SLICE), waited)
        if self.max_held:
            return self._claim_newest()
        return self.next_slot, self.next_seq

    def holds_too_many(self) -> bool:
        if self.max_held:
            return len(self.held) >= self.max_held
        return self.next_slot in self.held

    def _claim_newest(self) -> tuple[int, int]:
        control, tried = self.ring.control, -1
        while (newest := control.load(r.NEWEST)) != tried:
            seq, slot = divmod(tried := newest, 1 << r.SLOT_BITS)
            if slot >= self.ring.slots or seq < self.next_seq:
                break
            before = self._row.load(r.TICKET + 2 * slot)
            self._row.store(r.TICKET + 2 * slot, r.HELD)
            if control.load(r.SLOT_SEQ + slot) == seq:
                return slot, seq
            self._row.store(r.TICKET + 2 * slot, before)
        raise malformed("a channel's newest message is in no slot")

    def take(self, slot: int, seq: int, stream: StreamRef, deadline: Deadline) -> None:
        """Hold the slot, and make `stream` wait until it is filled."""
        if stream is not self._tracked:
            for counter in (self._filled_counter, self._done_counter):
                counter.lifetime.track(stream)
            self.ring.storage.lifetime.track(stream)
            self._tracked = stream
        try:
            if self.filled.cell.value() < seq:
                self.filled.wait_on(
                    stream, seq, deadline, capturable=False, check_open=self.check_connected
                )
        except BaseException as error:
            if self.max_held:
                self._row.store(r.TICKET + 2 * slot, 0)
            if isinstance(error, PeerLostError):
                raise self._lost(seq) from None
            raise
        self.dropped += seq - self.next_seq
        self.next_seq, self.held[slot] = seq + 1, (seq, stream)

    def release(self, slot: int, seq: int) -> None:
        """Does nothing unless that message is still held. Any thread may call it."""
        if not self.ring.storage.lifetime.usable:
            return
        with self._releasing:
            held = self.held.get(slot)
            if held is None or held[0] != seq:
                return
            if (use := self.uses.pop(slot, None)) is not None:
                use.rejoin()
            if self._done.cell.failure():
                del self.held[slot]
                return
            self.ring.switch_to(held[1])
            self._done.submit_write(held[1], self._tickets + 1)
            self._tickets += 1
            del self.held[slot]
            self._row.store(r.TICKET + 2 * slot, self._tickets)
            self._row.store(r.RELEASED + 2 * slot, seq)
            self._done.cell.promise(self._tickets)

    def put_back(self, slot: int) -> None:
        """Undo `take`, for a message of which the user has seen nothing."""
        with self._releasing:
            self.uses.pop(slot, None)
            if held := self.held.pop(slot, None):
                self.next_seq = held[0]
                if self.max_held:
                    self._row.store(r.TICKET + 2 * slot, 0)

    def skip(self, slot: int) -> None:
        """Pass over the next slot, the rest of a transfer that this side gave up, unread."""
        self.held[slot] = self.next_seq, self._tracked or StreamRef(self.ring.context)
        self.next_seq += 1
        self.release(slot, self.next_seq - 1)

    def confirm(
        self, seq: int, deadline: Deadline, check: Callable[[], object] | None = None
    ) -> None:
        try:
            self.filled.wait(seq, deadline, check)
        except PeerLostError:
            raise self._lost(seq) from None
        self._check_not_disconnected()

    def leave(self) -> None:
        self._left = True
        for slot, (seq, _) in self.held.copy().items():
            self.release(slot, seq)
        self._done.cell.promise(r.LEFT)
        self._done_signal.close()

    @property
    def cut_off(self) -> bool:
        """Whether the sender has stopped waiting for this side, and may overwrite its slots."""
        return self._left or self._done.cell.failure() == Cause.OWNER_CLOSED

    def check_connected(self) -> None:
        if self._left:
            raise ClosedError("this Receiver is closed")
        self._check_not_disconnected()

    def _check_not_disconnected(self) -> None:
        if self._done.cell.failure() == Cause.OWNER_CLOSED:
            raise PeerLostError(
                "the sender has disconnected this receiver, and may have overwritten the messages "
                "that it held; open a new receiver"
            )

    def _lost(self, seq: int) -> PeerLostError:
        return PeerLostError(
            f"the sender went without closing the channel, having finished no message {seq}. "
            "Discard any results of that one or later ones, and open a new receiver."
        )
