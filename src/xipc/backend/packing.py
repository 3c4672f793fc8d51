"""Many copies in one kernel launch, for any vendor that can compile `packing.cu`.

That file describes the table which the kernel is given.
"""

import array
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

from xipc.backend.errors import XipcError
from xipc.backend.interface import Batch, Driver, Move, NativeCall, Walk
from xipc.backend.packing_check import Later, check_against_the_cpu

_KERNEL = Path(__file__).with_name("packing.cu")


def _stated(before: str) -> int:
    """The number, or product of numbers, that follows that text in the kernel's source."""
    product = re.split("[;>]", _KERNEL.read_text().split(before)[1])[0]
    return math.prod(map(int, product.split("*")))


TILE, THREADS = _stated("u64 TILE ="), _stated("unsigned THREADS =")
FEW_WORDS = _stated("few_copies(const __grid_constant__ Table<")
_UNITS_IN_A_TILE = 4 * THREADS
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
        casts = _KERNEL.with_name("casts.cuh").read_bytes()
        return _KERNEL.read_bytes().replace(b'#include "casts.cuh"', casts)

    def check(self, driver: Driver, later: Later) -> None:
        """Raise a `DriverError` unless both functions agree with copies and casts on the CPU.

        `later` gets the calls that clean up. They may wait for every stream: keep them for `trim`.
        """
        check_against_the_cpu(driver, self.prepare, self.table_words // 4, later)

    def prepare(self, moves: Sequence[Move]) -> Batch:
        if len(moves) <= FEW_WORDS // 4 and sum(map(_most_words, moves)) < FEW_WORDS - 1:
            return self._prepare(self.few_copies, FEW_WORDS, moves)
        return self._prepare(self.batch_copy, self.table_words, moves)

    def _prepare(self, function: int, size: int, moves: Sequence[Move]) -> Batch:
        return partial(self._enqueue, function, list(_tables(moves, size)))

    def _enqueue(
        self, function: int, tables: list[_Table], dst_shift: int, src_shift: int, stream: int
    ) -> None:
        for words, tiles in tables:
            words = words[:]
            for first, shift in ((1, dst_shift), (2, src_shift)):
                if shift:
                    column = slice(first, 4 * words[0] + 1, 4)
                    shifted = [(ptr + shift) & _WORD for ptr in words[column]]
                    words[column] = array.array("Q", shifted)
            arguments = array.array("Q", [words.buffer_info()[0]])
            self.launch(*_launching(function, tiles, stream, arguments.buffer_info()[0]))


class PackingDriver(Driver):
    """A driver whose batched copies are made by `PackingKernel`."""

    batch_moves = True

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

    def batch_move(self, moves: Sequence[Move]) -> Batch:
        assert self._kernel is not None
        return self._kernel.prepare(moves)

    def launch_few_copies(self) -> NativeCall | None:
        if (kernel := self._kernel) is None:
            return None
        arguments = _launching(kernel.few_copies, "value", "stream", "ptr")
        return NativeCall(kernel.launch_address, arguments)


def _launching(
    function: int, tiles: int | str, stream: int | str, arguments: int | str
) -> tuple[int | str, ...]:
    return function, tiles, 1, 1, THREADS, 1, 1, 0, stream, arguments, 0


def _most_words(move: Move) -> int:
    return 4 if move[3] is None else 11 + 3 * len(move[3].shape)


def _tables(moves: Sequence[Move], size: int) -> Iterator[_Table]:
    words, tiles, back = [0], 0, [0]  # recipes fill the table from its end
    places: dict[tuple[int, ...], int] = {}
    for move in moves:
        if len(words) + len(back) + _most_words(move) > size:
            yield _table(words, back, size), tiles
            words, tiles, back, places = [0], 0, [0], {}
        dst, src, count, walk = move
        if walk is None:
            tiles, where = tiles + -(-count // TILE), 0
        else:
            recipe, count = _recipe(walk, count, (dst | src) % 16)
            tiles += -(-count // _UNITS_IN_A_TILE)
            if not (where := places.get(recipe, 0)):
                back[:0] = recipe
                where = places[recipe] = size - len(back)
        words += dst & _WORD, src & _WORD, count, tiles | where << 32
    yield _table(words, back, size), tiles


@lru_cache(maxsize=1024)
def _recipe(walk: Walk, nbytes: int, misalignment: int) -> tuple[tuple[int, ...], int]:
    """With the widest unit that every address allows. The number of units comes with it."""
    itemsize, casts, first = walk[:3]
    row, *outer = zip(walk.shape[::-1], walk.dst_strides[::-1], walk.src_strides[::-1], strict=True)
    if casts:
        count, dense = nbytes // itemsize, (itemsize, walk.src_itemsize)
    else:  # it is a copy of bytes, whose elements are rows of them
        count, dense, first = nbytes, (1, 1), first * itemsize
        if row[1:] == (itemsize, itemsize):
            row = row[0] * itemsize, 1, 1
        else:
            row, outer = (itemsize, 1, 1), [row, *outer]
    alignment = math.gcd(16, misalignment, *(step for _, *steps in outer for step in steps))
    whole = math.gcd(16, first, count, row[0] if outer else 0)
    if casts:
        width = 8 if row[1:] == dense and alignment == 16 and whole >= 8 else 1
    else:
        width = min(alignment, whole)
        width = 4 if width == 8 else width
    dimensions = [(row[0] // width, row[1] * width, row[2] * width), *outer]
    dimensions[-1] = 0, *dimensions[-1][1:]  # the outermost size is unused, so more can share it
    words = (casts, width, first // width, len(dimensions), *(n for d in dimensions for n in d))
    return tuple(word & _WORD for word in words), count // width


def _table(words: list[int], back: list[int], size: int) -> "array.array[int]":
    words[0] = len(words) // 4
    table = array.array("Q", words)
    table.frombytes(bytes(8 * (size - len(words) - len(back))))
    table.extend(back)
    return table
