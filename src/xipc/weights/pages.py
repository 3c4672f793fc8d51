"""What a publisher and its subscribers share.

The publisher stores a version's number for its snapshot, and has its stream raise `filled` to that
number after the copy. So a version is whole once `filled` has reached it.

To overwrite a snapshot, the publisher zeroes its number and then reads every ticket for it. To read
one, a subscriber stores HELD as its ticket and then reads the number. So they never both get it.
The subscriber's stream raises its `done` to a new ticket after the read, and that replaces HELD.

If arrays of the snapshot are left then, the subscriber first pins it, by storing their version. The
publisher never writes pinned memory. When it needs that snapshot it gives it new memory, and the
old lasts for as long as the subscriber's import of it does.

Here a version is one of 1, 2, 3 and so on. Users see only its *number*, which the trainer gives.
"""

import struct
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec

from xipc._native import ext
from xipc.memory.buffer import Buffer
from xipc.memory.layout import Layout
from xipc.runtime.hints import Tree
from xipc.runtime.waking import Blocker
from xipc.service.joining import TicketWelcome
from xipc.service.words import HostWords
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.handle import MAX_CHARS
from xipc.transfer import headers

MAX_SNAPSHOTS = 64
NUMBER_LIMIT = 1 << 61
CHANGES_AT = 1024
ADVICE = "A kept array keeps its whole version: drop it, or keep a copy of it instead."

_HANDLE_ROOM = MAX_CHARS + 1
_HEAD = struct.Struct(f"<{_HANDLE_ROOM}sIIQd")
_NUMBERS_USED = 1 + MAX_SNAPSHOTS


class PublisherWelcome(TicketWelcome):
    what = "publisher"
    backend: str
    snapshots: Annotated[int, msgspec.Meta(ge=1, le=MAX_SNAPSHOTS)]


def control_bytes(snapshots: int) -> int:
    """The versions' words and the cell of changes, and then a header for each snapshot."""
    return ext.HEADER_BYTES * (1 + snapshots)


SEEN, KEPT_VERSIONS, KEPT_BYTES = 1, 2, 3
"""In a subscriber's row: the newest version that it has taken, and all that it has pinned."""
GOT, DROPPED, AGE = 4, 5, 6
"""And its figures for `PeerStats`. The age is in microseconds."""


def row_bytes(snapshots: int) -> int:
    return 8 * mapped_word(snapshots)


def mapped_word(snapshot: int) -> int:
    """In a subscriber's row: the latest version for which it has mapped that snapshot."""
    return 7 + 3 * snapshot


def ticket_word(snapshot: int) -> int:
    return 8 + 3 * snapshot


def pin_word(snapshot: int) -> int:
    return 9 + 3 * snapshot


def kept_in(row: HostWords) -> str:
    """What a subscriber keeps, as the end of a sentence about it; or "" if that is nothing."""
    count, nbytes = row.load(KEPT_VERSIONS), row.load(KEPT_BYTES)
    return f"keeps arrays of {count} version(s), and so {nbytes} bytes" if count else ""


class Header(NamedTuple):
    """The plain values that go with a version."""

    meta: bytes
    extras: bytes
    extra_names: tuple[str, ...]


class Label(NamedTuple):
    number: int
    header: Header


def header_of(meta: object, extras: Mapping[str, object]) -> Header:
    encoded = headers.encode_meta(meta, _HANDLE_ROOM)
    return Header(encoded, headers.encode_extras(extras, _HANDLE_ROOM + len(encoded)), (*extras,))


