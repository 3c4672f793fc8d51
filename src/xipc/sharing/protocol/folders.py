"""Which folder a process uses for its sockets and names, given `XIPC_DIR` and `XIPC_GROUP`.

A private `XIPC_DIR` is used as it is. A *volume* is one that is shared, and each user or group
has a subfolder there. A group's is not sticky, so any member can remove what a dead one left.
"""

import os
import re
from contextlib import suppress

from xipc.sharing.protocol import access

_USUAL_VOLUME = "/tmp"  # not TMPDIR or XDG_RUNTIME_DIR: one user's shells and services disagree
_SUBFOLDER = re.compile(r"xipc-(user|group)-[0-9]+")
_ANYONES = re.compile(r"xipc-(user-|group-)?[0-9]+")

_groups: dict[str, int] = {}
"""By folder. Only this process's own XIPC_GROUP adds one, so no path from a peer brings trust."""


def default_folder() -> str:
    """Raises if `XIPC_GROUP` cannot be used."""
    group = access.group_from_environment()
    folder = folder_for(group)
    if group is not None:
        _groups[folder] = group
    return folder


def folder_for(group: int | None) -> str:
    given = given_folder()
    if group is not None:
        name = f"xipc-group-{access.seen_from_outside('gid', group)}"
        return os.path.join(given or _USUAL_VOLUME, name)
    if given is None:
        return os.path.join(_USUAL_VOLUME, f"xipc-{os.geteuid()}")
    with suppress(OSError):
        if os.stat(given).st_mode & 0o022:
            return os.path.join(given, f"xipc-user-{access.seen_from_outside('uid', os.geteuid())}")
    return given


def given_folder() -> str | None:
    return os.path.abspath(given) if (given := os.environ.get("XIPC_DIR")) else None


def group_of(folder: str) -> int | None:
    """The group that this process trusts there."""
    return _groups.get(folder)


def is_subfolder(folder: str) -> bool:
    return bool(_SUBFOLDER.fullmatch(folder.rpartition("/")[2]))


def as_mounted_here(theirs: str, ours: str) -> str:
    """Where a peer's folder is, if its `XIPC_DIR` is this process's under another path."""
    volume = os.path.dirname(ours) if is_subfolder(ours) else ours
    return os.path.join(volume, os.path.basename(theirs)) if is_subfolder(theirs) else volume


def everyones() -> list[str]:
    """The folders of all users and groups that have this process's `XIPC_DIR`, or none like it."""
    given = given_folder()
    found, volume = [given] if given else [], given or _USUAL_VOLUME
    with suppress(OSError):
        found += [os.path.join(volume, n) for n in os.listdir(volume) if _ANYONES.fullmatch(n)]
    return found
