"""Shapes and strides, and which bytes they reach."""

from collections.abc import Iterable
from functools import lru_cache

from xipc._native import ext
from xipc.memory import dtypes
from xipc.memory.dtypes import DType
from xipc.runtime.arguments import SIZE_LIMIT, integer


def aligned(offset: int) -> int:
    """Where the next packed array starts."""
    return offset + -offset % ext.ALIGNMENT


class Layout(ext.LayoutFields):
    """`strides` count elements. The array's bytes lie in `[low, high)` from its first element."""

    __slots__ = ()

    @property
    def bits(self) -> int:
        return self.dtype[1] * self.dtype[2]

    @property
    def gapless(self) -> bool:
        """It spans just its own size, upwards from its first element, in whatever order."""
        return not self.low and self.high == self.nbytes

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.bits // 8 for stride in self.strides)


@lru_cache(maxsize=4096)
def layout_of(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Layout:
    return tuple.__new__(Layout, ext.measure(dtype, shape, strides))


ext.link(layout_of=layout_of)


def parse_layout(
    shape: int | Iterable[int], dtype: object, byte_strides: Iterable[int] | None = None
) -> Layout:
    """From a user's arguments."""
    sizes = tuple(integer("a size", n) for n in (shape if isinstance(shape, Iterable) else [shape]))
    return from_byte_strides(dtypes.parse(dtype), sizes, byte_strides)


def from_byte_strides(
    dtype: DType, shape: tuple[int, ...], byte_strides: Iterable[int] | None
) -> Layout:
    if byte_strides is None:
        return layout_of(dtype, shape, None)
    bits = dtype[1] * dtype[2]
    given = tuple(integer("a stride", stride, least=-SIZE_LIMIT) for stride in byte_strides)
    if any(stride * 8 % bits for stride in given):
        raise ValueError(
            f"strides count bytes, and {given} are not all multiples of the {bits // 8} bytes "
            f"of {dtypes.name_of(dtype)}"
        )
    return layout_of(dtype, shape, tuple(stride * 8 // bits for stride in given))
