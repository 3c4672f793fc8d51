"""The C module. Each class's own file says how it works."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, Literal, Protocol, Self, TypeAlias, overload

from xipc.runtime.hints import Data

CELL_BYTES: int
MAX_WRITERS: int

class _Deadline(Protocol):
    start: float
    timeout: float

class _File(Protocol):
    def fileno(self) -> int: ...

_Timeout: TypeAlias = float | _Deadline | None
_Check: TypeAlias = Callable[[], object] | None
_Device: TypeAlias = tuple[int, int]
_Layout: TypeAlias = Any
_Tensor: TypeAlias = tuple[int, _Device, _Layout, int]  # the last is DLPack's flags
_Blocker: TypeAlias = tuple[Cell, int, int]

def link(**objects: object) -> None:
    """Hand over the Python objects that C calls, as listed in binding.h."""

# cell.c, guard.c and watch.c

class Cell:
    """A signal's cell at `address`. `owner` keeps it mapped; `word` relocates its value."""

    def __init__(self, owner: object, address: int, word: int = 0, /) -> None: ...
    def value(self) -> int:
        """The value, or after a failure the last good one."""
    def failure(self) -> int:
        """The cause of the failure, or 0."""
    def promised(self) -> int: ...
    def ticket(self) -> int: ...
    def raise_to(self, value: int, /) -> int:
        """Raise the value, wake sleepers, and return the word as it was."""
    def promise(self, value: int, /) -> None: ...
    def set_writer(self, index: int, taken: bool, /) -> bool:
        """Set a writer's flag, and return what it was."""
    def wait(self, value: int, timeout: _Timeout, /) -> bool:
        """Whether `value` came in time."""
    def sleep_until_promised(self, value: int, seconds: float, /) -> None:
        """Or until it fails, and never for longer than Ctrl-C may take."""
    def interrupt(self) -> None:
        """Ring this process's watches of it."""

class Guard:
    """Fails `cell` when `fd` hangs up (with no `fd`, now) and holds it failed until dropped.

    It stands down if the flag of `writer_id` is clear by then, or if the cell has reached `until`.
    With `mirror` it fails nothing, and copies the cell's word there until that reaches `until`.
    """

    def __init__(
        self,
        cell: Cell,
        cause: int = 1,
        fd: int = -1,
        writer_id: int = -1,
        until: int = 0,
        mirror: int = 0,
    ) -> None: ...

class Watch:
    def __init__(self, eventfd: _File, cell: Cell, value: int, of: int, /) -> None: ...
    def rang(self) -> bool: ...

def store_word(address: int, value: int, /) -> None: ...
def load_word(address: int, /) -> int: ...
def sleep_for_any(blockers: list[_Blocker], seconds: float, /) -> None: ...
def await_word(address: int, value: int, /) -> None: ...

# driver.c, stream.c, timeline.c, stalls.c and retire.c

class Calls:
    def __init__(self, driver: object, inline: bool, load: Callable[[], object], /) -> None: ...
    def set_launch(self, row: object, /) -> None: ...
    def identities(self, pointers: list[int], /) -> list[int]:
        """The driver's number for the allocation at each, or 0."""

class StreamRef:
    context: Any
    owner: object
    key: Hashable
    thread: int
    """Not 0 if it is one thread's own default stream."""
    inline: bool
    """It is the calling thread."""
    def __new__(
        cls, context: Any, handle: int = 0, owner: object = None, xipcs_own: bool = False, /
    ) -> Self: ...
    @property
    def handle(self) -> int:
        """As the calling thread must name it."""
    def state(self) -> int: ...

