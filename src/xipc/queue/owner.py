"""A queue in its owner's process: making it, admitting members, clearing up after them, closing."""

import itertools
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from functools import partial

from xipc._native import ext
from xipc.backend import SIGNAL
from xipc.backend.errors import InvalidHandleError, XipcError
from xipc.memory.buffer import Buffer, host_buffer, new_buffer
from xipc.memory.layout import aligned
from xipc.queue import pages
from xipc.queue.board import Board
from xipc.queue.pages import Fate, MemberRow, Phase
from xipc.runtime import fork
from xipc.runtime.arguments import integer
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import GRACE, IDLE, Job
from xipc.runtime.retirer import log
from xipc.sharing.exporting import listing, server
from xipc.sharing.exporting.manifest import Offer, offer_of
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello
from xipc.sync.timeline import Cause

_INVITATION_TIME = 300.0


def _size(name: str, given: int | None, default: int, most: int) -> int:
    return default if given is None else integer(name, given, most + 1, least=1)


def _offer(context: Context, root: object) -> Offer:
    return offer_of(context, tree.flatten(root), ordered=False)


class _Replies:
    """The arena for replies, which is allocated when the first request is made."""

    def __init__(self, context: Context, nbytes: int, listed: Offer) -> None:
        self._context, self._nbytes, self._listed = context, nbytes, listed
        self._lock = threading.RLock()
        self._made: tuple[Buffer, Offer] | None = None

    def data(self, deadline: Deadline) -> Buffer:
        return self._make()[0]

    def admit(self, who: Hello) -> Admission:
        try:
            self._context.driver.enter_background()
            return Admission(self._make()[1], None, lambda: None)
        except XipcError as error:
            raise Refused("limit", f"it has no room for replies: {error}") from None

    def _make(self) -> tuple[Buffer, Offer]:
        with self._lock:
            if self._made is None:
                data = new_buffer(self._context, "auto", self._nbytes)
                self._made = data, _offer(self._context, data)
                self._listed.regions = {**self._listed.regions, **self._made[1].regions}
            return self._made


