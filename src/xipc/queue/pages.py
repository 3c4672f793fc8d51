"""A queue's shared pages, as far as Python reads them. The format is in _native/core/queue.h."""

import struct
from enum import IntEnum
from typing import NamedTuple

from xipc._native import ext
from xipc.memory.buffer import Buffer
from xipc.service.words import HostWords
from xipc.sharing.protocol.messages import Hello, printable

MAX_ITEMS = 16384
MAX_MEMBERS = 255
MAX_NBYTES = 1 << 38
UNIT = 256
HEADER_ROOM = 64 * 1024 - 20
OWNER = 1
"""The owner's number as a member."""

_ROW = struct.Struct("<6Q80s")
_ARRIVALS, _ROOM, _INVITED, _ACCEPTED, _ROWS, _ANSWERS = 512, 1024, 1536, 2048, 4096, 36864
_TOTALS = struct.Struct("<I8x2I20x8Q24x16xI44x16xI44x")


class Phase(IntEnum):
    OPEN = 0
    CLOSING = 1
    DESERTED = 2
    """The queue is closing, and has no consumer."""


class State(IntEnum):
    UNLISTED = 1
    WAITING = 2
    FILLING = 3
    READY = 4
    TAKEN = 5
    DRAINING = 6
    SPENT = 7


class Fate(IntEnum):
    """What became of a dead member's item. Each value is the index of a count in queue.h."""

    LOST = 20
    UNFINISHED = 22
    REDELIVERED = 24


class Totals(NamedTuple):
    phase: int
    depth: int
    held: int
    put: int
    nbytes: int
    done: int
    failed: int
    cancelled: int
    lost: int
    unfinished: int
    redelivered: int
    item_units: int
    reply_units: int

    @classmethod
    def of(cls, words: bytes) -> "Totals":
        return cls(*_TOTALS.unpack(words))


class Record(NamedTuple):
    item: int
    is_reply: int
    state: int
    holder: int
    asker: int
    settled: int
    units: int
    age: int
    """How many items have been put since this one was, itself included."""


class MemberRow(NamedTuple):
    number: int
    put: int
    got: int
    consumes: int
    left: int
    id: int
    pid: int
    program: str

    def __str__(self) -> str:
        return f"process {self.pid} ({self.program})"


class Control(HostWords):
    def __init__(self, buffer: Buffer, max_items: int) -> None:
        super().__init__(buffer, ext.queue_bytes(max_items)[0])
        self.invited, self.accepted = self._cell(_INVITED), self._cell(_ACCEPTED)
        """Their values count the pickles of the queue that have been made, and loaded."""

    def cells_of(self, *members: int) -> list[ext.Cell]:
        """The cells on which `members` sleep. They fail when the owner goes."""
        answers = (_ANSWERS + ext.CELL_BYTES * member for member in members)
        return [self._cell(offset) for offset in (_ARRIVALS, _ROOM, *answers)]

    def member(self, number: int) -> MemberRow:
        put, got, consumes, left, id_, pid, name = _ROW.unpack_from(self.bytes, _row(number))
        program = printable(name.rstrip(b"\0").decode(errors="replace"))
        return MemberRow(number, put, got, consumes, left, id_, pid, program)

    def members(self) -> list[MemberRow]:
        """Every member, including those that have left but whose leases have not yet ended."""
        numbers = range(1, MAX_MEMBERS + 1)
        return [self.member(n) for n in numbers if self.words[_row(n) // 8 + 4]]

    def enter(self, number: int, id_: int, who: Hello) -> None:
        """An `id_` of 0 frees the number."""
        _ROW.pack_into(self.bytes, _row(number), 0, 0, 0, 0, id_, who.pid, who.program.encode())

    def note_leaving(self, number: int) -> None:
        self.store(_row(number) // 8 + 3, 1)

    def _cell(self, offset: int) -> ext.Cell:
        return ext.Cell(self._storage, self.address + offset)


def _row(number: int) -> int:
    return _ROWS + _ROW.size * number
