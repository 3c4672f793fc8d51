"""The C module. Each class's own file says how it works."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from types import CodeType, FrameType
from typing import (
    Generic,
    NamedTuple,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    overload,
)

from xipc.backend import EntryPoints, NativeCall, Walk
from xipc.memory.dtypes import DType
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout
from xipc.memory.storage import Storage
from xipc.memory.torch_fields import TensorFields
from xipc.runtime import lifetime
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray, Data, Foreign, Tree
from xipc.runtime.retirer import Retirement
from xipc.sharing.exporting.adopted import Located, Offered
from xipc.sharing.exporting.registry import Export
from xipc.sharing.protocol.handle import Handle
from xipc.sharing.protocol.messages import Skeleton
from xipc.sync.fence import Fence
from xipc.transfer.intake import Room

class TimeLimit:
    @property
    def start(self) -> float: ...
    @property
    def timeout(self) -> float: ...
    def __init__(self, timeout: float | None, start: float | None = None, /) -> None: ...

class _File(Protocol):
    def fileno(self) -> int: ...

_T = TypeVar("_T")
_Timeout: TypeAlias = float | TimeLimit | None
_Check: TypeAlias = Callable[[], object] | None
_Device: TypeAlias = tuple[int, int]
_Tensor: TypeAlias = tuple[int, _Device, Layout, int]  # the last is DLPack's flags
_Blocker: TypeAlias = tuple[Cell, int, int]

def link(**objects: object) -> None:
    """Hand over the Python objects that C calls, as listed in binding.h."""

def segment_functions_at() -> tuple[int, int]:
    """The addresses of an allocator's two functions, as PyTorch's pluggable one calls them."""

def await_freed_segment() -> None: ...
def pop_freed_segment() -> int:
    """0 if there is none."""

def halt_thread_at_exit() -> None:
    """For a daemon thread to call first: Python's exit will stop it without unwinding it."""

def spoil_exit_status() -> None:
    """Have this process exit with status 1 where it would have with 0."""

# constants.c. The header that defines each of these says what it is.

SHARED_LAYOUTS: tuple[int, ...]
"""Every size, offset and code on which two processes must agree."""
POISON: int
MAX_WRITERS: int
CELL_BYTES: int
STREAM_WORD: int
PROMISE: int
HOST_WORD: int
PER_THREAD: int
IN_CONTEXT: int
IS_IDLE: int
IS_BUSY: int
IS_CAPTURING: int
ALIGNMENT: int
MAX_NAME_CHARS: int
FLOAT32: int
BFLOAT16: int
FLOAT16: int
MAX_DEPTH: int
MAX_NODES: int
MAX_TEXT: int
SECRET_BYTES: int
TABLE_ENTRIES: int
TABLE_COLUMNS: int
GRANT_ROOM: int
TABLE_BYTES: int
HEADER_BYTES: int
HEADER_ROOM: int
MAX_SLOTS: int
MOST_BACKLOG: int
HELD: int
LEFT: int
POOL_SLOTS: int
CONTROL_BYTES: int
END: int
ABORTED: int
STARVED: int
ROW_BYTES: int
ROW_ARMED: int
ROW_MAPPED: int
ROW_LEFT_AT: int
ROW_RETIRED: int
ROW_READY: int
MOST_ITEMS: int
MOST_KEPT: int
REPLIES: int
OVERFLOW: int
MOST_MEMBERS: int
UNIT: int
ITEM_HEADER_ROOM: int

class Cause(IntEnum):
    EXPORTER_LOST = ...
    WRITER_LOST = ...
    OWNER_CLOSED = ...

class TreeForm(IntEnum):
    LEAF = ...
    LIST = ...
    TUPLE = ...
    DICT = ...
    ORDERED = ...
    COMPLEX = ...
    SCALAR = ...
    DTYPE_OF = ...
    TEXT = ...
    SPECIAL = ...
    OTHER = ...

class Form(IntEnum):
    MESSAGE = ...
    BEGIN = ...
    PART = ...

class Phase(IntEnum):
    OPEN = ...
    CLOSING = ...
    DESERTED = ...

