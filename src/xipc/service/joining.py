"""Joining a service. Its owner answers with a welcome, which is checked against its type."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Generic, TypeAlias, TypeVar

import msgspec

from xipc.backend.errors import BackendUnavailableError
from xipc.memory.buffer import Buffer
from xipc.memory.window import storage_of
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.waking import Bell
from xipc.sharing.importing.importer import Imported, import_tree
from xipc.sharing.importing.lease import Lease
from xipc.sharing.protocol import messages
from xipc.sync.signal import Signal

Positive: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]


class Welcome(msgspec.Struct, forbid_unknown_fields=True):
    """What a new member is given. It travels as an exported dict, so it can hold memory."""

    what: ClassVar[messages.What]
    id: Positive
    epoch: Positive
    control: Buffer
    """The host memory that all members share."""


class TicketWelcome(Welcome):
    """A receiver's or a subscriber's. See `TicketHolder` for `row` and `done`."""

    filled: Signal
    """The owner's stream raises it when it has written a message or a version."""
    row: Buffer
    done: Signal


_W = TypeVar("_W", bound=Welcome)


class Joined(Generic[_W]):
    def __init__(self, welcome: _W, imported: Imported) -> None:
        self.welcome, self.connection, self._bell = welcome, imported.connection, imported.bell

    @property
    def fds(self) -> list[int]:
        """A queue's `Admission.fds`. Those that are left in the list close with the lease."""
        lease = storage_of(self.welcome.control).lease
        return lease.service_fds if isinstance(lease, Lease) else []

    @property
    def bell(self) -> Bell:
        if self._bell is None:
            raise messages.malformed(f"a {self.welcome.what} with no bell")
        return self._bell


def join(
    cls: type[_W],
    context: Context,
    folder: str,
    target: str,
    deadline: Deadline,
    check_open: Callable[[], object],
    terms: messages.Terms = messages.NO_TERMS,
    only_to_read: bool = False,
) -> Joined[_W]:
    """`target` is the service's name or handle. The member stays while it holds any memory."""
    place = context, folder, target, deadline, check_open
    try:
        imported = import_tree(*place, what=cls.what, only_to_read=only_to_read, terms=terms)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"cannot join the {cls.what}: {str(error).rstrip('.')}. A process with no GPU can "
            'join a channel or a queue that is made with kind="pinned"'
        ) from error.__cause__
    try:
        return Joined(msgspec.convert(imported.root, cls), imported)
    except msgspec.ValidationError as error:
        why = messages.printable(str(error))
        raise messages.malformed(f"a {cls.what}'s welcome: {why}") from None
