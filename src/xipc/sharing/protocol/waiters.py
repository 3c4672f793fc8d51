"""Waiting for a name. A waiter listens on a socket, and whoever takes the name calls it there.

A call carries nothing: it only makes the waiter look. The waiter hangs up when it has looked, and
so a caller can tell that everyone who was waiting has come.
"""

import os
import select
import socket
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from xipc.backend.errors import XipcError
from xipc.runtime import fork
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import interruptible, uninterrupted
from xipc.runtime.waking import Bell
from xipc.sharing.protocol import access, entering, folders, names, socket_dir

_UNHEARD_GLANCE = 0.02  # between looks, in a folder where this process cannot listen


class Waiter:
    """One thread at a time uses it. It listens from its first `sleep` until it is closed."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = folder, f"{names.stem_of(name)}-{os.urandom(8).hex()}"
        self._path = socket_dir.socket_path(folder, self._name)
        self._listening: tuple[socket.socket, os.stat_result] | None = None
        self._cannot_answer = False
        self._remove: weakref.finalize[..., Waiter] | None = None

    def listen(self) -> bool:
        """Whether it has only now begun to, so that it may have missed a call."""
        if self._listening and socket_dir.is_at(self._listening[1], self._path):
            return False
        self.close()
        with suppress(XipcError):
            uninterrupted(self._open)
        return self._listening is not None

    def sleep(self, seconds: float, bell: Bell | None = None) -> bool:
        """Return early for a call or the bell. True if the name may have a new holder."""
        if self.listen():
            return True
        poller, ours = select.poll(), None
        if self._listening and not self._cannot_answer:
            ours = self._listening[0]
        for each in (ours, bell):
            if each is not None:
                poller.register(each, select.POLLIN)
        ready = interruptible(
            poller.poll, 1e3 * (seconds if ours else min(seconds, _UNHEARD_GLANCE))
        )
        return not ours or ours.fileno() in dict(ready)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Look for the name within this block. Those who have called so far wait until its end."""
        with ExitStack() as calls:
            try:
                with fork.lock:
                    while self._listening:
                        calls.enter_context(fork.private(self._listening[0].accept()[0]))
            except OSError as error:  # with no fd to spare, the call would wake it without end
                self._cannot_answer = not isinstance(error, BlockingIOError)
            yield

    def close(self) -> None:
        if self._remove is not None:
            self._remove()
        self._listening = self._remove = None

    def _open(self) -> None:
        self._listening = socket_dir.listen(self._folder, self._name)
        place = self._folder, os.path.basename(self._path)
        self._remove = weakref.finalize(self, _remove, *self._listening, *place, fork.generation)


def _remove(
    listener: socket.socket, file: os.stat_result, folder: str, name: str, born: int
) -> None:
    if born == fork.generation:
        socket_dir.remove(folder, name, file)
        listener.close()


def call(folder: str, name: str, patience: float = 0) -> None:
    """Wake all who wait for `name`, and give them `patience` seconds to look."""
    prefix, poller, waiting = f"{names.stem_of(name)}-", select.poll(), 0
    with ExitStack() as calls:
        with suppress(XipcError), entering.entered(folder) as route:
            for file in [file for file in entering.files_in(route) if file.startswith(prefix)]:
                with suppress(OSError, XipcError):
                    if line := socket_dir.dial(folder, file.removesuffix(".sock")):
                        calls.enter_context(line)
                        if not access.why_distrusted(line, folders.group_of(folder)):
                            poller.register(line, select.POLLRDHUP)
                            waiting += 1
        deadline = Deadline(patience)
        while waiting and deadline.left():
            for fd, _ in poller.poll(1e3 * deadline.left()):
                poller.unregister(fd)
                waiting -= 1
