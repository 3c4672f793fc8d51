"""Direct transfers: receivers map the allocations under the sender's arrays, and keep them mapped.

A loan is one export of those allocations, with each array's place in them. It holds no tensor.
A receiver keeps only the mappings, and no lease, so that the sender can have them dropped at any
time. During a transfer it is the sender that keeps the memory in use.
"""

import copy
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

import msgspec

from xipc.backend.errors import PeerLostError, StaleHandleError, XipcError
from xipc.channel import ring as r
from xipc.memory import casts, segments
from xipc.memory.buffer import Buffer
from xipc.memory.layout import Layout, layout_of
from xipc.memory.locate import find_storage
from xipc.memory.window import offset_of, storage_of
from xipc.runtime.block import Block, addresses, check_room_for, new_id
from xipc.runtime.context import Context
from xipc.runtime.daemons import start_daemon
from xipc.runtime.deadline import Deadline
from xipc.runtime.retirer import log
from xipc.service.service import Site
from xipc.sharing.exporting.manifest import offer_of_blocks
from xipc.sharing.exporting.session import open_sessions
from xipc.sharing.exporting.spots import spots_of
from xipc.sharing.importing.client import Connection
from xipc.sharing.importing.importer import import_tree
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.handle import meant_as_handle
from xipc.transfer import headers
from xipc.transfer.plan import NamedArrays, Sharded

_WORTH_A_THREAD = 1000  # allocations
_Places = list[tuple[messages.Count, messages.Count, headers.DType]]
_PLACES = msgspec.msgpack.Decoder(_Places)
_NOTICE = msgspec.msgpack.Decoder(tuple[messages.Count, str])


class Loan(NamedTuple):
    number: int
    handle: str
    names: list[str]
    blocks: list[Block]
    places: bytes
    sizes: list[int]
    """The blocks' sizes when they were exported. A block that has grown needs a new loan."""

    @property
    def notice(self) -> bytes:
        return messages.encode((self.number, str(self.handle)))

    @property
    def mapped(self) -> int:
        """What a receiver answers once it has mapped this loan."""
        return r.answer_to(self.number, mapped=True)

    @property
    def refused(self) -> int:
        return r.answer_to(self.number, mapped=False)


class _Survey:
    """Notes the allocations under some blocks, to notice if an allocator replaces any of them.

    It leaves out xipc's own memory, a shared pool's too, whose addresses a block keeps from reuse.
    """

    def __init__(self, context: Context, blocks: Sequence[Block]) -> None:
        self._context, self._starts = context, list[int]()
        adopted = (block.memory for block in blocks if block.adopted)
        for memory in (each for each in adopted if not segments.allocation_at(each.ptr)):
            ptr = memory.ptr
            while ptr < memory.ptr + memory.nbytes and (found := context.driver.locate(ptr, 1)):
                self._starts.append(ptr)
                ptr = found.base + found.nbytes
        self._found = self._identities()

    @property
    def is_slow(self) -> bool:
        return len(self._starts) >= _WORTH_A_THREAD

    def holds(self) -> bool:
        return self._identities() == self._found

    def _identities(self) -> Sequence[object]:
        numbers = self._context.calls.identities(self._starts)
        return numbers if all(numbers) else [self._context.locate(ptr, 1) for ptr in self._starts]


class Recheck:
    """One transfer's question whether a survey still holds, which a thread may ask ahead.

    The driver answers without the GIL, so the sender checks its arrays in the meantime.
    """

    def __init__(self) -> None:
        self._asked: _Survey | None = None
        self._answers = SimpleQueue[bool]()

    def begin(self, survey: _Survey) -> None:
        def ask() -> None:
            holds = False
            with suppress(Exception):  # making a new loan meets the error again
                holds = survey.holds()
            self._answers.put(holds)

        with suppress(RuntimeError):
            start_daemon("xipc-survey", ask)
            self._asked = survey

    def holds(self, survey: _Survey) -> bool:
        return self._answers.get() if survey is self._asked else survey.holds()


