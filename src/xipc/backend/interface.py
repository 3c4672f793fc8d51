"""What a vendor implements.

The core validates every argument, owns every lifetime and caches every mapping, so a backend is
only driver calls. These rules hold for every method:

- It may be called from any thread, and leaves that thread's context or device as it was.
- It releases the GIL while it blocks, and raises only `XipcError`s.
- If it fails, it first undoes what it did.
- A stream is an int. 0 is the default stream, and every other handle is at least 4096. With
  `Driver.has_contexts`, it may also be `IN_CONTEXT` plus a context's handle.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from xipc._native import ext
from xipc.backend.conventions import Conventions, usual_for
from xipc.backend.errors import BackendUnavailableError

IN_CONTEXT = ext.IN_CONTEXT
"""Added to a context's handle, it names that context's default stream in any thread."""


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A kind of allocation, and what this machine can really do with it."""

    name: str
    exportable: bool
    reason: str | None = None
    """Why it cannot be exported, or else why it is limited."""
    growable: bool = False
    enforces_readonly: bool = False
    outlives_exporter: bool = False
    """Imports stay valid after their exporter has freed the memory or died."""
    max_nbytes: int | None = None
    stream_waits: bool = False
    """Streams can wait on a word of it, and the host can write that word.

    If `signal` lacks this, the core relays each signal to a word of a kind that has it. If no kind
    has it, the calling thread waits wherever a stream would.
    """


PINNED = Kind(name="pinned", exportable=True, outlives_exporter=True)
SIGNAL = Kind(name="signal", exportable=True, outlives_exporter=True, stream_waits=True)
"""The core builds these two kinds on `Driver.register_host`. A backend only lists them."""
VIRTUAL = Kind(
    name="virtual", exportable=True, growable=True, enforces_readonly=True, outlives_exporter=True
)
"""What `VirtualMemory` gives."""


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    index: int
    uuid: str
    """The same in every process, whichever devices that process can see."""
    name: str


class Descriptor(NamedTuple):
    """What another process needs in order to map an allocation."""

    data: bytes = b""
    """The driver's own handle, as a program without xipc would pass it."""
    fds: Sequence[int] = ()
    extra: bytes = b""
    """The backend's own additions. Empty when such a program made the handle."""


class Allocation(NamedTuple):
    """Memory that someone else allocated, as the driver sees it."""

    kind: str
    base: int
    nbytes: int
    device: int
    identity: Hashable
    """Never the same for two allocations, even at one address."""
    reason: str | None = None
    """Why it cannot be exported, if it cannot."""


class Strided(NamedTuple):
    """One side of a copy walks an array in row-major order, from its element number `first`."""

    on_source: bool
    itemsize: int
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, from that side's pointer."""


Piece: TypeAlias = tuple[int, int, int, Strided | None]
"""`dst`, `src`, `nbytes`, and any strides. It is public, but xipc passes only `Move`s."""


class Walk(NamedTuple):
    """Both sides of a copy walk arrays of one shape in row-major order, from element `first`."""

    itemsize: int
    """The destination's."""
    casts: int
    """0, or the two or three formats that each element passes through, two bits each from the
    lowest: 1 for float32, 2 for bfloat16 and 3 for float16. Elements are then aligned."""
    first: int
    shape: tuple[int, ...]
    dst_strides: tuple[int, ...]
    src_strides: tuple[int, ...]
    """In bytes, from where element 0 would be. Addresses wrap at 2**64."""

    @property
    def src_itemsize(self) -> int:
        return self.itemsize if not self.casts else 4 if self.casts & 3 == ext.FLOAT32 else 2


Move: TypeAlias = tuple[int, int, int, Walk | None]
"""`dst`, `src`, the bytes to write, and a walk unless it is a plain copy."""

Batch: TypeAlias = Callable[[int, int, int], None]
"""`batch(dst_shift, src_shift, stream)` enqueues its copies, with those added to the addresses."""


class NativeCall(NamedTuple):
    """A C function that returns 0 on success, and up to eleven arguments for it.

    An argument is a constant, or the name of an operand. `"out"` is the address of 8 zeroed bytes.
    """

    address: int
    arguments: tuple[int | str, ...]


