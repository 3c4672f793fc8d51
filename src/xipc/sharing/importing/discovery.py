"""Finding the process that holds a name."""

import time
from collections.abc import Callable, Iterator

from xipc.runtime.deadline import Deadline
from xipc.sharing.protocol import messages, names, socket_dir
from xipc.sharing.protocol.handle import Address


def holders_of(
    folder: str,
    name: str,
    what: messages.What,
    deadline: Deadline,
    check_open: Callable[[], object],
) -> Iterator[Address]:
    """Addresses to try, until the time is up. One may be dead, and its successor be starting."""
    names.check_name(name)
    while True:
        there = socket_dir.check_folder(folder, create=False)
        if there and (socket := names.look_up(folder, name)):
            yield Address(socket, folder)
        check_open()
        if not deadline.left():
            article = "an" if what == "export" else "a"
            raise deadline.error(f"{article} {what} named {name!r} in {folder!r}")
        time.sleep(deadline.left(min(0.05, 1e-3 + deadline.elapsed() / 8)))