class State(IntEnum):
    UNLISTED = ...
    WAITING = ...
    FILLING = ...
    READY = ...
    TAKEN = ...
    DRAINING = ...
    KEPT = ...
    SPENT = ...

class Fate(IntEnum):
    LOST = ...
    UNFINISHED = ...
    REDELIVERED = ...

class Refusal(IntEnum):
    SHUT = ...
    DRAINED = ...
    STALE = ...
    TWICE = ...
    ORPHANED = ...
    OVER = ...

class LayoutFields(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    low: int
    high: int
    nbytes: int
    contiguous: bool
    backwards: bool
    """Some stride is negative."""

# sync/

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
def until(
    step: Callable[[], _T | list[_Blocker]], timeout: _Timeout, awaited: Callable[[], str], /
) -> _T:
    """Take the step until it returns something other than blockers."""

def any_met(blockers: list[_Blocker], /) -> bool: ...
def await_word(address: int, value: int, /) -> None: ...

class Calls:
    def __init__(
        self, driver: object, inline: bool, contexts: bool, load: Callable[[], EntryPoints], /
    ) -> None: ...
    def set_launch(self, call: NativeCall, *, tile: int, threads: int, words: int) -> None: ...
    def identities(self, pointers: list[int], /) -> list[int]:
        """The driver's number for the allocation at each, or 0."""

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

class StreamRef:
    context: Context
    owner: object
    key: Hashable
    thread: int
    """Not 0 if it is one thread's own default stream."""
    inline: bool
    """It is the calling thread."""
    def __new__(
        cls, context: Context, handle: int = 0, owner: object = None, xipcs_own: bool = False, /
    ) -> Self: ...
    @property
    def handle(self) -> int:
        """As the calling thread must name it."""
    def state(self) -> int: ...
    def is_capturing(self) -> bool: ...
    def is_named(self, handle: int, /) -> bool:
        """Whether the handle means this stream, in the calling thread's present context."""

class Timeline:
    cell: Cell
    ptr: int
    written: int
    awaited: int
    awaited_early: int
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
    def put(self, retirement: Retirement, /) -> None: ...
    def keep(self, stream: StreamRef, kept: object, /) -> None: ...
    def follow(self, back: Callable[[Retirement], object], /) -> None:
        """Wait until some items are through, and pass those that were `put` to `back`."""
    def stop(self, within: float, /) -> None: ...

def uninterrupted(
    call: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments
) -> _Result: ...
def interruptible(
    call: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments
) -> _Result: ...
def host_copy() -> int: ...
def add_dispatch_keys(offset: int, bits: int, tensor: AnyArray, /) -> None: ...
def add_filter(
    functor: int, redispatch: int, offset: int, watched: int, written: int, /
) -> int: ...
def explain_faults(text: bytes, /) -> None:
    """Write it to stderr at a fault in xipc's read-only host memory, and pass the fault on."""

def unless_streams_wait(call: Callable[[], object], /) -> bool:
    """Make the call, unless a stream is waiting. Returns whether it was made."""

def driver_may_stall() -> bool:
    """Whether another thread is inside such a call."""

# sharing/

class Anchor:
    owner: Foreign
    reached: bool
    """Whether anything but the anchor refers to its owner."""
    marks: bool
    """Whether its owner is a storage that it has marked as not resizable."""
    def loosen(self) -> None:
        """Hold a marked storage's memory by its deleter, and take the mark off."""
    def swap(self, fresh: object, /) -> None: ...

def anchor(owner: object, /) -> Anchor: ...
def is_loose(storage: object, /) -> bool: ...
def mark_storages(
    cls: type, memory: int, memory_bytes: int, resizable: int, deleter: int, /
) -> None: ...

_Keepers: TypeAlias = list[Anchor]
_BareRecord: TypeAlias = tuple[
    object, bool, bytes, list[Offered], _Keepers, Sequence[tuple[Fence, Offered]]
]
"""An export's owner, `once`, grant, allocations, what keeps its tensors' memory, and its fences."""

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
        self,
        export: object,
        grant: bytes,
        once: bool,
        name: int,
        expires: float,
        secrets: list[bytes] = ...,
        /,
    ) -> bytes | None:
        """Open an entry, and give its secret. `None` if there is no room."""
    def set_record(self, secret: bytes, export: object, /) -> bool:
        """`None` frees the entry. The result is whether that secret still had it."""
    def bare_records(self) -> list[tuple[bytes, _BareRecord]]: ...
    def close(self, secret: bytes, /) -> None: ...
    def reserve(self, secret: bytes, /) -> bool:
        """Claim a `once` export for a lease that goes over the socket."""
    def reopen(self, secret: bytes, /) -> bool: ...
    def look(self, secret: bytes, /) -> tuple[bool, int]: ...
    def imports(self, secret: bytes, /) -> int:
        """How many imports have succeeded through the entry."""
    def leases(self, secret: bytes, column: int, /) -> int: ...
    def leased(self, lease: bytes, /) -> bytes | None: ...
    def has_leases(self, column: int, /) -> bool: ...
    def open_column(self, column: int, /) -> int: ...
    def clear(self, column: int, /) -> None: ...
    def changes(self) -> list[Export]: ...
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
        known: dict[int, Located],
        locate: Callable[[int, int], Located | None],
        fences: Callable[[lifetime.StreamRef], object],
        /,
    ) -> None: ...
    def describe(
        self, skeleton: object, leaves: list[object], /
    ) -> tuple[object, list[Offered], _Keepers, lifetime.StreamRef] | None:
        """The manifest, its allocations, their keepers, and the tensors' stream."""
    def export(
        self,
        table: Table,
        make_handle: Callable[[bytes], Handle],
        owner: object,
        skeleton: object,
        leaves: list[object],
        once: bool,
        secrets: list[bytes],
        /,
    ) -> Handle | None: ...

