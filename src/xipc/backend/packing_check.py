"""Trying a packing kernel on the GPU that it is to run on, before it is trusted with any data."""

import ctypes
import hashlib
import time
from collections.abc import Callable, Sequence
from functools import partial

from xipc._native import ext
from xipc.backend.errors import DriverError
from xipc.backend.interface import Batch, Driver, Move, Walk

Prepare = Callable[[Sequence[Move]], Batch]
Later = Callable[[Callable[[], object]], object]

_AREA = 512 * 1024
_PATIENCE = 30.0
# Each alignment has its own loop. These cross tiles, and end in a part of a word.
_PLAIN: list[Move] = [
    (0, 256, 140_003, None),
    (150_002, 6, 70_001, None),
    (230_001, 2, 66_000, None),
]
_STRIDED: list[Move] = [
    (300_000, 64, 20, Walk(4, 0, 1, (2, 3), (12, 4), (-32, 8))),
    (301_001, 9, 6, Walk(1, 0, 0, (3, 2), (2, 7), (2, 1))),
    (302_000, 0, 96, Walk(2, 0, 0, (3, 16), (32, 2), (64, 2))),
    (303_002, 2, 12, Walk(2, 0, 0, (6,), (2,), (6,))),
]
_FEW: list[Move] = [(310_000, 0, 70_000, None), (390_001, 5, 3, None)]
_SMALL_AT, _CASTS_AT = 400_000, 410_000


def _casts() -> list[Move]:
    """Every pair of formats and one chain of three, each in units of eight elements and of one."""
    moves: list[Move] = []
    for chain in (0b1001, 0b1101, 0b0110, 0b1110, 0b0111, 0b1011, 0b011001):
        src_size, size = (4 if end & 3 == 1 else 2 for end in (chain, chain >> 4 or chain >> 2))
        for count in (1024, 1023):
            walk = Walk(size, chain, 0, (count,), (size,), (src_size,))
            moves.append((_CASTS_AT + 4096 * len(moves), 4096 * len(moves), size * count, walk))
    return moves


def check_against_the_cpu(driver: Driver, prepare: Prepare, most: int, later: Later) -> None:
    """`most` pieces more than fill a table, so that its last words are tried too."""
    small: list[Move] = [(_SMALL_AT + 3 * i, 3 * i, 3, None) for i in range(most)]
    many = [*_PLAIN, *_STRIDED, *small, *_casts()]
    held = ctypes.create_string_buffer(hashlib.shake_128().digest(_AREA) + bytes(2 * _AREA))
    host = ctypes.addressof(held)
    stream = driver.create_stream()
    try:
        memory = driver.allocate(next(iter(driver.kinds)), 2 * _AREA, 2 * _AREA, stream)
    except BaseException:
        later(partial(driver.destroy_stream, stream))
        raise
    try:
        driver.copy(memory.ptr, host, 2 * _AREA, stream)
        for moves in (many, _FEW):
            prepare(moves)(memory.ptr + _AREA, memory.ptr, stream)
        _drain(driver, stream)  # first, since a copy to ordinary memory waits with no time-out
        driver.copy(host + _AREA, memory.ptr + _AREA, _AREA, stream)
    finally:
        _drain(driver, stream)  # if this raises, the kernel may yet write, and so its memory stays
        later(memory.free)
        later(partial(driver.destroy_stream, stream))
    for dst, src, nbytes, walk in (*many, *_FEW):
        walk = walk or Walk(1, 0, 0, (nbytes,), (1,), (1,))
        ext.copy_on_cpu(host + 2 * _AREA + dst, host + src, nbytes, walk)
    ours, theirs = held[_AREA : 2 * _AREA], held[2 * _AREA : 3 * _AREA]
    if ours != theirs:
        first = next(i for i in range(_AREA) if ours[i] != theirs[i])
        raise DriverError(f"the kernel disagrees with plain copies, at byte {first} of its check")


def _drain(driver: Driver, stream: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not driver.stream_done(stream):
        if time.monotonic() > deadline:
            raise DriverError(f"the kernel's check did not finish in {_PATIENCE:g} s")
        time.sleep(1e-4)
