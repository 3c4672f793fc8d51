"""Receiving one transfer: into the receiver's own arrays, or as views of the slots."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xipc.backend.errors import EndOfStreamError, PeerLostError, WaitTimeoutError, XipcError
from xipc.channel import headers
from xipc.channel import ring as r
from xipc.channel.headers import Part
from xipc.channel.receiver_ring import ReceiverRing
from xipc.channel.transfer.copies import Moves, Packer
from xipc.memory import dtypes
from xipc.memory.array import Array
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout
from xipc.memory.storage import Storage
from xipc.memory.views import View
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.sharing.protocol import messages


@dataclass(slots=True)
class _Arrival:
    """One part, decoded. It holds for a later transfer whose parts up to it are the same."""

    body: bytes
    part: Part
    layouts: list[Layout]
    """Of the arrays that it announces."""
    pieces: list[tuple[int, int, int, int]]
    """The array's number, where in its bytes, how many bytes, and the offset in the slot."""
    reached: tuple[int, int]
    """The array, and the place in it, of the next byte to arrive."""
    targets: list[View] | None = None
    moves: Moves | None = None


def _aborted() -> PeerLostError:
    return PeerLostError("the sender gave up the transfer before its commit; wait for the next")


class TransferReader:
    """Its `BEGIN` has been received already. `plan` is the parts of an earlier one, to reuse.

    `backlog` is the `preamble` of an earlier try at this one.
    """

    def __init__(
        self,
        end: ReceiverRing,
        stream: StreamRef,
        deadline: Deadline,
        plan: list[_Arrival],
        backlog: Sequence[bytes],
    ) -> None:
        self.names: list[str] = []
        self.layouts: list[Layout] = []
        self._ring_end, self._ref, self._deadline = end, stream, deadline
        self._plan, self._count = plan, 0
        self._backlog = list(backlog)
        self.preamble: list[bytes] | None = []
        """The parts so far, as long as they have only announced arrays."""
        self._ended = self.committed = False

    def parts(self) -> Generator[tuple[int, int, _Arrival], None, None]:
        """The slot, number and contents of each. It is held until the next is asked for."""
        end = self._ring_end
        while self._backlog:
            yield 0, 0, self._arrive(self._backlog.pop(0))
        while not self._ended:
            try:
                taken = end.take_part(r.Form.PART, self._ref, self._deadline)
            except EndOfStreamError:
                taken = None
            if taken is None:
                raise _aborted()
            slot, seq, body, _ = taken
            # If this is given up here, the slot stays held until the next receive.
            yield slot, seq, self._arrive(body)
            end.release(slot, seq)
        end.confirm(end.next_seq - 1, self._deadline, end.check_connected)
        end.check_connected()
        self.committed = True

    def discard(self) -> None:
        """Let the sender finish."""
        with suppress(XipcError):
            for _ in self.parts():
                pass
        self.release_parts()

    def release_parts(self) -> None:
        self._ring_end.release_parts()

    def _arrive(self, body: bytes) -> _Arrival:
        plan, number = self._plan, self._count
        if number < len(plan) and plan[number].body == body:
            self.layouts += plan[number].layouts
        else:
            plan[number:] = [self._decode(body, *(plan[number - 1].reached if number else (0, 0)))]
        arrival = plan[number]
        self.names += arrival.part.names
        if arrival.pieces:
            self.preamble = None
        elif self.preamble is not None:
            self.preamble.append(body)
        self._count, self._ended = number + 1, arrival.part.last
        return arrival

    def _decode(self, body: bytes, index: int, position: int) -> _Arrival:
        part, slot_bytes = messages.decode(headers.PART, body), self._ring_end.slot_bytes
        distinct = [shape.layout() for shape in part.shapes]
        if len(part.shape_of) != len(part.names) or max(part.shape_of, default=-1) >= len(distinct):
            raise messages.malformed("a transfer's names and shapes do not agree")
        announced = [distinct[number] for number in part.shape_of]
        pieces, layouts = [], self.layouts
        layouts += announced
        for offset, nbytes in part.pieces:
            while index < len(layouts) and position == layouts[index].nbytes:
                index, position = index + 1, 0
            if index == len(layouts) or position + nbytes > layouts[index].nbytes:
                raise messages.malformed("a transfer has more bytes than its arrays")
            itemsize = max(1, layouts[index].bits // 8)
            if not nbytes or offset + nbytes > slot_bytes or nbytes % itemsize:
                raise messages.malformed(
                    "a transfer's bytes lie outside their slot, or cut an element"
                )
            pieces.append((index, position, nbytes, offset))
            position += nbytes
        if part.last and sum(layout.nbytes for layout in layouts[index:]) != position:
            raise messages.malformed("a transfer has fewer bytes than its arrays")
        return _Arrival(body, part, announced, pieces, (index, position))

    def write_into(
        self, targets: Mapping[str, View], packer: Packer, on_first_write: Callable[[], object]
    ) -> None:
        views: list[View] = []
        begun, ring = 0, self._ring_end
        progress: list[tuple[int, int]] = []  # a part's number, and the arrays that it finishes
        try:
            try:
                for slot, seq, arrival in self.parts():
                    if arrival.targets is None:
                        arrival.targets = self._match(targets, arrival)
                    views += arrival.targets
                    if not arrival.pieces:
                        continue
                    if arrival.moves is None:
                        runs = [
                            (views[i], start, size, at) for i, start, size, at in arrival.pieces
                        ]
                        arrival.moves = packer.prepare(runs, inward=False)
                    index, position = arrival.reached
                    first, begun = not begun, index + 1
                    try:
                        arrival.moves.enqueue(self._ref, ring.slot_ptr(slot), self._deadline)
                    finally:
                        if first:  # after it, so that the GPU is not kept waiting
                            on_first_write()
                    progress.append((seq, index + (position == self.layouts[index].nbytes)))
            finally:
                self.release_parts()
        except (ValueError, XipcError) as error:
            if isinstance(error, ValueError):
                self.discard()
            raise self._failure(error, self._finished(progress), begun) from error.__cause__

    def _match(self, targets: Mapping[str, View], arrival: _Arrival) -> list[View]:
        views, part = [], arrival.part
        for name, layout in zip(part.names, arrival.layouts, strict=True):
            view = targets.get(name)
            if view is None:
                raise ValueError(f"the sender has {name!r}, and this side does not")
            if view.layout is not layout and view.layout[:2] != layout[:2]:
                raise ValueError(
                    f"{name!r} is {dtypes.spelled(*layout[:2])} at the sender, and "
                    f"{dtypes.spelled(*view.layout[:2])} here"
                )
            views.append(view)
        if (part.planned or part.last) and len(set(self.names)) < len(targets):
            missing = sorted(set(targets).difference(self.names))
            raise ValueError(f"the sender does not have {_some(missing)}")
        return views

    def _finished(self, progress: list[tuple[int, int]]) -> int:
        """How many arrays will be right. A part is copied although its sender never fills it."""
        end = self._ring_end
        if progress and not end.cut_off:
            with suppress(XipcError):
                end.confirm(progress[-1][0], self._deadline, end.check_connected)
        filled = 0 if end.cut_off else end.filled.cell.value()
        return max((arrays for seq, arrays in progress if seq <= filled), default=0)

    def _failure(self, error: Exception, finished: int, begun: int) -> Exception:
        written, damaged = self.names[:finished], self.names[finished:begun]
        report = f"Written: {_some(written)}." + (f" Damaged: {_some(damaged)}." if damaged else "")
        if begun and isinstance(error, WaitTimeoutError):
            report += " The next receive skips the rest, so have it sent again."
        failure: Any = type(error)(
            f"cannot receive the transfer: {str(error).rstrip('.')}. {report}"
        )
        failure.written, failure.damaged = written, damaged
        return failure  # type: ignore[no-any-return]

    def views(self, framework: Framework | None) -> Generator[tuple[str, Any], None, None]:
        given = 0
        joined: Storage | None = None  # for an array that is larger than a slot
        ring, stream = self._ring_end, self._ref
        for slot, _, arrival in self.parts():
            for index, position, nbytes, within in arrival.pieces:
                layout, offset = self.layouts[index], slot * ring.stride + within
                yield from self._empties(given, index, slot, framework)
                given = index
                if nbytes == layout.nbytes:
                    yield from self._view(index, slot, within, framework)
                else:
                    if joined is None:
                        joined = Storage.allocate(stream, ring.context.kind("auto"), layout.nbytes)
                    ring.context.driver.copy(
                        joined.ptr + position, ring.ptr + offset, nbytes, stream.handle
                    )
                    if position + nbytes < layout.nbytes:
                        continue
                    joined.note_copy(StreamMarker(stream))
                    array, joined = Array(joined, 0, layout), None
                    yield (
                        self.names[index],
                        array if framework is None else framework.convert(array),
                    )
                    del array
                given = index + 1
            if arrival.part.last:
                yield from self._empties(given, len(self.names), slot, framework)

    def _empties(
        self, first: int, end: int, slot: int, framework: Framework | None
    ) -> Iterator[tuple[str, Any]]:
        for index in range(first, end):
            yield from self._view(index, slot, 0, framework)

    def _view(
        self, index: int, slot: int, within: int, framework: Framework | None
    ) -> Iterator[tuple[str, Any]]:
        end, layouts = self._ring_end, [self.layouts[index]]
        end.check_connected()
        (array,), use = end.arrays(slot, self._ref, framework, layouts, [within], self._deadline)
        end.set_use(slot, use)
        try:
            yield self.names[index], array
        finally:
            if framework is not None:
                framework.note_written([array])  # the sender is about to
        use.rejoin()


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more if names else "nothing"