class Timeline:
    cell: Cell
    ptr: int
    written: int
    awaited: int
    awaited_early: int
    host_waits: bool
    def __init__(
        self, cell: Cell, ptr: int, relayed: bool, stalls: bool, host_waits: bool, /
    ) -> None: ...
    def write_on(self, stream: StreamRef, value: int, /) -> None: ...
    def wait(self, value: int, timeout: _Timeout, check: _Check, /) -> None: ...
    def wait_on(
        self, stream: StreamRef, value: int, timeout: _Timeout, check: _Check, /
    ) -> None: ...
    def forget_waits(self) -> None: ...

class Retirer:
    held: int
    def put(self, retirement: Any, /) -> None: ...
    def keep(self, stream: StreamRef, kept: object, /) -> None: ...
    def follow(self, back: Callable[[Any], object], /) -> None:
        """Wait until some items are through, and pass those that were `put` to `back`."""
    def stop(self, within: float, /) -> None: ...

def host_copy() -> int: ...
def unless_streams_wait(call: Callable[[], object], /) -> bool:
    """Make the call, unless a stream is waiting. Returns whether it was made."""

def driver_may_stall() -> bool:
    """Whether another thread is inside such a call."""

# table.c, exporter.c and importer.c

class Claim:
    grant: bytes
    def commit(self) -> None: ...
    def end(self) -> None: ...
    def id(self) -> bytes: ...

class Table:
    def __init__(
        self, owner: object, address: int, column: int = ..., epoch: int = ..., fd: int = ..., /
    ) -> None: ...
    def claim(self, secret: bytes, /) -> Claim | None: ...
    def claim_name(self, digest: int, /) -> Claim | None: ...
    def enter(
        self, export: object, grant: bytes, once: bool, name: int, expires: float, /
    ) -> bytes | None:
        """Open an entry, and give its secret. `None` if there is no room."""
    def set_record(self, secret: bytes, export: object, /) -> bool:
        """`None` frees the entry. The result is whether that secret still had it."""
    def bare_records(self) -> list[tuple[bytes, tuple[Any, ...]]]: ...
    def close(self, secret: bytes, /) -> None: ...
    def reserve(self, secret: bytes, /) -> bool:
        """Claim a `once` export for a lease that goes over the socket."""
    def reopen(self, secret: bytes, /) -> bool: ...
    def look(self, secret: bytes, /) -> tuple[bool, int]: ...
    def leases(self, secret: bytes, column: int, /) -> int: ...
    def leased(self, lease: bytes, /) -> bytes | None: ...
    def has_leases(self, column: int, /) -> bool: ...
    def open_column(self, column: int, /) -> int: ...
    def clear(self, column: int, /) -> None: ...
    def changes(self) -> list[Any]: ...
    def await_changes(self) -> bool:
        """False once it has been stopped."""
    def stop(self) -> bool:
        """Take no more exports, unless it has some. The result is whether it has stopped."""

class Exporter:
    def __init__(
        self,
        context: object,
        device: _Device,
        exchange: Exchange,
        known: dict[int, Any],
        locate: Callable[[int, int], object],
        fences: Callable[[Any], object],
        /,
    ) -> None: ...
    def describe(self, skeleton: object, leaves: list[Any], /) -> tuple[Any, ...] | None: ...
    def export(
        self,
        table: Table,
        make_handle: Callable[[bytes], object],
        owner: object,
        skeleton: object,
        leaves: list[Any],
        once: bool,
        /,
    ) -> Any: ...

class Importer:
    def __init__(self, *fields: object) -> None: ...
    def import_(self, secret: bytes, timeout: _Timeout, /) -> Any:
        """The exported tree; or `None`, with nothing taken, if Python must import it."""

def book_imports() -> None: ...
def any_unbooked() -> bool: ...

# layout.c, tree.c, move.c, dlpack.c and pack.c

