"""Checking a folder, and reaching into it so that nobody can swap it meanwhile.

In a volume without the sticky bit, anyone can rename anything, and leave a link in its place. So a
folder there is held open, and its files are reached through that descriptor.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from xipc.backend.errors import XipcError, os_error
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.owned_fds import OwnedFds
from xipc.sharing.protocol import access, folders

_REMEDY = (
    "Set XIPC_DIR to a folder of your own, or to one of root's that you can write to. "
    + access.TO_SHARE
)
_HELD = "/proc/self/fd/"


class _UnusableError(Exception):
    """Its argument says why."""


def check_folder(folder: str, create: bool) -> bool:
    """Whether it exists. Raises if it is not this user's alone, or its group's."""
    with entered(folder, create) as route:
        return route is not None


@contextmanager
def entered(folder: str, create: bool = False, anyones: bool = False) -> Iterator[str | None]:
    """A path that leads into the folder during the block, or `None` if there is no such folder.

    `anyones` accepts any user's, for a caller that only dials there and checks who answers.
    """
    with ExitStack() as holds:
        try:
            route = _enter(holds, folder, create, anyones)
        except (OSError, _UnusableError) as error:
            if create or not isinstance(error, FileNotFoundError):
                raise _explained(folder, error) from None
            route = None
        yield route


def files_in(route: str | None) -> list[str]:
    with suppress(OSError):
        return os.listdir(route) if route else []
    return []


def is_held(route: str) -> bool:
    """Whether `entered` gave that path for a folder in which another user may have a hand."""
    return route.startswith(_HELD)


@contextmanager
def held(path: str, flags: int = os.O_NOFOLLOW) -> Iterator[str]:
    """A short path to whatever is at `path` now. If that is a link, it leads no further."""
    fd = uninterrupted(lambda: OwnedFds([os.open(path, os.O_PATH | flags)]))
    try:
        yield f"{_HELD}{fd.fileno()}"
    finally:
        fd.close()


def set_mode(file: str | int, folder: str) -> None:
    """Open a new file to those whom `folder` is for. systemd-tmpfiles spares a sticky one."""
    if (group := folders.group_of(folder)) is not None:
        os.chown(file, -1, group)
    os.chmod(file, stat.S_ISVTX | (0o600 if group is None else 0o660))


def _enter(holds: ExitStack, folder: str, create: bool, anyones: bool) -> str:
    group = folders.group_of(folder)
    if not anyones and group is None and access.is_unmapped("uid", os.geteuid()):
        raise XipcError(
            f"cannot share as uid {os.geteuid()}, which in this user namespace stands for every "
            "user that is not mapped. Run as another uid, or set XIPC_GROUP."
        )
    if folders.is_subfolder(folder):
        route = _enter_subfolder(holds, folder, create, anyones)
    else:
        if create:
            with suppress(FileExistsError):
                os.makedirs(folder, 0o700)
        if _is_out_of_reach(folder):
            return folder
        route = _hold_given(holds, folder)
    found = os.stat(route)
    if stat.S_ISLNK(found.st_mode):
        raise _UnusableError(f"it is a link, of uid {found.st_uid}")
    if not stat.S_ISDIR(found.st_mode):
        raise _UnusableError("it is not a folder")
    if not anyones and (why := _why_not_ours(found, group)):
        raise _UnusableError(why)
    return route


def _is_out_of_reach(folder: str) -> bool:
    """Whether it is private, and no other user can move it. Then it needs no descriptor."""
    found, above = os.lstat(folder), os.stat(folder.rpartition("/")[0] or "/")
    guarded = above.st_mode & stat.S_ISVTX or not above.st_mode & 0o022
    private = stat.S_ISDIR(found.st_mode) and not _why_not_ours(found, None)
    return bool(private and guarded and above.st_uid in (0, found.st_uid))


def _hold_given(holds: ExitStack, path: str) -> str:
    """`XIPC_DIR` itself may be a link, if that is this user's or root's."""
    route = holds.enter_context(held(path))
    if not stat.S_ISLNK((found := os.stat(route)).st_mode):
        return route
    if found.st_uid not in (0, os.geteuid()):
        raise _UnusableError(f"{path!r} is a link, and another user owns it")
    target = os.readlink("", dir_fd=int(route.removeprefix(_HELD)))  # of the link that was checked
    return holds.enter_context(held(os.path.join(os.path.dirname(path), target), 0))


def _enter_subfolder(holds: ExitStack, folder: str, create: bool, anyones: bool) -> str:
    (volume, name), group = os.path.split(folder), folders.group_of(folder)
    if create and group is not None and not os.path.lexists(volume):
        os.makedirs(os.path.dirname(volume), exist_ok=True)
        _make(volume, group)
    route = _hold_given(holds, volume)
    found = os.stat(route)
    # A volume of the host's root has an unmapped owner, and a member's may be the group's.
    known = found.st_uid in (0, os.geteuid()) or access.is_unmapped("uid", found.st_uid)
    if not (anyones or known or found.st_gid == group):
        raise _UnusableError(f"another user owns {volume!r}, uid {found.st_uid}")
    path = os.path.join(route, name)
    if create and not os.path.lexists(path):
        _make(path, group)
    return holds.enter_context(held(path))


def _make(path: str, group: int | None) -> None:
    """Another process may be first. A group's folder appears with its group and its mode."""
    if group is None:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        return
    os.mkdir(unready := os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}"), 0o700)
    try:
        with held(unready, os.O_NOFOLLOW | os.O_DIRECTORY) as route:
            if os.stat(route).st_uid != os.geteuid() or os.listdir(route):
                raise _UnusableError("another process replaced it while it was being made")
            os.chown(route, -1, group)
            os.chmod(route, 0o770)  # not setgid, which systemd's DynamicUser forbids
        if not os.path.lexists(path):
            os.rename(unready, path)
    except OSError:
        if not os.path.lexists(path):
            raise
    finally:
        with suppress(OSError):
            os.rmdir(unready)


def _why_not_ours(found: os.stat_result, group: int | None) -> str | None:
    if group is None and found.st_uid != os.geteuid():
        return f"another user owns it, uid {found.st_uid}"
    if group is not None and found.st_gid != group:
        return f"uid {found.st_uid} made it for gid {found.st_gid}, and XIPC_GROUP is {group}"
    if found.st_mode & (0o022 if group is None else 0o002):
        return "other users can write to it"
    return None


def _explained(folder: str, error: OSError | _UnusableError) -> XipcError:
    why = str(error)
    if isinstance(error, OSError):
        if error.errno == errno.EMFILE:
            return os_error(f"use {folder!r}", error)
        why = error.strerror or why
    return XipcError(f"cannot use {folder!r} for sockets and names: {why}. {_REMEDY}")
