"""The `Device`: the one object through which users reach everything else."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, overload

from xipc._native import ext
from xipc.backend import Kind, plugins
from xipc.backend.errors import ClosedError, PeerLostError
from xipc.channel.opening import OpenChannel
from xipc.channel.receiver import Receiver
from xipc.channel.receiver_ring import ReceiverRing
from xipc.channel.sender import Sender, make_ring
from xipc.memory import casts, copying, locate, modules
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.layout import parse_layout
from xipc.memory.locate import Inspection
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.queue.joining import join
from xipc.queue.owner import Owner
from xipc.queue.queue import Queue
from xipc.runtime import fork
from xipc.runtime.arguments import integer, seconds
from xipc.runtime.block import addresses
from xipc.runtime.context import BackendStatus, Context, choose_backend, context_of, status
from xipc.runtime.deadline import Deadline
from xipc.runtime.exiting import is_failure
from xipc.runtime.hints import FrameworkName, Policy
from xipc.runtime.weak import note_weakly, still_alive
from xipc.sharing import caches, native
from xipc.sharing.exporting import server
from xipc.sharing.exporting.manifest import offer_of
from xipc.sharing.importing import warm
from xipc.sharing.importing.rebuild import Import
from xipc.sharing.native import NativeHandle
from xipc.sharing.protocol import names, tree
from xipc.sharing.protocol.handle import Handle
from xipc.sharing.protocol.socket_dir import default_folder
from xipc.sync.counter import Counter, NativeEvent, Shareable
from xipc.sync.event import Event
from xipc.sync.signal import Signal
from xipc.sync.stream import Stream, any_stream, stream_of
from xipc.sync.timeline import VALUE_LIMIT, Timeline
from xipc.weights.follower import Follower
from xipc.weights.pages import MAX_SNAPSHOTS
from xipc.weights.publisher import Publisher
from xipc.weights.subscriber import Subscriber
from xipc.weights.versions import Versions

if TYPE_CHECKING:
    import torch

_Closable = TypeVar(
    "_Closable", bound=Buffer | Shareable | Stream | Receiver | Publisher | Subscriber | Queue
)
_Module = TypeVar("_Module")
_Own = TypeVar("_Own", bound=Array | Buffer | Event | Signal)
_OnLost: TypeAlias = Callable[[PeerLostError], object]


def open(backend: str = "auto", device: int = 0) -> "Device":
    """Open a device. `"auto"` is `XIPC_BACKEND`, else a usable GPU backend, else `"host"`."""
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a str, not {type(backend).__name__}")
    index = integer("device", device)
    return Device(context_of(choose_backend() if backend == "auto" else backend, index))


def backends() -> list[BackendStatus]:
    """Every installed backend, and why any is unavailable. This loads their drivers."""
    return [status(name) for name in plugins.installed()]


class Device:
    """Get one from `xipc.open`. Any thread may use it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._folder = default_folder()
        self._closed = False
        self._shortcut: server.Shortcut | None = None
        self._importers = warm.importers_of(context)
        self._made: set[weakref.ref[Any]] = set()
        self._channels: set[OpenChannel] = set()
        self._publishers: set[Versions] = set()
        self._queues: set[Owner] = set()
        self._shared_counters: set[weakref.ref[Counter]] = set()

    def __repr__(self) -> str:
        return f"<xipc.Device {self._context} ({self.name}){', closed' if self._closed else ''}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if is_failure(error):  # peers must not take this for a job that is done
            for made in still_alive(self._made):
                if isinstance(made, Queue):
                    made._end(error)
            self._end_senders(cleanly=False)
            for made in still_alive(self._made):
                if isinstance(made, Shareable):
                    made._note_exit(error)
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Device cannot be pickled; call xipc.open() in each process")

    @property
    def backend(self) -> str:
        return self._context.backend

    @property
    def index(self) -> int:
        return self._context.info.index

    @property
    def name(self) -> str:
        return self._context.info.name

    @property
    def uuid(self) -> str:
        return self._context.info.uuid

    @property
    def kinds(self) -> Mapping[str, Kind]:
        """The kinds of memory that it allocates. The first is what `kind="auto"` gives."""
        return MappingProxyType(self._checked().driver.kinds)

    def close(self) -> None:
        """Revoke its exports, and close the channels, buffers, signals and all else that it made.

        Arrays, slices and tensors stay valid, and so does memory that others have imported.
        The signals and events that it exported fail, once their pending writes have landed.
        """
        if self._closed or self._context.reaper.born != fork.generation:
            return
        self._closed = True
        self._close_all()

    def alloc(
        self, nbytes: int, kind: str = "auto", stream: object = None, max_nbytes: int | None = None
    ) -> Buffer:
        """Uninitialised memory. `max_nbytes` is how far `Buffer.grow` will keep the pointer."""
        nbytes = integer("nbytes", nbytes)
        return self._own(Buffer(self._allocate(nbytes, kind, stream, max_nbytes), 0, nbytes))

    def empty(self, shape: Any, dtype: Any, kind: str = "auto", stream: object = None) -> Array:
        """An uninitialised, contiguous array in an allocation of its own."""
        layout = parse_layout(shape, dtype)
        nbytes = integer("the array's size in bytes", layout.nbytes)
        return Array(self._allocate(nbytes, kind, stream, None), 0, layout)

    def inspect(self, array_or_pointer: Any) -> Inspection:
        """What memory lies under an array or an address, and whether it can be exported."""
        return locate.inspect(self._checked(), array_or_pointer)

    def stream(self) -> Stream:
        """A new stream, which is not ordered with the default stream."""
        return self._own(Stream(self._checked()))

    def copy(self, dst: Any, src: Any, stream: object = None) -> None:
        """Enqueue a copy between two buffers or arrays, or between two lists of them."""
        copying.copy(self._checked(), dst, src, stream)

    def signal(self, initial: int = 0, kind: str = "signal") -> Signal:
        """A new signal. Another `kind` is a vendor's own word, which may not be exportable."""
        context, initial = self._checked(), integer("initial", initial, VALUE_LIMIT)
        timeline = Timeline.new(context, context.kind(kind))
        timeline.cell.raise_to(initial)
        return self._own(Signal(self._counter_on(timeline)))

    def event(self) -> Event:
        """A new event, which counts as done until it is recorded."""
        context = self._checked()
        counter = self._counter_on(Timeline.new(context))
        if context.driver.ipc_events:
            counter.native = NativeEvent(context, context.driver.create_event(shared=True))
            counter.native_handle = counter.native.data
        return self._own(Event(counter))

    @overload
    def export(
        self,
        obj: _Own,
        name: str | None = None,
        readonly: bool = False,
        once: bool = False,
        ttl: float | None = None,
        copy: bool | None = False,
        stream: object = None,
    ) -> Handle[_Own]: ...
    @overload
    def export(
        self,
        obj: object,
        name: str | None = None,
        readonly: bool = False,
        once: bool = False,
        ttl: float | None = None,
        copy: bool | None = False,
        stream: object = None,
    ) -> Handle[Any]: ...
    def export(
        self,
        obj: Any,
        name: str | None = None,
        readonly: bool = False,
        once: bool = False,
        ttl: float | None = None,
        copy: bool | None = False,
        stream: object = None,
    ) -> Handle:
        """Offer a buffer, array, signal or event, or a tree of them, to other processes.

        The export keeps `obj`'s memory alive until it is revoked and every import has ended.
        Importers see the work that is on `stream` now. `once` revokes after the first import that
        succeeds, and `ttl` after that many seconds. `copy=None` copies what cannot be shared,
        and `copy=True` everything.
        """
        context = self._checked()
        if name is not None:
            names.check_name(name)
        if ttl is not None:
            seconds("ttl", ttl)
        if not (type(readonly) is type(once) is bool and (copy is None or type(copy) is bool)):
            raise TypeError("readonly and once must be True or False, and copy that or None")
        flat, handle = tree.flatten(obj), None
        usual = name is None and ttl is None and stream is None and not (readonly or copy)
        if usual and self._shortcut:
            handle = self._shortcut(*flat, once)
        if handle is None:
            ours = server.server_in(self._folder)
            offer = offer_of(context, flat, readonly, copy, stream)
            handle = ours.export(self, offer, name, once, ttl)
            self._shortcut = ours.shortcut(context, self)
            for counter in offer.counters.values():
                note_weakly(self._shared_counters, counter)
        self._check_not_overtaken()
        return handle

    @overload
    def import_(
        self,
        handle: Handle[_Own],
        framework: None = None,
        device: int | None = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
    ) -> _Own: ...
    @overload
    def import_(
        self,
        handle: Handle[Array],
        framework: Literal["torch"],
        device: int | None = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
    ) -> "torch.Tensor": ...
    @overload
    def import_(
        self,
        handle: str | bytes,
        framework: FrameworkName | None = None,
        device: int | None = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
    ) -> Any: ...
    def import_(
        self,
        handle: str | bytes,
        framework: FrameworkName | None = None,
        device: int | None = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
    ) -> Any:
        """The exported object, given its handle, the handle's text, or its name.

        A name is waited for, up to `timeout`. The result is ready in `stream`'s order. `device`
        maps it for a peer GPU. If its owner dies, `on_lost(error)` runs on a background thread.
        """
        context = self._checked()
        usual = framework == "torch" and device is None and stream is None and on_lost is None
        if usual and (result := ext.import_mapped(self._importers, handle, timeout)) is not None:
            return result
        if isinstance(handle, bytes):
            handle = handle.decode(errors="replace")
        if not isinstance(handle, str):
            raise TypeError(f"expected a handle or a name, not {type(handle).__name__}")
        if on_lost is not None and not callable(on_lost):
            raise TypeError(f"on_lost must be callable, not {type(on_lost).__name__}")
        index = None if device is None else integer("device", device)
        call = Import(context, self._folder, framework, index, stream, Deadline(timeout))
        result = call.run(handle, self._checked, on_lost)
        for closable in call.closables:
            self._own(closable)
        return result

    def attach(
        self,
        module: _Module,
        weights: str | bytes | Mapping[str, Any],
        *,
        strict: bool = True,
        device: int | None = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
    ) -> _Module:
        """Give a PyTorch module that was built on the meta device its weights, with no copy.

        `weights` is a name from `xipc serve`, the handle of any `state_dict`, or its import. Unless
        `strict`, a tensor that they lack keeps its value, if it has one. The module is returned in
        eval mode, with those weights frozen. If this raises, the module is unchanged.
        """
        modules.check_module(module)
        if not isinstance(weights, Mapping):
            weights = self.import_(weights, "torch", device, None, timeout, on_lost)
        modules.assign(module, weights, strict)
        return module

    def sender(
        self,
        name: str,
        slot_bytes: int,
        slots: int | None = None,
        policy: Policy = "block",
        max_receivers: int | None = None,
        max_held: int | None = None,
        *,
        require_receiver: bool = False,
    ) -> Sender:
        """Open a channel: a ring of slots that receivers map once.

        `"block"` waits for the slowest receiver and loses nothing. `"latest"` never waits, and a
        receiver, which may hold `max_held` messages at a time, skips to the newest. With
        `require_receiver`, sending to nobody raises `PeerLostError`.
        """
        context, table = self._checked(), server.server_in(self._folder)
        names.check_name(name)
        if type(require_receiver) is not bool:
            raise TypeError("require_receiver must be True or False")
        end = make_ring(context, slot_bytes, slots, policy, max_receivers, max_held)
        end.name, end.requires_receiver = name, require_receiver
        channel = OpenChannel(end, self._channels)
        replaced = channel.note_replacement
        handle = table.export(
            self,
            end.offer(),
            name,
            admit=end.admit,
            on_replaced=replaced,
            what="channel",
            stats=end.stats,
        )
        channel.revoke = partial(server.revoke, self._folder, handle)
        end.lender.export = partial(table.export, self, name=None)
        end.lender.revoke = partial(server.revoke, self._folder)
        sender = Sender(end, policy, channel)
        self._check_not_overtaken()
        return sender

    def receiver(self, name: str, timeout: float | None = 30.0) -> Receiver:
        """Join the channel of that name, waiting up to `timeout` for it to appear."""
        context = self._checked()
        names.check_name(name)
        call = Import(context, self._folder, None, None, None, Deadline(timeout), "channel")
        welcome = call.run(name, self._checked)
        return self._own(Receiver(ReceiverRing(welcome, call.bell)))

    def publisher(self, name: str | None, snapshots: int = 3, dtype: Any = None) -> Publisher:
        """Offer weights by version, to subscribers that take the newest when it suits them.

        It keeps at most `snapshots` copies. `dtype` casts the arrays that are float32, bfloat16 or
        float16. With no `name` it offers nothing, and only takes part in gathering DTensors.
        """
        context, cast = self._checked(), casts.parse(dtype)
        snapshots = integer("snapshots", snapshots, MAX_SNAPSHOTS + 1, least=1)
        if name is None:
            return self._own(Publisher(context, None, cast))
        names.check_name(name)
        versions = Versions(context, snapshots, self._folder, self)
        publisher = Publisher(context, versions, cast)
        versions.open(name, self._publishers)
        self._check_not_overtaken()
        return publisher

    def subscriber(self, name: str, timeout: float | None = 30.0) -> Subscriber:
        """Follow the publisher of that name, waiting up to `timeout` for it to appear."""
        context = self._checked()
        names.check_name(name)
        follower = Follower(context, self._folder, name, Deadline(timeout), self._checked)
        return self._own(Subscriber(follower))

    def queue(
        self,
        name: str,
        create: bool = False,
        nbytes: int | None = None,
        max_items: int | None = None,
        retries: int = 2,
        timeout: float | None = 30.0,
        *,
        reply_nbytes: int | None = None,
    ) -> Queue:
        """Create a queue and own its memory, or join one, waiting up to `timeout` for it to appear.

        It holds `nbytes` (256 MiB) in up to `max_items` (1,024) items. An item whose consumer dies
        goes to another, `retries` times. The first request adds `reply_nbytes` (as `nbytes`).
        """
        context, deadline = self._checked(), Deadline(timeout)
        names.check_name(name)
        if type(create) is not bool:
            raise TypeError("create must be True or False")
        retries = integer("retries", retries, 1 << 16)
        if not create:
            if not (nbytes is max_items is reply_nbytes is None and retries == 2):
                raise ValueError("a queue's sizes and retries are for its owner; pass create=True")
            return self._own(Queue(join(context, self._folder, name, deadline, self._checked)))
        owner = Owner(context, nbytes, reply_nbytes, max_items, retries)
        owner.open(self._folder, name, self._queues)
        return self._own(Queue(owner.board, owner))

    def export_native(self, obj: Any) -> NativeHandle:
        """The driver's own handle for a buffer, array or event, for a program without xipc.

        It carries no lease and no stream order. Hold it for as long as that program uses it.
        """
        return native.export_native(self._checked(), obj)

    def import_native(self, handle: NativeHandle) -> Buffer | Event:
        """A Buffer or Event from another program's driver handle. Its `fds` stay the caller's."""
        return self._own(native.import_native(self._checked(), handle))

    def record_stream(self, obj: Any, stream: object) -> None:
        """Say that `obj` is used on `stream` too, which is ordered after it and keeps it alive."""
        context = self._checked()
        ref, reader = any_stream(context, stream), Reader(context)
        for leaf in tree.flatten(obj)[1]:
            if isinstance(leaf, Shareable):
                leaf._checked().lifetime.track(ref)
                continue
            view = reader.read(leaf)
            locate.find_storage(view, addresses())
            for storage in view.storages():
                storage.hand_to(ref)
            if view.storage is None and view.layout.nbytes:
                raise ValueError(f"xipc neither allocated nor imported this {type(leaf).__name__}")

    def revoke(self, handle: str) -> None:
        """Allow no new imports of a handle or name. Those already made stay valid."""
        self._checked()
        server.revoke(self._folder, handle)

    def wait_released(self, handle: str, timeout: float | None = None) -> None:
        """Wait until no importer holds the export and their GPU work on it is done.

        For a `once` export, that includes waiting for its one import.
        """
        self._checked()
        server.wait_released(self._folder, handle, Deadline(timeout))

    def empty_cache(self, timeout: float | None = 30.0) -> None:
        """Give back unused memory now, and not within the next second or two.

        This process and its importers unmap what they had kept in case of another import, and
        what has been dropped here is freed. Memory that an export or import still holds stays.
        """
        caches.empty(self._checked(), Deadline(timeout))

    def _checked(self) -> Context:
        if self._closed:
            raise ClosedError("this Device is closed")
        fork.check(self._context.reaper.born)
        return self._context

    def _own(self, made: _Closable) -> _Closable:
        note_weakly(self._made, made)
        self._check_not_overtaken()
        return made

    def _check_not_overtaken(self) -> None:
        """Another thread's `close` may have missed what this call has made since it began."""
        if self._closed:
            self._close_all()
            self._checked()

    def _close_all(self) -> None:
        self._shortcut = None
        for made in still_alive(self._made):
            if isinstance(made, Queue):  # before its owner, which takes nothing more once closed
                made.close()
        self._end_senders(cleanly=True)
        for counter in still_alive(self._shared_counters):
            self._context.reaper.start(counter.abandon())
        server.server_in(self._folder).retire(self)
        for made in still_alive(self._made):
            made.close()

    def _end_senders(self, cleanly: bool) -> None:
        for channel in list(self._channels):
            channel.end(cleanly)
        for versions in list(self._publishers):
            versions.end(cleanly)
        for owner in list(self._queues):
            owner.close(cleanly)

    def _counter_on(self, timeline: Timeline) -> Counter:
        counter = Counter(timeline)
        counter.makers_exports = self._shared_counters
        return counter

    def _allocate(self, nbytes: int, name: str, stream: object, max_nbytes: int | None) -> Storage:
        context = self._checked()
        kind = context.kind(name)
        if kind.max_nbytes is not None and nbytes > kind.max_nbytes:
            raise ValueError(
                f"cannot allocate {nbytes} bytes of {kind.name!r} memory: {kind.reason}"
            )
        if max_nbytes is not None:
            if not kind.growable:
                raise ValueError(f"{kind.name!r} memory cannot grow, so it takes no max_nbytes")
            max_nbytes = integer("max_nbytes", max_nbytes, least=nbytes)
        storage = Storage.allocate(stream_of(context, stream), kind, nbytes, max_nbytes or 0)
        assert storage.block is not None
        storage.block.spare_forked_children()
        return storage
