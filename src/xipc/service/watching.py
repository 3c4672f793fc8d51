"""Hearing of exceptions that never reach the item or the receiver which they end.

A task or a pool's future stores its exception, and with it the names of its frames. A generator
that is dropped takes its names with it. An async one is closed later, by a task that cannot see
why.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

from xipc.memory.frameworks.aliases import drop_snapshot
from xipc.runtime.waking import running_task
from xipc.runtime.weak import note_weakly, still_alive
from xipc.service.failures import (
    RAISED,
    note_async_generator_dropped,
    note_generator_dropped,
    text_of,
)

if TYPE_CHECKING:
    from asyncio import Task
    from concurrent.futures import Future

_Work: TypeAlias = "Task[Any] | Future[Any]"
_generator_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetGenerator", ctypes.pythonapi)
)


class Uses:
    """Who has used an item or a receiver. If they fail, dropping it finishes nothing."""

    __slots__ = ("__weakref__", "_blame", "_users", "why")

    def __init__(self, blame: Callable[[bytes | None], None]) -> None:
        """`blame` is told of each change of `why`."""
        self._blame = blame
        self._users: list[_User] = []
        """In the order of their last use, and since that of a plain thread."""
        self.why: bytes | None = None

    def note(self) -> None:
        if self.why:
            self.why = None
            self._blame(None)
        if (work := _current_work()) is None:
            self._users = []
            return
        if (user := _users.get(work)) is None:
            user = _users[work] = _User(work)
        if self._users[-1:] != [user]:
            self._users = [each for each in self._users if not (each is user or each.ended)]
            self._users.append(user)
            note_weakly(user.used, self)

    def fail(self, user: "_User", why: bytes) -> None:
        """What has passed to a later user, who is still at work, is that one's to finish."""
        users = self._users
        if user in users and all(each.ended for each in users[users.index(user) :]):
            self.why = why
            self._blame(why)


class _User:
    """A task or a future. A strong reference to it would put its exception in a cycle."""

    def __init__(self, work: _Work) -> None:
        self.used: set[weakref.ref[Uses]] = set()
        self._work = weakref.ref(work)
        work.add_done_callback(self._end)

    @property
    def ended(self) -> bool:
        """Whoever awaits it may go on before `_end` is called."""
        return (work := self._work()) is None or work.done()

    def _end(self, work: _Work) -> None:
        if why := _failure_of(work):
            for uses in still_alive(self.used):
                uses.fail(self, why)


_users: "weakref.WeakKeyDictionary[_Work, _User]" = weakref.WeakKeyDictionary()
_generators: set[weakref.ref[Any]] = set()


def may_be_hidden() -> bool:
    """Whether the caller could be in a task or a future. This is quicker than `Uses.note`."""
    return running_task() is not None or threading.get_ident() != threading.main_thread().ident


def _current_work() -> "_Work | None":
    """This also begins to watch the generators on the stack."""
    task, frame = running_task(), sys._getframe(1).f_back
    while frame is not None:
        code = frame.f_code
        if kind := code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR):
            dropped = _generator_dropped if kind == CO_GENERATOR else _async_generator_dropped
            _generators.add(weakref.ref(_generator_of(frame), dropped))
        elif task is None and code.co_qualname == "_WorkItem.run":
            return _future_in(frame)
        frame = frame.f_back
    return task


def _future_in(frame: FrameType) -> "Future[Any] | None":
    """`concurrent.futures` has no call that gives the future which a thread is working on."""
    future = getattr(frame.f_locals.get("self"), "future", None)
    drop_snapshot(frame)
    return future


def _generator_dropped(ref: "weakref.ref[Any]") -> None:
    _generators.discard(ref)
    note_generator_dropped()


def _async_generator_dropped(ref: "weakref.ref[Any]") -> None:
    _generators.discard(ref)
    note_async_generator_dropped()


def _failure_of(work: _Work) -> bytes | None:
    if work.cancelled():
        return RAISED
    if hasattr(work, "get_stack"):  # asking a task for its exception would keep it from the log
        return RAISED if work.get_stack(limit=1) else None
    return text_of(work.exception())
