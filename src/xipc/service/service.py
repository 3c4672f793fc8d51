"""The owner's side of a channel, a publisher or a queue: its name, its members and its end."""

import logging
import secrets
import threading
import weakref
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from xipc.backend.errors import XipcError
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import IDLE, Job
from xipc.runtime.retirer import log
from xipc.service.joining import Welcome
from xipc.service.members import Member
from xipc.sharing.exporting import server
from xipc.sharing.exporting.manifest import Offer, offer_of
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.protocol import tree, waiters
from xipc.sharing.protocol.messages import Hello, Terms, What
from xipc.sharing.protocol.stats import Stats
from xipc.sync.signal import Signal

_M = TypeVar("_M", bound=Member)


class Site(NamedTuple):
    """Where a Device offers its services."""

    folder: str
    owner: object
    """Its exports are revoked when it closes."""
    services: "set[Service[Any]]"
    """Those that have not ended."""

    def export(self, offer: Offer, snapshot_of: str | None = None) -> str:
        """Export more memory for a service's members, who are told the handle."""
        ours = server.server_in(self.folder)
        return ours.export(self.owner, offer, None, snapshot_of=snapshot_of)

    def revoke(self, handle: str) -> None:
        if handle:
            server.revoke(self.folder, handle)


class Service(ABC, Generic[_M]):
    """A process is a member from its `admit` until its lease ends, which a death brings about too.

    Members are admitted and dismissed on the threads that serve their connections.
    """

    what: ClassVar[What]
    death_level: ClassVar[int] = logging.INFO
    """How loudly a member's death is logged."""
    patience_with_waiters: ClassVar[float] = 0
    """For how long `open` lets those join who were waiting for its name."""

    def __init__(self, context: Context, site: Site, name: str, first_id: int = 1) -> None:
        self.context, self.site, self.name = context, site, name
        self.epoch = 1 + secrets.randbits(52)  # which survives JSON
        self.members: tuple[_M, ...] = ()
        self.handle = ""
        self.ended = False
        self.replaced = False
        """Whether this process has exported its name again, so that nobody can join any more."""
        self.may_wait = True
        """Whether its end may wait for members. On the reaper's thread it must not."""
        self.signal: Signal | None = None
        """One that members may wait for, but not raise."""
        self._joining = threading.RLock()
        """Held while the members change. Sending, publishing and putting never take it."""
        self._next_id, self._born = first_id, fork.generation

    def open(self, front: object, listed: Offer, owner: object = None) -> None:
        """Offer it under its name, for as long as the user holds `front`, or members need it.

        `listed` is its memory, as `xipc ls` shows it. The export is the site's, unless `owner`'s.
        """
        ours = server.server_in(self.site.folder)
        self.handle = ours.export(owner or self.site.owner, listed, self.name, door=self)
        self.site.services.add(self)
        self.context.faults.tell_named(self)
        self.context.reaper.when_dropped(front, _end_once_unneeded(weakref.ref(self)))
        waiters.call(self.site.folder, self.name, self.patience_with_waiters)

    def offer(self, root: object) -> Offer:
        return offer_of(self.context, tree.flatten(root), watched=self.signal, ordered=False)

    def admit(self, who: Hello, terms: Terms) -> Admission:
        if terms.after == self.epoch:
            raise Refused("stale", "this process is a member already")
        member = None
        try:
            self.context.driver.enter_background()
            with self._joining:
                self._add(joiner := self._new_member(self._next_id, who, terms))
                member, self._next_id = joiner, self._next_id + 1
            offer = self.offer(self._tree_of(self._welcome(member)))
        except Refused as refusal:
            code, why = refusal.args
            if code == "full":
                joiner_is = f"process {who.pid} ({who.program})"
                log.info("%s %r: %s was refused: %s", self.what, self.name, joiner_is, why)
            raise
        except XipcError as error:
            if member is not None:
                with self._joining:
                    self._remove(member)
            raise Refused("limit", str(error)) from None
        log.info("%s %r: %s has joined", self.what, self.name, member.title)
        return Admission(offer, member.bell, partial(self._dismiss, member))

    def note_replacement(self) -> None:
        """The registry calls this under its lock, so leave any work to the reaper."""
        self.replaced = True

    def later_blocks(self) -> list[Block]:
        return []

    def end(self, cleanly: bool) -> None:
        """Unless it ends `cleanly`, members get `PeerLostError`."""
        if not self.ended and self._born == fork.generation:
            self.ended = True
            self.site.services.discard(self)
            self._end(cleanly)

    def give_up_name(self) -> None:
        if self.handle:
            server.release_name(self.site.folder, self.handle)

    def note_fault(self, fault: str) -> None:
        self.may_wait = False
        self.end(cleanly=False)

    def end_once_unneeded(self) -> None:
        self.context.reaper.start(_end_once_unneeded(weakref.ref(self)))

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def is_needed(self, waited: float) -> bool:
        """Whether members still use it, `waited` seconds after the user let go of it."""

    @abstractmethod
    def _new_member(self, id_: int, who: Hello, terms: Terms) -> _M:
        """Raises `Refused` if the process cannot join, or not yet."""

    @abstractmethod
    def _welcome(self, member: _M) -> Welcome: ...

    @abstractmethod
    def _end(self, cleanly: bool) -> None:
        """Tell the members, and give up the name. It is called once."""

    def _tree_of(self, welcome: Welcome) -> dict[str, object]:
        return msgspec.structs.asdict(welcome)

    def _add(self, member: _M) -> None:
        self.members = (*self.members, member)

    def _remove(self, member: _M) -> None:
        self.members = tuple(other for other in self.members if other is not member)

    def _dismiss(self, member: _M) -> None:
        if member.said_goodbye():
            level, how = logging.INFO, "has left"
        elif member.has_joined():
            level, how = self.death_level, "has died"
        else:
            level, how = logging.INFO, "did not finish joining"
        with self._joining:
            self._remove(member)
        log.log(level, "%s %r: %s %s", self.what, self.name, member.title, how)


def _end_once_unneeded(ref: "weakref.ref[Service[Any]]") -> Job:
    """End a service that its user has dropped, once its members have left.

    An exception may have dropped it, and a clean end would tell members that the job is finished.
    The reference is weak, since a user may keep a closed Sender, and so this job, for any time.
    """
    since = Deadline(None)
    while (service := ref()) and not service.ended and service.is_needed(since.elapsed()):
        del service
        yield IDLE / 4
    if service is not None:
        service.may_wait = False
        service.end(cleanly=True)
