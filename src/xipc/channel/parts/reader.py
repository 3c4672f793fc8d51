"""Taking one transfer's parts, and checking what they say."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count as count_from

from xipc._native import ext
from xipc.backend.errors import EndOfStreamError, PeerLostError, XipcError
from xipc.channel.loans import Source
from xipc.channel.parts.part import PART, Part
from xipc.channel.receiver_ring import ReceiverRing
from xipc.memory import fleeting
from xipc.memory.dtypes import DType
from xipc.memory.layout import Layout
from xipc.runtime.block import Block
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Tree
from xipc.runtime.lifetime import keep_alive
from xipc.runtime.reaper import GRACE
from xipc.sharing.protocol import messages
from xipc.transfer import headers


@dataclass(slots=True)
class Arrival:
    """One part, decoded. A later transfer reuses it if all its parts so far are the same."""

    body: bytes
    part: Part
    layouts: list[Layout]
    """The layouts of the arrays that this part announces."""
    ties: dict[int, int]
    """For each announced array that is tied to an earlier one, that one's number."""
    narrowed: dict[int, DType]
    """For each announced array that the sender has narrowed, its dtype before that."""
    pieces: list[tuple[int, int, int, int]]
    """The array's number, where in its bytes, how many bytes, and the offset in the slot."""
    extent: int
    """How far into the slot they reach."""
    reached: tuple[int, int]
    """The array, and the place in it, of the next byte to arrive."""
    work: object = None
    """What `recv_into` has worked out for this part, kept for reuse."""


def _aborted() -> PeerLostError:
    return PeerLostError("the sender gave up the transfer before its commit; wait for the next")


