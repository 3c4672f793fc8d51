"""Finding the process that holds a name."""

from collections.abc import Callable, Generator
from contextlib import closing

from xipc.runtime.deadline import Deadline
from xipc.sharing.protocol import messages, names, socket_dir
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
                raise deadline.error(f"{article} {what} named {name!r} in {folder!r}")
            waiter.sleep(deadline.left(_GLANCE))
            with waiter.answering():
                if holder := _holder_of(folder, name):
                    yield holder


def _holder_of(folder: str, name: str) -> Address | None:
    socket = socket_dir.check_folder(folder, create=False) and names.look_up(folder, name)
    return Address(socket, folder) if socket else None
