"""A receiver's end of a ring: joining, waking and errors. See _native/channel/receiver.c."""

from collections.abc import Callable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import (
    ClosedError,
    EndOfStreamError,
    InvalidHandleError,
    PeerLostError,
    XipcError,
)
from xipc.channel import ring as r
from xipc.channel.loans import Borrower
from xipc.channel.ring import Ring
from xipc.runtime.deadline import Deadline
from xipc.runtime.waking import Blocker
from xipc.service.joining import Joined
from xipc.service.members import READY
from xipc.service.words import HostWords
from xipc.sharing.protocol.messages import malformed
from xipc.sync.counter import counter_of


class ReceiverRing(ext.Receiving, Ring):
    def __init__(self, joined: Joined[r.ChannelWelcome]) -> None:
        welcome, self.bell = joined.welcome, joined.bell
        self.id, slots, max_held, first = welcome.id, welcome.slots, welcome.max_held, welcome.first
        if max_held and first > 1:
            first -= 1  # the newest message is still there
        self._done_signal, done = welcome.done, counter_of(welcome.done)
        self._done = done.timeline.cell
        self._row = HostWords(welcome.row, ext.row_bytes(slots))
        self._watches: list[ext.Watch] = []
        counters = [counter_of(welcome.filled), done]
        fields = self.set_up(
            welcome.data, welcome.control, slots, welcome.slot_bytes, max_held, counters, self._row
        )
        super().__init__(fields, done.timeline, self._row.address, first)
        # A view can keep the lease alive, but a receiver that is gone must not hold up the sender.
        say_left = partial(self._done.promise, ext.LEFT)
        self.context.reaper.retirer.when_dropped(self, done.lifetime.streams, say_left, done)
        self.borrower = Borrower(self.context, joined.connection)
        self.context.reaper.retirer.when_dropped(self, {}, self.borrower.forget)
        self.sender = joined.connection.exporter
        self._row.store(READY, 1)

    def answer_loan(self, notice: bytes, deadline: Deadline) -> None:
        self._row.store(READY, self.borrower.answer(notice, deadline))

    def arm(self, blocker: Blocker) -> list[ext.Watch]:
        """Silence the bell until `blocker` is met, while the result is held. Then check again.

        Other waiters share the bell, so the caller must ring it unless it goes on to sleep.
        """
        bell, filled = self.bell, self.filled.cell
        bell.silence()
        watches = [bell.watch(filled)]
        cell, _, promise = blocker
        if not (cell is filled and promise):
            watches.append(bell.watch(*blocker))
        self._row.store(len(self._row.words) - 1, 1)  # asks the sender to ring it
        return watches

    def set_bell(self) -> bool:
        """Leave the bell readable only if a receive has a result or an error; return whether so."""
        try:
            try:
                blocker = self.peek(self.default_stream)
                while not isinstance(blocker, int):
                    self._watches = self.arm(armed_for := blocker)
                    if (blocker := self.peek(self.default_stream)) == armed_for:
                        return False
            except XipcError:
                pass  # the next receive raises it
            self.bell.ring()
        except BaseException:  # Ctrl-C may have left it silent, with nobody asked to ring it
            self.bell.ring()
            raise
        return True

    def confirm(
        self, seq: int, timeout: float | Deadline | None, check: Callable[[], object] | None = None
    ) -> None:
        try:
            self.filled.wait(seq, timeout, check)
        except PeerLostError:
            raise self.lost(seq) from None
        if self._done.failure() == ext.Cause.OWNER_CLOSED:
            raise self.disconnected()

    def leave(self) -> None:
        self.release_all()
        self.borrower.forget()
        self._done_signal.close()

    @property
    def cut_off(self) -> bool:
        """Whether the sender has stopped waiting for this side, and may overwrite its slots."""
        return self.closed or self._done.failure() == ext.Cause.OWNER_CLOSED

    # C asks for these errors by name.

    def is_damage(self, error_type: type) -> bool:
        return issubclass(error_type, InvalidHandleError)

    def awaited(self, seq: int, promised: bool) -> str:
        if promised:
            return f"the sender's stream to fill message {seq}, in {self.sender}"
        return f"message {seq} of the channel, from {self.sender}"

    def closed_error(self) -> ClosedError:
        return ClosedError("this Receiver is closed")

    def reentered(self) -> ValueError:
        return ValueError("this thread is in the middle of another receive on this Receiver")

    def ended(self) -> EndOfStreamError:
        return EndOfStreamError("the sender has closed the channel, and all was received")

    def disconnected(self) -> PeerLostError:
        return PeerLostError(
            "the sender has disconnected this receiver, and may have overwritten the messages "
            "that it held; open a new receiver"
        )

    def lost(self, seq: int) -> PeerLostError:
        return PeerLostError(
            f"the sender went without closing the channel, having finished no message {seq}. "
            "Discard any results of that one or later ones, and open a new receiver."
        )

    def holds_too_many(self, held: int) -> ValueError:
        return ValueError(
            f"this receiver still holds {held} message(s), so the next cannot come; "
            "release one first, or give the sender more slots or a higher max_held"
        )

    def needs_every_slot(self) -> ValueError:
        return ValueError(
            "a transfer needs every slot, and this receiver still holds a message; release it "
            "first, as with msg.release() in a loop over messages"
        )

    def wrong_form(self, form: int) -> Exception:
        if form == ext.Form.MESSAGE:
            return ValueError("a message comes next, not a transfer; take it with recv")
        if form == ext.Form.BEGIN:
            return ValueError("a transfer comes next; take it with recv_into or recv_all")
        return malformed(f"a message of form {form}")
