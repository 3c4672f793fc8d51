"""Pickled exports that nobody has loaded yet, and giving up on those that nobody will.

A tensor may lie in a queue for hours, so time alone proves nothing. Each handle is followed into
the pipe that its pickle is written to, or to the child that it is an argument of.
"""

import fcntl
import multiprocessing
import os
import select
import stat
import sys
import termios
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, wraps
from multiprocessing.connection import Connection
from multiprocessing.context import get_spawning_popen
from multiprocessing.popen_fork import Popen

from xipc.device import Device, folder_of
from xipc.runtime import fork
from xipc.runtime.arguments import seconds
from xipc.runtime.reaper import GRACE, IDLE, Job, the_reaper
from xipc.sharing.exporting import server
from xipc.sharing.protocol.handle import make_handle

_DEFAULT_TTL = 300.0
_TIME_TO_READ = 0.5

_Handles = dict[str, None]
"""A set of handles, in the order in which they were sent."""


def pickle_ttl() -> float:
    text = os.environ.get("XIPC_PICKLE_TTL", "").strip()
    try:
        return seconds("XIPC_PICKLE_TTL", float(text or _DEFAULT_TTL))
    except ValueError:
        raise ValueError(f"XIPC_PICKLE_TTL must be 0 or more seconds, not {text!r}") from None


class _Pipe:
    """A pipe that handles went into. It has its own fd, as they outlast the sender's `close`."""

    def __init__(self, connection: Connection) -> None:
        self.handles: _Handles = {}
        self._connection = weakref.ref(connection)
        with fork.lock:
            self.file = fork.private(open(os.dup(connection.fileno()), "wb", 0))  # noqa: SIM115
        is_pipe = stat.S_ISFIFO(os.fstat(self.file.fileno()).st_mode)
        self._count_unread = termios.FIONREAD if is_pipe else termios.TIOCOUTQ

    def is_in_use(self) -> bool:
        return (connection := self._connection()) is not None and not connection.closed

    def has_readers(self) -> bool:
        return not self._reports(0)

    def is_written_to(self) -> bool:
        """Whether the other end, of a two-way connection, has sent something."""
        return self._reports(select.POLLIN)

    def is_empty(self) -> bool:
        return not any(fcntl.ioctl(self.file, self._count_unread, bytes(4)))

    def _reports(self, events: int) -> bool:
        """Any of those events now; or an error or hang-up, which `poll` always reports."""
        poll = select.poll()
        poll.register(self.file, events)
        return bool(poll.poll(0))


