"""Which functions have used an item, so that dropping it finishes nothing if they have raised.

Their exception may have been stored by then, by a task, a pool or the program. See
_native/sync/run.c.
"""

import ctypes
import sys
import weakref
from inspect import CO_ASYNC_GENERATOR
from types import FrameType
from typing import Any

from xipc._native import ext
from xipc.runtime.weak import note_weakly, still_alive
from xipc.service.failures import (
    GENERATORS,
    RAISED,
    dropped_for_an_exception,
    has_raised,
    note_async_generator_dropped,
    text_of,
)

_RUNNERS = (
    *("asyncio.events", "asyncio.runners", "concurrent.futures.process"),
    *("concurrent.futures.thread", "multiprocessing.pool", "threading"),
)
"""These run one task or job after another. Each of those is a user of its own."""
ext.link(runners=frozenset(_RUNNERS))

_generator_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetGenerator", ctypes.pythonapi)
)


class Users:
    """The last function to use an item, and that of each earlier user who was at work then."""

    __slots__ = ("__weakref__", "_generators", "runs")

    def __init__(self, run: ext.Run | None) -> None:
        self.runs = [run] if run else []
        self._generators = watch_generators(run)

    def note(self, run: ext.Run | None) -> None:
        if run is None or run in self.runs[-1:]:
            return
        user = run.outermost
        earlier = [r for r in self.runs if (other := r.outermost) is not user and other.running]
        self.runs = [*earlier, run]
        if earlier:
            if not isinstance(handed := user.on_return, _HandedOver):
                handed = user.on_return = _HandedOver()
            note_weakly(handed, self)
        self._generators = watch_generators(run) or self._generators

    def text_of(self, error: BaseException) -> bytes | None:
        """Why the item that `error` ends is unfinished. `GeneratorExit` stands for a drop."""
        return (
            RAISED if isinstance(error, GeneratorExit) and self._have_raised() else text_of(error)
        )

    def text_of_dropping(self, cause: BaseException) -> bytes | None:
        """As `text_of`, for an item that is dropped unreleased. Some programs drop every item, so
        this searches for a traceback only if a generator that used it has gone."""
        if not isinstance(cause, GeneratorExit):
            return text_of(cause)
        search = not all(ref() for ref in self._generators)
        return RAISED if self._have_raised() or dropped_for_an_exception(search) else None

    def _have_raised(self) -> bool:
        """What has passed to a later user, who is still at work, is that one's to finish."""
        for run in reversed(self.runs):
            if has_raised(run):
                return True
            if run.outermost.running:
                break
        return False


class _HandedOver(set[weakref.ref[Users]]):
    """What a user has from others. It is called when that user returns, and so has finished."""

    def __call__(self) -> None:
        for users in still_alive(self):
            users.runs = [run for run in users.runs[:-1] if not has_raised(run)] + users.runs[-1:]


def watch_generators(run: ext.Run | None) -> list[weakref.ref[Any]]:
    """Those around `run`. A dropped async one is closed later, by a task that cannot see why."""
    found = []
    frame: FrameType | None = sys._getframe(1) if run and run.in_generator else None
    while frame is not None:
        if kind := frame.f_code.co_flags & GENERATORS:
            dropped = note_async_generator_dropped if kind == CO_ASYNC_GENERATOR else None
            found.append(weakref.ref(_generator_of(frame), dropped))
        frame = frame.f_back
    return found