class Control(HostWords):
    """Word 0 is 1 after a clean close. Then each snapshot has its version, or 0."""

    def __init__(self, buffer: Buffer, snapshots: int) -> None:
        super().__init__(buffer, control_bytes(snapshots))
        self.snapshots = range(snapshots)
        self._changes = ext.Cell(self._storage, self.address + CHANGES_AT)
        """It wakes the publisher when a subscriber has released or mapped a snapshot, or left."""

    def next_change(self) -> Blocker:
        """Ask before you look at the rows."""
        return self._changes, self._changes.value() + 1, ext.HOST_WORD

    def note_change(self) -> None:
        self._changes.raise_to(self._changes.ticket())

    def version(self, snapshot: int) -> int:
        return self.load(1 + snapshot)

    def set_version(self, snapshot: int, version: int) -> None:
        self.store(1 + snapshot, version)

    def newest(self, filled: int) -> tuple[int, int]:
        """The highest version that is whole, or 0, and its snapshot."""
        versions = ((self.version(snapshot), snapshot) for snapshot in self.snapshots)
        return max((pair for pair in versions if pair[0] <= filled), default=(0, 0))

    def next_number(self) -> int:
        """No version that is yet to come can have a lower one."""
        return self.load(_NUMBERS_USED)

    def use_up(self, number: int) -> None:
        self.store(_NUMBERS_USED, number + 1)

    def number(self, snapshot: int) -> int:
        """Unless the snapshot is held, check afterwards that its version has not changed."""
        number: int = _HEAD.unpack_from(self.bytes, self._header(snapshot))[3]
        return number

    def age(self, snapshot: int) -> float:
        """Of a snapshot that is held: the seconds since it was published."""
        published: float = _HEAD.unpack_from(self.bytes, self._header(snapshot))[4]
        return age if 0 <= (age := time.monotonic() - published) < NUMBER_LIMIT / 1e6 else 0

    def write_header(self, snapshot: int, handle: str, number: int, header: Header) -> None:
        (meta, extras, _), start = header, self._header(snapshot)
        head = _HEAD.pack(handle.encode(), len(meta), len(extras), number, time.monotonic())
        whole = head + meta + extras
        self.bytes[start : start + len(whole)] = whole

    def handle(self, snapshot: int) -> bytes:
        handle: bytes = _HEAD.unpack_from(self.bytes, self._header(snapshot))[0]
        return handle.rstrip(b"\0")

    def plain_values(self, snapshot: int) -> tuple[Tree, dict[str, Tree]]:
        """Its meta, and its module's extra state."""
        at = self._header(snapshot)
        (_, meta, extras, _, _), start = _HEAD.unpack_from(self.bytes, at), at + _HEAD.size
        if meta + extras > ext.HEADER_BYTES - _HEAD.size:
            raise messages.malformed(f"a version's metadata claims {meta + extras} bytes")
        both = bytes(self.bytes[start : start + meta + extras])
        return headers.decode_meta(both[:meta]), headers.decode_extras(both[meta:])

    def _header(self, snapshot: int) -> int:
        return ext.HEADER_BYTES * (1 + snapshot)


class _Catalog(msgspec.Struct, array_like=True):
    names: list[str]
    shapes: list[headers.Weight]
    shape_of: list[messages.Count]
    offsets: list[messages.Count]


_CATALOG = msgspec.msgpack.Decoder(_Catalog)


def encode_catalog(names: list[str], layouts: Sequence[Layout], offsets: list[int]) -> bytes:
    """Where each array lies in a snapshot. All are contiguous, and tied ones lie in one place."""
    numbers: dict[Layout, int] = {}
    shape_of = [numbers.setdefault(layout, len(numbers)) for layout in layouts]
    shapes = [headers.Weight.of(layout) for layout in numbers]
    return messages.encode(_Catalog(names, shapes, shape_of, offsets))


def names_in(catalog: bytes) -> list[str]:
    return _CATALOG.decode(catalog).names


def decode_catalog(
    encoded: bytes, nbytes: int
) -> tuple[list[str], list[Layout], list[int], dict[int, headers.DType]]:
    """The names, layouts and offsets; and by their offsets, narrowed arrays' old dtypes."""
    names, shapes, shape_of, offsets = msgspec.structs.astuple(messages.decode(_CATALOG, encoded))
    layouts = headers.layouts_of(names, shapes, shape_of, "a snapshot's")
    if len(offsets) != len(names):
        raise messages.malformed("a snapshot's names and offsets do not agree")
    if any(at + layout.nbytes > nbytes for at, layout in zip(offsets, layouts, strict=True)):
        raise messages.malformed("an array that lies outside its snapshot")
    return names, layouts, offsets, headers.narrowed_among(shapes, shape_of, offsets)
