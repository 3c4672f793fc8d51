"""The messages between an importer and an exporter. Any change needs a new `PROTOCOL`."""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from xipc._native import ext
from xipc.backend.errors import InvalidHandleError
from xipc.sharing.protocol.stats import Stats

_T = TypeVar("_T")

Count: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 62)]
Stride: TypeAlias = Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]
Byte: TypeAlias = Annotated[int, Meta(ge=0, le=255)]
Lanes: TypeAlias = Annotated[int, Meta(ge=1, le=65535)]
Token: TypeAlias = Annotated[bytes, Meta(min_length=ext.SECRET_BYTES, max_length=ext.SECRET_BYTES)]
SocketName: TypeAlias = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Skeleton: TypeAlias = Any
"""A tree as plain data, with its leaves numbered; see tree.py. `tree.rebuild` checks a peer's."""
What: TypeAlias = Literal["export", "channel", "publisher", "queue", "arena"]
"""What a name or handle stands for. A queue's "arena" has a handle of its own."""
QUEUE_FDS = 2
"""How many more fds a queue's `Grant` carries: see queue/shelf.py."""


class _Row(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


class Region(_Row, tag=0):
    """One allocation. Its `fds` descriptors follow those of the regions before it."""

    id: Count
    backend: str
    device: str
    kind: str
    nbytes: Count
    readonly: bool
    data: bytes
    fds: Count
    extra: bytes


class Forwarded(_Row, tag=1):
    """An allocation that the exporter itself imported. It is to be borrowed from its owner."""

    id: Count
    origin: Count
    readonly: bool


class Origin(_Row):
    """The owner of forwarded regions, and the forwarder's lease there."""

    socket: SocketName
    folder: bytes
    lease: Token


class Layout(_Row):
    dtype: tuple[Byte, Byte, Lanes]
    shape: tuple[Count, ...]
    strides: tuple[Stride, ...]


class ArrayLeaf(_Row, tag=0):
    region: Count
    offset: Count
    layout: Count


class BufferLeaf(_Row, tag=1):
    region: Count
    offset: Count
    nbytes: Count


class EmptyLeaf(_Row, tag=2):
    backend: str
    device: str
    layout: Count


class SignalLeaf(_Row, tag=3):
    region: Count
    offset: Count
    readonly: bool


class EventLeaf(SignalLeaf, tag=4):
    data: bytes


Leaf: TypeAlias = ArrayLeaf | BufferLeaf | EmptyLeaf | SignalLeaf | EventLeaf


class Manifest(_Row):
    regions: list[Region | Forwarded]
    origins: list[Origin]
    layouts: list[Layout]
    leaves: list[Leaf]
    tree: Skeleton
    ties: list[list[Count]]
    """Groups of leaves. The leaves of a group are views of one storage."""


class Fence(_Row):
    """The exporter's work is finished once this cell reaches `value`."""

    region: Region
    offset: Count
    value: Count


class Hello(_Row, tag="hello"):
    """Carries the socket for notices, then the importer's pidfd if it has one."""

    pid: Count
    """For display only, as are the rest."""
    program: str
    container: str
    """It differs for each pid namespace. See `listing.program_of`."""


class List(_Row, tag="list"):
    """Answered with a `Listing`."""


class Terms(_Row):
    """What a process asks of a service that it joins."""

    after: Count = 0
    """The epoch of a service of which it is a member already, and which will not do."""
    stage: str | None = None
    """For a receiver that reconnects: what it has in common with its successor, if it dies."""
    copy: frozenset[bytes] = frozenset()
    """With `stage`: digests of what tells its copies apart."""
    policy: Literal["block", "latest"] | None = None
    backlog: Annotated[int, Meta(ge=1, le=ext.MOST_BACKLOG)] = 1


NO_TERMS = Terms()


class Import(_Row, tag="import"):
    lease: Token
    secret: Token | None
    name: str | None
    what: What
    """What the importer expects to find."""
    table_id: Count | None
    """The export table that the importer has mapped, 0 if none, or `None` if it wants none."""
    terms: Terms

    def __repr__(self) -> str:
        return f"Import(name={self.name!r})"  # without the secret


class Borrow(_Row, tag="borrow"):
    """Ask for a lease on the export that the live lease `parent` holds.

    `words` are the signals that the borrower will write, each as a region id and an offset.
    """

    lease: Token
    parent: Token
    regions: list[Count]
    words: list[tuple[Count, Count]]


class StandBy(_Row, tag="stand-by"):
    """Answered with a `Bequest`. `lineage` is given by one that stood by an earlier holder."""

    name: str
    lineage: Token | None


class Commit(_Row, tag="commit"):
    """The import has succeeded."""

    lease: Token


class Release(_Row, tag="release"):
    lease: Token


class Ping(_Row, tag="ping"):
    """Answered with itself."""

    token: Token


class Nudge(_Row, tag="nudge"):
    """A notice that the pages of a service, of which this process may be a member, have changed."""


class Evict(_Row, tag="evict"):
    """As a notice: unmap this region. As a request: it has been unmapped."""

    region: Count
    everything: bool
    """Unmap whatever is idle. `region` then only tells this notice from others."""


class Seat(_Row):
    """An importer's place in the export table. The column's epoch rises when it is taken back."""

    table_id: Count
    column: Count
    epoch: Annotated[int, Meta(ge=0, lt=1 << 32)]


class Grant(_Row, tag="grant"):
    """Carries the fds of the regions, fences and lifeline; then a table's, bell's or queue's."""

    manifest: msgspec.Raw
    fences: list[Fence]
    writer_ids: list[tuple[Count, Count, Count]]  # region id, offset, writer id
    seat: Seat | None
    bell: bool


class TableGrant(_Row, tag="grant"):
    """The `Grant` in an entry of the export table, decoded in one go."""

    manifest: Manifest
    fences: list[Fence]
    writer_ids: tuple[()]
    seat: None
    bell: bool


class Refusal(_Row, tag="refusal"):
    code: str  # "stale", "busy", "full", "limit", "access", "unfit", "terms" or "invalid"
    message: str


class Holding(_Row):
    """Allocations of one kind on one device."""

    backend: str
    index: Count
    device: str
    kind: str
    nbytes: Count


class Bequest(_Row, tag="bequest"):
    """Carries the regions' fds, then a tenure's, a lifeline's and a withdrawal's."""

    lineage: Token
    manifest: msgspec.Raw
    memory: list[Holding]


class Holder(_Row):
    pid: Count
    program: str
    leases: Count


class Listed(_Row):
    name: str | None
    channel: bool
    revoked: bool
    memory: list[Holding]
    holders: list[Holder]
    publisher: bool
    queue: bool
    stats: Stats | None
    standby: bool
    """It will take the name over."""


class Listing(_Row, tag="listing"):
    """`memory` counts each exported allocation once. `orphans` were imported from the dead."""

    pid: Count
    program: str
    container: str
    exports: list[Listed]
    memory: list[Holding]
    orphans: list[Holding]


Request: TypeAlias = Hello | Import | Borrow | StandBy | Commit | Release | Ping | Evict | List
Reply: TypeAlias = Grant | Bequest | Refusal | Ping | Evict | Nudge | Listing

encode = msgspec.msgpack.Encoder().encode
REQUEST: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
REPLY: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
GRANT = msgspec.msgpack.Decoder(Grant)
MANIFEST = msgspec.msgpack.Decoder(Manifest)


def decode(decoder: msgspec.msgpack.Decoder[_T], payload: bytes | bytearray | msgspec.Raw) -> _T:
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, TypeError) as error:
        raise malformed(printable(str(error))) from None


def pick(rows: list[_T], index: int, what: str) -> _T:
    """The row that a peer's index names."""
    if index >= len(rows):
        raise malformed(f"there is no {what} {index}")
    return rows[index]


def malformed(what: str) -> InvalidHandleError:
    return InvalidHandleError(f"the peer sent a malformed message: {what}")


def printable(text: str, longest: int = 500) -> str:
    """A peer's words, made safe for a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:longest])


ext.link(
    malformed=malformed,
    encode=encode,
    decode_any=msgspec.msgpack.Decoder().decode,
    decode_entry=msgspec.msgpack.Decoder(TableGrant).decode,
    astuple=msgspec.structs.astuple,
    region=Region,
    array_leaf=ArrayLeaf,
)
