"""A queue's GPU memory, for its items or for their replies: copying in, and lending out."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

from xipc._native import ext
from xipc.backend.errors import DriverError
from xipc.memory import held
from xipc.memory.buffer import Buffer
from xipc.memory.fleeting import is_fleeting
from xipc.memory.window import offset_of, storage_of
from xipc.runtime.hints import Tree
from xipc.runtime.lifetime import Lifetime, StreamRef
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import malformed
from xipc.transfer.area import Area
from xipc.transfer.copies import Packer
from xipc.transfer.outgoing import Outgoing

Payload: TypeAlias = ext.Usual | Outgoing


class Arena(ext.ItemMemory, Area):
    lends_from: float
    """What is taken at an earlier attempt than this is copied."""

    def __init__(self, data: Buffer, nbytes: int, marks: Lifetime) -> None:
        if data.nbytes < nbytes or offset_of(data) or data.readonly:
            raise malformed("a queue's arena is smaller than it claims, or read-only")
        super().__init__(self.set_up_area(data, [marks]))
        self.lendable = self.to_read = held.lendable(self.storage, nbytes)
        """`to_read` is for `copy=False`, and may be a second mapping, which is read-only."""
        self._packer, self._retirer = Packer(self.context), self.context.reaper.retirer.queue

    def read(self, obj: Tree, stream: object, doing: str) -> Payload:
        flat = tree.flatten(obj)
        if stream is None and (usual := self.read_usual(*flat, self._retirer)):
            return usual
        message = Outgoing(self.context, self._packer, flat, stream, doing)
        message.stream.check_not_capturing(doing)
        self.track(message.stream)
        return message

    def lends(self, entry: ext.Entry) -> bool:
        return entry.lendable and entry.attempt >= self.lends_from

    def copies_of(
        self, items: Iterable[ext.Entry], stream: StreamRef
    ) -> dict[ext.Entry, ext.Holding]:
        """Copy those that are not to be lent all together, which is faster than one by one.

        It leaves out any that need more than a copy, or for which there is no memory.
        """
        copies: dict[ext.Entry, ext.Holding] = {}
        if self.on_host or is_fleeting(self.storage):
            return copies
        with suppress(DriverError):
            for entry in items:
                if entry.arena < ext.OVERFLOW and entry.nbytes and not self.lends(entry):
                    copies[entry] = self.private_holding(entry.nbytes, stream)
        ext.fill_holdings(stream, [(copy, self.ptr + e.start) for e, copy in copies.items()])
        return copies

    def map_to_read(self, data: Buffer) -> None:
        storage = storage_of(data)
        if data.nbytes < self.lendable.nbytes or offset_of(data):
            raise malformed("a queue's arena is smaller than it claims")
        self._lifetimes.append(storage.lifetime)
        self.to_read = held.lendable(storage, self.lendable.nbytes)