class Owner:
    """The owner's side of a queue. It outlasts the Queue's `close` while members drain it."""

    def __init__(
        self,
        context: Context,
        nbytes: int | None,
        reply_nbytes: int | None,
        max_items: int | None,
        retries: int,
    ) -> None:
        nbytes = _size("nbytes", nbytes, 256 << 20, pages.MAX_NBYTES)
        reply_nbytes = _size("reply_nbytes", reply_nbytes, nbytes, pages.MAX_NBYTES)
        max_items = _size("max_items", max_items, 1024, pages.MAX_ITEMS)
        control_bytes, marks_bytes = ext.queue_bytes(max_items)
        self._common: dict[str, object] = {
            "max_items": max_items,
            "nbytes": nbytes,
            "reply_nbytes": reply_nbytes,
            "data": new_buffer(context, "auto", aligned(nbytes)),
            "control": host_buffer(control_bytes),
            "marks": new_buffer(context, SIGNAL.name, marks_bytes),
            "handle": "",
        }
        self._listed = _offer(context, self._common)
        self._replies = _Replies(context, aligned(reply_nbytes), self._listed)
        self.board = Board({**self._common, "number": pages.OWNER, "id": 1}, self._replies.data)
        self.board.control.enter(pages.OWNER, 1, listing.introduce())
        self._retries, self._ids = retries, itertools.count(2)
        self._joining = threading.RLock()
        self._numbers = {pages.OWNER}
        self._handles: list[str] = []
        self._name = self._folder = ""
        self._siblings: set[Owner] = set()
        self._closed = self._ended = False
        self._born = fork.generation

    def open(self, folder: str, name: str, siblings: "set[Owner]") -> None:
        """Export the queue under `name`. It is listed in `siblings` until it is closed."""
        self._folder, self._name, self._siblings = folder, name, siblings
        export = partial(server.server_in(folder).export, self)
        try:
            with self._joining:  # a member may come before the handles are known
                replies = export(Offer(), None, admit=self._replies.admit, what="replies")
                self._handles = [replies]
                handle = export(
                    self._listed, name, admit=self._admit, what="queue", stats=self.board.stats
                )
                self._handles.append(handle)
                self._common.update(handle=str(handle), replies=str(replies))
                self.board.handle = handle
        except BaseException:
            self._end()
            raise
        siblings.add(self)

    def close(self, cleanly: bool) -> None:
        if self._closed or self._born != fork.generation:
            return
        self._closed = True
        self._siblings.discard(self)
        if cleanly:
            self.board.set_phase(Phase.CLOSING)
            server.release_name(self._folder, self._handles[-1])
        else:
            for cell in self.board.control.cells_of(*self._numbers):
                ext.Guard(cell, cause=Cause.OWNER_CLOSED)
        if cleanly and (self._others() or self._expects_more()):
            _draining().add(self)
            self.board.context.reaper.start(self._serve_the_rest())
        else:
            self._end()

    def close_once_unheard(self) -> Job:
        """Close the queue once it has no other members, and expects none.

        Any sooner, and they would take a Queue that an error dropped for a finished job.
        """
        invitations = Deadline(_INVITATION_TIME)
        while not self._closed and (
            self._others() or (self._expects_more() and invitations.left())
        ):
            yield IDLE / 4
        self.close(cleanly=True)

    def wait_while_drained(self) -> None:
        """Wait until the queue is empty, or its consumers have done nothing for some seconds."""
        board, last, patience = self.board, None, Deadline(GRACE)
        while not self._ended and patience.left():
            totals, others = board.counts(), self._others()
            needed = others if not board.lasting else [m for m in others if m.consumes]
            if not (needed and (totals.depth or totals.held or totals.reply_units)):
                return
            if last != totals:
                last, patience = totals, Deadline(GRACE)
            time.sleep(5e-3)

    def _others(self) -> list[MemberRow]:
        """The other members. One that has left counts for as long as it holds a record."""
        holders = set()
        with suppress(InvalidHandleError):  # a damaged queue must still come to an end
            holders = {record.holder for record in self.board.records()}
        others = (m for m in self.board.control.members() if m.number != pages.OWNER)
        return [member for member in others if not member.left or member.number in holders]

    def _expects_more(self) -> bool:
        """Whether a pickle of the queue is on its way to a process that has yet to join."""
        return self.board.control.invited.value() > self.board.control.accepted.value()

    def _serve_the_rest(self) -> Job:
        invitations, deserted, last = Deadline(_INVITATION_TIME), Deadline(IDLE), Phase.CLOSING
        while (expected := self._expects_more() and invitations.left()) or self._others():
            if expected or any(member.consumes for member in self._others()):
                deserted = Deadline(IDLE)
            phase = Phase.CLOSING if deserted.left() else Phase.DESERTED
            if phase != last:
                self.board.set_phase(last := phase)
            yield IDLE / 4
        self._end()

    def _end(self) -> None:
        self._ended = True
        _draining().discard(self)
        server.server_in(self._folder).retire(self)
        with suppress(InvalidHandleError):
            if (totals := self.board.counts()).phase and (left := totals.depth):
                log.warning("queue %r has ended with %d item(s) not taken", self._name, left)

    def _admit(self, who: Hello) -> Admission:
        """Runs on the thread that serves the new member."""
        with self._joining:
            free = (n for n in range(1, pages.MAX_MEMBERS + 1) if n not in self._numbers)
            if (number := next(free, None)) is None:
                if any(member.left for member in self.board.control.members()):
                    raise Refused("busy", "the queue is full of members, and one is still leaving")
                raise Refused("limit", f"a queue has at most {pages.MAX_MEMBERS} members")
            try:
                self.board.context.driver.enter_background()
                welcome = {**self._common, "number": number, "id": (id_ := next(self._ids))}
                offer = _offer(self.board.context, welcome)
            except XipcError as error:
                raise Refused("limit", str(error)) from None
            self._numbers.add(number)
            self.board.control.enter(number, id_, who)
        log.info("queue %r: member %d, process %d, has joined", self._name, id_, who.pid)
        return Admission(offer, None, partial(self._dismiss, number, id_, who))

    def _dismiss(self, number: int, id_: int, who: Hello) -> None:
        """Take back a member's records. Its lease has ended, so its streams are done or dead."""
        board, fates = self.board, Counter[int]()
        died = not board.control.member(number).left
        try:
            theirs = [r for r in board.records() if number in (r.holder, r.asker)]
            for record in sorted(theirs, key=lambda record: -record.age):
                fates[board.dismiss(record.item, number, who.pid, self._retries)[0]] += 1
        except XipcError as error:
            log.error("queue %r: %s", self._name, error)
        board.wake_all()
        with self._joining:
            board.control.enter(number, 0, Hello(0, ""))
            self._numbers.discard(number)
        member = f"queue {self._name!r}: member {id_}, process {who.pid},"
        (log.warning if died else log.info)("%s has %s", member, "died" if died else "left")
        for fate, outcome in (
            (Fate.REDELIVERED, "held %d item(s), which will be redelivered"),
            (Fate.LOST, f"held %d item(s), which are lost after {self._retries + 1} attempt(s)"),
            (Fate.UNFINISHED, "left %d item(s) unfinished, which are dropped"),
        ):
            if fates[fate]:
                log.warning("%s %s", member, outcome % fates[fate])


@fork.per_process
def _draining() -> weakref.WeakSet[Owner]:
    return weakref.WeakSet()


def wait_while_drained() -> None:
    """Wait at exit for closed queues to drain: only the owner can redeliver an item."""
    for owner in list(_draining()):
        owner.wait_while_drained()
