"""Finding the process that holds a name."""

import os
from collections.abc import Callable, Generator
from contextlib import closing, suppress

from xipc.backend.errors import XipcError
from xipc.runtime.deadline import Deadline
from xipc.sharing.protocol import access, folders, messages, names
from xipc.sharing.protocol.handle import Address
from xipc.sharing.protocol.waiters import Waiter

_GLANCE = 0.1  # how soon a wait notices that its Device has been closed


def holders_of(
    folder: str,
    name: str,
    what: messages.What,
    deadline: Deadline,
    check_open: Callable[[], object],
) -> Generator[Address, None, None]:
    """Addresses to try, until the time is up. One may be dead, and its successor be starting.

    Close it as soon as one has served: a new sender waits until then.
    """
    names.check_name(name)
    if holder := _holder_of(folder, name):
        yield holder
    with closing(Waiter(folder, name)) as waiter:
        while True:
            check_open()
            if not deadline.left():
                article = "an" if what == "export" else "a"
                awaited = f"{article} {what} named {name!r} in {folder!r}"
                raise deadline.error(awaited + _why_unseen(folder, name))
            waiter.sleep(deadline.left(_GLANCE))
            with waiter.answering():
                if holder := _holder_of(folder, name):
                    yield holder


def _holder_of(folder: str, name: str) -> Address | None:
    socket = names.look_up(folder, name)
    return Address(socket, folder) if socket else None


def _why_unseen(folder: str, name: str) -> str:
    """What a time-out adds, in case the holder runs with another user or `XIPC_GROUP`."""
    group = folders.group_of(folder)
    for other in (None, *access.own_groups()):
        with suppress(XipcError):
            if other != group and names.live_holder(folders.folder_for(other), name, anyones=True):
                theirs = "no XIPC_GROUP" if other is None else f"XIPC_GROUP={other}"
                return f". A process with {theirs} has that name: give both the same XIPC_GROUP."
    if group is not None:
        return f". If another user offers it, that process needs XIPC_GROUP={group} too."
    if folder == folders.given_folder():
        return ""
    return f", where only uid {os.geteuid()} offers names. {access.TO_SHARE}"
