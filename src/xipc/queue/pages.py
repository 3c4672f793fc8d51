"""A queue's shared pages, as far as Python reads them. Their layout is in _native/core/queue.h."""

from typing import NamedTuple

from xipc._native import ext
from xipc.memory.buffer import Buffer
from xipc.service.words import HostWords
from xipc.sharing.protocol.messages import Hello, printable

MAX_NBYTES = 1 << 38
TOO_MANY_RETRIES = 1 << 16
OWNER = 1
"""The owner's number as a member."""


class MemberRow(NamedTuple):
    number: int
    put: int
    got: int
    consumes: int
    joined: int
    left: int
    id: int
    pid: int
    age: float
    program: str

    def __str__(self) -> str:
        return f"process {self.pid} ({self.program})"


class Control(HostWords):
    def __init__(self, buffer: Buffer, max_items: int) -> None:
        super().__init__(buffer, ext.queue_bytes(max_items)[0])
        self._cells = cells = ext.queue_cells(self.address)
        self.invited, self.accepted = self._cell(cells.invited), self._cell(cells.accepted)
        """Their values count the pickles of the queue that have been made, and loaded."""
        self.declined, self.reported = self._cell(cells.declined), self._cell(cells.reported)
        self.handed_over = self._cell(cells.handed_over)
        """See losses.py for these three."""
        self.arrivals = self._cell(cells.arrivals)

    def cells_of(self, *members: int) -> list[ext.Cell]:
        """The cells on which `members` sleep. They fail when the owner goes."""
        return [self.arrivals, self._cell(self._cells.room), *map(self.answers_of, members)]

    def answers_of(self, member: int) -> ext.Cell:
        return self._cell(ext.queue_cells(self.address, member).answers)

    def size(self) -> int:
        """The length of `members`."""
        return len(ext.member_numbers(self.address))

    def member(self, number: int) -> MemberRow:
        numbers, age, name = ext.member_row(self.address, number)
        program = printable(name.rstrip(b"\0").decode(errors="replace"))
        return MemberRow(number=number, age=age, program=program, **numbers)

    def members(self) -> list[MemberRow]:
        """Every member, including those that have left but whose leases have not yet ended."""
        return [self.member(number) for number in ext.member_numbers(self.address)]

    def enter(self, number: int, id_: int, who: Hello) -> None:
        """An `id_` of 0 frees the number."""
        ext.enter_member(self.address, number, id_, who.pid, who.program.encode())

    def _cell(self, address: int) -> ext.Cell:
        return ext.Cell(self._storage, address)