def measure(
    dtype: tuple[int, int, int], shape: tuple[int, ...], strides: tuple[int, ...] | None, /
) -> tuple[Any, ...]: ...
def flatten(root: object, /) -> tuple[Any, list[Any]]: ...
def rebuild(skeleton: Any, leaves: Sequence[object], /) -> Any: ...
def copy_on_cpu(dst: int, src: int, nbytes: int, walk: tuple[Any, ...], /) -> None: ...
def make_capsule(
    versioned: bool, owner: object, ptr: int, device: _Device, layout: _Layout, flags: int, /
) -> object: ...
def read_capsule(capsule: object, /) -> _Tensor:
    """Describe a capsule without consuming it: holding the capsule holds the memory."""

class Exchange:
    def __init__(
        self,
        api: object,
        plain: tuple[type, ...],
        has_dtype: Callable[[Any], bool],
        streams: dict[Any, Any],
        current_stream: Callable[[Any], StreamRef],
        in_inference_mode: Callable[[], bool],
        note_written: Callable[[list[Any]], object],
        /,
    ) -> None: ...
    def make(self, owner: object, ptr: int, device: _Device, layout: _Layout, /) -> Any:
        """`None` if the framework cannot take that layout as it is."""
    def stream(self, device: _Device, /) -> int: ...
    def read(self, tensor: object, /) -> _Tensor: ...
    def note_written(self, tensors: list[Any], /) -> None: ...
    def scan(self, tensors: tuple[object, ...], /) -> bytes | None:
        """Equal exactly when the tensors have the same addresses and layouts, if all are plain."""

def pack(
    pairs: Iterator[Any],
    exchange: Exchange,
    stream: StreamRef,
    device: _Device,
    room: tuple[int, int, int, int, int],
    retirer: Retirer,
    convert: Callable[[_Layout], tuple[_Layout, int]],
    spare: Callable[[Any, Any], bool],
    /,
) -> tuple[list[str], list[_Layout], list[int], list[Any]]: ...

# header.c, ring.c, turn.c, sender.c, receiver.c and message.c

def encode_meta(meta: object, body_bytes: int, room: int = ..., /) -> bytes: ...
def decode_meta(encoded: bytes, /) -> Any: ...

class Turn:
    def __enter__(self) -> bool:
        """Whether it is still held."""
    def __exit__(self, *exc_info: object) -> None: ...
    def end(self) -> None: ...
    def carry_on(self) -> bool:
        """Make it the calling thread's, if it is still held."""
    def is_mine(self) -> bool: ...
    def has_ended(self) -> bool: ...

class ReceiverRow:
    number: int
    first_seq: int
    ignored: bool
    """It was disconnected, or its lease has ended."""
    def __init__(
        self, number: int, done: Timeline, row: int, bell: int, kept: object, /
    ) -> None: ...

class Sending:
    published: int
    sent: int
    sent_bytes: int
    requires_receiver: bool
    in_transfer: bool
    def __init__(self, ring: tuple[object, ...], retirer: Retirer, /) -> None: ...
    def turn(
        self, timeout: _Timeout, patient: bool = True, on_the_cpu: bool = False, /
    ) -> Turn: ...
    def blocker(self, on_the_cpu: bool, /) -> _Blocker | None: ...
    def abandoned(self) -> tuple[Any, int] | None: ...
    def settle(self, attempt: int, /) -> None: ...
    def acquire(self, stream: StreamRef, timeout: _Timeout, /) -> int: ...
    def await_release(
        self, slot: int, seq: int, stream: StreamRef, timeout: _Timeout, /
    ) -> None: ...
    def switch_to(self, stream: StreamRef, timeout: _Timeout, /) -> None: ...
    def publish(
        self, slot: int, stream: StreamRef, form: int, body: bytes, meta: bytes, /
    ) -> int: ...
    def send(
        self,
        skeleton: object,
        leaves: list[Any],
        meta: object,
        exchange: Exchange | None,
        timeout: _Timeout,
        patient: bool,
        /,
    ) -> int | None: ...
    def reserve(
        self,
        plan: object,
        meta: object,
        framework: str | None,
        stream: object,
        timeout: _Timeout,
        /,
    ) -> AbstractContextManager[Any]: ...
    def set_members(self, members: tuple[ReceiverRow, ...], /) -> bool: ...
    def ring_bells(self) -> None: ...
    def end(self, cleanly: bool, /) -> None: ...

