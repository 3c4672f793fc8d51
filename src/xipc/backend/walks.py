"""Converting between `Move` and `Piece`, for drivers that have only `batch_copy`.

A `Piece` can say only a copy that casts nothing and has strides on at most one side.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from xipc.backend.interface import Batch, Driver, Move, Piece, Strided, Walk


def dense_strides(itemsize: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], mul, initial=itemsize))[::-1]


def as_move(piece: Piece) -> Move:
    dst, src, nbytes, strided = piece
    if strided is None:
        return dst, src, nbytes, None
    on_source, itemsize, first, shape, strides = strided
    dense, before = dense_strides(itemsize, shape), first * itemsize
    if on_source:
        return dst - before, src, nbytes, Walk(itemsize, 0, first, shape, dense, strides)
    return dst, src - before, nbytes, Walk(itemsize, 0, first, shape, strides, dense)


def as_piece(move: Move) -> Piece | None:
    dst, src, nbytes, walk = move
    if walk is None:
        return dst, src, nbytes, None
    itemsize, casts, first, shape, dst_strides, src_strides = walk
    dense, before = dense_strides(itemsize, shape), first * itemsize
    if not casts and dst_strides == dense:
        return dst + before, src, nbytes, Strided(True, itemsize, first, shape, src_strides)
    if not casts and src_strides == dense:
        return dst, src + before, nbytes, Strided(False, itemsize, first, shape, dst_strides)
    return None


def can_batch(driver: Driver, move: Move) -> bool:
    return driver.batch_moves or as_piece(move) is not None


def batch_of(driver: Driver, moves: Sequence[Move]) -> Batch:
    """One batch of `moves`, each of which `can_batch` must have accepted."""
    if driver.batch_moves:
        return driver.batch_move(moves)
    return driver.batch_copy(list(filter(None, map(as_piece, moves))))
