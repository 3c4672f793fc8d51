"""Following a name: a thread joins each holder as it appears, whatever the user is doing then."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from typing import ClassVar, Generic, NoReturn, TypeVar

from xipc._native import ext
from xipc.backend.errors import ClosedError, WaitTimeoutError, XipcError
from xipc.runtime.context import Context
from xipc.runtime.daemons import start_daemon
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import IDLE
from xipc.runtime.retirer import log
from xipc.runtime.waking import Bell, Blocker
from xipc.sharing.protocol.waiters import Waiter

_Link = TypeVar("_Link")


class _Nobody(Exception):
    """The name has no holder, or only the one that has been joined."""


class Follower(ABC, Generic[_Link]):
    """A *link* is this process's membership with one holder."""

    user: ClassVar[str]
    holder: ClassVar[str]
    """The user's class, and what it follows, for messages."""

    def __init__(self, context: Context, folder: str, name: str) -> None:
        self.context, self.folder, self.name = context, folder, name
        self.closed = False
        self._lock = threading.RLock()
        page = (ctypes.c_uint64 * (ext.CELL_BYTES // 8))()
        self._news = ext.Cell(page, ctypes.addressof(page))
        """It rises with each change that a holder's own cells do not show."""
        self._waiter, self._trouble = Waiter(folder, name), ""
        self._bell: Bell | None = Bell()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"this {self.user} is closed")

    def next_holder(self) -> str:
        """What a call awaits between two holders."""
        trouble = f". The last try to join failed: {self._trouble}" if self._trouble else ""
        return f"the next {self.holder} of {self.name!r}{trouble}"

    @abstractmethod
    def _join(self, deadline: Deadline, check_open: Callable[[], object]) -> _Link: ...

    @abstractmethod
    def _adopt(self, link: _Link) -> None:
        """It may have been closed meanwhile."""

    @abstractmethod
    def _tend(self) -> bool:
        """Look after the links, for any length of time. Returns whether a holder is still there."""

    def _start(self) -> None:
        start_daemon(f"xipc-{self.user.lower()}", self._run)

    def _stop(self) -> None:
        self.closed = True
        bell, self._bell = self._bell, None
        if bell is not None:
            bell.ring()

    def _next_news(self) -> Blocker:
        """Ask before you look at the links."""
        return self._news, self._news.value() + 1, ext.HOST_WORD

    def _tell(self) -> None:
        self._news.raise_to(self._news.ticket())

    def _run(self) -> None:
        called, bell = True, self._bell
        with closing(self._waiter):
            while not self.closed:
                try:
                    self.context.driver.enter_background()
                    if (not self._tend() or called) and not self.closed:
                        with self._waiter.answering():
                            self._adopt(self._join(Deadline(IDLE), _give_up))
                        called, self._trouble = False, ""
                        self._tell()
                        continue
                except (_Nobody, ClosedError):
                    called = False
                except WaitTimeoutError:
                    pass
                except (XipcError, ValueError) as error:
                    if self._trouble != str(error):
                        self._trouble, who = str(error), self.user.lower()
                        log.warning("the %s of %r will keep trying: %s", who, self.name, error)
                called |= self._waiter.sleep(IDLE / 2, bell)


def _give_up() -> NoReturn:
    raise _Nobody