class Message(Generic[Data]):
    data: Data
    meta: Any
    @property
    def seq(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def release(self) -> None: ...
    def confirm(self, timeout: float | None = None) -> None: ...

class Receiving:
    next_seq: int
    dropped: int
    closed: bool
    paused: bool
    def __init__(
        self,
        ring: tuple[object, ...],
        done: Timeline,
        row: int,
        first: int,
        /,
    ) -> None: ...
    @overload
    def recv(
        self, framework: str | None, timeout: _Timeout, stream: object, task: Literal[0], /
    ) -> Message: ...
    @overload
    def recv(
        self, framework: str | None, timeout: _Timeout, stream: object, task: int, /
    ) -> Message | _Blocker: ...
    def put_back(self, message: object, /) -> None: ...
    def peek(self, stream: StreamRef, /) -> int | _Blocker: ...
    def begin_transfer(self, stream: StreamRef, timeout: _Timeout, /) -> Turn: ...
    def take_part(
        self, form: int, stream: StreamRef, timeout: _Timeout, /
    ) -> tuple[int, int, bytes, bytes] | None: ...
    def set_use(self, slot: int, use: object, /) -> None: ...
    def release(self, slot: int, seq: int, /) -> None: ...
    def release_parts(self) -> None: ...
    def release_all(self) -> None: ...
    def check_connected(self) -> None: ...

# bare_area.c, board.c and entry.c

class Usual:
    body: bytes
    nbytes: int
    stream: Any
    holds_the_caller: bool
    def copy_to(self, ptr: int, deadline: object, /) -> None: ...

class ItemMemory:
    def __init__(self, *fields: object) -> None: ...
    def read_usual(
        self, skeleton: object, leaves: list[Any], exchange: Exchange | None, retirer: Retirer, /
    ) -> Usual | None: ...
    def route(self, framework: str | None, stream: object, /) -> tuple[Any, Any, Any, bool]: ...
    def tensors(
        self, route: object, owner: object, start: int, layouts: object, offsets: object, /
    ) -> list[Any] | None: ...

def queue_bytes(max_items: int, /) -> tuple[int, int]: ...

class Entry:
    record: int
    start: int
    nbytes: int
    attempt: int
    is_request: bool
    holds: bool
    asks: bool
    dropped: bool
    delivered: bool
    seen: bool
    others: list[Any]
    def place(self, even_if_unwanted: bool, /) -> bool | list[_Blocker]: ...
    def publish(self, body: bytes, meta: bytes, busy: bool, asks: bool, /) -> None: ...
    def collect(self, stream: StreamRef | None, /) -> bool | list[_Blocker]: ...
    def header(self) -> tuple[tuple[Any, Any, Any], Any]: ...
    def release(self, why: bytes | None, /) -> None: ...
    def cancel(self) -> None: ...
    def put_back(self) -> None: ...

class Board:
    closed: bool
    def __init__(self, *fields: object) -> None: ...
    def entry(self, nbytes: int, stream: StreamRef, request: Entry | None, /) -> Entry: ...
    @overload
    def take(self, stream: None, /) -> bool | list[_Blocker]: ...
    @overload
    def take(self, stream: StreamRef, /) -> Entry | list[_Blocker]: ...
    def entries(self) -> list[Entry]: ...
    def check_owner(self) -> None: ...
    def totals(self) -> bytes: ...
    def raw_records(self, item: int = 0, /) -> list[tuple[int, ...]]: ...
    def dismiss(self, item: int, member: int, pid: int, retries: int, /) -> tuple[int, int]: ...
    def set_phase(self, phase: int, /) -> None: ...
    def wake_all(self) -> None: ...
