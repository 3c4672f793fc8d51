"""The headers that describe what a slot holds. Every array in a slot is contiguous."""

from functools import lru_cache
from typing import Any, Self, TypeAlias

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
    tree: Any


class Part(msgspec.Struct, array_like=True):
    """One slot of a transfer. Arrays are numbered in the order in which they are announced."""

    names: list[str]
    shapes: list[Shape]
    """The distinct shapes of the arrays that this part announces; `shape_of` indexes them."""
    shape_of: list[messages.Count]
    planned: bool
    """Every array of the transfer has now been announced, and none has been sent."""
    pieces: list[tuple[messages.Count, messages.Count]]
    """The slot offset and size of each next run of the arrays' bytes."""
    last: bool
    ties: list[tuple[messages.Count, messages.Count]]
    """Pairs of an index in `names` and an earlier array's number. The two share their bytes."""
    lent: messages.Count
    """How many arrays, from the first, are to be read from the loan that the metadata names."""

    @classmethod
    def empty(cls) -> Self:
        return cls([], [], [], False, [], False, [], 0)


def layouts_of(
    names: list[str], shapes: list[Shape], shape_of: list[int], whose: str
) -> list[Layout]:
    """Each name's layout, from a peer's distinct `shapes` and the indexes in `shape_of`."""
    distinct = [shape.layout() for shape in shapes]
    if len(shape_of) != len(names) or max(shape_of, default=-1) >= len(distinct):
        raise messages.malformed(f"{whose} names and shapes do not agree")
    return [distinct[number] for number in shape_of]


PART = msgspec.msgpack.Decoder(Part)
_ONE_ARRAY = [0, 0]


def encode_body(layouts: list[Layout], offsets: list[int], skeleton: object) -> bytes:
    return messages.encode(([layout[:2] for layout in layouts], offsets, skeleton))


@lru_cache(maxsize=1024, typed=True)
def one_array(shape: Any, dtype: Any) -> tuple[tuple[Layout], tuple[int], bytes]:
    """The layouts, offsets and body of a reservation."""
    layout = parse_layout(shape, dtype)
    return (layout,), (0,), encode_body([layout], [0], _ONE_ARRAY)


encode_meta, decode_meta = ext.encode_meta, ext.decode_meta
ext.link(decode_body=msgspec.msgpack.Decoder(Body).decode)