class MappedRegion:
    address: int
    on_host: bool
    used: bool
    def __init__(
        self, *, region: object, block: object, address: int, nbytes: int, on_host: bool
    ) -> None: ...

class Importer:
    def __init__(
        self,
        *,
        table: Table,
        context: Context,
        device: _Device,
        exchange: Exchange,
        retirer: Retirer,
        mappings: dict[int, MappedRegion],
    ) -> None: ...
    def import_(self, secret: bytes, timeout: _Timeout, /) -> Tree:
        """The exported tree; or `None`, with nothing taken, if Python must import it."""

def book_imports() -> None: ...
def any_unbooked() -> bool: ...

# arrays/

def measure(
    dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, /
) -> tuple[object, ...]: ...
def flatten(root: Tree, /) -> tuple[Skeleton, list[AnyArray]]: ...
def rebuild(skeleton: Skeleton, leaves: Sequence[object], /) -> Tree: ...
def copy_on_cpu(dst: int, src: int, nbytes: int, walk: Walk, /) -> None: ...
def make_capsule(
    versioned: bool, owner: object, ptr: int, device: _Device, layout: Layout, flags: int, /
) -> object: ...
def read_capsule(capsule: object, /) -> _Tensor:
    """Describe a capsule without consuming it: holding the capsule holds the memory."""

class Exchange:
    def __init__(
        self,
        api: object,
        plain: tuple[type, ...],
        has_dtype: Callable[[DType], bool],
        streams: dict[tuple[Context, int], lifetime.StreamRef],
        current_stream: Callable[[Context], StreamRef],
        in_inference_mode: Callable[[], bool],
        /,
    ) -> None: ...
    def make(self, owner: object, ptr: int, device: _Device, layout: Layout, /) -> AnyArray:
        """`None` if the framework cannot take that layout as it is."""
    def stream(self, device: _Device, /) -> int: ...
    def read(self, tensor: object, /) -> _Tensor: ...
    def scan(self, tensors: tuple[object, ...], fields: TensorFields | None, /) -> bytes | None:
        """Equal exactly when the tensors have the same addresses and layouts, if all are plain."""

