"""Sending one transfer: announcing its arrays, and cutting their bytes into slots."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from xipc._native import ext
from xipc.channel.loans import Loan, Recheck
from xipc.channel.parts.part import Part
from xipc.channel.sender_ring import SenderRing
from xipc.memory.layout import Layout
from xipc.memory.views import View, stream_for
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef, keep_alive, lead
from xipc.service.waiting import until
from xipc.sharing.protocol import messages
from xipc.transfer.copies import Moves, Packer, Run
from xipc.transfer.headers import Weight
from xipc.transfer.intake import Intake, Room
from xipc.transfer.placement import place
from xipc.transfer.plan import Reading, Sharded

_MAX_PIECES = 512  # in one slot, so that one kernel launch takes them all
_ANNOUNCE_ROOM = ext.HEADER_ROOM - 32 * 1024


class _Step(NamedTuple):
    """One step of a transfer: copy `moves` into the current slot, then publish any `body`."""

    moves: Moves | None
    body: bytes | None
    lends: bool = False
    """Receivers are to copy from the sender's own arrays."""


class _Cutter:
    """Turns arrays into steps. It touches no slot, so its steps can be taken again."""

    def __init__(self, packer: Packer, capacity: int) -> None:
        self._packer, self._capacity = packer, capacity
        self.part = Part.empty()
        self._runs: list[Run] = []
        self._shape_numbers: dict[Layout, int] = {}
        self.used = self._announced_bytes = 0

    def room_to_announce(self) -> tuple[int, int]:
        """The arrays and header bytes that are left. The last name may have gone over the room."""
        return _MAX_PIECES - len(self.part.pieces), max(0, _ANNOUNCE_ROOM - self._announced_bytes)

    def announce(self, name: str, layout: Layout, same_as: int | None = None) -> Iterator[_Step]:
        if self._announced_bytes > _ANNOUNCE_ROOM:
            yield self.end_slot()
        if same_as is not None:
            self.part.ties.append((len(self.part.names), same_as))
            self._announced_bytes += 11
        self._enter([name], [layout])

    def note(self, names: list[str], layouts: list[Layout], offsets: list[int]) -> None:
        """Announce arrays that C has already copied into the slot, within `room_to_announce`."""
        if names:
            self._enter(names, layouts)
            self.part.pieces += zip(offsets, [layout.nbytes for layout in layouts], strict=True)
            self.used = sum(self.part.pieces[-1])

    def _enter(self, names: list[str], layouts: list[Layout]) -> None:
        part, latest, index = self.part, None, 0
        for layout in layouts:
            if layout is not latest:
                latest, index = layout, self._shape_numbers.setdefault(layout, len(part.shapes))
                if index == len(part.shapes):
                    part.shapes.append(Weight.of(layout))
                    self._announced_bytes += 16 + 9 * len(layout.shape)
            part.shape_of.append(index)
        part.names += names
        text = "".join(names)
        self._announced_bytes += 6 * len(names) + len(text) * (1 if text.isascii() else 4)

    def add(self, view: View, layout: Layout) -> Iterator[_Step]:
        """An array that fits in a slot is never cut, so that a receiver can view it in place."""
        total, capacity, sent = layout.nbytes, self._capacity, 0
        while sent < total:
            nbytes = total - sent
            (offset,), end = place([nbytes], self.used)
            if end > capacity:
                room = max(0, capacity - offset) if total > capacity else 0
                nbytes = room - room % max(1, layout.bits // 8)
            if not nbytes or len(self.part.pieces) >= _MAX_PIECES:
                if not self.part.pieces:
                    raise ValueError(f"a slot of {capacity} bytes is smaller than one element")
                yield self.end_slot()
                continue
            self._runs.append(Run(view, offset - sent, layout, sent, nbytes))
            self.part.pieces.append((offset, nbytes))
            self.used, sent = offset + nbytes, sent + nbytes

    def flush(self) -> _Step:
        runs, self._runs = self._runs, []
        return _Step(self._packer.prepare(runs, inward=True) if runs else None, None)

    def end_slot(self, planned: bool = False, lent: int = 0, last: bool = False) -> _Step:
        self.part.planned, self.part.lent, self.part.last = planned, lent, last
        step = _Step(self.flush().moves, messages.encode(self.part), bool(self.part.lent))
        self.part, self._shape_numbers = Part.empty(), {}
        self.used = self._announced_bytes = 0
        return step


class TransferWriter:
    """Sends one transfer. For a generator's arrays, it is also the `Sink`."""

    def __init__(
        self, end: SenderRing, packer: Packer, intake: Intake, stream: object, deadline: Deadline
    ) -> None:
        self._ring, self._packer, self._intake = end, packer, intake
        self._named_stream, self._deadline = stream is not None, deadline
        self.stream = stream_for(
            end.context, stream, intake.reading.named.leaders if intake.reading else ()
        )
        self._slot: tuple[int, int] | None = None
        """The one that is being filled, and its address."""
        self._loan: Loan | None = None
        # Now, so that a cast which fails starts no transfer.
        self._nbytes = self._size(intake.reading) if intake.reading else 0
        self._capacity = end.room_for_parts(self._nbytes if intake.reading else None)
        self._cutter = _Cutter(packer, self._capacity)

    def send(self, meta: bytes, extras: bytes, direct: Recheck | None) -> None:
        ring, reading = self._ring, self._intake.reading
        ring.admit_transfers()
        ring.let_a_joiner_in()
        try:
            ring.transfer_from = ring.published + 1
            slot, _ = ring.acquire(self._capacity, self.stream, self._deadline)
            ring.publish(slot, self.stream, ext.Form.BEGIN, extras, meta)
            if reading is None:
                self._intake.copy_into(self, self._packer)
                self._take(self._cutter.end_slot(last=True))
            else:
                self._send_known(reading, direct)
            ring.commit_transfer()
            ring.sent_bytes += self._nbytes
        except BaseException:
            ring.give_up_transfer()
            raise
        finally:
            ring.transfer_from = 0

    def switch_to(self, stream: StreamRef) -> None:
        self._ring.switch_to(stream, self._deadline)
        self.stream = stream

    def add(self, name: str, view: View, layout: Layout) -> None:
        for step in self._cutter.announce(name, layout):
            self._take(step)
        self._copy_now(view, layout)
        self._nbytes += layout.nbytes

    def room(self) -> Room:
        cutter = self._cutter
        _, base = self._acquire()
        arrays, header_bytes = cutter.room_to_announce()
        return Room(base, cutter.used, self._capacity, arrays, header_bytes)

    def note(self, names: list[str], layouts: list[Layout], offsets: list[int]) -> None:
        self._cutter.note(names, layouts, offsets)
        self._nbytes += sum(layout.nbytes for layout in layouts)

    def _size(self, reading: Reading) -> int:
        if not (size := reading.named.plans(int, self._intake.casting)):
            layouts, ties = self._intake.as_sent()
            size.append(sum(layout.nbytes for name, layout in layouts.items() if name not in ties))
        return size[0]

    def _send_known(self, reading: Reading, direct: Recheck | None) -> None:
        named, steps = reading.named, []
        others = self._packer.order(self.stream, named.leaders, self._named_stream)
        try:
            if direct and self._ring.loan_answers():
                self._loan = self._agree_on_a_loan(reading, direct)
            if self._loan is None:
                reading.hold()
            options = self._intake.casting, self._loan and self._loan.number
            plan = named.plans(_Step, options)
            for step in plan or self._cut(reading):
                self._take(step)
                if not named.sharded:
                    steps.append(step)
            plan[:] = steps
        finally:
            keep_alive(self.stream, reading.hold())
            lead(self.stream, others)

    def _agree_on_a_loan(self, reading: Reading, recheck: Recheck) -> Loan | None:
        """Offer a loan of the arrays that can be lent. `None` unless every receiver maps it."""
        ring = self._ring
        loan = ring.lender.lend(reading.named, recheck)
        if loan is None or loan.refused in (answers := ring.loan_answers()):
            return None
        if answers != {loan.mapped}:
            self._publish_and_wait(b"", loan)
        return loan if ring.loan_answers() == {loan.mapped} else None

    def _cut(self, reading: Reading) -> Iterable[_Step]:
        cutter, views, (layouts, ties) = self._cutter, reading.named.views, self._intake.as_sent()
        lent = self._loan.names if self._loan else ()
        numbers = {name: n for n, name in enumerate({**dict.fromkeys(lent), **views})}
        for name in numbers:
            same_as = numbers[ties[name]] if name in ties else None
            yield from cutter.announce(name, layouts[name], same_as)
        yield cutter.end_slot(planned=True, lent=len(lent))
        for name in list(numbers)[len(lent) :]:
            view, layout = views[name], layouts[name]
            if name in ties:
                continue
            if type(view) is not Sharded:
                yield from cutter.add(view, layout)
                continue
            with self._intake.whole(view, self.stream) as gathered:
                self._copy_now(gathered, layout)
        yield cutter.end_slot(last=True)

    def _copy_now(self, view: View, layout: Layout) -> None:
        for step in self._cutter.add(view, layout):
            self._take(step)
        self._take(self._cutter.flush())

    def _acquire(self) -> tuple[int, int]:
        if self._slot is None:
            self._slot = self._ring.acquire(self._capacity, self.stream, self._deadline)
        return self._slot

    def _take(self, step: _Step) -> None:
        slot, address = self._acquire()
        if step.moves is not None:
            storages = reading.storages if (reading := self._intake.reading) else dict
            step.moves.enqueue(self.stream, address, self._deadline, storages)
        if step.lends and step.body is not None and self._loan is not None:
            self._publish_and_wait(step.body, self._loan)
        elif step.body is not None:
            self._ring.publish(slot, self.stream, ext.Form.PART, step.body, b"")
            self._slot = None

    def _publish_and_wait(self, body: bytes, loan: Loan) -> None:
        """Publish a part, and wait until every receiver's stream has finished with it."""
        (slot, _), self._slot = self._acquire(), None
        seq = self._ring.publish(slot, self.stream, ext.Form.PART, body, loan.notice)
        assert self._intake.reading is not None
        self._intake.reading.hold()  # slow, so done while the receivers work
        until(partial(self._ring.await_return, slot, seq), self._deadline, self._ring.awaited)