@dataclass(frozen=True, kw_only=True)
class EntryPoints:
    """Driver functions for the core to call directly, once for each item and without the GIL.

    Each is optional. Where one is missing or fails, the core calls the `Driver`'s own method.
    """

    get_current: NativeCall | None = None
    """Gives the thread's context or device in `out`. Unless that is `current`, the core sets it
    for the length of each call, with `set_current` and its operand `value`."""
    set_current: NativeCall | None = None
    current: int = 0
    clear_error: NativeCall | None = None
    """Called after any other has returned something else than 0."""
    capturing: NativeCall | None = None
    """`stream`, `out`: not 0 while it is being captured."""
    query: NativeCall | None = None
    """`stream`: returns 0 if it is idle, else `not_ready`. Give it only if it is quick and enqueues
    nothing, and if an idle stream's writes are visible to other processes. For the default stream
    it must cover every stream that is ordered with that one."""
    not_ready: int = 0
    independent: NativeCall | None = None
    """`stream`, `out`: not 0 unless it is ordered with the default stream. Without it, the default
    stream is left unmarked for as long as any framework's stream waits for a signal."""
    context_of: NativeCall | None = None
    """`stream`, `out`: its context. Needed only with `Driver.has_contexts`."""
    swap_capture_mode: NativeCall | None = None
    """Exchanges the thread's capture mode with `out`. A `query` is made in the mode `relaxed`."""
    relaxed: int = 0
    write: NativeCall | None = None
    """`stream`, `ptr`, `value`, as `Driver.write_value`. Never used in a capture; nor is `wait`."""
    wait: NativeCall | None = None
    copy: NativeCall | None = None
    """`dst`, `src`, `nbytes`, `stream`."""
    record: NativeCall | None = None
    """`event`, `stream`, where `event` is a `DriverEvent.handle`."""
    query_event: NativeCall | None = None
    """`event`: returns 0 if it is done, else `not_ready`."""
    identity: NativeCall | None = None
    """`ptr`, `out`: a number that no other allocation of this process has had."""


class Memory(ABC):
    """One allocation, or one mapping of another process's allocation."""

    ptr: int
    nbytes: int
    """How much is really mapped at `ptr`. For an import this comes from the driver."""
    host_ptr: int | None = None
    """Where the CPU reaches it. Arrays on such memory are CPU arrays."""
    stream_ordered: bool = False
    """As with `cudaMallocAsync`: other streams must wait for the one that allocated it."""
    free_stalls: bool = True
    """`free` waits for other streams, so the core puts it off while a stream wait is pending."""

    def export(self) -> Descriptor:
        """Describe it for `Driver.import_memory`. The fds stay this object's, until `free`."""
        raise NotImplementedError

    def withdraw(self) -> None:
        """The export failed, and nobody has its descriptor. Close any fds that can be made anew."""

    def grow(self, nbytes: int) -> None:
        """Map at least `nbytes`. If `ptr` moves, the old range stays valid until `free`."""
        raise NotImplementedError

    @abstractmethod
    def free(self) -> None:
        """Called once, in the background, when no stream uses the memory any more."""


class DriverEvent(ABC):
    """A point in a stream. It counts as done until it is recorded."""

    handle: int = 0
    """The driver's own, for `EntryPoints.record` and `query_event`."""
    word: tuple[int, int] | None = None
    """For a driver whose queries ruin captures, and whose writes are never captured: the host's and
    the streams' address of a 64-bit word that is this event's alone. The background then follows a
    stream by having it raise that word, and neither records nor queries the event."""

    @abstractmethod
    def record(self, stream: int) -> None: ...

    @abstractmethod
    def done(self) -> bool:
        """Never blocks."""

    @abstractmethod
    def wait_on(self, stream: int) -> None:
        """Make `stream` wait for the latest record."""

    def export(self) -> bytes:
        """The driver's own handle. Needed only with `Driver.ipc_events`."""
        raise NotImplementedError

    def close(self) -> None: ...


