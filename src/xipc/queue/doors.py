"""The arenas that a member maps only when it needs them, each by a handle of its own."""

import threading
from typing import ClassVar

from xipc.backend.errors import PeerLostError, StaleHandleError, XipcError
from xipc.memory.buffer import Buffer, new_buffer
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.sharing.exporting.manifest import Offer, offer_of
from xipc.sharing.exporting.registry import Admission, Refused
from xipc.sharing.importing.importer import import_tree
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import Hello, What, malformed


class Door:
    """The owner's side of one arena. Unless it is given `data`, the first use allocates that."""

    what: ClassVar[What] = "arena"

    def __init__(
        self, context: Context, nbytes: int, listed: Offer, data: Buffer | None = None
    ) -> None:
        self._context, self._nbytes, self._listed, self._data = context, nbytes, listed, data
        self._lock = threading.RLock()
        self._offer: Offer | None = None

    @property
    def is_allocated(self) -> bool:
        return self._data is not None

    def data(self) -> Buffer:
        return self._make()[0]

    def admit(self, who: Hello) -> Admission:
        try:
            self._context.driver.enter_background()
            return Admission(self._make()[1], None, lambda: None)
        except XipcError as error:
            raise Refused("limit", f"it has no room for another arena: {error}") from None

    def note_replacement(self) -> None:
        """It has no name."""

    def stats(self) -> None:
        """Its queue reports for it."""

    def _make(self) -> tuple[Buffer, Offer]:
        with self._lock:
            if self._data is None:
                self._data = new_arena(self._context, self._nbytes)
            if self._offer is None:
                self._offer = offer_of(self._context, tree.flatten(self._data), ordered=False)
                self._listed.regions = {**self._listed.regions, **self._offer.regions}
            return self._data, self._offer


def new_arena(context: Context, nbytes: int) -> Buffer:
    return new_buffer(context, context.lasting_kind.name, nbytes)


def import_arena(
    context: Context, folder: str, handle: str, deadline: Deadline, only_to_read: bool = False
) -> Buffer:
    try:
        imported = import_tree(
            context, folder, handle, deadline, what=Door.what, only_to_read=only_to_read
        )
    except StaleHandleError:
        raise PeerLostError("the queue's owner has gone; join its successor") from None
    if not isinstance(imported.root, Buffer):
        raise malformed("a queue's arena has no memory")
    return imported.root
