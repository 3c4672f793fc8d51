"""Many copies in one kernel launch, for any vendor that can compile `packing.cu`.

That file describes the table which the kernel is given.
"""

import array
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from xipc.backend.errors import XipcError
from xipc.backend.interface import Batch, Driver, NativeCall, Piece
from xipc.backend.packing_check import Later, check_against_plain_copies

_TILE, _THREADS = 64 * 1024, 256
_FEW_WORDS = 65
_WORD = (1 << 64) - 1
_Table = tuple["array.array[int]", int]  # the words, and how many tiles they describe


@dataclass(frozen=True, kw_only=True)
class PackingKernel:
    """The two functions of `source()`, loaded on one device."""

    batch_copy: int
    few_copies: int
    table_words: int
    """The `TABLE_WORDS` that it was compiled with. The table goes as the kernel's argument."""
    launch: Callable[..., object]
    """Takes a function, the grid's and the block's three sizes, the shared bytes, the stream, the
    address of the arguments' addresses, and a null."""
    launch_address: int
    """Of the driver's C function that takes the same."""

    @staticmethod
    def source() -> bytes:
        return Path(__file__).with_name("packing.cu").read_bytes()

    def check(self, driver: Driver, later: Later) -> None:
        """Raise a `DriverError` unless both functions agree with the driver's plain copies.

        `later` gets the calls that clean up. They may wait for every stream: keep them for `trim`.
        """
        few = partial(self._prepare, self.few_copies, _FEW_WORDS)
        check_against_plain_copies(driver, self.prepare, few, self.table_words // 4, later)

    def prepare(self, pieces: Sequence[Piece]) -> Batch:
        return self._prepare(self.batch_copy, self.table_words, pieces)

    def _prepare(self, function: int, size: int, pieces: Sequence[Piece]) -> Batch:
        return partial(self._enqueue, function, list(_tables(pieces, size)))

    def _enqueue(
        self, function: int, tables: list[_Table], dst_shift: int, src_shift: int, stream: int
    ) -> None:
        for words, tiles in tables:
            words = words[:]
            for first, shift in ((1, dst_shift), (2, src_shift)):
                if shift:
                    column = slice(first, 4 * words[0] + 1, 4)
                    words[column] = array.array("Q", [ptr + shift for ptr in words[column]])
            arguments = array.array("Q", [words.buffer_info()[0]])
            self.launch(*_launching(function, tiles, stream, arguments.buffer_info()[0]))


class PackingDriver(Driver):
    """A driver whose batched copies are made by `PackingKernel`."""

    @abstractmethod
    def load_kernel(self) -> PackingKernel:
        """If this raises an `XipcError`, transfers use plain copies."""

    @cached_property
    def _kernel(self) -> PackingKernel | None:
        try:
            return self.load_kernel()
        except XipcError as error:
            self.why_no_batch_copy = str(error)
            return None

    def load_batch_copy(self) -> bool:
        return self._kernel is not None

    def batch_copy(self, pieces: Sequence[Piece]) -> Batch:
        assert self._kernel is not None
        return self._kernel.prepare(pieces)

    def launch_few_copies(self) -> NativeCall | None:
        if (kernel := self._kernel) is None:
            return None
        arguments = _launching(kernel.few_copies, "value", "stream", "ptr")
        return NativeCall(kernel.launch_address, arguments)


def _launching(
    function: int, tiles: int | str, stream: int | str, arguments: int | str
) -> tuple[int | str, ...]:
    return function, tiles, 1, 1, _THREADS, 1, 1, 0, stream, arguments, 0


def _tables(pieces: Sequence[Piece], size: int) -> Iterator[_Table]:
    words, tiles, back = [0], 0, [0]  # strides fill the table from its end
    for dst, src, nbytes, strided in pieces:
        needed = 4 if strided is None else 8 + 2 * len(strided.shape)
        if len(words) + len(back) + needed > size:
            yield _table(words, back, size), tiles
            words, tiles, back = [0], 0, [0]
        tiles += -(-nbytes // _TILE)
        where = 0
        if strided is not None:
            own = [strided.on_source, strided.itemsize, strided.first, len(strided.shape)]
            for length, stride in zip(strided.shape[::-1], strided.strides[::-1], strict=True):
                own += length, stride & _WORD
            back[:0] = own
            where = size - len(back)
        words += dst, src, nbytes, tiles | where << 32
    yield _table(words, back, size), tiles


def _table(words: list[int], back: list[int], size: int) -> "array.array[int]":
    words[0] = len(words) // 4
    table = array.array("Q", words)
    table.frombytes(bytes(8 * (size - len(words) - len(back))))
    table.extend(back)
    return table
