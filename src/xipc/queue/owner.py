"""A queue in its owner's process: making it, admitting members, clearing up after them, closing."""

import logging
import multiprocessing
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress

import msgspec

from xipc._native import ext
from xipc.backend import SIGNAL, Kind
from xipc.backend.errors import InvalidHandleError, XipcError
from xipc.memory.buffer import host_buffer, new_buffer
from xipc.memory.layout import aligned
from xipc.queue import losses, pages
from xipc.queue.board import Board
from xipc.queue.doors import Door
from xipc.queue.pages import MemberRow
from xipc.queue.welcome import QueueWelcome
from xipc.runtime import exiting, fork
from xipc.runtime.arguments import count
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import GRACE, IDLE, PATIENCE, Job
from xipc.runtime.retirer import log
from xipc.service import members
from xipc.service.joining import Welcome
from xipc.service.service import Service, Site
from xipc.sharing.exporting import listing, server
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.protocol.messages import Hello, Terms
from xipc.sharing.protocol.stats import Stats

_INVITATION_TIME = 300.0


class QueueMember(members.Member):
    """Any member but the owner. `number` is its place in the shared pages."""

    def __init__(self, id_: int, who: Hello, number: int, control: pages.Control) -> None:
        super().__init__(id_, who)
        self.number, self._control = number, control

    @property
    def title(self) -> str:
        return f"member {self.id}, process {self.who.pid},"

    def has_joined(self) -> bool:
        return bool(self._control.member(self.number).joined)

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
        copy: bool | None,
        kind: Kind,
    ) -> None:
        super().__init__(context, site, name, first_id=2)
        nbytes = count("nbytes", nbytes, pages.MAX_NBYTES) or 256 << 20
        reply_nbytes = count("reply_nbytes", reply_nbytes, pages.MAX_NBYTES) or nbytes
        max_items = count("max_items", max_items, ext.MOST_ITEMS) or 1024
        control_bytes, marks_bytes = ext.queue_bytes(max_items)
        data = new_buffer(context, kind.name, aligned(nbytes))
        self._door = Door(offer := self.offer(data))
        lasts = kind.outlives_exporter and offer.fds  # a bare handle dies with its process
        self.welcome = own = QueueWelcome(
            id=1,
            epoch=self.epoch,
            number=pages.OWNER,
            max_items=max_items,
            nbytes=nbytes,
            reply_nbytes=reply_nbytes,
            retries=retries,
            name=name,
            data=data,
            replies=None if lasts else new_buffer(context, kind.name, aligned(reply_nbytes)),
            control=host_buffer(control_bytes),
            marks=new_buffer(context, SIGNAL.name, marks_bytes),
            handle="",
            to_read="",
        )
        self._listed = self.offer([own.data, own.replies, own.marks])
        """`control` is left out, as nearly all of it is address space that is never touched."""
        self.board = Board(own, copy)
        self._shelf = self.board.shelf
        self.board.control.enter(pages.OWNER, own.id, listing.introduce())
        self._retired = self._has_answered = False
        self._idle_since, self._last_counts = Deadline(None), self.board.counts()

    def open_for(self, queue: object) -> None:
        """Its exports are its own, not its Device's, so that members can drain it later."""
        ours = server.server_in(self.site.folder)
        try:
            with self._joining:  # a member may come before the handles are known
                self.welcome.to_read = str(ours.export(self, Offer(), None, door=self._door))
                self.board.map_to_read(self.site.folder, self.welcome.to_read, Deadline(PATIENCE))
                self.open(queue, self._listed, owner=self)
                self.welcome.handle = self.board.handle = str(self.handle)
        except BaseException:
            self._retire()
            raise
        _owners().add(self)
        exiting.call_before_exit(self)

    def admit(self, who: Hello, terms: Terms) -> Admission:
        return super().admit(who, terms)._replace(fds=self._shelf.fds)

    def later_blocks(self) -> list[Block]:
        with suppress(XipcError):
            self.context.driver.enter_background()
            return self._shelf.blocks()
        return []

    def note_fault(self, fault: str) -> None:
        if not self.ended and (left := self._untaken()):
            exiting.fail_at_exit(losses.by_a_fault(self.board, left, "were taken", fault))
        super().note_fault(fault)

    def stats(self) -> Stats:
        return self.board.stats()

    def is_needed(self, waited: float) -> bool:
        expected = self._expects_more() and waited < _INVITATION_TIME
        return expected or bool(self._others() or self._untaken())

    def take_back(self, number: int, pid: int) -> Counter[int]:
        """Take back the records of a member whose streams are done or dead. Counts their fates."""
        board, fates = self.board, Counter[int]()
        try:
            theirs = [
                r for r in board.records(0, number) if number in (r.holder, r.asker, r.keeper)
            ]
            for record in sorted(theirs, key=lambda record: -record.age):
                fates[board.dismiss(record.item, number, pid)[0]] += 1
        except XipcError as error:
            log.error("queue %r: %s", self.name, error)
        board.wake_all()
        return fates

    def wait_while_drained(self) -> None:
        """Wait until the queue is empty, or its consumers have done nothing for some seconds."""
        while self.ended and not self._retired and self._idle_for() < GRACE:
            totals, others = self.board.counts(), self._others()
            needed = others if not self.board.lasting else [m for m in others if m.consumes]
            if not (needed and (totals.depth or totals.held or totals.reply_units)):
                return
            time.sleep(5e-3)

    def prepare_for_exit(self) -> None:
        """A child's threads outlast its finalisers, and so `_answer_at_exit`."""
        main = threading.main_thread()
        in_finalisers = threading.current_thread() is main and main.is_alive()
        if multiprocessing.parent_process() is not None and not in_finalisers:
            self.answer_at_exit()

    def answer_at_exit(self) -> None:
        """Members can drain a closed queue without its owner, if its memory lasts; else wait."""
        if self._retired or exiting.ends_by_an_exception():
            return
        if self.ended and self.board.lasting:
            self.board.control.handed_over.raise_to(1)
            if losses.others(self.board):
                self._answer(None)
                return
        self._idle_since = Deadline(None)
        while self._untaken() and not self._retired:
            consumed = any(member.consumes for member in losses.others(self.board))
            if self._idle_for() > (PATIENCE if consumed else GRACE):
                break
            time.sleep(5e-3)
        self._answer("its owner exited before a consumer came for them")

    def _idle_for(self) -> float:
        if self._last_counts != (counts := self.board.counts()):
            self._idle_since, self._last_counts = Deadline(None), counts
        return self._idle_since.elapsed()

    def _untaken(self) -> int:
        with suppress(InvalidHandleError):
            return losses.untaken(self.board)
        return 0

    def _answer(self, why_not_taken: str | None) -> None:
        """Raise for what has been lost. With a reason, that includes the items that still wait."""
        left = 0
        if why_not_taken and not self._has_answered:
            left, self._has_answered = self._untaken(), True
        with suppress(InvalidHandleError):
            losses.report(self.board, left, why_not_taken or "")

    def _others(self) -> list[MemberRow]:
        """The other members. One that has left counts while it holds more than kept arrays."""
        holders = set()
        with suppress(InvalidHandleError):  # a damaged queue must still come to an end
            holders = {g.holder for g in self.board.groups() if g.state != ext.State.KEPT}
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
        self._retire_unasked()

    def _end(self, cleanly: bool) -> None:
        if not cleanly:
            self.give_up_name()  # first, since a member that hears of this may be the successor
            numbers = [member.number for member in self.members]
            for cell in self.board.control.cells_of(pages.OWNER, *numbers):
                ext.Guard(cell, cause=ext.Cause.OWNER_CLOSED)
            self._retire()
            return
        asked = self.may_wait  # the reaper may clear it meanwhile
        try:
            self.board.set_phase(ext.Phase.CLOSING)
            patience = Deadline(GRACE if asked else 0)
            while not self._may_be_drained() and self._untaken() and patience.left():
                time.sleep(5e-3)
        except BaseException:
            self._retire()
            raise
        why = (
            None if self._may_be_drained() else f"no consumer joined within {GRACE:g} s of its end"
        )
        try:
            if asked:
                self._answer(why)
        finally:
            if self._others() or self._expects_more():
                self.give_up_name()
                self.context.reaper.start(self._serve_the_rest())
            else:
                self._retire_unasked()

    def _may_be_drained(self) -> bool:
        return bool(losses.others(self.board)) or self._expects_more()

    def _retire_unasked(self) -> None:
        """No caller is left to hear of a loss."""
        try:
            self._answer("its last member left after its owner had closed it")
        except XipcError as error:
            exiting.fail_at_exit(error)
        finally:
            self._retire()

    def _retire(self) -> None:
        self._retired = True
        _owners().discard(self)
        server.server_in(self.site.folder).retire(self)
        with suppress(InvalidHandleError):
            if (totals := self.board.counts()).phase and (left := totals.depth):
                log.warning("queue %r has ended with %d item(s) not taken", self.name, left)

    def _new_member(self, id_: int, who: Hello, terms: Terms) -> QueueMember:
        taken, control = {pages.OWNER, *(m.number for m in self.members)}, self.board.control
        for number in range(1, ext.MOST_MEMBERS + 1):
            if number not in taken:
                return QueueMember(id_, who, number, control)
        if any(row.left for row in control.members()):
            raise Refused("busy", "the queue is full of members, and one is still leaving")
        raise Refused("full", f"a queue has at most {ext.MOST_MEMBERS} members")

    def _welcome(self, member: QueueMember) -> QueueWelcome:
        return msgspec.structs.replace(self.welcome, id=member.id, number=member.number)

    def _tree_of(self, welcome: Welcome) -> dict[str, object]:
        """The arena comes first, as it says which device the rest is for."""
        return {"data": self.welcome.data, **super()._tree_of(welcome)}

    def _add(self, member: QueueMember) -> None:
        super()._add(member)
        self.board.control.enter(member.number, member.id, member.who)

    def _remove(self, member: QueueMember) -> None:
        self.board.control.enter(member.number, 0, Hello(0, "", ""))
        super()._remove(member)

    def _dismiss(self, member: QueueMember) -> None:
        fates = self.take_back(member.number, member.who.pid)
        super()._dismiss(member)
        for fate, outcome in (
            (ext.Fate.REDELIVERED, "held %d item(s), which will be redelivered"),
            (
                ext.Fate.LOST,
                f"held %d item(s), which are lost after {self.board.retries + 1} attempt(s)",
            ),
            (ext.Fate.UNFINISHED, "left %d item(s) unfinished, which are dropped"),
        ):
            if fates[fate]:
                log.warning("queue %r: %s %s", self.name, member.title, outcome % fates[fate])


@fork.per_process
def _owners() -> weakref.WeakSet[Owner]:
    exiting.at_exit(_answer_at_exit, exiting.Stage.DELIVER_PICKLES)
    return weakref.WeakSet()


def wait_while_drained() -> None:
    """Wait at exit for closed queues to drain: only the owner can redeliver an item."""
    for owner in list(_owners()):
        owner.wait_while_drained()


def _answer_at_exit() -> None:
    """Make the process fail if its queues have lost items. Its children have been joined."""
    if exiting.threads_at_work():
        return  # a child's threads go on for longer, and `Owner.prepare_for_exit` follows them
    for owner in list(_owners()):
        try:
            owner.answer_at_exit()
        except XipcError as error:
            exiting.fail_at_exit(error)
