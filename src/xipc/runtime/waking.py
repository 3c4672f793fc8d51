"""Sleeping in an event loop until something changes. The loop is woken through an eventfd.

Every wait here follows one pattern: arrange to be woken, look again, and only then sleep. A change
in between is then either seen or rings the bell. Each deletes its bell and watches as it ends,
since a traceback would keep them, and with them an fd.
"""

import math
import os
import sys
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from xipc._native import ext
from xipc.backend.errors import os_error
from xipc.runtime import fork
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import Job, the_reaper

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future, Task

_T = TypeVar("_T")
GLANCE = 0.5  # a peer that is stopped in the middle of a step wakes nobody

Blocker: TypeAlias = tuple[ext.Cell, int, int]
"""What a wait is for: a cell, a value, and which number is to reach that value.

C makes them, and _native/core/cell.h lists those numbers. A value of 0 waits for an interrupt.
"""


class Bell:
    """An eventfd, which stays readable from `ring` until `silence`. It takes over `fd`."""

    def __init__(self, fd: int | None = None) -> None:
        try:
            self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) if fd is None else fd
        except OSError as error:
            raise os_error("make a file descriptor to wait on", error) from None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_fd"):
            close(self._fd)

    def fileno(self) -> int:
        return self._fd

    def ring(self) -> None:
        with suppress(OSError):
            os.eventfd_write(self._fd, 1)

    def silence(self) -> None:
        with suppress(OSError):
            os.eventfd_read(self._fd)

    def watch(self, cell: ext.Cell, value: int = 0, of: int = ext.STREAM_WORD) -> ext.Watch:
        """Ring once when `cell` reaches `value` (see `Blocker`), if the result is still held."""
        try:
            return ext.Watch(self, cell, value, of)
        except OSError as error:
            raise os_error("watch a signal", error) from None


class _BellReader:
    """A loop's `add_reader` for a bell. It uses a copy of the fd, which the user may add too."""

    def __init__(self, bell: Bell) -> None:
        try:
            self.copy = Bell(os.dup(bell.fileno()))
        except OSError as error:
            raise os_error("wait in the event loop", error) from None
        self.bell = bell
        self.sleepers: dict[Future[None], Callable[[], object] | None] = {}
        self.shared = False

    def readable(self) -> None:
        for future in self.sleepers:
            if not future.done():
                break
        else:  # Ctrl-C can leave a reader behind, and the loop would call it without end
            loop, ours = _running()
            ours.drop(loop, self)
            return
        try:
            if self.shared:
                self.copy.silence()
            for future, is_due in self.sleepers.items():
                if is_due is None or is_due():
                    wake(future)
        except BaseException:  # Ctrl-C may have left sleepers unwoken, so come back
            self.copy.ring()
            raise


class _Loop:
    def __init__(self) -> None:
        self.readers: dict[Bell, _BellReader] = {}
        self._bell: Callable[[], Bell | None] = lambda: None

    def bell(self) -> Bell:
        """The bell that this loop's sleepers share, unless they bring their own."""
        if (bell := self._bell()) is None:
            self._bell = weakref.ref(bell := Bell())
        return bell

    def drop_if_unused(self, loop: "AbstractEventLoop", bell: Bell) -> None:
        if (reader := self.readers.get(bell)) and not reader.sleepers:
            self.drop(loop, reader)

    def drop(self, loop: "AbstractEventLoop", reader: _BellReader) -> None:
        if self.readers.get(reader.bell) is reader:
            del self.readers[reader.bell]  # first, or a sleeper could join a removed reader
        loop.remove_reader(reader.copy.fileno())


@fork.per_process
def _loops() -> "weakref.WeakKeyDictionary[AbstractEventLoop, _Loop]":
    return weakref.WeakKeyDictionary()


def _running() -> tuple["AbstractEventLoop", _Loop]:
    import asyncio  # slow to import, and already loaded if this runs

    loop, loops = asyncio.get_running_loop(), _loops()
    return loop, loops.get(loop) or loops.setdefault(loop, _Loop())


def running_task() -> "Task[Any] | None":
    """This does not import asyncio, which is slow to load."""
    asyncio: Any = sys.modules.get("asyncio")
    return asyncio.current_task() if getattr(asyncio, "_get_running_loop", bool)() else None


def wake(future: "Future[None]") -> None:
    if not future.done():
        future.set_result(None)


async def sleep_on(
    bell: Bell, deadline: Deadline, is_due: Callable[[], object] | None = None
) -> None:
    """Sleep until the bell rings or time is up.

    Many sleepers share the loop's bell, so there `is_due` says whether a ring is for this one.
    """
    loop, ours = _running()
    reader = ours.readers.get(bell)
    if reader is None:
        reader = _BellReader(bell)
        reader.shared = is_due is not None
        loop.add_reader(reader.copy.fileno(), reader.readable)
        ours.readers[bell] = reader
    future = loop.create_future()
    timer = loop.call_later(deadline.left(), wake, future) if deadline.timeout < math.inf else None
    reader.sleepers[future] = is_due
    try:
        await future
    finally:
        if timer is not None:
            timer.cancel()
        del reader.sleepers[future]
        # Drop the reader later: the task goes on sooner, and reuses it if it sleeps again at once.
        if not loop.is_closed():
            loop.call_soon(ours.drop_if_unused, loop, bell)
        del bell, reader, is_due


async def sleep_for_any(blockers: list[Blocker], seconds: float) -> None:
    bell = _running()[1].bell()
    watches = tuple(bell.watch(*blocker) for blocker in blockers)
    try:
        await sleep_on(bell, Deadline(seconds), partial(_any_rang, watches))
    finally:
        del bell, watches


async def until_async(
    step: Callable[[], _T | list[Blocker]],
    deadline: Deadline,
    awaited: Callable[[], str],
    sleep: Callable[[list[Blocker], float], Awaitable[None]] = sleep_for_any,
) -> _T:
    """Take a step until it gives its result; see service/waiting.py. A Doorbell has a `sleep`."""
    while isinstance(got := step(), list):
        if not (left := deadline.left(GLANCE)):
            raise deadline.error(awaited())
        with ext.traced("xipc.wait"):
            await sleep(got, left)
    return got


def _any_rang(watches: tuple[ext.Watch, ...]) -> bool:
    return any(watch.rang() for watch in watches)


async def _until_called(
    arrange: Callable[[Callable[[], None]], None], deadline: Deadline, awaited: str
) -> None:
    bell, called = _running()[1].bell(), list[bool]()
    try:
        arrange(partial(_note_call, called, bell))
        while not called:
            if not deadline.left():
                raise deadline.error(awaited)
            await sleep_on(bell, deadline, called.copy)
    finally:
        del bell


def _note_call(called: list[bool], bell: Bell) -> None:
    called.append(True)
    bell.ring()


async def until_callable(stream: StreamRef, drained: bool, deadline: Deadline) -> None:
    """Wait until `stream` can take work without blocking; if `drained`, until it is idle too."""
    reaper = the_reaper()
    if not stream.inline and ext.driver_may_stall():
        await _until_called(
            lambda call: reaper.start(_after_stall(call)), deadline, "the driver to finish a free"
        )
    if drained and not stream.idle():
        follow = partial(reaper.retirer.after, {stream.key: stream})
        await _until_called(follow, deadline, "a stream's work")


def _after_stall(call: Callable[[], None]) -> Job:
    while ext.driver_may_stall():
        yield None
    call()
