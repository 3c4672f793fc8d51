"""Names. A name is a locked file that says which socket serves it; death drops the lock."""

import fcntl
import glob
import hashlib
import io
import os
import re
import threading
import time
from contextlib import suppress

import msgspec

from xipc.backend.errors import NameInUseError, XipcError, os_error
from xipc.runtime import fork
from xipc.runtime.deadline import Deadline
from xipc.sharing.protocol import socket_dir
from xipc.sharing.protocol.handle import PREFIX, meant_as_handle
from xipc.sharing.protocol.messages import SocketName
from xipc.sharing.protocol.version import PROTOCOL

MAX_NAME_BYTES = 255
_PATIENCE = 0.25  # the lock may be a sweeper's, or that of a process that is dying this moment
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


def _path(folder: str, name: str) -> str:
    return os.path.join(folder, f"{stem_of(name)}.name")


def _lock(path: str, flags: int = 0) -> io.FileIO | None:
    """The file now at `path`, locked; `None` if someone else has it or has just removed it."""
    with fork.lock:
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
        file = fork.private(io.FileIO(fd, "r+"))
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(fd), os.stat(path)):
            return file
    file.close()
    return None


class Lock:
    """This process's hold on a name. If the file is removed, another process can take the name."""

    def __init__(self, folder: str, name: str, socket: str, patience: float = _PATIENCE) -> None:
        self._folder, self._name, self._path = folder, name, _path(folder, name)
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
            if (file := _lock(self._path, os.O_CREAT)) is None:
                return False
            self._held, record = (file, os.fstat(file.fileno())), self._record
            try:
                os.fchmod(file.fileno(), socket_dir.FILE_MODE)
                file.truncate()
                while record:  # a disk that fills takes a part, and fails only the next write
                    record = record[file.write(record) :]
            except BaseException:
                self._let_go()  # or its lock would refuse the next try
                raise
            return True

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            with held[0], suppress(OSError):
                if socket_dir.is_at(held[1], self._path):
                    os.unlink(self._path)


def look_up(folder: str, name: str) -> str | None:
    """The socket that last served `name`."""
    record = _read(_path(folder, name), f"look up the name {name!r}")
    return record.socket if record else None


def offered_in(folder: str) -> list[str]:
    """Some may be those of processes that have died."""
    paths = glob.glob(os.path.join(glob.escape(folder), "*.name"))
    return sorted(record.name for path in paths if (record := _read(path, "list the names")))


def _read(path: str, action: str) -> _Record | None:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(4096), type=_Record)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):  # maybe half written
        return None
    except OSError as error:
        raise os_error(action, error) from None


def check_free(folder: str, name: str) -> None:
    """Fail early if `name` is in use, ahead of slow set-up. Only a `Lock` reserves the name."""
    if socket_dir.check_folder(folder, create=False) and _holder(folder, name):
        raise _in_use(folder, name)


def _holder(folder: str, name: str) -> str | None:
    socket = look_up(folder, name)
    return None if socket is None else socket_dir.who_listens(folder, socket)


def _in_use(folder: str, name: str) -> NameInUseError:
    holder = None
    with suppress(XipcError):
        holder = _holder(folder, name)
    return NameInUseError(
        f"cannot export as {name!r}: another live process holds that name in {folder!r}. "
        f"Stop {holder or 'it'} first, or choose another name."
    )


def sweep(folder: str) -> None:
    """Remove the sockets and names of dead processes."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            with suppress(OSError, XipcError):
                if _SOCKET_FILE.fullmatch(entry.name):
                    socket_dir.sweep_socket(entry)
                elif _NAME_FILE.fullmatch(entry.name) and (file := _lock(entry.path)):
                    with file:
                        os.unlink(entry.path)