class Parcels:
    """Follows each pickled handle: it is in `_unsent`, `_arguments` or a pipe until it is loaded.

    One that may never be loaded is in `_due` too, with the time at which to revoke it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._devices: set[Device] = set()
        self._unsent: dict[threading.Thread, _Handles] = {}
        self._arguments: dict[Popen, _Handles] = {}
        """The handles among a child's arguments, by its `Popen`."""
        self._pipes: dict[weakref.ref[Connection], _Pipe] = {}
        self._due: dict[str, float] = {}
        self._ttl, self._watching = _DEFAULT_TTL, False
        self._leaving: float | None = None
        self._passes_on = False
        """It has sent copies of messages, which their receiver can get nowhere else."""

    def check_serving(self) -> None:
        """Python 3.12 starts no thread once its main process is exiting, and importers need one."""
        refuses = self._leaving and sys.version_info[:2] == (3, 12)
        if refuses and multiprocessing.parent_process() is None:
            raise RuntimeError("this process is exiting, and can serve no new importer")

    def note(self, dev: Device, handle: str, is_a_copy: bool) -> None:
        """Follow `handle`, which this thread is pickling. All of `dev`'s exports must come here."""
        starter = get_spawning_popen()
        with self._lock:
            self._devices.add(dev)
            self._passes_on |= is_a_copy
            if starter is None:
                self._unsent.setdefault(threading.current_thread(), {})[handle] = None
            else:
                self._arguments.setdefault(starter, {})[handle] = None
            if not self._watching:
                _follow_connections()
                self._watching = True
                with suppress(ValueError):  # `install` has refused it, if it was called
                    self._ttl = pickle_ttl()
                the_reaper().start(self._watch())

    def note_written(self, connection: Connection, message: bytes) -> None:
        if not self._unsent.get(thread := threading.current_thread()):
            return
        data, place = bytes(message), 0
        with self._lock:
            pipe = self._pipe_of(connection)
            for handle in self._unsent.pop(thread, ()):
                found = data.find(handle.encode(), place)
                if pipe is None or found < 0:  # its pickle failed, or went by some other road
                    self._give_up_after(self._ttl, [handle])
                else:
                    pipe.handles[handle], place = None, found

    def wait_at_exit(self) -> None:
        """Wait for pickles to be loaded; briefly, as programs often end with items in queues."""
        self._leaving = self._leaving or time.monotonic()
        before = None
        while self._devices and (unloaded := self._review()):
            if self._passes_on and before and unloaded < before:
                self._leaving = time.monotonic()
            before = unloaded
            late = time.monotonic() - self._leaving >= self._patience(bool(_joined_at_exit()))
            if late and not any_child_among(list(self._arguments)):
                return
            time.sleep(5e-3)

    def _patience(self, has_children: bool) -> float:
        loading = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
        if loading and loading():  # a DataLoader stops its workers when it wants no more
            return 0
        if multiprocessing.parent_process() is None:
            return GRACE if has_children else 0
        return GRACE if has_children or self._due or self._passes_on else _TIME_TO_READ

    def _pipe_of(self, connection: Connection) -> _Pipe | None:
        if (pipe := self._pipes.get(key := weakref.ref(connection))) is None:
            with suppress(OSError):
                pipe = self._pipes[key] = _Pipe(connection)
        return pipe

    def _give_up_after(self, delay: float, handles: Iterable[str]) -> None:
        due = time.monotonic() + delay
        for handle in handles:
            self._due[handle] = min(due, self._due.get(handle, due))

    def _watch(self) -> Job:
        while True:
            yield IDLE / 4
            self._review()
            with self._lock:
                if not self._noted():
                    self._watching = False
                    return

    def _noted(self) -> set[str]:
        in_pipes = (pipe.handles for pipe in self._pipes.values())
        return set().union(self._due, *self._unsent.values(), *self._arguments.values(), *in_pipes)

    def _review(self) -> int:
        """Forget the handles that were loaded, and revoke the overdue. Counts the rest."""
        with self._lock:
            noted, devices = self._noted(), list(self._devices)
        waiting = {handle: dev for dev in devices for handle in _unclaimed(dev)}
        loaded = noted - waiting.keys()
        with self._lock:
            self._review_pipes(loaded)
            self._review_others(loaded)
            overdue = [handle for handle, due in self._due.items() if due <= time.monotonic()]
        for handle in waiting.keys() & overdue:
            waiting.pop(handle).revoke(handle)
        return len(waiting)

    def _review_pipes(self, loaded: set[str]) -> None:
        for key, pipe in list(self._pipes.items()):
            # It is first in, first out, so what was sent before a loaded one has been read too.
            sent = list(pipe.handles)
            last = next((n for n in reversed(range(len(sent))) if sent[n] in loaded), 0)
            empty, pipe.handles = pipe.is_empty(), dict.fromkeys(h for h in sent if h not in loaded)
            self._give_up_after(self._ttl, pipe.handles.keys() & (sent if empty else sent[:last]))
            if abandoned := not pipe.has_readers():
                self._give_up_after(min(self._ttl, IDLE), pipe.handles)
            # While this fd is open, the other end sees no end of file and no broken pipe.
            in_the_way = not pipe.is_in_use() and (empty or pipe.is_written_to())
            if abandoned or in_the_way or not pipe.handles:
                self._give_up_after(self._ttl, pipe.handles)
                self._pipes.pop(key).file.close()

    def _review_others(self, loaded: set[str]) -> None:
        for handle in loaded.intersection(self._due):
            del self._due[handle]
        for handles in (*self._unsent.values(), *self._arguments.values()):
            for handle in loaded.intersection(handles):
                del handles[handle]
        for thread, unsent in list(self._unsent.items()):
            if not (unsent and thread.is_alive()):
                self._give_up_after(self._ttl, self._unsent.pop(thread))
        for starter, arguments in list(self._arguments.items()):
            if not arguments or starter.returncode is not None:
                self._give_up_after(0, self._arguments.pop(starter))
            elif getattr(starter, "pid", None) is None:  # it has yet to start, or has failed to
                self._give_up_after(self._ttl, arguments)
            else:
                for handle in arguments:
                    self._due.pop(handle, None)


parcels = fork.per_process(Parcels)


def _joined_at_exit() -> set[int | None]:
    return {child.pid for child in multiprocessing.active_children() if not child.daemon}


def any_child_among(starters: Iterable[object]) -> bool:
    """Whether any of these `Popen`s has a live child, which this process's exit will wait for."""
    return not _joined_at_exit().isdisjoint(getattr(starter, "pid", 0) for starter in starters)


def _unclaimed(dev: Device) -> list[str]:
    ours = server.server_in(folder_of(dev))
    return [make_handle(ours.address, export.secret) for export in ours.exports.open_ones(dev)]


@cache
def _follow_connections() -> None:
    """Every queue, pipe and pool writes through this one method."""
    write = Connection._send_bytes  # type: ignore[attr-defined]

    @wraps(write)
    def write_and_note(self: Connection, buf: bytes) -> None:
        try:
            write(self, buf)
        finally:
            parcels().note_written(self, buf)

    Connection._send_bytes = write_and_note  # type: ignore[attr-defined]