class TransferReader:
    """Reads a transfer whose `BEGIN` has been received already.

    `plan` has an earlier transfer's parts, to reuse. `backlog` is the `preamble` of an earlier try
    at this transfer.
    """

    def __init__(
        self,
        end: ReceiverRing,
        route: ext.Route,
        deadline: Deadline,
        plan: list[Arrival],
        backlog: Sequence[bytes],
        extras: dict[str, Tree],
    ) -> None:
        self.extras = extras
        self.names: list[str] = []
        self.layouts: list[Layout] = []
        self.ties: dict[int, int] = {}
        self.end, self.route, self.stream, self.deadline = end, route, route.stream, deadline
        self._plan, self._count = plan, 0
        self._backlog = list(backlog)
        self.preamble: list[bytes] | None = []
        """The parts so far, as long as they have only announced arrays."""
        self._notice, self._blocks = b"", list[Block]()
        self._ended = self.committed = False
        self.holding: ext.Holding | None = None
        """Of the part that is in hand."""
        self._token: object = None

    def parts(self) -> Generator[tuple[int, Arrival], None, None]:
        """Yield each part's address and contents. Asking for the next releases its slot."""
        end = self.end
        while self._backlog:
            yield 0, self._arrive(self._backlog.pop(0))
        while not self._ended:
            self._let_go_of_part()
            try:
                taken = end.take_part(self.route, self.deadline, ext.Form.PART)
            except EndOfStreamError:
                taken = None
            if taken is None:
                raise _aborted()
            seq, self.holding, body, self._notice = taken
            # With this, the slot stays although another thread closes the receiver.
            self._token = None if self._notice else self.holding.token()
            address = self.holding.memory.ptr + self.holding.offset
            del taken
            if self._notice and end.control.load(ext.ABORTED) >= seq:
                raise _aborted()  # the sender has stopped waiting, and may be changing its arrays
            if self._notice and not body:
                end.answer_loan(self._notice, self.deadline.at_least(GRACE))
            else:  # if this is given up here, the slot stays held until the next receive
                yield address, self._arrive(body)
        self._let_go_of_part()
        end.tidy()
        self.committed = True

    def narrowed_from(self, first: int) -> dict[int, DType]:
        """`Arrival.narrowed` for the arrays so far, at least from that number on."""
        found, announced = dict[int, DType](), len(self.names)
        for number in reversed(range(self._count)):
            if announced <= first:
                break
            found |= self._plan[number].narrowed
            announced -= len(self._plan[number].layouts)
        return found

    def confirm(self) -> None:
        """Make sure of the copies from the part that is in hand, and from those before it."""
        if (holding := self.holding) is not None:
            fleeting.confirm(holding.memory.storage, self.stream, self.deadline)

    def map_loan(self) -> object:
        """Map the loan that this part names. While the result is the same, so are the addresses."""
        self._blocks = self.end.borrower.map(self._notice, self.deadline.at_least(GRACE))
        return self.end.borrower.mapping

    def lent(self, count: int) -> list[Source]:
        return self.end.borrower.sources(self._blocks, self.layouts[:count])

    def discard(self) -> None:
        """Read and drop the rest of the transfer, so that the sender can finish."""
        with suppress(XipcError):
            for _ in self.parts():
                pass
        self.release_parts()

    def release_parts(self) -> None:
        self._let_go_of_part()
        self.end.tidy()
        self.let_go_of_loan()

    def drop_part(self) -> None:
        """As `release_parts`, for a thread that may call no driver."""
        self._let_go_of_part()
        self.end.drop_part()

    def _let_go_of_part(self) -> None:
        self.holding = self._token = None

    def let_go_of_loan(self) -> None:
        blocks, self._blocks = self._blocks, []
        keep_alive(self.stream, [blocks] if blocks else [])

    def _arrive(self, body: bytes) -> Arrival:
        plan, number = self._plan, self._count
        if number < len(plan) and plan[number].body == body:
            self.layouts += plan[number].layouts
            self.ties.update(plan[number].ties)
        else:
            plan[number:] = [self._decode(body, *(plan[number - 1].reached if number else (0, 0)))]
        arrival = plan[number]
        if arrival.extent > (self.holding.nbytes if self.holding else 0):
            raise messages.malformed("a transfer's bytes lie outside their slot")
        self.names += arrival.part.names
        if arrival.pieces or arrival.part.lent:
            self.preamble = None
        elif self.preamble is not None:
            self.preamble.append(body)
        self._count, self._ended = number + 1, arrival.part.last
        return arrival

    def _decode(self, body: bytes, index: int, position: int) -> Arrival:
        part = messages.decode(PART, body)
        announced = headers.layouts_of(part.names, part.shapes, part.shape_of, "a transfer's")
        pieces, layouts = [], self.layouts
        narrowed = headers.narrowed_among(part.shapes, part.shape_of, count_from(len(layouts)))
        ties = {len(layouts) + number: earlier for number, earlier in part.ties}
        layouts += announced
        self.ties.update(ties)
        for tied, earlier in ties.items():
            known = index <= earlier < tied < len(layouts) and earlier not in self.ties
            if not known or position or layouts[tied] != layouts[earlier]:
                raise messages.malformed("a transfer ties arrays that are not alike")
        if part.lent:
            index, within = part.lent, part.planned and not (index or position or part.pieces)
            if not within or index > min(self.ties, default=len(layouts)):
                raise messages.malformed("a transfer lends arrays out of turn")

        def size(array: int) -> int:
            return 0 if array in self.ties else layouts[array].nbytes

        for offset, nbytes in part.pieces:
            while index < len(layouts) and position == size(index):
                index, position = index + 1, 0
            if index == len(layouts) or position + nbytes > size(index):
                raise messages.malformed("a transfer has more bytes than its arrays")
            itemsize = max(1, layouts[index].bits // 8)
            if not nbytes or nbytes % itemsize:
                raise messages.malformed("a transfer's bytes cut an element")
            pieces.append((index, position, nbytes, offset))
            position += nbytes
        if part.last and sum(map(size, range(index, len(layouts)))) != position:
            raise messages.malformed("a transfer has fewer bytes than its arrays")
        extent = max(map(sum, part.pieces), default=0)
        return Arrival(body, part, announced, ties, narrowed, pieces, extent, (index, position))