def pack(
    pairs: Iterator[object],
    exchange: Exchange,
    stream: StreamRef,
    device: _Device,
    room: Room,
    retirer: Retirer,
    convert: Callable[[Layout], tuple[Layout, int]],
    spare: Callable[[AnyArray, lifetime.StreamRef], bool],
    /,
) -> tuple[list[str], list[Layout], list[int], list[object]]: ...
def encode_meta(meta: object, body_bytes: int, room: int = ..., /) -> bytes: ...
def decode_meta(encoded: bytes, /) -> Tree: ...

class Piece:
    layout: Layout
    is_settled: bool
    """No stream has anything left to write, and the bytes are its user's to write."""

class Route:
    maker: Framework | None
    stream: lifetime.StreamRef
    def __init__(
        self,
        maker: Framework | None,
        stream: StreamRef,
        reusable: bool = False,
        from_dlpack: Callable[[object], AnyArray] | None = None,
        current: Callable[[], int] | None = None,
        /,
    ) -> None: ...

class Lendable:
    storage: Storage
    ptr: int
    nbytes: int
    def __init__(
        self,
        *,
        storage: Storage,
        ptr: int,
        tensor_ptr: int,
        nbytes: int,
        device: _Device,
        on_host: bool,
        readonly: bool,
    ) -> None: ...

class Holding:
    memory: Lendable
    offset: int
    nbytes: int
    stream: lifetime.StreamRef
    others: tuple[lifetime.StreamRef, ...]
    tokens: int
    reserved: bool
    def __init__(
        self,
        memory: Lendable,
        offset: int,
        nbytes: int,
        stream: StreamRef,
        kept: object,
        in_order: bool = False,
        /,
    ) -> None: ...
    def token(self) -> object: ...
    def copy_to(self, ptr: int, /) -> None: ...
    def add_stream(self, stream: StreamRef, /) -> None: ...
    def rejoin(self) -> None: ...
    def settle(self) -> None: ...

def make_arrays(
    holding: Holding,
    route: Route,
    layouts: tuple[Layout, ...],
    offsets: tuple[int, ...],
    timeout: _Timeout,
    /,
) -> list[AnyArray]: ...
def binds(frame: FrameType, value: object, /) -> bool: ...
def drop_snapshot(frame: FrameType, /) -> None: ...
def fill_holdings(stream: StreamRef, pairs: list[tuple[Holding, int]], /) -> None: ...
def holdings_at(address: int, /) -> list[Holding]: ...
def reached_holdings() -> list[Holding]: ...

class MemoryFields(TypedDict):
    """This and the other `Fields` exist only for type checkers."""

    device: _Device
    on_host: bool

# channel/

class RingFields(TypedDict):
    memory: MemoryFields
    filled: Timeline
    kept: object
    control: int
    slots: int
    max_held: int

class SegmentFields(TypedDict):
    number: int
    count: int
    memory: Lendable
    stride: int
    slot_bytes: int
    headers: int
    kept: object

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
    exited: bool
    backlog: int
    keeps_place: bool
    is_heir: bool
    waited: float
    figures: tuple[int, int, float]
    """What it says of itself: how many it has got and dropped, and the age of the last."""
    active: int
    """As of the last survey, as are the next five: its messages unread, in hand or draining."""
    oldest: int
    vacant: bool
    next: int
    unread: int
    keeps: int
    def __init__(
        self, *, number: int, done: Timeline, row: int, bell: int, backlog: int, kept: object
    ) -> None: ...