class Driver(ABC):
    """One device. Making one creates no GPU context; its first use may."""

    info: DeviceInfo
    dlpack_type: int
    """DLPack's device type: 1 for the CPU, 2 for CUDA, 10 for ROCm."""
    ipc_events: bool = False
    """The driver's own events can be shared."""
    inline_default_stream: bool = False
    """The default stream is the calling thread: its work is done when the call returns."""
    has_contexts: bool = False
    """Users may make more contexts on the device, each with a default stream of its own."""
    destroy_stalls: bool = False
    """`destroy_stream` waits for other streams, so the core puts it off as it does such frees."""
    shares_faults: bool = False
    """A process that is killed or faults may harm the device's others, as under NVIDIA's MPS."""
    batch_moves: bool = False
    """The driver has `batch_move`, once `load_batch_copy` has succeeded."""
    why_no_batch_copy: str | None = None
    """For `xipc doctor`, once `load_batch_copy` has failed."""

    @property
    @abstractmethod
    def kinds(self) -> Mapping[str, Kind]:
        """Includes `PINNED` and `SIGNAL`. The first one is what `kind="auto"` gives."""

    def conventions(self) -> Conventions:
        """How frameworks name this device. The default suits the CPU, CUDA and ROCm."""
        return usual_for(self.dlpack_type)

    def versions(self) -> Mapping[str, str]:
        """What a bug report should say of the driver and its libraries."""
        return {}

    def framework_conflict(self) -> str | None:
        """Why frameworks' arrays and streams cannot be used with this driver, and what to do.

        It is asked when the process first uses each framework, which by then has loaded its own.
        """
        return None

    def entry_points(self) -> EntryPoints | None:
        """Asked for at the first use of a stream. Without them all works, but more slowly."""
        return None

    @abstractmethod
    def allocate(self, kind: str, nbytes: int, max_nbytes: int, stream: int) -> Memory:
        """Allocate at least `nbytes`, aligned to 256. A growable kind reserves `max_nbytes`."""

    @abstractmethod
    def import_memory(
        self, kind: str, descriptor: Descriptor, owner: DeviceInfo, readonly: bool
    ) -> Memory:
        """Map, for this device, what another process exported from `owner`.

        The descriptor is unchecked input: refuse a bad one with `InvalidHandleError`. Its fds
        stay the caller's.
        """

    def enable_peer(self, kind: str, owner: DeviceInfo) -> None:
        """Let this device reach this process's own allocations on `owner`."""
        raise BackendUnavailableError(f"{self.info.name} cannot reach memory on {owner.name}")

    def locate(self, ptr: int, nbytes: int) -> Allocation | None:
        """The allocation under these bytes, on any device; `None` for ordinary host memory."""
        return None

    def adopt(self, allocation: Allocation) -> Memory:
        """Wrap a located allocation for export. Freeing the wrapper leaves the allocation."""
        raise NotImplementedError

    def register_host(self, address: int, nbytes: int) -> int:
        """Make shared pages reachable from streams, and return the address that streams use."""
        return address

    def unregister_host(self, address: int) -> None: ...

    def free_bytes(self) -> int | None:
        """How much of the device's memory no process has taken, if the driver can tell."""
        return None

    def trim(self) -> None:
        """Give back what is cached. Called in the background, a while after a free."""

    @abstractmethod
    def create_stream(self) -> int:
        """A stream that is not ordered with the default stream."""

    @abstractmethod
    def destroy_stream(self, stream: int) -> None:
        """Called in the background, once the stream is idle."""

    @abstractmethod
    def stream_done(self, stream: int) -> bool:
        """Never blocks. Return False if a query would disturb a stream that xipc did not create."""

    def has_stopped(self, stream: int, again: bool) -> bool:
        """Whether a stream on which calls keep failing is certain to run no more work.

        Until then, its memory is kept. Called in the background, and never blocks. `again` is False
        at the first call about a piece of work: a handle may have had another stream before.
        """
        return self.fault() is not None

    def fault(self) -> str | None:
        """The error after which the device runs no more work for this process, such as a kernel's.

        If a driver overrides it, the background asks twice a second, while peers may wait for it.
        """
        return None

    def other_context(self) -> int:
        """The calling thread's context, if it is another on this device; else 0. It makes none."""
        return 0

    def stream_capturing(self, stream: int) -> bool:
        """Whether touching the stream would touch a graph capture."""
        return False

    def enter_background(self) -> None:
        """Keep the calling thread from disturbing other threads' graph captures from now on."""

    @abstractmethod
    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        """Enqueue a copy. Either side may be ordinary host memory."""

    def copy_across(
        self, dst: int, to: DeviceInfo, src: int, of: DeviceInfo, nbytes: int, stream: int
    ) -> None:
        """Like `copy`, for device memory of which a side is another device's."""
        self.copy(dst, src, nbytes, stream)

    def compile_batch_copy(self) -> None:
        """Do the slow part of `load_batch_copy`, which holds up new stream waits while it runs."""

    def load_batch_copy(self) -> bool:
        """Get `batch_move` ready, and say whether it is. Called with no stream waiting."""
        return False

    def batch_move(self, moves: Sequence[Move]) -> Batch:
        """Prepare copies within this device, none of them empty, to be enqueued as one, often."""
        raise NotImplementedError

    def launch_few_copies(self) -> NativeCall | None:
        """An entry point that launches `few_copies` of packing.cu, once `load_batch_copy` is done.

        Its operands are `stream`; `value`, the number of tiles; and `ptr`, the address of a pointer
        to the table, of 65 words.
        """
        return None

    @abstractmethod
    def write_value(self, stream: int, ptr: int, value: int) -> None:
        """Enqueue a 64-bit store that makes the stream's earlier writes visible first."""

    def wait_value(self, stream: int, ptr: int, value: int) -> None:
        """Enqueue a wait until the 64-bit word is at least `value`. 2**62 satisfies any wait.

        Needed only if a kind has `stream_waits`.
        """
        raise NotImplementedError

    def spin(self, stream: int, ptr: int, value: int) -> None:
        """Where streams cannot wait: keep one busy, by any means, until the word reaches `value`.

        Only the contract calls it, to stand for a slow kernel. It skips those tests without it.
        """
        raise NotImplementedError

    @abstractmethod
    def create_event(self, shared: bool) -> DriverEvent:
        """`shared` is true only with `ipc_events`."""

    def import_event(self, data: bytes) -> DriverEvent:
        """Open what `DriverEvent.export` gave another process."""
        raise NotImplementedError


class Backend(ABC):
    """A vendor. Its name is that of its entry point."""

    gpu: ClassVar[bool] = True
    """Whether `backend="auto"` should consider it."""

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """The visible devices, by index. Raises `BackendUnavailableError` with the reason."""

    @abstractmethod
    def open(self, device: DeviceInfo) -> Driver:
        """Called at most once per device and process."""
