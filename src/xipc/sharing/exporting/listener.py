"""An exporter's listening socket, and the thread that accepts on it."""

import errno
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from xipc.backend.errors import fd_limit_error, os_error
from xipc.runtime import fork
from xipc.runtime.daemons import start_daemon
from xipc.sharing.protocol import messages, socket_dir
from xipc.sharing.protocol.handle import Address
from xipc.sharing.protocol.transport import Transport

ROUND_TIME = 0.2
"""Seconds between checks that the folder's files are still there.

inotify is avoided: a user has only 128 instances, and closing one slows a process's exit, which
delays the news of its death.
"""


class Listener:
    """`serve` is given each connection, on a thread of its own. `tend` is called every round."""

    def __init__(
        self, address: Address, serve: Callable[[socket.socket], None], tend: Callable[[], None]
    ) -> None:
        self._folder = address.folder
        self._path = socket_dir.socket_path(address.folder, address.socket)
        self._serve, self._tend = serve, tend
        self._closing, self._open = threading.Lock(), True
        try:
            self._spare = [os.eventfd(0)]
        except OSError as error:
            raise os_error(f"listen in {address.folder!r}", error) from None
        try:
            self._socket, self._file = socket_dir.listen(address.folder, address.socket)
        except BaseException:
            os.close(self._spare.pop())
            raise
        try:
            start_daemon("xipc-listener", self._run)
        except RuntimeError:  # no more threads
            self.close()
            self._close_fds()
            raise

    def reachable(self) -> bool:
        return socket_dir.is_at(self._file, self._path)

    def close(self) -> None:
        socket_dir.remove(self._folder, os.path.basename(self._path), self._file)
        with self._closing:
            self._open = False
            self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        next_round = time.monotonic() + ROUND_TIME
        while self._open:
            if poller.poll(1e3 * ROUND_TIME) and self._open:
                self._accept()
            if time.monotonic() >= next_round and self._open:
                self._tend()
                next_round = time.monotonic() + ROUND_TIME / 2
        self._close_fds()

    def _close_fds(self) -> None:
        with self._closing:
            self._socket.close()
        for fd in self._spare:
            os.close(fd)

    def _accept(self) -> None:
        try:
            with fork.lock:
                sock = fork.private(self._socket.accept()[0])
        except OSError as error:
            if error.errno == errno.EMFILE:
                self._turn_away()
            time.sleep(1e-3)
            return
        try:
            start_daemon("xipc-session", partial(self._serve, sock))
        except RuntimeError:  # no more threads
            sock.close()

    def _turn_away(self) -> None:
        """Spend the spare fd on telling an importer why it cannot be served."""
        refusal = messages.Refusal("limit", str(fd_limit_error("accept the connection")))
        with suppress(OSError):
            if self._spare:
                os.close(self._spare.pop())
                with self._socket.accept()[0] as sock:
                    Transport(sock).send(messages.encode(refusal))
        with suppress(OSError):
            self._spare.append(os.eventfd(0))
