"""What a slot holds, in words. Every array in a slot is contiguous."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from xipc.channel.ring import HEADER_ROOM
from xipc.memory.layout import Layout, layout_of, parse_layout
from xipc.sharing.protocol import messages, tree


class Shape(msgspec.Struct, array_like=True, frozen=True, gc=False):
    dtype: tuple[messages.Byte, messages.Byte, messages.Lanes]
    shape: tuple[messages.Count, ...]

    def layout(self) -> Layout:
        try:
            return layout_of(self.dtype, self.shape, None)
        except ValueError as error:
            raise messages.malformed(str(error)) from None


class Body(msgspec.Struct, array_like=True):
    shapes: list[Shape]
    offsets: list[messages.Count]
    tree: Any


class Part(msgspec.Struct, array_like=True):
    """One slot of a transfer. Arrays are numbered in the order in which they are announced."""

    names: list[str] = []
    shapes: list[Shape] = []
    """The distinct ones among the arrays that this part announces."""
    shape_of: list[messages.Count] = []
    planned: bool = False
    """Every array of the transfer has now been announced, and none has been sent."""
    pieces: list[tuple[messages.Count, messages.Count]] = []
    """The slot offset and size of each next run of the arrays' bytes."""
    last: bool = False


class Contents(NamedTuple):
    layouts: list[Layout]
    offsets: list[int]
    tree: Any
    """`None` for one bare array."""


PART = msgspec.msgpack.Decoder(Part)
_BODY = msgspec.msgpack.Decoder(Body)
_ANYTHING: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder()
_ONE_ARRAY = [0, 0]


def encode_body(layouts: list[Layout], offsets: list[int], skeleton: object) -> bytes:
    return messages.encode(Body([Shape(*layout[:2]) for layout in layouts], offsets, skeleton))


@lru_cache(maxsize=256, typed=True)
def one_array(shape: Any, dtype: Any) -> tuple[Layout, bytes]:
    layout = parse_layout(shape, dtype)
    return layout, encode_body([layout], [0], _ONE_ARRAY)


@lru_cache(maxsize=64)
def decode_body(encoded: bytes, slot_bytes: int) -> Contents:
    body = messages.decode(_BODY, encoded)
    layouts = [shape.layout() for shape in body.shapes]
    if len(layouts) != len(body.offsets):
        raise messages.malformed("a message's shapes and offsets differ in number")
    for layout, offset in zip(layouts, body.offsets, strict=True):
        if offset + layout.nbytes > slot_bytes:
            raise messages.malformed(
                f"bytes up to {offset + layout.nbytes} in a slot of {slot_bytes}"
            )
    if body.tree == _ONE_ARRAY and len(layouts) == 1:
        return Contents(layouts, body.offsets, None)
    return Contents(layouts, body.offsets, [body.tree])


def encode_meta(meta: object, body_bytes: int) -> bytes:
    encoded = b""
    if meta is not None:
        flat = tree.Flattened(meta)
        if flat.leaves:
            raise TypeError(f"meta holds only plain values, not a {type(flat.leaves[0]).__name__}")
        encoded = messages.encode(flat.skeleton)
    if len(encoded) + body_bytes > HEADER_ROOM:
        raise ValueError(
            f"the message's meta, keys and shapes take {len(encoded) + body_bytes} bytes, and the "
            f"limit is {HEADER_ROOM}; send bulk data as an array, and many arrays with send_all"
        )
    return encoded


def decode_meta(encoded: bytes) -> Any:
    return tree.rebuild(messages.decode(_ANYTHING, encoded), ()) if encoded else None
