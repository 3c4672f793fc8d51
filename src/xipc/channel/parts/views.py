"""What `recv_all` returns. It has the receiver's turn, so other threads' receives wait for it."""

import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Generic

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.channel.loans import Source
from xipc.channel.parts.reader import TransferReader
from xipc.memory import private
from xipc.memory.views import View
from xipc.runtime.hints import AnyArray, Data
from xipc.runtime.reaper import IDLE, the_reaper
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
        transfer._reader.drop_part()
        transfer._turn.end()


class Views:
    """A transfer's arrays in their order, each lent where it lies if that is possible."""

    def __init__(self, reader: TransferReader, packer: Packer) -> None:
        self._reader, self._packer = reader, packer
        self._given = 0
        self._last_name: dict[int, int] = {}
        """For an array that is tied to later ones, the number of the last."""
        self._copies: dict[int, ext.Holding] = {}
        """Of the arrays that are larger than a slot, or will come again."""

    def __iter__(self) -> Generator[tuple[str, AnyArray], None, None]:
        reader, end, again = self._reader, self._reader.end, self._last_name
        for address, arrival in reader.parts():
            again.update((first, tied) for tied, first in sorted(arrival.ties.items()))
            if arrival.part.lent:
                reader.map_loan()
                yield from self._lent(reader.lent(arrival.part.lent))
                reader.let_go_of_loan()
            in_place = bool(arrival.pieces) and end.lends_part(arrival.extent)
            for index, position, nbytes, within in arrival.pieces:
                yield from self._without_bytes(index)
                size, stream = reader.layouts[index].nbytes, reader.stream
                end.check_connected()  # a part that has ended must get no new array
                if in_place and reader.holding and nbytes == size and index not in again:
                    yield self._give(index, reader.holding, within)
                    continue
                to = self._address_of_copy(index) + position
                end.context.driver.copy(to, address + within, nbytes, stream.handle)
                if position + nbytes == size:
                    reader.confirm()
                    yield self._from_copy(index, index, index in again)
            if arrival.part.last:
                yield from self._without_bytes(len(reader.names))
        yield from reader.extras.items()

    def _without_bytes(self, until: int) -> Iterator[tuple[str, AnyArray]]:
        ties = self._reader.ties
        for index in range(self._given, until):
            if index in ties and self._reader.layouts[index].nbytes:
                yield self._from_copy(index, ties[index], index < self._last_name[ties[index]])
            else:
                yield self._give(index, self._reader.end.private_holding(0, self._reader.stream))

    def _lent(self, sources: list[Source]) -> Iterator[tuple[str, AnyArray]]:
        """Each is copied, since the sender's own arrays are lent only for this part."""
        reader, stream = self._reader, self._reader.stream
        for index, source in enumerate(sources):
            copy = View(stream, self._address_of_copy(index), reader.layouts[index], None)
            ptr, layout = source.block.memory.ptr + source.offset, source.layout
            run = Run(copy, ptr, layout, 0, layout.nbytes)
            self._packer.prepare([run], inward=False).enqueue(stream, 0, reader.deadline)
            reader.end.check_connected()  # or the sender may have stopped waiting for that copy
            yield self._from_copy(index, index, index in self._last_name)

    def _address_of_copy(self, index: int) -> int:
        if (copy := self._copies.get(index)) is None:
            nbytes = self._reader.layouts[index].nbytes
            copy = self._copies[index] = self._reader.end.private_holding(
                nbytes, self._reader.stream
            )
        return copy.memory.ptr + copy.offset

    def _from_copy(self, index: int, first: int, again: bool) -> tuple[str, AnyArray]:
        """If it is to come `again`, the user must not get the bytes that it will come from."""
        if not again:
            return self._give(index, self._copies.pop(first))
        address, nbytes = self._address_of_copy(first), self._reader.layouts[index].nbytes
        stream, kind = self._reader.stream, self._reader.end.private_kind
        return self._give(index, private.copy_of(address, nbytes, stream, kind))

    def _give(self, index: int, holding: ext.Holding, within: int = 0) -> tuple[str, AnyArray]:
        reader, self._given = self._reader, index + 1
        layouts = (reader.layouts[index],)
        return reader.names[index], ext.make_arrays(
            holding, reader.route, layouts, (within,), reader.deadline
        )[0]
