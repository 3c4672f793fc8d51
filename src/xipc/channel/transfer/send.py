"""Sending one transfer: announcing its arrays, and cutting their bytes into slots."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from xipc.channel import headers
from xipc.channel import ring as r
from xipc.channel.headers import Part, Shape
from xipc.channel.sender_ring import SenderRing
from xipc.channel.transfer.copies import Moves, Packer, Run
from xipc.channel.transfer.plan import NamedArrays, Recall, read_each
from xipc.memory.layout import aligned
from xipc.memory.views import Reader, View, foreign_keepers
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import keep_alive, lead
from xipc.sharing.protocol import messages

_MAX_PIECES = 512  # in one slot, so that one kernel launch takes them all
_ANNOUNCE_ROOM = r.HEADER_ROOM - 32 * 1024


class _Step(NamedTuple):
    """Copies into the slot in hand, and then, with `body`, its publication."""

    moves: Moves | None
    body: bytes | None


class _Cutter:
    """Turns arrays into steps. It touches no slot, so its steps can be taken again."""

    def __init__(self, packer: Packer, capacity: int) -> None:
        self._packer, self._capacity = packer, capacity
        self._part = Part()
        self._runs: list[Run] = []
        self._shape_numbers: dict[Any, int] = {}
        self._used = self._announced_bytes = 0

    def cut_all(self, views: Mapping[str, View]) -> Iterator[_Step]:
        for name, view in views.items():
            yield from self.announce(name, view)
        self._part.planned = True
        yield self.end_slot()
        for view in views.values():
            yield from self.add(view)
        yield self.end_slot(last=True)

    def announce(self, name: str, view: View) -> Iterator[_Step]:
        if self._announced_bytes > _ANNOUNCE_ROOM:
            yield self.end_slot()
        part, shape = self._part, view.layout[:2]
        index = self._shape_numbers.get(shape)
        if index is None:
            index = self._shape_numbers[shape] = len(part.shapes)
            part.shapes.append(Shape(*shape))
            self._announced_bytes += 16 + 9 * len(shape[1])
        part.names.append(name)
        part.shape_of.append(index)
        self._announced_bytes += 6 + len(name) * (1 if name.isascii() else 4)

    def add(self, view: View) -> Iterator[_Step]:
        """An array that fits in a slot is never cut, so that a receiver can view it in place."""
        total, capacity, sent = view.layout.nbytes, self._capacity, 0
        while sent < total:
            offset, nbytes = aligned(self._used), total - sent
            if offset + nbytes > capacity:
                room = max(0, capacity - offset) if total > capacity else 0
                nbytes = room - room % max(1, view.layout.bits // 8)
            if not nbytes or len(self._part.pieces) >= _MAX_PIECES:
                if not self._part.pieces:
                    raise ValueError(f"a slot of {capacity} bytes is smaller than one element")
                yield self.end_slot()
                continue
            self._runs.append((view, sent, nbytes, offset))
            self._part.pieces.append((offset, nbytes))
            self._used, sent = offset + nbytes, sent + nbytes

    def pending_moves(self) -> Moves | None:
        runs, self._runs = self._runs, []
        return self._packer.prepare(runs, inward=True) if runs else None

    def end_slot(self, last: bool = False) -> _Step:
        self._part.last = last
        step = _Step(self.pending_moves(), messages.encode(self._part))
        self._part, self._shape_numbers = Part(), {}
        self._used = self._announced_bytes = 0
        return step


class TransferWriter:
    def __init__(
        self,
        end: SenderRing,
        packer: Packer,
        stream: object,
        deadline: Deadline,
    ) -> None:
        self._ring, self._packer = end, packer
        self._stream, self._deadline = stream, deadline
        self._ref = self._ring.stream_for(stream, ())
        self._cutter = _Cutter(packer, self._ring.slot_bytes)
        self._slot: int | None = None

    def send(self, arrays: Any, meta: object, recall: Recall) -> None:
        encoded_meta = headers.encode_meta(meta, 0)
        reader = Reader(self._ring.context, self._stream)
        if isinstance(arrays, list | tuple):
            count, arrays = len(arrays), dict(arrays)
            if len(arrays) < count:
                raise ValueError("two of the arrays have the same name")
        named = None
        if isinstance(arrays, Mapping):
            named, keepers = recall.read(reader, dict(arrays))
            self._ref = self._ring.stream_for(self._stream, named.leaders)
        ring = self._ring
        ring.let_a_joiner_in()
        try:
            ring.in_transfer = True
            slot = ring.acquire(self._ref, self._deadline)
            ring.publish(slot, self._ref, r.Form.BEGIN, b"", encoded_meta)
            if named is None:
                self._send_as_they_come(read_each(reader, arrays, sending=True))
            else:
                try:
                    self._send_known(named)
                finally:
                    keep_alive(self._ref, keepers)
        except BaseException:
            ring.control.words[r.ABORTED] = ring.published
            raise
        finally:
            ring.in_transfer = False

    def _send_known(self, named: NamedArrays) -> None:
        others = self._packer.order(self._ref, named.leaders, self._stream is not None)
        steps = []
        try:
            for step in named.plan or self._cutter.cut_all(named.views):
                self._take(step)
                steps.append(step)
        finally:
            lead(self._ref, others)
        named.plan = steps

    def _send_as_they_come(self, arrays: Iterator[tuple[str, View]]) -> None:
        cutter, seen = self._cutter, set()
        for name, view in arrays:
            if name in seen:
                raise ValueError(f"two of the arrays are named {name!r}")
            seen.add(name)
            if view.stream.context is self._ring.context and view.stream.key != self._ref.key:
                self._ring.switch_to(view.stream, self._deadline)
                self._ref = view.stream
            self._packer.order(self._ref, [view], self._stream is not None)
            try:
                for step in chain(cutter.announce(name, view), cutter.add(view)):
                    self._take(step)
                # Now: the generator may refill or free this array to make the next.
                self._take(_Step(cutter.pending_moves(), None))
            finally:
                keep_alive(self._ref, foreign_keepers([view]))
        self._take(cutter.end_slot(last=True))

    def _take(self, step: _Step) -> None:
        if self._slot is None:
            self._slot = self._ring.acquire(self._ref, self._deadline)
        if step.moves is not None:
            step.moves.enqueue(self._ref, self._ring.slot_ptr(self._slot), self._deadline)
        if step.body is not None:
            self._ring.publish(self._slot, self._ref, r.Form.PART, step.body, b"")
            self._slot = None
