"""Shared pages of signal cells. Registering a page is slow, so one page serves many signals."""

import ctypes
import itertools

from xipc._native import ext
from xipc.backend import SIGNAL
from xipc.backend.errors import InvalidHandleError
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.context import Context

_PAGE_BYTES = 64 * 1024
_MAGIC = b"xipcslab"


class _SignalPages:
    """Hands out cells. None is used twice: a dead peer's stream might still write to it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._current: tuple[Block, itertools.count[int]] | None = None

    def take(self) -> tuple[Block, int]:
        while True:
            if self._current is not None:
                block, offsets = self._current
                if (offset := next(offsets)) < _PAGE_BYTES:
                    return block, offset
            block = Block.allocate(self._context, self._context.kind(SIGNAL.name), _PAGE_BYTES)
            assert block.memory.host_ptr
            ctypes.memmove(block.memory.host_ptr, _MAGIC, len(_MAGIC))
            self._current = block, itertools.count(ext.CELL_BYTES, ext.CELL_BYTES)


_pages = fork.per_process(_SignalPages)


def new_cell(context: Context) -> tuple[Block, int]:
    return _pages(context).take()


def check_cell(block: Block, offset: int) -> None:
    """Refuse a peer's claim that a cell lies at `offset`, unless one does."""
    memory = block.memory
    if block.kind.name != SIGNAL.name or not memory.host_ptr:
        raise InvalidHandleError(f"the exporter put a signal in {block.kind.name!r} memory")
    if ctypes.string_at(memory.host_ptr, len(_MAGIC)) != _MAGIC:
        raise InvalidHandleError("the exporter put a signal in a page that holds none")
    if offset % ext.CELL_BYTES or not 0 < offset <= memory.nbytes - ext.CELL_BYTES:
        raise InvalidHandleError(f"the exporter put a signal at {offset}, where no cell is")
