"""The thread that keeps a subscriber ready, so that its own calls need nothing of the publisher.

It maps each snapshot when that is first used, lets go of a dead publisher's memory, and joins the
next publisher of the name.
"""

import select
import weakref
from collections.abc import Callable, Collection
from functools import partial

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.waking import Blocker
from xipc.runtime.wording import some_of
from xipc.service.following import Follower
from xipc.service.joining import join
from xipc.service.waiting import Doorbell
from xipc.weights.absences import among
from xipc.weights.link import Hold, Link, Wish
from xipc.weights.pages import PublisherWelcome
from xipc.weights.wishes import unseen

_GLANCE = 0.05


class Publishers(Follower[Link]):
    user, holder = "Subscriber", "publisher"

    def __init__(
        self,
        context: Context,
        folder: str,
        name: str,
        deadline: Deadline,
        check_open: Callable[[], object],
    ) -> None:
        super().__init__(context, folder, name)
        self._doorbell: Doorbell | None = None
        self.endings: list[XipcError] = []
        """An error for each publisher that has gone, kept until it is raised to the user."""
        self._untaken = set[str]()
        """The names in earlier publishers' versions that `update` never wrote."""
        self.link: Link | None = self._join(deadline, check_open)
        self.id = self.link.id
        self._start()

    def current(self, wish: Wish) -> Link | None:
        """The link to the current publisher, if there is one.

        Raises, once, for a publisher that has gone and left no version that will do.
        """
        self.check_open()
        link = self.link
        if link is not None and link.cell.failure() and not link.offers(wish):
            self._part_with(link)
        with self._lock:
            ending = self.endings.pop(0) if self.endings else None
            link = self.link
        if ending is not None:
            self.refresh()
            try:
                raise ending
            finally:
                del ending  # or its traceback would hold the caller's weights in a cycle
        return link

    def offer(self, wish: Wish, mapped: bool) -> int | list[Blocker]:
        """A step: the version wished for, once it is whole and maybe `mapped`."""
        news = self._next_news()
        if (link := self.current(wish)) is None:
            return [news]
        cell, filled = link.cell, link.cell.value()
        if version := link.offers(wish):
            return [news] if mapped and link.mapping_of(wish(link)[1]) is None else version
        return [
            news,
            (cell, filled + 1, ext.STREAM_WORD if cell.promised() > filled else ext.PROMISE),
        ]

    def awaited(self, wish: Wish) -> str:
        link = self.link
        return link.awaited(wish) if link else self.next_holder()

    def note_applied(self, link: Link, version: int) -> None:
        """The link may have been parted with while the version was copied."""
        with self._lock:
            link.applied = version
            if self._untaken and (link is self.link or version >= link.newest()[0]):
                self._untaken = set()

    def lost_before(self, hold: Hold, wanted: Collection[str] | None) -> str:
        """As `Absences.lost_after`, for `update`, and for earlier publishers too."""
        assert hold.link is not None
        gone = sorted(self._untaken.difference(hold.mapped.names)) if self._untaken else []
        if hold.link is self.link and (names := among(gone, wanted)):
            return (
                f"this subscriber skipped an earlier publisher's version, which had "
                f"{some_of(names)}, and the newest does not"
            )
        return hold.mapped.absences.lost_after(hold.link.applied, wanted)

    def doorbell(self) -> Doorbell:
        with self._lock:
            if self._doorbell is None:
                self._doorbell = Doorbell(partial(_look, weakref.proxy(self)))
            return self._doorbell

    def refresh(self) -> None:
        """Make the user's file descriptor, if there is one, say whether there is news."""
        if self._doorbell is not None:
            with self._lock:
                self._doorbell.set_bell()

    def close(self) -> None:
        with self._lock:
            link, self.link = self.link, None
            self._stop()
        if link is not None:
            link.leave()
            link.bell.ring()
        self._tell()

    def _tell(self) -> None:
        super()._tell()
        self.refresh()

    def _part_with(self, link: Link) -> None:
        with self._lock:
            if self.link is link:
                self.endings.append(link.ending())
                self.link, self._untaken = None, self._untaken.union(link.unapplied())
                link.leave()

    def _join(self, deadline: Deadline, check_open: Callable[[], object]) -> Link:
        joined = join(PublisherWelcome, self.context, self.folder, self.name, deadline, check_open)
        return Link(self.context, self.folder, joined)

    def _tend(self) -> bool:
        """Map each new snapshot and keep the user's bell up to date, until the publisher goes."""
        if (link := self.link) is None:
            return False
        if not link.cell.failure():
            self._waiter.close()  # nobody would answer there meanwhile
        cell, poller = link.cell, select.poll()
        poller.register(link.bell, select.POLLIN)
        while not self.closed:
            link.bell.silence()
            failure = link.bell.watch(cell)
            if cell.failure() or self.closed:  # check after silencing, or a ring could be lost
                break
            promised, again = cell.promised(), link.map_what_is_new()
            filled = cell.value()
            self._tell()
            if filled < promised:  # a GPU's write rings no bell
                cell.wait(filled + 1, _GLANCE)
            else:
                poller.poll(1e3 * _GLANCE if again else None)
            del failure
        link.keep_only_the_last()
        self._tell()
        return False

    def _adopt(self, link: Link) -> None:
        with self._lock:
            if self.link is not None:
                self._part_with(self.link)
            self.link, self.id = link, link.id
            if self.closed:
                self.close()


def _look(follower: Publishers) -> bool | list[Blocker]:
    """It names no blockers, as the follower's thread sets the bell after every change."""
    link = follower.link
    if follower.closed or follower.endings:
        return True
    return bool(link and (link.cell.failure() or link.offers(unseen))) or []
