"""Names. A name is a locked file that says which socket serves it; death drops the lock."""

import errno
import fcntl
import hashlib
import io
import os
import re
import stat
import threading
import time
from contextlib import ExitStack, suppress

import msgspec

from xipc.backend.errors import NameInUseError, XipcError, os_error
from xipc.runtime import fork
from xipc.runtime.deadline import Deadline
from xipc.sharing.protocol import entering, socket_dir
from xipc.sharing.protocol.handle import PREFIX, meant_as_handle
from xipc.sharing.protocol.messages import SocketName
from xipc.sharing.protocol.version import PROTOCOL

MAX_NAME_BYTES = 255
_PATIENCE = 0.25  # the lock may be a sweeper's, or that of a process that is dying this moment
_UNREADY = 0.2  # for how long a new file may still be closed to the rest of its group
_NO_RECORD = (errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EISDIR, errno.ENXIO)
"""There is no file, or it is still being made, or it is no plain file."""
_NAME_FILE = re.compile(r"[0-9a-f]{32}\.name")
_SOCKET_FILE = re.compile(r"(\.|[0-9a-f]{32}-)?[0-9a-f]{16}\.sock")  # unready, or a waiter's


class _Record(msgspec.Struct):
    version: int
    """The protocol. It is checked on the socket, since the file may be a dead process's."""
    socket: SocketName
    name: str


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a name is a str, not {type(name).__name__}")
    if meant_as_handle(name):
        raise ValueError(
            f"a name cannot hold a handle, or start with {PREFIX!r}, which marks a handle"
        )
    size = len(name.encode())
    if not 0 < size <= MAX_NAME_BYTES:
        raise ValueError(f"a name has 1 to {MAX_NAME_BYTES} bytes, not {size}")


def digest(name: str) -> int:
    """What stands for the name in an export table. It is never 0."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") | 1


def stem_of(name: str) -> str:
    """What stands for the name in the names of files."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def _file_of(name: str) -> str:
    return f"{stem_of(name)}.name"


def _open_plainly(path: str, flags: int) -> int:
    """It follows no link, and waits for no FIFO."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _lock(path: str, new_in: str | None = None) -> io.FileIO | None:
    """The file now at `path`, locked; `None` if someone else has it or has just removed it.

    Given its folder, it makes the file. So nothing that was there is ever written to.
    """
    with fork.lock:
        file = fork.private(io.FileIO(path, "x" if new_in else "r+", opener=_open_plainly))
    with ExitStack() as unless_locked, suppress(BlockingIOError, FileNotFoundError):
        unless_locked.enter_context(file)
        if new_in:
            entering.set_mode(file.fileno(), new_in)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(file.fileno()), os.lstat(path)):
            unless_locked.pop_all()
            return file
    return None


def _remove_unless_held(path: str) -> None:
    with suppress(FileNotFoundError):
        found = os.lstat(path)
        if not stat.S_ISREG(found.st_mode):
            os.unlink(path)
        elif found.st_uid != os.geteuid() and not found.st_mode & stat.S_IWGRP:
            if abs(time.time() - found.st_ctime) > _UNREADY:  # its maker died before locking it
                os.unlink(path)
        elif file := _lock(path):
            with file:
                os.unlink(path)


class Lock:
    """This process's hold on a name. If the file is removed, another process can take the name."""

    def __init__(self, folder: str, name: str, socket: str, patience: float = _PATIENCE) -> None:
        self._folder, self._name = folder, name
        self._path = os.path.join(folder, _file_of(name))
        self._record = msgspec.json.encode(_Record(PROTOCOL, socket, name))
        self._held: tuple[io.FileIO, os.stat_result] | None = None
        self._changing, self._released = threading.RLock(), False
        self.renew(patience)

    @property
    def intact(self) -> bool:
        held = self._held
        return held is not None and socket_dir.is_at(held[1], self._path)

    def renew(self, patience: float = _PATIENCE) -> None:
        """Take the name, unless this lock still holds it."""
        deadline = Deadline(patience)
        try:
            while not self._try_to_take():
                if not deadline.left():
                    raise _in_use(self._folder, self._name)
                time.sleep(2e-3)
        except OSError as error:
            raise os_error(f"take the name {self._name!r}", error) from None

    def release(self) -> None:
        with self._changing:
            self._released = True
            self._let_go()

    def _try_to_take(self) -> bool:
        with self._changing:
            if self._released or self.intact:
                return True
            self._let_go()
            if (file := self._make_file()) is None:
                return False
            self._held, record = (file, os.fstat(file.fileno())), self._record
            try:
                while record:  # a disk that fills takes a part, and fails only the next write
                    record = record[file.write(record) :]
            except BaseException:
                self._let_go()  # or its lock would refuse the next try
                raise
            return True

    def _make_file(self) -> io.FileIO | None:
        with entering.entered(self._folder, create=True) as route, suppress(FileExistsError):
            assert route is not None
            _remove_unless_held(path := os.path.join(route, _file_of(self._name)))
            return _lock(path, self._folder)
        return None

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            with held[0]:
                socket_dir.remove(self._folder, _file_of(self._name), held[1])


def look_up(folder: str, name: str, anyones: bool = False) -> str | None:
    """The socket that last served `name`. For `anyones`, see `entered`."""
    with entering.entered(folder, anyones=anyones) as route:
        record = _read(f"{route}/{_file_of(name)}", f"look up the name {name!r}") if route else None
    return record.socket if record else None


def offered_in(folder: str) -> list[str]:
    """Some may be those of processes that have died."""
    with entering.entered(folder) as route:
        paths = [
            f"{route}/{file}" for file in entering.files_in(route) if _NAME_FILE.fullmatch(file)
        ]
        return sorted(record.name for path in paths if (record := _read(path, "list the names")))


def _read(path: str, action: str) -> _Record | None:
    try:
        with io.FileIO(path, opener=_open_plainly) as file:
            return msgspec.json.decode(file.read(4096) or b"", type=_Record)
    except (msgspec.DecodeError, UnicodeDecodeError):  # maybe half written
        return None
    except OSError as error:
        if error.errno in _NO_RECORD:
            return None
        raise os_error(action, error) from None


def check_free(folder: str, name: str) -> None:
    """Fail early if `name` is in use, ahead of slow set-up. Only a `Lock` reserves the name."""
    if live_holder(folder, name):
        raise _in_use(folder, name)


def live_holder(folder: str, name: str, anyones: bool = False) -> str | None:
    socket = look_up(folder, name, anyones)
    return None if socket is None else socket_dir.who_listens(folder, socket)


def _in_use(folder: str, name: str) -> NameInUseError:
    holder = None
    with suppress(XipcError):
        holder = live_holder(folder, name)
    return NameInUseError(
        f"cannot export as {name!r}: another live process holds that name in {folder!r}. "
        f"Stop {holder or 'it'} first, or choose another name."
    )


def sweep(folder: str) -> None:
    """Remove the sockets and names of dead processes."""
    with suppress(XipcError), entering.entered(folder) as route:
        for file in entering.files_in(route):
            with suppress(OSError, XipcError):
                path = f"{route}/{file}"
                if _NAME_FILE.fullmatch(file):
                    _remove_unless_held(path)
                elif (
                    _SOCKET_FILE.fullmatch(file)
                    and stat.S_ISSOCK(os.lstat(path).st_mode)
                    and not socket_dir.who_listens(folder, file.removesuffix(".sock"))
                ):
                    os.unlink(path)
