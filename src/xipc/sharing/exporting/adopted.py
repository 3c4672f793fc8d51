"""Blocks for frameworks' own allocations. While a block lives, importers can reuse its mapping."""

import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from xipc.backend import Allocation, DriverError
from xipc.memory import segments
from xipc.memory.locate import refusal
from xipc.runtime import fork
from xipc.runtime.block import Block, addresses, check_room_for
from xipc.runtime.context import Context
from xipc.runtime.idle_cache import IdleCache
from xipc.runtime.interrupts import despite_ctrl_c, uninterrupted
from xipc.runtime.reaper import IDLE
from xipc.sharing.protocol import messages

_SPARE_FDS = 64
"""Fds to leave free. C locates allocations one by one, so it cannot count an export's need."""


class Offered(NamedTuple):
    """A block, as importers are told of it. A standby has only the fds, and no block."""

    block: Block | None
    region: messages.Region
    fds: Sequence[int]


def offered(block: Block, readonly: bool) -> Offered:
    nbytes, (data, fds, extra) = block.descriptor()
    backend, uuid, kind = block.context.backend, block.context.info.uuid, block.kind.name
    region = messages.Region(block.id, backend, uuid, kind, nbytes, readonly, data, len(fds), extra)
    return Offered(block, region, fds)


Located = tuple[int, int, Offered]
"""An allocation's first byte, the byte after its last, and its offer."""


class Adopted:
    def __init__(self) -> None:
        self._blocks: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()
        self._recent = IdleCache[Block]()
        self._located = IdleCache[Located]()
        self.known: dict[Context, dict[int, Located]] = {}

    def clear(self) -> None:
        """Empty the caches, so that only the blocks that exports hold stay alive."""
        for known in list(self.known.values()):
            known.clear()
        self._located.clear()
        self._recent.clear()

    def block(self, context: Context, allocation: Allocation) -> Block:
        block = self._block(context, allocation)
        self._recent.hold(block.id, block)
        return block

    def locate(
        self, context: Context, known: dict[int, Located], identity: int, ptr: int
    ) -> Located | None:
        """The allocation at `ptr`, which the driver numbers `identity`, if it is shareable.

        C looks in `known` first. That is emptied often, so an allocation in use comes back here
        and has its idle time restarted.
        """
        located = self._located.use(key := (context, identity))
        if located is None:
            if not identity or addresses().find(ptr)[1]:  # xipc's memory: the general path
                return None
            allocation = segments.allocation_at(ptr) or context.driver.locate(ptr, 1)
            if allocation is None or refusal(context, allocation):
                return None
            block, base = self._block(context, allocation), allocation.base
            try:
                check_room_for([block], _SPARE_FDS)
            except DriverError:
                return None
            located = base, base + allocation.nbytes, offered(block, readonly=False)
            self._located.hold(key, located)
        despite_ctrl_c(partial(_note_briefly, context, known, identity, located))
        return located

    def _block(self, context: Context, allocation: Allocation) -> Block:
        if isinstance(allocation.identity, Block):
            return allocation.identity
        key = context, allocation.identity
        block = self._blocks.get(key)
        if block is None:
            takes_chunks = context.driver.kinds[allocation.kind].growable
            adopt = partial(_adopt, context, allocation)
            block = self._blocks[key] = uninterrupted(adopt) if takes_chunks else adopt()
        return block


def _adopt(context: Context, allocation: Allocation) -> Block:
    kind, memory = context.driver.kinds[allocation.kind], context.driver.adopt(allocation)
    return Block(context, kind, memory, adopted=True)


def _note_briefly(
    context: Context, known: dict[int, Located], identity: int, located: Located
) -> None:
    known[identity] = located
    if len(known) == 1:
        context.reaper.soon(known.clear, IDLE / 2)


adopted = fork.per_process(Adopted)
