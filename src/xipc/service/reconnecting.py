"""The calls of a receiver or a queue's member with `reconnect=True`: each finds a link that works.

It has an ordinary Receiver or Queue for each holder of the name. What an earlier holder has left is
taken first, and what is put goes to the newest.
"""

import math
import weakref
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Protocol, Self, TypeVar

from xipc.backend.errors import ClosedError, EndOfStreamError, PeerLostError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.waking import Blocker
from xipc.service.following import Follower
from xipc.service.waiting import Doorbell, until, until_async

_ENDINGS = (EndOfStreamError, PeerLostError, ClosedError)


class Link(Protocol):
    epoch: int

    def is_over(self) -> bool:
        """Whether its holder has gone or closed, or has a successor."""

    def is_spent(self, newest: Self) -> bool:
        """Whether it is over, and has nothing left that is worth taking."""

    def is_ended_by(self, error: Exception) -> bool:
        """Whether a call's error means that the link is over."""

    def give_way(self) -> None:
        """There is a successor. A call that waits for more of this holder is to end."""

    def look(self) -> object:
        """A step that takes nothing."""

    def is_unused(self) -> bool:
        """Whether it can be closed at once, and take nothing from the user."""

    def close(self, error: BaseException | None) -> None: ...


_L = TypeVar("_L", bound=Link)
_T = TypeVar("_T")


class Links(Follower[_L]):
    def __init__(self, context: Context, folder: str, name: str) -> None:
        super().__init__(context, folder, name)
        self.links: tuple[_L, ...] = ()
        """The oldest comes first."""
        self.parted: tuple[_L, ...] = ()
        """Those that take no more calls, and are closed once they are unused."""
        self._epoch, self._born = 0, fork.generation
        self._doorbell: Doorbell | None = None

    def join_first(self, deadline: Deadline, check_open: Callable[[], object]) -> None:
        self._adopt(self._join(deadline, check_open))

    def follow_for(self, front: object) -> None:
        """Dropping `front` drops the links, on the thread whose stack says why."""
        self._front = weakref.ref(front, partial(_let_go, weakref.ref(self)))
        self._waiter.listen()  # now, so that even a holder that comes at once waits for this one
        self._start()

    def check_open(self) -> None:
        fork.check(self._born)
        super().check_open()

    def call(
        self, call: Callable[[_L, float | None], _T], timeout: float | None, puts: bool = False
    ) -> _T:
        """`call` gets a link and the time that is left. If it fails, it must have done nothing."""
        deadline, failed = Deadline(timeout), None
        while True:
            if isinstance(link := self._choose(puts, failed), list):
                link = until(partial(self._choose, puts, failed), deadline, self.next_holder)
                timeout = deadline.left(math.inf)
            try:
                return call(link, timeout)
            except _ENDINGS as error:
                if not self._goes_on_after(error, link, puts):
                    raise
            finally:
                self.refresh()
            failed, timeout = link.epoch, deadline.left(math.inf)
            del link  # its successor may need the memory

    async def call_async(
        self,
        call: Callable[[_L, float | None], Awaitable[_T]],
        timeout: float | None,
        puts: bool = False,
    ) -> _T:
        deadline, failed = Deadline(timeout), None
        while True:
            if isinstance(link := self._choose(puts, failed), list):
                step = partial(self._choose, puts, failed)
                link = await until_async(step, deadline, self.next_holder)
                timeout = deadline.left(math.inf)
            try:
                return await call(link, timeout)
            except _ENDINGS as error:
                if not self._goes_on_after(error, link, puts):
                    raise
            finally:
                self.refresh()
            failed, timeout = link.epoch, deadline.left(math.inf)
            del link

    def doorbell(self) -> Doorbell | None:
        fork.check(self._born)
        with self._lock:
            if self._doorbell is None and not self.closed:
                self._doorbell = Doorbell(partial(Links._look, weakref.proxy(self)))
            return self._doorbell

    def fileno(self) -> int:
        doorbell = self.doorbell()
        self.check_open()
        assert doorbell is not None
        doorbell.set_bell()
        return doorbell.bell.fileno()

    def refresh(self) -> None:
        """Make the user's file descriptor, if there is one, say whether there is news."""
        if (doorbell := self._doorbell) is not None:
            doorbell.set_bell()

    def close(self, error: BaseException | None) -> None:
        if self._born != fork.generation:
            return
        with self._lock:
            self._stop()
            links, self.links, self.parted = (*self.parted, *self.links), (), ()
            doorbell, self._doorbell = self._doorbell, None
        self._tell()
        with ExitStack() as each:
            if doorbell is not None:
                each.callback(doorbell.bell.ring)
            for link in links:
                each.callback(link.close, error)

    def _choose(self, puts: bool, failed: int | None) -> _L | list[Blocker]:
        if len(links := self.links) == 1 and failed is None:
            return links[0]
        news = self._next_news()
        self.check_open()
        self._tend()
        link = links[-puts] if (links := self.links) else None
        return [news] if link is None or link.epoch == failed else link

    def _goes_on_after(self, error: Exception, link: _L, puts: bool) -> bool:
        self.check_open()
        if link not in self.links:
            return True
        if not link.is_ended_by(error):
            return False
        if not puts:
            self._part_with(link)
        return True

    def _look(self) -> object:
        news = self._next_news()
        self.check_open()
        for link in self.links:
            try:
                found = link.look()
            except _ENDINGS as error:
                if link in self.links and not link.is_ended_by(error):
                    raise
            else:
                return [news, *found] if isinstance(found, list) else found
        return [news]

    def _adopt(self, link: _L) -> None:
        with self._lock:
            earlier, self.links, self._epoch = self.links, (*self.links, link), link.epoch
            if self.closed:
                self.links = ()
                link.close(None)
        for each in earlier:
            each.give_way()

    def _tend(self) -> bool:
        for link in (links := self.links):
            if link.is_spent(links[-1]):
                self._part_with(link)
        self._close_unused()
        return bool(links) and not links[-1].is_over()

    def _part_with(self, link: _L) -> None:
        with self._lock:
            if link not in self.links:
                return
            self.parted = (*self.parted, link)
            self.links = tuple(other for other in self.links if other is not link)
        self._note_parting(link)
        self._tell()
        self._close_unused()

    def _close_unused(self) -> None:
        with self._lock:
            for link in self.parted:
                if link.is_unused():
                    self.parted = tuple(other for other in self.parted if other is not link)
                    self._close_quietly(link)

    @abstractmethod
    def _note_parting(self, link: _L) -> None:
        """Log what has been lost with it."""

    @abstractmethod
    def _close_quietly(self, link: _L) -> None: ...


def _let_go(ref: "weakref.ref[Links[_L]]", front: object) -> None:
    if (links := ref()) and links._born == fork.generation:  # noqa: SLF001
        links._stop()  # noqa: SLF001
        links.links = links.parted = ()
