"""A queue's GPU memory, for its items or for their replies: copying in, and making arrays of it."""

from collections.abc import Sequence
from typing import TypeAlias

from xipc._native import ext
from xipc.memory import frameworks
from xipc.memory.buffer import Buffer
from xipc.memory.frameworks.torch import Torch
from xipc.memory.layout import Layout
from xipc.memory.window import offset_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import AnyArray, Tree
from xipc.runtime.lifetime import Lifetime
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import malformed
from xipc.transfer.area import Area, SlotUse
from xipc.transfer.copies import Packer
from xipc.transfer.outgoing import Outgoing

Payload: TypeAlias = ext.Usual | Outgoing


class _EntryUse(SlotUse):
    """An item's storage. It holds the entry, so that arrays stay valid if the item is dropped."""

    __slots__ = ("entry",)
    entry: ext.Entry


class Arena(ext.ItemMemory, Area):
    def __init__(self, data: Buffer, nbytes: int, marks: Lifetime) -> None:
        if data.nbytes < nbytes or offset_of(data) or data.readonly:
            raise malformed("a queue's arena is smaller than it claims, or read-only")
        super().__init__(self.set_up_area(data, [marks]))
        self._packer, self._retirer = Packer(self.context), self.context.reaper.retirer.queue
        self._torch: Torch | None = None

    def read(self, obj: Tree, stream: object, doing: str) -> Payload:
        flat = skeleton, leaves = tree.flatten(obj)
        if stream is None:
            torch = self._torch = self._torch or frameworks.torch()
            if torch and self.on_host and torch.on_a_gpu(self.context):
                torch.finish_pinned(leaves, self.context)
            exchange = torch.exchange if torch else None
            if usual := self.read_usual(skeleton, leaves, exchange, self._retirer):
                return usual
        message = Outgoing(self.context, self._packer, flat, stream, doing)
        message.stream.check_not_capturing(doing)
        self.track(message.stream)
        return message

    def arrays_of(
        self,
        entry: ext.Entry,
        route: ext.Route,
        layouts: Sequence[Layout],
        offsets: Sequence[int],
        deadline: Deadline,
    ) -> list[AnyArray]:
        if (tensors := self.tensors(route, entry, entry.start, layouts, offsets)) is not None:
            return tensors
        use = _EntryUse(self.storage, route.stream)
        use.entry, entry.others = entry, use.others
        return self.arrays_in(use, entry.start, route.maker, layouts, offsets, deadline)
