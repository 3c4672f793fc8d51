"""What `recv_all` returns. It has the receiver's turn, so other threads' receives wait for it."""

import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Generic

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.channel.loans import Source
from xipc.channel.parts.reader import TransferReader
from xipc.memory.array import Array
from xipc.memory.frameworks import Framework
from xipc.memory.storage import Storage
from xipc.memory.views import View
from xipc.runtime.hints import AnyArray, Data
from xipc.runtime.lifetime import StreamMarker
from xipc.runtime.reaper import IDLE, the_reaper
from xipc.transfer.area import SlotUse
from xipc.transfer.copies import Packer, Run


class Transfer(Generic[Data]):
    """Iterate over it once. The iteration ends only if the whole transfer was committed."""

    def __init__(
        self,
        meta: Any,
        reader: TransferReader,
        arrays: Iterator[tuple[str, Data]],
        turn: ext.Turn,
        on_end: Callable[[], None],
    ) -> None:
        self.meta = meta
        self._arrays, self._reader, self._turn, self._on_end = arrays, reader, turn, on_end
        self._users = 0
        """Loops over it, and calls of `next`, that are under way."""
        self._steps = 0
        self._hurried_at = -1

    def __iter__(self) -> Iterator[tuple[str, Data]]:
        try:
            self._users += 1
            yield from iter(self.__next__, None)
        finally:
            self._users -= 1
            self._steps += 1

    def __next__(self) -> tuple[str, Data]:
        pair = None
        try:
            self._users += 1
            if self._turn.carry_on():
                pair = next(self._arrays, None)
        finally:
            self._users -= 1
            self._steps += 1
            if pair is None:
                self._end()
        if pair is not None:
            return pair
        if not self._reader.committed:
            raise ClosedError(
                "this transfer was given up before its end, by an error or a later receive"
            )
        self._on_end()
        raise StopIteration

    def _end(self) -> None:
        with self._turn as ours:
            if ours:
                self._reader.release_parts()


def give_way(transfer: Transfer[Data]) -> bool:
    """Another receive has come. Returns whether the transfer is over."""
    if transfer._turn.is_mine():
        transfer._end()
    end_soon_if_left(transfer)
    return transfer._turn.has_ended()


def end_soon_if_left(transfer: Transfer[Data]) -> None:
    """End another thread's transfer, unless that thread takes a step within a second.

    A pool's thread may have left its loop early, while the program goes on receiving on another.
    """
    turn, steps = transfer._turn, transfer._steps
    if not (turn.has_ended() or turn.is_mine() or transfer._hurried_at == steps):
        transfer._hurried_at = steps
        the_reaper().soon(partial(_end_if_unused, weakref.ref(transfer), steps), IDLE)


def _end_if_unused(ref: "weakref.ref[Transfer]", steps: int) -> None:
    transfer = ref()
    if transfer is None or transfer._turn.has_ended():
        return
    if transfer._users or transfer._steps != steps:
        transfer._hurried_at = -1
        end_soon_if_left(transfer)
    else:
        transfer._turn.end()  # the next receive releases its slots


class Views:
    """A transfer's arrays in their order, each viewed where it lies if that is possible."""

    def __init__(self, reader: TransferReader, packer: Packer, framework: Framework | None) -> None:
        self._reader, self._packer, self._framework = reader, packer, framework
        self._given = 0
        self._copies: dict[int, Storage] = {}
        """Of the arrays that are larger than a slot, or will come again."""

    def __iter__(self) -> Generator[tuple[str, AnyArray], None, None]:
        reader, end = self._reader, self._reader.end
        for slot, _, arrival in reader.parts():
            again = set(reader.ties.values())
            if arrival.part.lent:
                reader.map_loan()
                yield from self._lent(reader.lent(arrival.part.lent), slot, again)
                reader.let_go_of_loan()
            for index, position, nbytes, within in arrival.pieces:
                yield from self._without_bytes(index, slot)
                size, stream = reader.layouts[index].nbytes, reader.stream
                if nbytes < size or index in again:
                    dst, src = self._copy_of(index).ptr + position, end.slot_ptr(slot) + within
                    end.context.driver.copy(dst, src, nbytes, stream.handle)
                if nbytes == size:
                    yield from self._in_slot(index, slot, within)
                elif position + nbytes == size:
                    yield self._from_copy(index, index, index in again)
            if arrival.part.last:
                yield from self._without_bytes(len(reader.names), slot)

    def _without_bytes(self, until: int, slot: int) -> Iterator[tuple[str, AnyArray]]:
        ties = self._reader.ties
        for index in range(self._given, until):
            if index in ties and self._reader.layouts[index].nbytes:
                again = any(tied > index and first == ties[index] for tied, first in ties.items())
                yield self._from_copy(index, ties[index], again)
            else:
                yield from self._in_slot(index, slot, 0)

    def _copy_of(self, index: int) -> Storage:
        if index not in self._copies:
            stream, nbytes = self._reader.stream, self._reader.layouts[index].nbytes
            self._copies[index] = Storage.allocate(stream, stream.context.kind("auto"), nbytes)
        return self._copies[index]

    def _from_copy(self, index: int, first: int, again: bool) -> tuple[str, AnyArray]:
        storage = self._copies[first] if again else self._copies.pop(first)
        storage.note_copy(StreamMarker(self._reader.stream))
        return self._give(index, Array(storage, 0, self._reader.layouts[index]))

    def _give(self, index: int, array: Array) -> tuple[str, AnyArray]:
        self._given = index + 1
        made = array if self._framework is None else self._framework.convert(array)
        return self._reader.names[index], made

    def _lent(
        self, sources: list[Source], slot: int, again: set[int]
    ) -> Iterator[tuple[str, AnyArray]]:
        """Each is copied first, since a loader that wrote to it would change the sender's own."""
        reader, stream = self._reader, self._reader.stream
        largest = max(layout.nbytes for layout in reader.layouts[: len(sources)])
        scratch = Storage.allocate(stream, stream.context.kind("auto"), largest)
        for index, (block, offset, layout) in enumerate(sources):
            reader.end.check_connected()
            sent, use = reader.layouts[index], SlotUse(scratch, stream)
            copy = View(stream, (self._copy_of(index) if index in again else use).ptr, sent, None)
            run = Run(copy, block.memory.ptr + offset, layout, 0, layout.nbytes)
            self._packer.prepare([run], inward=False).enqueue(stream, 0, reader.deadline)
            if index in again:
                yield self._from_copy(index, index, again=True)
                continue
            yield from self._until_the_next(self._give(index, Array(use, 0, sent)), slot, use)

    def _in_slot(self, index: int, slot: int, within: int) -> Iterator[tuple[str, AnyArray]]:
        reader, end, framework = self._reader, self._reader.end, self._framework
        end.check_connected()
        layouts, self._given = [reader.layouts[index]], index + 1
        (array,), use = end.arrays(
            slot * end.stride, reader.stream, framework, layouts, [within], reader.deadline
        )
        yield from self._until_the_next((reader.names[index], array), slot, use)

    def _until_the_next(
        self, pair: tuple[str, AnyArray], slot: int, use: SlotUse
    ) -> Iterator[tuple[str, AnyArray]]:
        self._reader.end.set_use(slot, use)
        try:
            yield pair
        finally:
            if self._framework is not None:
                self._framework.note_written([pair[1]])  # its memory is about to be reused
        use.rejoin()
