"""Trying a packing kernel on the GPU that it is to run on, before it is trusted with any data."""

import ctypes
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from xipc.backend.errors import DriverError
from xipc.backend.interface import Batch, Driver, Piece, Strided

Prepare = Callable[[Sequence[Piece]], Batch]
Later = Callable[[Callable[[], object]], object]

_AREA = 512 * 1024
_PATIENCE = 30.0
# Each alignment has its own loop. These cross tiles, and end in a part of a word.
_PLAIN: list[Piece] = [
    (0, 256, 140_003, None),
    (150_002, 6, 70_001, None),
    (230_001, 2, 66_000, None),
]
_STRIDED: list[Piece] = [
    (300_000, 64, 20, Strided(True, 4, 1, (2, 3), (-32, 8))),
    (301_001, 9, 6, Strided(False, 1, 0, (3, 2), (2, 7))),
]
_FEW: list[Piece] = [(310_000, 0, 70_000, None), (390_001, 5, 3, None)]
_SMALL_AT = 400_000


def check_against_plain_copies(
    driver: Driver, many: Prepare, few: Prepare, most: int, later: Later
) -> None:
    """`most` pieces more than fill a table, so that its last words are tried too."""
    small: list[Piece] = [(_SMALL_AT + 3 * i, 3 * i, 3, None) for i in range(most)]
    plain = [*_PLAIN, *_FEW, (_SMALL_AT, 0, 3 * most, None)]
    held = ctypes.create_string_buffer(hashlib.shake_128().digest(_AREA) + bytes(2 * _AREA))
    host = ctypes.addressof(held)
    stream = driver.create_stream()
    try:
        memory = driver.allocate(next(iter(driver.kinds)), 3 * _AREA, 3 * _AREA, stream)
    except BaseException:
        later(partial(driver.destroy_stream, stream))
        raise
    source, packed, copied = (memory.ptr + i * _AREA for i in range(3))
    try:
        driver.copy(source, host, 3 * _AREA, stream)
        many([*_PLAIN, *_STRIDED, *small])(packed, source, stream)
        few(_FEW)(packed, source, stream)
        for dst, src, nbytes, _ in itertools.chain(plain, *map(_elements, _STRIDED)):
            driver.copy(copied + dst, source + src, nbytes, stream)
        _drain(driver, stream)  # first, since a copy to ordinary memory waits with no time-out
        driver.copy(host, packed, 2 * _AREA, stream)
    finally:
        _drain(driver, stream)  # if this raises, the kernel may yet write, and so its memory stays
        later(memory.free)
        later(partial(driver.destroy_stream, stream))
    ours, theirs = held[:_AREA], held[_AREA : 2 * _AREA]
    if ours != theirs:
        first = next(i for i in range(_AREA) if ours[i] != theirs[i])
        raise DriverError(f"the kernel disagrees with plain copies, at byte {first} of its check")


def _elements(piece: Piece) -> Iterator[Piece]:
    dst, src, nbytes, strided = piece
    assert strided is not None
    size, steps = strided.itemsize, zip(strided.shape, strided.strides, strict=True)
    places = list(map(sum, itertools.product(*(range(0, n * step, step) for n, step in steps))))
    for dense, spread in zip(range(0, nbytes, size), places[strided.first :], strict=True):
        to, of = (dense, spread) if strided.on_source else (spread, dense)
        yield dst + to, src + of, size, None


def _drain(driver: Driver, stream: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not driver.stream_done(stream):
        if time.monotonic() > deadline:
            raise DriverError(f"the kernel's check did not finish in {_PATIENCE:g} s")
        time.sleep(1e-4)
