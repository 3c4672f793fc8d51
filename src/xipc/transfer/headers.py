"""The headers that describe what a slot holds. Every array in a slot is contiguous."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import msgspec

from xipc._native import ext
from xipc.memory.layout import Layout, layout_of, parse_layout
from xipc.sharing.protocol import messages

DType: TypeAlias = tuple[messages.Byte, messages.Byte, messages.Lanes]


class Shape(msgspec.Struct, array_like=True, frozen=True, gc=False):
    dtype: DType
    shape: tuple[messages.Count, ...]

    def layout(self) -> Layout:
        try:
            return layout_of(self.dtype, self.shape, None)
        except ValueError as error:
            raise messages.malformed(str(error)) from None


class Body(msgspec.Struct, array_like=True):
    shapes: list[Shape]
    offsets: tuple[messages.Count, ...]
    tree: messages.Skeleton


def layouts_of(
    names: list[str], shapes: list[Shape], shape_of: list[int], whose: str
) -> list[Layout]:
    """Each name's layout, from a peer's distinct `shapes` and the indexes in `shape_of`."""
    distinct = [shape.layout() for shape in shapes]
    if len(shape_of) != len(names) or max(shape_of, default=-1) >= len(distinct):
        raise messages.malformed(f"{whose} names and shapes do not agree")
    return [distinct[number] for number in shape_of]


_ONE_ARRAY = [0, 0]


def encode_body(layouts: list[Layout], offsets: list[int], skeleton: object) -> bytes:
    return messages.encode(([layout[:2] for layout in layouts], offsets, skeleton))


@lru_cache(maxsize=1024, typed=True)
def one_array(shape: int | Sequence[int], dtype: object) -> tuple[tuple[Layout], tuple[int], bytes]:
    """The layouts, offsets and body of a reservation."""
    layout = parse_layout(shape, dtype)
    return (layout,), (0,), encode_body([layout], [0], _ONE_ARRAY)


encode_meta, decode_meta = ext.encode_meta, ext.decode_meta
ext.link(decode_body=msgspec.msgpack.Decoder(Body).decode)
