"""A queue in its owner's process: making it, admitting members, clearing up after them, closing."""

import logging
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from typing import ClassVar

import msgspec

from xipc._native import ext
from xipc.backend import SIGNAL
from xipc.backend.errors import InvalidHandleError, XipcError
from xipc.memory.buffer import Buffer, host_buffer, new_buffer
from xipc.memory.layout import aligned
from xipc.queue import pages
from xipc.queue.board import Board
from xipc.queue.pages import MemberRow
from xipc.queue.welcome import QueueWelcome
from xipc.runtime import fork
from xipc.runtime.arguments import integer
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import GRACE, IDLE, Job
from xipc.runtime.retirer import log
from xipc.service import members
from xipc.service.service import Service, Site
from xipc.sharing.exporting import listing, server
from xipc.sharing.exporting.manifest import Offer, offer_of
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello, What
from xipc.sharing.protocol.stats import Stats

_INVITATION_TIME = 300.0


def _size(name: str, given: int | None, default: int, most: int) -> int:
    return default if given is None else integer(name, given, most + 1, least=1)


class _Replies:
    """The door to the arena for replies, which is allocated when the first request is made."""

    what: ClassVar[What] = "replies"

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

    def note_replacement(self) -> None:
        """It has no name."""

    def stats(self) -> None:
        """Its queue reports for it."""

    def _make(self) -> tuple[Buffer, Offer]:
        with self._lock:
            if self._made is None:
                data = new_buffer(self._context, "auto", self._nbytes)
                self._made = data, offer_of(self._context, tree.flatten(data), ordered=False)
                self._listed.regions = {**self._listed.regions, **self._made[1].regions}
            return self._made


class QueueMember(members.Member):
    """Any member but the owner. `number` is its place in the shared pages."""

    def __init__(self, id_: int, who: Hello, number: int, control: pages.Control) -> None:
        super().__init__(id_, who)
        self.number, self._control = number, control

    @property
    def title(self) -> str:
        return f"member {self.id}, process {self.who.pid},"

    def said_goodbye(self) -> bool:
        return bool(self._control.member(self.number).left)