class Sending:
    members: tuple[ReceiverRow, ...]
    published: int
    sent: int
    sent_bytes: int
    lost: int
    total: int
    busy: int
    own: int
    unheard: int
    needed: int
    transfer_from: int
    carries_transfers: bool
    slot_bytes: int
    largest: int
    latest_bytes: int
    keeps_unheard: bool
    unkept: int
    refit: bool
    unmapped: bool
    def __init__(self, ring: RingFields, require_receiver: bool | None, skips: bool, /) -> None: ...
    def use_slots_of(self, nbytes: int, /) -> None: ...
    def busy_bytes(self) -> int: ...
    def stop_waiting(self) -> None: ...
    def turn(
        self, timeout: _Timeout, patient: bool = True, on_the_cpu: bool = False, /
    ) -> Turn: ...
    def blockers(self, on_the_cpu: bool, /) -> list[_Blocker] | None: ...
    def abandoned(self) -> tuple[lifetime.StreamRef, int] | None: ...
    def settle(self, attempt: int, /) -> None: ...
    def acquire(
        self, nbytes: int, stream: StreamRef, timeout: _Timeout, patient: bool = True, /
    ) -> tuple[int, int]:
        """A slot, and its address."""
    def await_return(self, slot: int, seq: int, /) -> list[_Blocker] | None: ...
    def survey(self) -> int:
        """How many messages and transfers are owed to the next receiver."""
    def commit_transfer(self) -> None: ...
    def give_up_transfer(self) -> None: ...
    def add_segment(self, fields: SegmentFields, handle: str, /) -> int:
        """The new generation."""
    def close_segment(self, number: int, closing: bool, /) -> bool: ...
    def switch_to(self, stream: StreamRef, timeout: _Timeout, /) -> None: ...
    def publish(
        self, slot: int, stream: StreamRef, form: int, body: bytes, meta: bytes, /
    ) -> int: ...
    def send(
        self,
        skeleton: object,
        leaves: list[object],
        meta: object,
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
    ) -> AbstractContextManager[AnyArray]: ...
    def set_members(self, members: tuple[ReceiverRow, ...], /) -> bool: ...
    def ring_bells(self) -> None: ...
    def end(self, cleanly: bool, /) -> None: ...

