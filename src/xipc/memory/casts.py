"""Which dtypes a copy can cast among, and how a copy walks two layouts of one shape."""

from functools import lru_cache

from xipc._native import ext
from xipc.backend import Walk
from xipc.memory import dtypes
from xipc.memory.dtypes import DType
from xipc.memory.layout import Layout, layout_of

FORMATS: dict[DType, int] = {
    (2, 32, 1): ext.FLOAT32,
    (4, 16, 1): ext.BFLOAT16,
    (2, 16, 1): ext.FLOAT16,
}
"""The dtypes that can be cast, each with its number in `Walk.casts`."""


def parse(dtype: object) -> DType | None:
    """A user's `dtype=`."""
    parsed = None if dtype is None else dtypes.parse(dtype)
    if parsed is not None and parsed not in FORMATS:
        name = dtypes.name_of(parsed)
        raise ValueError(f"dtype must be float32, bfloat16, float16 or None, not {name}")
    return parsed


def packed(layout: Layout, dtype: DType | None) -> Layout:
    """What an array becomes when it is made contiguous, and cast if it is of a type that can be."""
    cast = dtype is not None and layout.dtype in FORMATS
    return layout_of(dtype if cast else layout.dtype, layout.shape, None)


def chain(src: DType, dst: DType, via: DType | None = None) -> int:
    if via is not None and via not in (src, dst):
        return FORMATS[src] | FORMATS[via] << 2 | FORMATS[dst] << 4
    return 0 if src == dst else FORMATS[src] | FORMATS[dst] << 2


@lru_cache(maxsize=4096)
def walk_between(dst: Layout, src: Layout, via: DType | None = None) -> Walk:
    """A copy's walk, in as few dimensions as it can: between two contiguous arrays it has one."""
    joined = [(1, dst.bits // 8, src.bits // 8)]
    for size, to, of in zip(dst.shape, dst.byte_strides, src.byte_strides, strict=True):
        outer = joined[-1]
        if size == 1:
            continue
        if outer[0] == 1 or outer[1:] == (size * to, size * of):
            joined[-1] = outer[0] * size, to, of
        else:
            joined.append((size, to, of))
    return Walk(dst.bits // 8, chain(src.dtype, dst.dtype, via), 0, *zip(*joined, strict=True))
