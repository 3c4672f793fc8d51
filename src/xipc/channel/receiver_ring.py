"""A receiver's end of a channel: joining, and errors. See _native/channel/receiver.c."""

import weakref
from collections.abc import Callable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import (
    ClosedError,
    DriverError,
    EndOfStreamError,
    InvalidHandleError,
    PeerLostError,
)
from xipc.channel import ring as r
from xipc.channel.loans import Borrower
from xipc.channel.mapper import Mapper
from xipc.memory.layout import aligned
from xipc.runtime import exiting
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import Job
from xipc.runtime.retirer import log
from xipc.service.failures import has_raised, text_of
from xipc.service.joining import Joined, join
from xipc.service.members import READY
from xipc.service.users import watch_generators
from xipc.sharing.protocol.messages import Terms, malformed
from xipc.sync.counter import counter_of

_DUE_TIME = 0.02  # for which a slot whose last array has gone waits for the receiver's next call


class ReceiverRing(Mapper):
    def __init__(
        self, joined: Joined[r.ChannelWelcome], copy: bool | None, deadline: Deadline
    ) -> None:
        welcome, self.bell = joined.welcome, joined.bell
        self.user_failed = False
        self.user: ext.Run | None = None
        """The function that made it, or last received from it. A time-out is no failure of that."""
        self.id, self.epoch, self.sender = welcome.id, welcome.epoch, joined.connection.exporter
        self._done_signal, done, filled = (
            welcome.done,
            counter_of(welcome.done),
            counter_of(welcome.filled),
        )
        self.set_up_mapping(joined.connection, welcome.row, only_to_read=copy is False)
        self._done_cell = done.timeline.cell
        kept = filled, done, self.row
        fields = self.set_up(
            welcome.segment, welcome.control, welcome.max_held, filled.timeline, [], kept
        )
        super().__init__(
            ring=fields,
            done=done.timeline,
            row=self.row.address,
            row_ptr=welcome.row.ptr,
            epoch=welcome.epoch,
            first=welcome.first,
            dropped=welcome.missed,
            backlog=welcome.backlog,
            most_draining=welcome.max_held or 1,
            copy=copy,
            fleeting=not welcome.segment.outlives_its_sender,
        )
        self.borrower = Borrower(self.context, joined.connection)
        _set_tripwire(self)
        exiting.call_before_exit(self)
        try:
            self.add_segment(welcome.segment.fields(r.FIRST_SEGMENT))
            self.start_mapping(deadline)
            self.row.store(READY, 1)
        except BaseException:
            self.user_failed = True
            self.leave()
            raise

    @property
    def was_disconnected(self) -> bool:
        return self._done_cell.failure() == ext.Cause.OWNER_CLOSED

    def is_over(self) -> bool:
        """Whether nothing more will be sent to it, as its sender has gone, closed or given way."""
        return bool(self.stop_at or self.control.load(ext.END) or self.filled.cell.failure())

    def answer_loan(self, notice: bytes, deadline: Deadline) -> None:
        self.row.store(READY, self.borrower.answer(notice, deadline))

    def watch_for_failure(self, front: object) -> None:
        """A weak reference calls back on the thread that drops `front`, whose stack says why."""
        self._front = weakref.ref(front, partial(_note_why_dropped, weakref.ref(self)))
        self.user = ext.run_at(1)
        self._generators = watch_generators(self.user)

    def leave(self) -> None:
        self._decline_the_rest()
        self.say_goodbye()
        self.stop_mapping()
        self.borrower.forget()
        self._done_signal.close()
        self.bell.ring()

    def prepare_for_exit(self) -> None:
        self.user_failed |= exiting.ends_by_an_exception()
        self._decline_the_rest()

    def _decline_the_rest(self) -> None:
        """What it leaves unread of its own accord is no loss."""
        if not (self.closed or self.user_failed):
            self.row.store(ext.ROW_LEFT_AT, self.filled.cell.promised() + 1)

    # C asks for these errors by name.

    def is_damage(self, error_type: type) -> bool:
        return issubclass(error_type, InvalidHandleError)

    def awaited(self) -> str:
        filled, seq = self.filled.cell, self.next_seq
        if filled.value() < seq <= filled.promised():
            return (
                f"the sender's stream to finish message {seq}, in {self.sender}. A message is "
                "given out only when the work that was enqueued before its send is done"
            )
        if self.backlog and seq <= filled.promised():
            return "this receiver's own work on earlier messages; see the sender's max_held"
        return f"message {seq} of the channel, from {self.sender}"

    def closed_error(self) -> ClosedError:
        return ClosedError("this Receiver is closed")

    def reentered(self) -> ValueError:
        return ValueError("this thread is in the middle of another receive on this Receiver")

    def ended(self) -> EndOfStreamError:
        return EndOfStreamError("the sender has closed the channel, and all was received")

    def disconnected(self) -> PeerLostError:
        return PeerLostError("the sender has disconnected this receiver; open a new one")

    def lost(self, seq: int) -> PeerLostError:
        return PeerLostError(
            f"the sender went without closing the channel, or its GPU failed, having finished no "
            f"message {seq}; open a new receiver"
        )

    def check_memory(self, seq: int) -> None:
        """For slots that do not outlive the sender's process. That may live on after a failure."""
        if not self._connection.has_ended():
            return
        if self.backlog and self.control.load(ext.END):
            raise self.ended()
        raise PeerLostError(
            f"message {seq} and all after it are lost: the sender has gone, and this backend's "
            "memory does not outlive it; open a new receiver"
        )

    def holds_too_many(self, held: int) -> ValueError:
        return ValueError(
            f"this receiver still holds {held} message(s), so the next cannot come; release one "
            "first, which leaves its arrays valid, or raise the sender's slots or max_held"
        )

    def keeps_too_many(self, kept: int) -> DriverError:
        newest = [self.first, *self.added.copy().values()][-1]
        return DriverError(
            f"this receiver keeps the arrays of {kept} messages in the sender's slots, "
            f"{kept * aligned(newest.slot_bytes)} bytes, and there is no room for more. Drop some, "
            "and ask again; or open it without copy=False"
        )

    def wrong_form(self, form: int) -> Exception:
        if form == ext.Form.MESSAGE:
            return ValueError("a message comes next, not a transfer; take it with recv")
        if form == ext.Form.BEGIN:
            return ValueError("a transfer comes next; take it with recv_into or recv_all")
        return malformed(f"a message of form {form}")


def join_channel(
    context: Context,
    folder: str,
    name: str,
    terms: Terms,
    copy: bool | None,
    deadline: Deadline,
    check_open: Callable[[], object],
) -> ReceiverRing:
    joined = join(
        r.ChannelWelcome, context, folder, name, deadline, check_open, terms, copy is False
    )
    if missed := joined.welcome.missed:
        log.warning("channel %r: this receiver has missed %d message(s)", name, missed)
    return ReceiverRing(joined, copy, deadline)


def _note_why_dropped(ref: "weakref.ref[ReceiverRing]", front: object) -> None:
    if (end := ref()) and not end.closed:
        end.user_failed |= bool((end.user and has_raised(end.user)) or text_of(GeneratorExit()))


class _Tripwire:
    """C drops it when a slot becomes due. See _native/channel/slots.h."""

    __slots__ = ("__weakref__",)


def _set_tripwire(end: ReceiverRing) -> None:
    end.context.reaper.when_dropped(tripwire := _Tripwire(), _retire_due_soon(weakref.ref(end)))
    end.retire_due(tripwire)


def _retire_due_soon(ref: "weakref.ref[ReceiverRing]") -> Job:
    if ref():
        yield _DUE_TIME
    if end := ref():
        _set_tripwire(end)
