"""Which functions have used an item, so that dropping it finishes nothing if they have raised.

Their exception may have been stored by then, by a task, a pool or the program. See
_native/sync/run.c.
"""

import ctypes
import sys
import threading
import weakref
from inspect import CO_ASYNC_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING, Any

from xipc._native import ext
from xipc.runtime.weak import note_weakly, still_alive
from xipc.service.failures import (
    GENERATORS,
    RAISED,
    dropped_for_an_exception,
    has_raised,
    is_closing_a_generator,
    note_async_generator_dropped,
    text_of,
)

if TYPE_CHECKING:
    from concurrent.futures import Future

_RUNNERS = (
    *("asyncio.events", "asyncio.runners", "concurrent.futures.process"),
    *("concurrent.futures.thread", "multiprocessing.pool", "threading"),
)
"""These run one task or job after another. Each of those is a user of its own."""
ext.link(runners=frozenset(_RUNNERS))

_UNREAD = b"the worker dropped it unread"
_generator_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetGenerator", ctypes.pythonapi)
)


class Users:
    """The last function to use an item, and that of each earlier user who was at work then."""

    __slots__ = ("__weakref__", "_generators", "_stored", "runs")

    def __init__(self, run: ext.Run | None) -> None:
        self.runs = [run] if run else []
        self._generators = watch_generators(run) if run and run.in_generator else []
        self._stored: bytes | None = None

    def note(self, run: ext.Run | None) -> None:
        if run is None or run in self.runs[-1:]:
            return
        user = run.outermost
        earlier = [r for r in self.runs if (other := r.outermost) is not user and other.running]
        self.runs, self._stored = [*earlier, run], None
        if earlier:
            if not isinstance(handed := user.on_return, _HandedOver):
                handed = user.on_return = _HandedOver()
            note_weakly(handed, self)
        self._generators = watch_generators(run) or self._generators

    def keep_the_jobs_text(self) -> None:
        """For a requester. A pool's future has the exception, which goes before the item does."""
        if future := _current_future():
            future.add_done_callback(self._note_text)

    def _note_text(self, future: "Future[Any]") -> None:
        self._stored = text_of(future.exception())

    def text_of(self, error: BaseException) -> bytes | None:
        """Why the item that `error` ends is unfinished. `GeneratorExit` stands for a drop."""
        return (
            RAISED if isinstance(error, GeneratorExit) and self._have_raised() else text_of(error)
        )

    def text_of_dropping(self, cause: BaseException, read: bool) -> bytes | None:
        """As `text_of`, for an item that is dropped unreleased. Some programs drop every item, so
        this searches for a traceback only if a generator that used it has gone."""
        if not isinstance(cause, GeneratorExit):
            return text_of(cause)
        search = not all(ref() for ref in self._generators)
        if self._have_raised() or dropped_for_an_exception(search):
            return self._stored or RAISED
        return None if read or self._is_back_with_its_taker(ext.run_at(1)) else _UNREAD

    def _is_back_with_its_taker(self, run: ext.Run | None) -> bool:
        """Any other user may have failed, or been cancelled, before it could read the item."""
        if not self.runs:
            return False
        taker = self.runs[0].outermost
        return run.outermost is taker if run else not taker.running  # as it returns

    def _were_closed(self) -> bool:
        gone = [ref for ref in self._generators if ref() is None]
        return not any(ref.had_ended for ref in gone) if gone else is_closing_a_generator()

    def _have_raised(self) -> bool:
        """What has passed to a later user, who is still at work, is that one's to finish."""
        for run in reversed(self.runs):
            if has_raised(run, self._were_closed):
                return True
            if run.outermost.running:
                break
        return False


def _current_future() -> "Future[Any] | None":
    """`concurrent.futures` has no call that gives the future which a thread is working on."""
    frame = None if threading.current_thread() is threading.main_thread() else sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != "_WorkItem.run":
        frame = frame.f_back
    if frame is None:
        return None
    future = getattr(frame.f_locals.get("self"), "future", None)
    ext.drop_snapshot(frame)
    return future


class _HandedOver(set[weakref.ref[Users]]):
    """What a user has from others. It is called when that user returns, and so has finished."""

    def __call__(self) -> None:
        for users in still_alive(self):
            users.runs = [run for run in users.runs[:-1] if not has_raised(run)] + users.runs[-1:]


class _Generator(weakref.ref[Any]):
    __slots__ = ("had_ended", "is_async", "run")
    run: ext.Run
    is_async: bool
    had_ended: bool
    """Whether a function had raised before it was dropped, which closes it."""

    def note_dropped(self) -> None:
        self.had_ended = bool(self.run.endings())
        if self.is_async:  # a task will close it, and cannot see why
            note_async_generator_dropped()


def watch_generators(run: ext.Run | None) -> list[_Generator]:
    """Those around `run`, for as long as the result is kept."""
    found: list[_Generator] = []
    if run is None or not run.in_generator:
        return found
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if kind := frame.f_code.co_flags & GENERATORS:
            ref = _Generator(_generator_of(frame), _Generator.note_dropped)
            ref.run, ref.is_async, ref.had_ended = run, kind == CO_ASYNC_GENERATOR, False
            found.append(ref)
        frame = frame.f_back
    return found
