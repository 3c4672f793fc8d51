"""The sockets in a folder: listening, dialling and removing."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from xipc.backend.errors import XipcError, os_error
from xipc.runtime import fork
from xipc.sharing.protocol import access, entering

_SUN_PATH = 107


def socket_path(folder: str, name: str) -> str:
    return os.path.join(folder, f"{name}.sock")


@contextmanager
def _short(path: str) -> Iterator[str]:
    if len(os.fsencode(path)) <= _SUN_PATH:
        yield path
        return
    folder, name = os.path.split(path)
    with entering.held(folder, os.O_DIRECTORY) as route:
        yield f"{route}/{name}"


@contextmanager
def _only_a_socket(path: str) -> Iterator[str]:
    """Where another user may have a hand in the folder, follow no link that it has put there."""
    if not entering.is_held(path):
        yield path
        return
    with entering.held(path) as route:
        if not stat.S_ISSOCK(os.stat(route).st_mode):
            raise FileNotFoundError(errno.ENOENT, "it is not a socket")
        yield route


def _new_socket() -> socket.socket:
    with fork.lock:
        kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        return fork.private(socket.socket(socket.AF_UNIX, kind))


def is_at(file: os.stat_result, path: str) -> bool:
    """Whether that file, which is held open, is still the one at `path`."""
    try:
        return os.path.samestat(file, os.lstat(path))
    except OSError:
        return False


def remove(folder: str, name: str, file: os.stat_result) -> None:
    """Remove that file, unless another has taken its place."""
    with suppress(OSError, XipcError), entering.entered(folder) as route:
        if route and is_at(file, path := os.path.join(route, name)):
            os.unlink(path)


def listen(folder: str, name: str, tries: int = 20) -> tuple[socket.socket, os.stat_result]:
    """The socket, and its file."""
    # Bind under a temporary name, then rename. Between bind and listen, another process's sweep may
    # take the socket for a dead one and remove it; the attempt is then repeated.
    with entering.entered(folder, create=True) as route:
        assert route is not None
        unready = socket_path(route, f".{os.urandom(8).hex()}")
        listener = None
        try:
            listener = _new_socket()
            with _short(unready) as path:
                listener.bind(path)
            with _only_a_socket(unready) as path:
                entering.set_mode(path, folder)
                file = os.stat(path)
            listener.listen(socket.SOMAXCONN)
            os.rename(unready, socket_path(route, name))
            return listener, file
        except OSError as error:
            if listener is not None:
                listener.close()
            with suppress(OSError):
                os.unlink(unready)
            if not isinstance(error, FileNotFoundError) or tries == 1:
                raise os_error(f"listen in {folder!r}", error) from None
    return listen(folder, name, tries - 1)


def dial(folder: str, name: str) -> socket.socket | None:
    """`None` if nobody listens there. Raises `BlockingIOError` if the listener is swamped.

    Whoever answers may be any user, so ask `access` before sending or believing anything.
    """
    sock = None
    try:
        with entering.entered(folder, anyones=True) as route:
            if route is None:
                return None
            sock = _new_socket()
            with _only_a_socket(socket_path(route, name)) as file, _short(file) as path:
                sock.connect(path)
    except OSError as error:
        if sock is not None:
            sock.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        if isinstance(error, BlockingIOError):
            raise
        if isinstance(error, PermissionError):
            raise closed_to_us(folder) from None
        raise os_error("connect to the exporter", error) from None
    return sock


def closed_to_us(folder: str) -> XipcError:
    return XipcError(
        f"cannot reach the exporter: {folder!r} belongs to another user or group, and is closed "
        f"to uid {os.geteuid()}. {access.TO_SHARE}"
    )


def who_listens(folder: str, name: str) -> str | None:
    """The kernel says, so it works for a process that is stopped."""
    try:
        sock = dial(folder, name)
    except BlockingIOError:
        return "a process that accepts no more connections"
    if sock is None:
        return None
    with sock:
        return access.peer_name(sock)