class Owner(Service[QueueMember]):
    """The owner's side of a queue. After its end it still serves members, while they drain it."""

    what, death_level = "queue", logging.WARNING

    def __init__(
        self,
        context: Context,
        site: Site,
        name: str,
        nbytes: int | None,
        reply_nbytes: int | None,
        max_items: int | None,
        retries: int,
    ) -> None:
        super().__init__(context, site, name, first_id=2)
        nbytes = _size("nbytes", nbytes, 256 << 20, pages.MAX_NBYTES)
        reply_nbytes = _size("reply_nbytes", reply_nbytes, nbytes, pages.MAX_NBYTES)
        max_items = _size("max_items", max_items, 1024, ext.MOST_ITEMS)
        control_bytes, marks_bytes = ext.queue_bytes(max_items)
        self.welcome = own = QueueWelcome(
            id=1,
            number=pages.OWNER,
            max_items=max_items,
            nbytes=nbytes,
            reply_nbytes=reply_nbytes,
            data=new_buffer(context, "auto", aligned(nbytes)),
            control=host_buffer(control_bytes),
            marks=new_buffer(context, SIGNAL.name, marks_bytes),
            handle="",
            replies="",
        )
        self._listed = self.offer([own.data, own.control, own.marks])
        self._replies = _Replies(context, aligned(reply_nbytes), self._listed)
        self.board = Board(own, self._replies.data)
        self.board.control.enter(pages.OWNER, own.id, listing.introduce())
        self._retries, self._retired = retries, False

    def open_for(self, queue: object) -> None:
        """Its exports are its own, not its Device's, so that members can drain it later."""
        ours = server.server_in(self.site.folder)
        try:
            with self._joining:  # a member may come before the handles are known
                self.welcome.replies = str(ours.export(self, Offer(), None, door=self._replies))
                self.open(queue, self._listed, owner=self)
                self.welcome.handle = self.board.handle = str(self.handle)
        except BaseException:
            self._retire()
            raise

    def stats(self) -> Stats:
        return self.board.stats()

    def is_needed(self, waited: float) -> bool:
        return bool(self._others()) or (self._expects_more() and waited < _INVITATION_TIME)

    def take_back(self, number: int, pid: int) -> Counter[int]:
        """Take back the records of a member whose streams are done or dead. Counts their fates."""
        board, fates = self.board, Counter[int]()
        try:
            theirs = [r for r in board.records() if number in (r.holder, r.asker)]
            for record in sorted(theirs, key=lambda record: -record.age):
                fates[board.dismiss(record.item, number, pid, self._retries)[0]] += 1
        except XipcError as error:
            log.error("queue %r: %s", self.name, error)
        board.wake_all()
        return fates

    def wait_while_drained(self) -> None:
        """Wait until the queue is empty, or its consumers have done nothing for some seconds."""
        board, last, patience = self.board, None, Deadline(GRACE)
        while not self._retired and patience.left():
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
        invitations, deserted, last = Deadline(_INVITATION_TIME), Deadline(IDLE), ext.Phase.CLOSING
        while (expected := self._expects_more() and invitations.left()) or self._others():
            if expected or any(member.consumes for member in self._others()):
                deserted = Deadline(IDLE)
            phase = ext.Phase.CLOSING if deserted.left() else ext.Phase.DESERTED
            if phase != last:
                self.board.set_phase(last := phase)
            yield IDLE / 4
        self._retire()

    def _end(self, cleanly: bool) -> None:
        if cleanly:
            self.board.set_phase(ext.Phase.CLOSING)
            server.release_name(self.site.folder, self.handle)
        else:
            numbers = [member.number for member in self.members]
            for cell in self.board.control.cells_of(pages.OWNER, *numbers):
                ext.Guard(cell, cause=ext.Cause.OWNER_CLOSED)
        if cleanly and self.is_needed(waited=0):
            _draining().add(self)
            self.context.reaper.start(self._serve_the_rest())
        else:
            self._retire()

    def _retire(self) -> None:
        self._retired = True
        _draining().discard(self)
        server.server_in(self.site.folder).retire(self)
        with suppress(InvalidHandleError):
            if (totals := self.board.counts()).phase and (left := totals.depth):
                log.warning("queue %r has ended with %d item(s) not taken", self.name, left)

    def _new_member(self, id_: int, who: Hello) -> QueueMember:
        taken, control = {pages.OWNER, *(m.number for m in self.members)}, self.board.control
        for number in range(1, ext.MOST_MEMBERS + 1):
            if number not in taken:
                return QueueMember(id_, who, number, control)
        if any(row.left for row in control.members()):
            raise Refused("busy", "the queue is full of members, and one is still leaving")
        raise Refused("limit", f"a queue has at most {ext.MOST_MEMBERS} members")

    def _welcome(self, member: QueueMember) -> QueueWelcome:
        return msgspec.structs.replace(self.welcome, id=member.id, number=member.number)

    def _add(self, member: QueueMember) -> None:
        super()._add(member)
        self.board.control.enter(member.number, member.id, member.who)

    def _remove(self, member: QueueMember) -> None:
        self.board.control.enter(member.number, 0, Hello(0, ""))
        super()._remove(member)

    def _dismiss(self, member: QueueMember) -> None:
        fates = self.take_back(member.number, member.who.pid)
        super()._dismiss(member)
        for fate, outcome in (
            (ext.Fate.REDELIVERED, "held %d item(s), which will be redelivered"),
            (
                ext.Fate.LOST,
                f"held %d item(s), which are lost after {self._retries + 1} attempt(s)",
            ),
            (ext.Fate.UNFINISHED, "left %d item(s) unfinished, which are dropped"),
        ):
            if fates[fate]:
                log.warning("queue %r: %s %s", self.name, member.title, outcome % fates[fate])


@fork.per_process
def _draining() -> weakref.WeakSet[Owner]:
    return weakref.WeakSet()


def wait_while_drained() -> None:
    """Wait at exit for closed queues to drain: only the owner can redeliver an item."""
    for owner in list(_draining()):
        owner.wait_while_drained()
