"""The handle by which a member with `copy=False` maps the items' arena again, read-only."""

from typing import ClassVar

from xipc.backend.errors import PeerLostError, StaleHandleError
from xipc.memory.buffer import Buffer
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.registry import Admission
from xipc.sharing.importing.importer import import_tree
from xipc.sharing.protocol.messages import Hello, Terms, What, malformed


class Door:
    """The owner's side. Its queue reports for it, and it has no name."""

    what: ClassVar[What] = "arena"

    def __init__(self, offer: Offer) -> None:
        self._offer = offer

    def admit(self, who: Hello, terms: Terms) -> Admission:
        return Admission(self._offer, None, lambda: None)

    def note_replacement(self) -> None:
        pass

    def stats(self) -> None:
        pass

    def later_blocks(self) -> list[Block]:
        return []


def import_to_read(context: Context, folder: str, handle: str, deadline: Deadline) -> Buffer:
    try:
        imported = import_tree(context, folder, handle, deadline, what=Door.what, only_to_read=True)
    except StaleHandleError:
        raise PeerLostError("the queue's owner has gone; join its successor") from None
    if not isinstance(imported.root, Buffer):
        raise malformed("a queue's arena has no memory")
    return imported.root