class Message(Generic[Data]):
    data: Data
    meta: Tree
    @property
    def seq(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def time(self) -> float: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def release(self) -> None: ...
    def confirm(self, timeout: float | None = None) -> None: ...

class Receiving:
    next_seq: int
    dropped: int
    backlog: int
    stop_at: int
    untaken: int
    in_a_call: bool
    has_begun: bool
    closed: bool
    paused: bool
    def __init__(
        self,
        *,
        ring: RingFields,
        done: Timeline,
        row: int,
        row_ptr: int,
        epoch: int,
        first: int,
        dropped: int,
        backlog: int,
        most_draining: int,
        copy: bool | None,
        fleeting: bool,
    ) -> None: ...
    def route(self, framework: str | None, stream: object, /) -> Route: ...
    def recv(self, framework: str | None, timeout: _Timeout, stream: object, /) -> Message: ...
    def try_recv(
        self, route: Route, timeout: _Timeout, task: int, /
    ) -> Message | list[_Blocker]: ...
    def put_back(self, message: object, /) -> None: ...
    def peek(self) -> int | list[_Blocker]: ...
    def begin_transfer(self, route: Route, timeout: _Timeout, /) -> Turn: ...
    def take_part(
        self, route: Route, timeout: _Timeout, form: int, /
    ) -> tuple[int, Holding, bytes, bytes] | None:
        """Its number, holding, body and meta. It is held until the next call, or `tidy`."""
    def lends_part(self, nbytes: int, /) -> bool: ...
    def tidy(self) -> None: ...
    def drop_part(self) -> None: ...
    def segments(self) -> tuple[int, dict[int, bytes]]: ...
    def add_segment(self, fields: SegmentFields, /) -> None: ...
    def drop_segment(self, number: int, /) -> None: ...
    def retire_due(self, tripwire: object, /) -> None: ...
    def note_change(self) -> None: ...
    def check_connected(self) -> None: ...
    def stop_here(self) -> None: ...
    def say_goodbye(self) -> None: ...

# queue/

class Usual:
    body: bytes
    nbytes: int
    stream: lifetime.StreamRef
    holds_the_caller: bool
    def copy_to(self, ptr: int, deadline: object, /) -> None: ...
    def read_again(self) -> None: ...

class Loop:
    held: object
    def __init__(
        self, take: Callable[[], object] = ..., end: type[BaseException] = ..., /
    ) -> None: ...
    def advance(self) -> Tree: ...
    def end_held(self) -> None: ...

class Run:
    on_return: Callable[[], object] | None
    outermost: Run
    in_generator: bool
    running: bool
    def endings(self) -> list[tuple[CodeType, int]]: ...

class Tag: ...

class Traced:
    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...

def traced(name: str, /) -> Traced: ...
def run_at(depth: int, /) -> Run | None: ...

class ItemMemory:
    def __init__(self, memory: MemoryFields, /) -> None: ...
    def read_usual(
        self, skeleton: object, leaves: list[object], retirer: Retirer, /
    ) -> Usual | None: ...
    def route(self, framework: str | None, stream: object, /) -> Route: ...

class _Counts:
    phase: int
    depth: int
    held: int
    in_use: int
    """The items that count towards `max_items`."""
    records: int
    """How many items' records have ever been used."""
    put: int
    nbytes: int
    done: int
    failed: int
    cancelled: int
    lost: int
    unfinished: int
    redelivered: int
    unheard: int
    item_units: int
    reply_units: int

class _Record:
    item: int
    is_reply: int
    state: int
    holder: int
    settled: int
    asker: int
    keeper: int
    counted: int
    units: int
    age: int
    """How many items have been put since this one was, itself included."""

class _Group:
    state: int
    holder: int
    asker: int
    settled: int
    was_taken: int
    is_reply: int
    records: int
    units: int

class _QueueCells:
    arrivals: int
    room: int
    invited: int
    accepted: int
    declined: int
    reported: int
    handed_over: int
    answers: int

def queue_cells(control: int, member: int = 0, /) -> _QueueCells: ...
def member_row(control: int, member: int, /) -> tuple[dict[str, int], float, bytes]:
    """Its numbers by name, and its program."""

def member_numbers(control: int, /) -> tuple[int, ...]: ...
def enter_member(control: int, member: int, id_: int, pid: int, program: bytes, /) -> None: ...
def queue_bytes(max_items: int, /) -> tuple[int, int]: ...

ItemHeader: TypeAlias = tuple[tuple[tuple[Layout, ...], tuple[int, ...], object], object]

class Entry:
    record: int
    start: int
    nbytes: int
    attempt: int
    is_request: bool
    holds: bool
    asks: bool
    is_due: bool
    dropped: bool
    delivered: bool
    seen: bool
    excused: bool
    keeps: bool
    arena: int
    lendable: bool
    stuck: bool
    patience: float
    why: bytes | None
    users: object
    def place(self, even_if_unwanted: bool, /) -> bool | list[_Blocker] | None: ...
    def lend(self, memory: Lendable, /) -> Holding: ...
    def publish(self, body: bytes, meta: bytes, busy: bool, asks: bool, /) -> None: ...
    def collect(self, stream: StreamRef | None, /) -> bool | list[_Blocker]: ...
    def header(self) -> ItemHeader: ...
    def release(self, why: bytes | None, /) -> None: ...
    def cancel(self) -> None: ...
    def excuse(self) -> None: ...
    def put_back(self) -> None: ...

class Board:
    closed: bool
    superseded: bool
    overflows: int
    live: int
    def __init__(
        self,
        *,
        kept: object,
        retirer: Retirer,
        control: int,
        marks: int,
        marks_ptr: int,
        max_items: int,
        item_units: int,
        reply_units: int,
        retries: int,
        member: int,
        lasting: bool,
    ) -> None: ...
    def entry(self, nbytes: int, stream: StreamRef, request: Entry | None, /) -> Entry: ...
    @overload
    def take(self, stream: None, /) -> bool | list[_Blocker]: ...
    @overload
    def take(self, stream: StreamRef, /) -> Entry | list[_Blocker]: ...
    def entries(self) -> list[Entry]: ...
    def check_owner(self) -> None: ...
    def counts(self) -> _Counts: ...
    def records(self, item: int = 0, member: int = 0, /) -> list[_Record]: ...
    def groups(self) -> list[_Group]: ...
    def untaken(self, newest: int, producer: int, /) -> int: ...
    def recent(self, seen: int, last: int, /) -> tuple[int, ...] | None: ...
    def dismiss(self, item: int, member: int, pid: int, /) -> tuple[int, int]: ...
    def set_phase(self, phase: int, /) -> None: ...
    def wake_all(self, member: int = 0, /) -> None: ...
    def note_leaving(self) -> None: ...
    def seal(self) -> None: ...
    def resign(self, pid: int, /) -> int: ...
