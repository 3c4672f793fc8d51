"""What `recv_all` returns. It has the receiver's turn, so other threads' receives wait for it."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.channel.transfer.receive import TransferReader
from xipc.runtime.reaper import IDLE, the_reaper


class Transfer:
    """Iterate over it once. The iteration ends only if the whole transfer was committed."""

    def __init__(
        self,
        meta: Any,
        arrays: Iterator[tuple[str, Any]],
        reader: TransferReader,
        turn: ext.Turn,
        on_end: Callable[[], None],
    ) -> None:
        self.meta = meta
        self._arrays, self._reader, self._turn, self._on_end = arrays, reader, turn, on_end
        self._users = 0
        """Loops over it, and calls of `next`, that are under way."""
        self._steps = 0
        self._hurried_at = -1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        try:
            self._users += 1
            yield from iter(self.__next__, None)
        finally:
            self._users -= 1
            self._steps += 1

    def __next__(self) -> tuple[str, Any]:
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

    def _give_way(self) -> bool:
        """Another receive has come. Returns whether this one is over."""
        if self._turn.is_mine():
            self._end()
        self._end_soon_if_left()
        return self._turn.has_ended()

    def _end_soon_if_left(self) -> None:
        """A pool's thread may have stopped early, and the program goes on receiving on another."""
        if not (self._turn.has_ended() or self._turn.is_mine() or self._hurried_at == self._steps):
            self._hurried_at = self._steps
            the_reaper().soon(partial(_end_if_unused, weakref.ref(self), self._steps), IDLE)


def _end_if_unused(ref: "weakref.ref[Transfer]", steps: int) -> None:
    transfer = ref()
    if transfer is None or transfer._turn.has_ended():
        return
    if transfer._users or transfer._steps != steps:
        transfer._hurried_at = -1
        transfer._end_soon_if_left()
    else:
        transfer._turn.end()  # the next receive releases its slots
