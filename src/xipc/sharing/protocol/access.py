"""Whom a process trusts: its own user, and the members of `XIPC_GROUP`, as the kernel tells."""

import ctypes
import grp
import os
import socket
import struct
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

from xipc.backend.errors import XipcError, os_error

TO_SHARE = "To share between users, set XIPC_GROUP on both sides to a group that both are in."
_Sort: TypeAlias = Literal["uid", "gid"]
_CREDENTIALS = struct.Struct("iII")
_SO_PEERGROUPS = 59
_MOST_GROUPS = 65536
_ALL_IDS = 2**32 - 1

_getsockopt = ctypes.CDLL(None).getsockopt  # Python's has room for only 256 groups


def group_from_environment() -> int | None:
    if not (name := os.environ.get("XIPC_GROUP", "").strip()):
        return None
    gid = _gid_of(name)
    if is_unmapped("gid", gid):
        raise XipcError(
            f"XIPC_GROUP is {name!r}, but in this user namespace gid {gid} stands for every group "
            "that is not mapped. Use a group that is mapped here."
        )
    if gid not in (ours := own_groups()):
        raise XipcError(
            f"XIPC_GROUP is {name!r}, but this process is not in that group: its gids are "
            f"{', '.join(map(str, ours))}. Add gid {gid} to them (SupplementaryGroups in systemd, "
            "supplementalGroups in Kubernetes, --group-add in Docker), or log in again."
        )
    return gid


@cache
def _gid_of(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise XipcError(
            f"XIPC_GROUP is {name!r}, but no group has that name here. Give the group's number."
        ) from None


def own_groups() -> list[int]:
    return sorted({os.getegid(), *os.getgroups()})


def is_unmapped(sort: _Sort, number: int) -> bool:
    """Whether the kernel shows that id here for everyone whom this user namespace does not map."""
    return number == _overflow(sort) and sum(count for _, _, count in _map(sort)) < _ALL_IDS


def seen_from_outside(sort: _Sort, number: int) -> int:
    """The id in the parent user namespace, on which containers with different maps agree."""
    ids = (out + number - first for first, out, count in _map(sort) if 0 <= number - first < count)
    return next(ids, number)


@cache
def _overflow(sort: _Sort) -> int:
    return int(_read(f"/proc/sys/kernel/overflow{sort}", "65534"))


def _map(sort: _Sort) -> list[list[int]]:
    lines = _read(f"/proc/self/{sort}_map", f"0 0 {_ALL_IDS}").splitlines()
    return [list(map(int, line.split())) for line in lines]


def _read(path: str, usual: str) -> str:
    try:
        return Path(path).read_text()
    except (FileNotFoundError, PermissionError):
        return usual
    except OSError as error:
        raise os_error("identify this user", error) from None


def why_distrusted(
    sock: socket.socket, group: int | None, us: str = "this process", them: str = "it"
) -> str | None:
    """The cause and the remedy, or `None` if the peer is trusted. `us` and `them` name the ends."""
    _, uid, gid = _credentials(sock)
    if (uid == os.geteuid() and not is_unmapped("uid", uid)) or gid == group:
        return None
    if group in ((groups := _peer_groups(sock)) or ()):
        return None
    who = f"{them} runs as another user, uid {uid}"
    if is_unmapped("uid", uid):
        who = f"{them} runs as a user who is not mapped in the user namespace of {us}"
    if group is None:
        return f"{who}, and {us} has no XIPC_GROUP. {TO_SHARE}"
    if groups is None:
        return (
            f"{who}, whose primary group is not gid {group}, the XIPC_GROUP of {us}. This kernel "
            "does not tell a peer's other groups, so make that the primary group of both."
        )
    return f"{who}, and is not in gid {group}, the XIPC_GROUP of {us}. {TO_SHARE}"


def is_root(sock: socket.socket) -> bool:
    return _credentials(sock)[1] == 0


def peer_pid(sock: socket.socket) -> int:
    """The peer's pid as seen from here; 0 if it is in a container that cannot be seen into."""
    return _credentials(sock)[0]


def peer_name(sock: socket.socket) -> str:
    return f"process {pid}" if (pid := peer_pid(sock)) else "a process in another container"


def _credentials(sock: socket.socket) -> tuple[int, ...]:
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(packed)


def _peer_groups(sock: socket.socket) -> list[int] | None:
    """Its supplementary groups. Linux before 4.13 does not tell them, nor does every sandbox."""
    groups = (ctypes.c_uint32 * _MOST_GROUPS)()
    nbytes = ctypes.c_uint32(ctypes.sizeof(groups))
    if _getsockopt(sock.fileno(), socket.SOL_SOCKET, _SO_PEERGROUPS, groups, ctypes.byref(nbytes)):
        return None
    return groups[: nbytes.value // 4]