class Lender:
    """A sender's one loan."""

    def __init__(self, context: Context, site: Site) -> None:
        self._context, self._site, self._closed = context, site, False
        self._lock = threading.RLock()
        self._loan: Loan | None = None
        self._surveyed: tuple[NamedArrays, _Survey] | None = None
        self._warned = False

    def look_ahead(self, recheck: Recheck) -> None:
        """Call it only once the transfer's arrays are held: until then, their memory can change."""
        if (surveyed := self._surveyed) and surveyed[1].is_slow:
            recheck.begin(surveyed[1])

    def lend(self, named: NamedArrays, recheck: Recheck) -> Loan | None:
        """A loan of the arrays that are contiguous and exportable, or `None` if there are none."""
        with self._lock:
            if self._surveyed and self._surveyed[0] is named and recheck.holds(self._surveyed[1]):
                return self._loan
            try:
                self._renew(named)
            except XipcError as error:
                self.forget()
                if not self._warned:
                    log.warning("a direct transfer goes through the ring: %s", error)
                self._warned = True
            if named.key is not None:
                blocks = self._loan.blocks if self._loan else []
                self._surveyed = named, _Survey(self._context, blocks)
            return self._loan

    def forget(self) -> None:
        """Revoke the loan. Receivers unmap it within a second or two."""
        with self._lock:
            loan, self._loan, self._surveyed = self._loan, None, None
        if loan is not None:
            self._site.revoke(loan.handle)
            for session in open_sessions():
                session.evict(loan.number)

    def close(self) -> None:
        self._closed = True
        self.forget()

    def _renew(self, named: NamedArrays) -> None:
        views, known = {}, addresses()
        for name, view in named.views.items():
            if name in named.ties or type(view) is Sharded or view.context is not self._context:
                continue
            view = copy.copy(view)  # `named` is cached, and must not keep the storage alive
            find_storage(view, known)
            own = view.storage is None or view.storage.lease is None
            if own and view.layout.nbytes and view.layout.contiguous and view.pinned_for is None:
                views[name] = view
        spots = spots_of(list(views.values()), readonly=False)
        names, places, blocks = [], [], dict[Block, int]()
        for name, view in views.items():
            if not isinstance(spot := spots[view], str) and spot.block.context is self._context:
                names.append(name)
                number = blocks.setdefault(spot.block, len(blocks))
                places.append((number, spot.offset, view.layout.dtype))
        encoded, sizes = messages.encode(places), [block.memory.nbytes for block in blocks]
        contents = names, list(blocks), encoded, sizes
        if self._loan is not None and self._loan[2:] == contents:
            return
        loan = None
        if names and not self._closed:
            check_room_for(blocks)
            handle = self._site.export(offer_of_blocks(list(blocks), encoded))
            loan = Loan(new_id(), handle, *contents)
        self.forget()
        self._loan = loan


class Source(msgspec.Struct, gc=False):  # there is one for each array: see View
    """A lent array, as a receiver has mapped it."""

    block: Block
    offset: int
    layout: Layout


class Borrower:
    """A receiver's one loan. Its mappings are in `connection.kept`, for as long as they last."""

    def __init__(self, context: Context, connection: Connection) -> None:
        self._context, self._connection = context, connection
        self._number, self._places, self._sizes = 0, _Places(), list[int]()
        self.mapping: object = None
        """A token that is replaced whenever a loan is mapped, since addresses may then differ."""

    def answer(self, notice: bytes, deadline: Deadline) -> int:
        """Try to map the loan in `notice`. Returns the answer for the sender."""
        number, _ = messages.decode(_NOTICE, notice)
        try:
            self.map(notice, deadline)
        except PeerLostError:
            raise
        except XipcError as error:
            log.warning("cannot map the sender's arrays, so they go through the ring: %s", error)
            return r.answer_to(number, mapped=False)
        return r.answer_to(number, mapped=True)

    def map(self, notice: bytes, deadline: Deadline) -> list[Block]:
        number, handle = messages.decode(_NOTICE, notice)
        if number == self._number and (blocks := self._connection.kept.get(number)):
            return blocks
        if not meant_as_handle(handle):
            raise messages.malformed("a loan with no handle")
        try:
            root = import_tree(
                self._context, self._connection.address.folder, handle, deadline
            ).root
        except StaleHandleError:
            raise PeerLostError(
                "the sender went, or gave the transfer up, before its arrays had been read"
            ) from None
        match root:
            case [[*buffers], bytes(places)] if all(type(b) is Buffer for b in buffers):
                blocks = [block for buffer in buffers if (block := storage_of(buffer).block)]
            case _:
                raise messages.malformed("a loan that is no list of allocations")
        here = sum(block.context is self._context for block in blocks)
        if here < len(buffers) or any(map(offset_of, buffers)):
            raise messages.malformed("a loan of memory that is elsewhere")
        decoded = messages.decode(_PLACES, places)
        self.forget()
        self._places, self._sizes = decoded, [buffer.nbytes for buffer in buffers]
        self._connection.kept[number], self._number, self.mapping = blocks, number, object()
        return blocks

    def sources(self, blocks: list[Block], announced: Sequence[Layout]) -> list[Source]:
        """The arrays as the sender has them, before any cast to what it announced."""
        if len(announced) != len(self._places):
            raise messages.malformed("a loan of other arrays than were announced")
        sources = []
        for (number, offset, dtype), sent in zip(self._places, announced, strict=True):
            if dtype != sent.dtype and not casts.FORMATS.keys() >= {dtype, sent.dtype}:
                raise messages.malformed("a lent array of another type than was announced")
            layout = layout_of(dtype, sent.shape, None)
            if number >= len(blocks) or offset + layout.nbytes > self._sizes[number]:
                raise messages.malformed("a lent array that lies outside its allocation")
            sources.append(Source(blocks[number], offset, layout))
        return sources

    def forget(self) -> None:
        self._connection.kept.pop(self._number, None)
