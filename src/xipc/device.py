"""The `Device`: the one object through which users reach everything else."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, overload

from xipc.backend import Kind, plugins
from xipc.backend.errors import ClosedError, PeerLostError
from xipc.channel.options import receiver_terms, sender_options
from xipc.channel.owner import Channel
from xipc.channel.receiver import Receiver
from xipc.channel.receiver_ring import join_channel
from xipc.channel.reconnecting import ReconnectingReceiver, Senders
from xipc.channel.sender import Sender
from xipc.memory import casts, copying, locate, modules
from xipc.memory.array import Array
from xipc.memory.attaching.assignment import assign
from xipc.memory.buffer import Buffer
from xipc.memory.layout import parse_layout
from xipc.memory.locate import Inspection
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.queue.joining import join_queue
from xipc.queue.owner import Owner
from xipc.queue.pages import TOO_MANY_RETRIES
from xipc.queue.queue import Queue
from xipc.queue.reconnecting import Owners, ReconnectingQueue
from xipc.runtime import devices, fork
from xipc.runtime.arguments import choice, flag, integer, seconds
from xipc.runtime.block import addresses
from xipc.runtime.context import BackendStatus, Context, status
from xipc.runtime.deadline import Deadline
from xipc.runtime.exiting import is_failure
from xipc.runtime.hints import AnyArray, FrameworkName, Policy
from xipc.runtime.weak import note_weakly, still_alive
from xipc.service.service import Service, Site
from xipc.sharing import caches, driver_handles
from xipc.sharing.driver_handles import NativeHandle
from xipc.sharing.exporting import server
from xipc.sharing.exporting.manifest import offer_of
from xipc.sharing.importing import warm
from xipc.sharing.importing.importer import Imported, import_tree
from xipc.sharing.importing.standby import stand_by
from xipc.sharing.protocol import names, tree
from xipc.sharing.protocol.folders import default_folder
from xipc.sharing.protocol.handle import Handle, secret_in, stem_of
from xipc.sync.counter import Counter, NativeEvent, Shareable, counter_of, note_exit
from xipc.sync.event import Event
from xipc.sync.signal import Signal
from xipc.sync.stream import Stream, any_stream, stream_of
from xipc.sync.timeline import VALUE_LIMIT, Timeline
from xipc.weights.follower import Publishers
from xipc.weights.pages import MAX_SNAPSHOTS
from xipc.weights.publisher import Publisher
from xipc.weights.subscriber import Subscriber
from xipc.weights.versions import Versions

if TYPE_CHECKING:
    import torch

_Closable = TypeVar(
    "_Closable", bound=Buffer | Shareable | Stream | Receiver | Publisher | Subscriber | Queue
)
_T = TypeVar("_T")
_Module = TypeVar("_Module")
_Own = TypeVar("_Own", bound=Array | Buffer | Event | Signal)
_OnLost: TypeAlias = Callable[[PeerLostError], object]
_Where: TypeAlias = "int | str | torch.device"
_ONE_LEAF = tree.flatten(object())[0]


def open(backend: "str | torch.device" = "auto", device: _Where = 0) -> "Device":
    """Open one GPU, or the host.

    Opening initialises the driver, after which a forked child cannot use the GPU. It creates no GPU
    context; the first use does.

    Args:
        backend: `"cuda"`, `"hip"`, `"host"` or a plugin's name. `"auto"` is `XIPC_BACKEND` if that
            is set, else the first GPU backend by name that has a device, else `"host"`, with a
            warning if the machine has a GPU that no backend can use.
        device: The GPU's index, as this process sees it. Or a `torch.device`, `"cuda:1"` or
            `"cpu"`, which chooses the backend too, and so may be the only argument.

    Raises:
        BackendUnavailableError: The backend is not installed, or has no such device.

    Examples:
        >>> with xipc.open("host") as dev:
        ...     dev.backend
        'host'
    """
    if devices.is_no_backend(backend):
        if device != 0:
            raise TypeError(f"{backend!r} is a device already; pass no other")
        backend, device = "auto", backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a str, not {type(backend).__name__}")
    return Device(devices.context_for(backend, device))


def backends() -> list[BackendStatus]:
    """List the installed backends, and why any is unavailable. This loads their drivers.

    Examples:
        >>> "host" in [each.name for each in xipc.backends() if each.available]
        True
    """
    return [status(name) for name in plugins.installed()]


class Device:
    """One GPU, or the host. Get one from `xipc.open`, and reach everything else through it.

    Use it in a `with`, or close it: dropping a Device does not. If an exception leaves the `with`,
    its peers see a failure and not a clean end.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._folder = default_folder()
        self._closed = False
        self._shortcut: server.Shortcut | None = None
        self._importers = warm.importers_of(context)
        self._made: set[weakref.ref[Any]] = set()
        self._services: set[Service[Any]] = set()
        self._shared_counters: set[weakref.ref[Counter]] = set()

    def __repr__(self) -> str:
        return f"<xipc.Device {self._context} ({self.name}){', closed' if self._closed else ''}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if is_failure(error):  # peers must not take this for a job that is done
            for made in still_alive(self._made):
                if isinstance(made, Queue | Receiver):
                    made.__exit__(error_type, error, traceback)
            self._end_services(cleanly=False)
            for made in still_alive(self._made):
                if isinstance(made, Shareable):
                    note_exit(made, error)
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Device cannot be pickled; call xipc.open() in each process")

    @property
    def backend(self) -> str:
        """The backend's name, such as `"cuda"`."""
        return self._context.backend

    @property
    def index(self) -> int:
        """Its index among the devices that this process sees."""
        return self._context.info.index

    @property
    def name(self) -> str:
        """The model's name, as the driver gives it."""
        return self._context.info.name

    @property
    def uuid(self) -> str:
        """What identifies it in every process."""
        return self._context.info.uuid

    @property
    def kinds(self) -> Mapping[str, Kind]:
        """The kinds of memory that it allocates. The first is what `kind="auto"` gives."""
        return MappingProxyType(self._checked().driver.kinds)

    def close(self) -> None:
        """Revoke its exports, and close the channels, buffers, signals and all else that it made.

        Arrays, slices and tensors stay valid, and so does memory that others have imported. The
        signals and events that it exported fail, once their pending writes have landed.

        Examples:
            >>> dev.close()
        """
        if self._closed or self._context.reaper.born != fork.generation:
            return
        self._closed = True
        self._close_all()

    def alloc(
        self, nbytes: int, kind: str = "auto", stream: object = None, max_nbytes: int | None = None
    ) -> Buffer:
        """Allocate uninitialised bytes.

        Args:
            nbytes: How many.
            kind: One of `Device.kinds`. `"auto"` is the first, which can always be exported.
            stream: The stream on which the memory will be used.
            max_nbytes: For a kind that can grow, how far `Buffer.grow` will keep the pointer.

        Raises:
            DriverError: The memory has run out.
            ValueError: There is no such kind, or it cannot be that large.

        Examples:
            >>> dev.alloc(4096).nbytes
            4096
        """
        nbytes = integer("nbytes", nbytes)
        return self._own(Buffer(self._allocate(nbytes, kind, stream, max_nbytes), 0, nbytes))

    def empty(self, shape: Any, dtype: Any, kind: str = "auto", stream: object = None) -> Array:
        """Allocate an uninitialised, contiguous array, in an allocation of its own.

        Args:
            shape: An int, or a tuple of them.
            dtype: A name such as `"bfloat16"`, or a framework's dtype.
            kind: One of `Device.kinds`. `"auto"` is the first, which can always be exported.
            stream: The stream on which the memory will be used.

        Raises:
            DriverError: The memory has run out.

        Examples:
            >>> torch.from_dlpack(dev.empty((2, 3), "float32")).shape
            torch.Size([2, 3])
        """
        layout = parse_layout(shape, dtype)
        nbytes = integer("the array's size in bytes", layout.nbytes)
        return Array(self._allocate(nbytes, kind, stream, None), 0, layout)

    def inspect(self, array_or_pointer: Any) -> Inspection:
        """Say what memory lies under an array, and whether it can be exported.

        Args:
            array_or_pointer: Any array, a Buffer, or an address.

        Raises:
            TypeError: It is none of those.

        Examples:
            >>> dev.inspect(torch.ones(2)).kind
            'pageable'
        """
        return locate.inspect(self._checked(), array_or_pointer)

    def stream(self) -> Stream:
        """Make a new stream, which is not ordered with the default stream.

        Raises:
            DriverError: The driver refused.

        Examples:
            >>> dev.stream().done
            True
        """
        return self._own(Stream(self._checked()))

    def copy(self, dst: Any, src: Any, stream: object = None) -> None:
        """Enqueue a copy between two buffers or arrays, or between two lists of them.

        Both sides are contiguous, or have the same positive strides and no gaps. They may be on two
        GPUs; a copy to or from the host takes one GPU a call.

        Args:
            dst: What to write.
            src: What to read.
            stream: By default, the copy is in the order of every array's stream, which for xipc's
                own memory is the default one. Between two GPUs, the host waits where one's default
                stream must follow the other.

        Raises:
            ValueError: The two sides do not match.

        Examples:
            >>> array = dev.empty(2, "float32")
            >>> dev.copy(array, torch.ones(2))
            >>> torch.from_dlpack(array).tolist()
            [1.0, 1.0]
        """
        copying.copy(self._checked(), dst, src, stream)

    def signal(self, initial: int = 0, kind: str = "signal") -> Signal:
        """Make a counter that the hosts and streams of several processes can raise and wait for.

        Args:
            initial: Its first value.
            kind: Another than `"signal"` is a vendor's own word, which may not be exportable.

        Raises:
            ValueError: There is no such kind, or the value is out of range.

        Examples:
            >>> dev.signal(5).value
            5
        """
        context, initial = self._checked(), integer("initial", initial, VALUE_LIMIT)
        timeline = Timeline.new(context, context.kind(kind))
        timeline.cell.raise_to(initial)
        return self._own(Signal(self._counter_on(timeline)))

    def event(self) -> Event:
        """Make an event, which counts as done until it is recorded.

        Raises:
            DriverError: The driver refused.

        Examples:
            >>> dev.event().done
            True
        """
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
        """Offer memory to other processes, with no copy.

        The export keeps the memory alive until it is revoked and every import has ended. One with
        no name and no `ttl` revokes itself once it has been imported, and its imports, its handle
        and its arrays have all been dropped.

        Args:
            obj: A Buffer, Signal, Event or anyone's array, or a tree of them and of plain values.
                A PyTorch module stands for its `state_dict`.
            name: Lets others import it by this name. If this process holds the name already, the
                old export is replaced and revoked in one step.
            readonly: Importers map it read-only, and can only wait for its signals and events.
            once: Revoke it after the first import that succeeds.
            ttl: Revoke it after this many seconds.
            copy: `False` refuses what cannot be shared, `None` copies it, and `True` packs
                everything into one new allocation for each device. The arrays of a message, an
                item, a reply or a snapshot are always copied.
            stream: Importers see the work that is on this stream now. By default, that is the
                current stream of each array's framework and, for xipc's own memory, every stream
                that it was handed to.

        Returns:
            The handle, a short string to send by any road.

        Raises:
            NotExportableError: Some of the memory cannot be shared, or not read-only. The message
                names its key and its allocator.
            NameInUseError: Another live process holds the name.
            TypeError: The tree holds something that is neither an array nor a plain value.

        Examples:
            >>> handle = dev.export({"weights": dev.empty(4, "float32"), "step": 7}, once=True)
            >>> dev.import_(handle)["step"]
            7
        """
        context = self._checked()
        if name is not None:
            names.check_name(name)
        if ttl is not None:
            seconds("ttl", ttl)
        if not (type(readonly) is type(once) is bool and (copy is None or type(copy) is bool)):
            raise TypeError("readonly and once must be True or False, and copy that or None")
        flat, handle = tree.flatten(obj), None
        secrets: list[bytes] = []
        usual = name is None and ttl is None and stream is None and not (readonly or copy)
        try:
            if usual and self._shortcut:
                handle = self._shortcut(*flat, once, secrets)
            if handle is None:
                if modules.is_module(obj) and not isinstance(obj, Mapping):
                    flat = tree.flatten(modules.state_dict(obj, keep_vars=False))
                ours = server.server_in(self._folder)
                offer = offer_of(context, flat, readonly, copy, stream)
                handle = ours.export(self, offer, name, once, ttl, secrets=secrets)
                self._shortcut = ours.shortcut(context, self)
                for counter in offer.counters.values():
                    note_weakly(self._shared_counters, counter)
            if not once and name is None and ttl is None:
                server.server_in(self._folder).exports.forgotten.follow(secrets[0], handle)
            self._check_not_overtaken()
        except BaseException:  # nobody gets the handle, so nobody else could revoke it
            for secret in secrets:
                server.server_in(self._folder).exports.revoke_by_secret(secret)
            raise
        return handle

    @overload
    def import_(
        self,
        handle: Handle[_Own],
        framework: None = None,
        device: "_Where | None" = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
        *,
        keep: bool = False,
    ) -> _Own: ...
    @overload
    def import_(
        self,
        handle: Handle[Array],
        framework: Literal["torch"],
        device: "_Where | None" = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
        *,
        keep: bool = False,
    ) -> "torch.Tensor": ...
    @overload
    def import_(
        self,
        handle: str | bytes,
        framework: FrameworkName | None = None,
        device: "_Where | None" = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
        *,
        keep: bool = False,
    ) -> Any: ...
    def import_(
        self,
        handle: str | bytes,
        framework: FrameworkName | None = None,
        device: "_Where | None" = None,
        stream: object = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
        *,
        keep: bool = False,
    ) -> Any:
        """Map what another process has exported. The import lasts until its last view is dropped.

        It returns once the exporter's stream has finished the work that it had at the export.

        Args:
            handle: A `Handle`, its text, or a name.
            framework: Whose arrays to give. `None` gives `xipc.Array`. Buffers stay Buffers.
            device: A peer GPU to map it for, as in `xipc.open`. By default it lands on the GPU that
                owns it, found by UUID. Any Device imports `host` memory, pinned memory and signals.
            stream: The import outlasts the work on this stream, and on the framework's current one.
            timeout: Seconds to wait for a name to appear, for the exporter to answer, and for its
                stream.
            on_lost: Called once, with a `PeerLostError` and on a thread of its own, if the memory's
                owner dies. It is held until the import ends. So one that refers to the import, as a
                method of its holder does, can keep that alive: close or delete the import yourself.
            keep: Stand by to take the name over, with no copy, when its holder dies or closes. That
                lasts until this Device closes or revokes the name, or the holder revokes or
                replaces the export.

        Returns:
            The exported object, in the same shape.

        Raises:
            StaleHandleError: The export has ended, or its exporter has.
            InvalidHandleError: The handle is damaged, or from another machine.
            BackendUnavailableError: This process cannot see the GPU that owns the memory.
            PeerLostError: The exporter died before its stream had finished.
            NotExportableError: With `keep`, the export cannot outlive its exporter.
            ValueError: The framework would copy or change one of the arrays.
            WaitTimeoutError: The time-out passed. The export can still be imported.

        Examples:
            >>> handle = dev.export(torch.arange(3), name="numbers", copy=None)
            >>> dev.import_("numbers", framework="torch").tolist()
            [0, 1, 2]
        """
        context = self._checked()
        if isinstance(handle, bytes):
            handle = handle.decode(errors="replace")
        if not isinstance(handle, str):
            raise TypeError(f"expected a handle or a name, not {type(handle).__name__}")
        if keep is not False:
            own = partial(self.import_, framework=framework, device=device, stream=stream)
            return keeping(self, handle, timeout, keep, on_lost, own)
        usual = framework == "torch" and device is None and stream is None and on_lost is None
        importer = self._importers.get(stem_of(handle)) if usual else None
        secret = None if importer is None else secret_in(handle)
        if secret and importer and (result := importer.import_(secret, timeout)) is not None:
            return result
        if on_lost is not None and not callable(on_lost):
            raise TypeError(f"on_lost must be callable, not {type(on_lost).__name__}")
        index = devices.index_on(context, device)
        imported = import_tree(
            context,
            self._folder,
            handle,
            Deadline(timeout),
            self._checked,
            framework=framework,
            device=index,
            stream=stream,
            on_lost=on_lost,
        )
        for closable in imported.closables:
            self._own(closable)
        return imported.root

    def attach(
        self,
        module: _Module,
        weights: str | bytes | Mapping[str, Any],
        *,
        strict: bool = True,
        device: "_Where | None" = None,
        timeout: float | None = 30.0,
        on_lost: _OnLost | None = None,
        keep: bool = False,
    ) -> _Module:
        """Give a PyTorch module that was built on the meta device its weights, with no copy.

        Args:
            module: The module. If it is refused, it is unchanged.
            weights: A name from `xipc serve`, the handle of a module, a `state_dict` or a
                TensorDict, or its import.
            strict: If false, a tensor that the weights lack keeps its value, if it has one, and the
                module may lack more of them than a head.
            device: As for `import_`.
            timeout: As for `import_`.
            on_lost: As for `import_`.
            keep: As for `import_`.

        Returns:
            The module, in eval mode, with those weights frozen.

        Raises:
            ValueError: A tensor is on one side only, or has another shape.

        Examples:
            >>> handle = dev.export(torch.nn.Linear(4, 1).state_dict(), copy=True)
            >>> dev.attach(torch.nn.Linear(4, 1, device="meta"), handle).weight.is_meta
            False
        """
        modules.check_module(module)
        if keep is not False:
            own = partial(self.attach, module, strict=strict, device=device)
            return keeping(self, weights, timeout, keep, on_lost, own)
        if by_name := not isinstance(weights, Mapping):
            weights = self.import_(weights, "torch", device, None, timeout, on_lost)
        assign(module, weights, strict, by_name)
        return module

    def sender(
        self,
        name: str,
        slot_bytes: int | None = None,
        slots: int | None = None,
        policy: Policy = "block",
        max_receivers: int | None = None,
        max_held: int | None = None,
        *,
        require_receiver: bool | None = None,
        kind: str = "auto",
    ) -> Sender:
        """Open a channel: a pool of slots that each receiver maps once.

        It returns once those who were waiting for the name have joined, or after a second.

        Args:
            name: What receivers join by. A second sender of that name in this process takes it
                over, and the first keeps its receivers, unless they reconnect.
            slot_bytes: The size of the largest message. With `None`, slots follow the messages.
            slots: How many are in rotation, and so how far a receiver that blocks may fall behind;
                3 by default. More are added for what receivers hold.
            policy: That of the receivers which choose none. Under `"block"`, what is sent while
                there is no receiver is kept for the first; under `"latest"`, only the newest is.
            max_receivers: How many may join; by default, any number.
            max_held: How many messages a `"latest"` receiver may hold at a time. A message counts
                until its GPU work on it has finished. By default it may hold 64, but gets the next
                only when that work is done for those that it has released.
            require_receiver: What becomes of a message while there is no receiver. Under `"block"`,
                `None` keeps it for the first. `False` drops it, and `True` raises `PeerLostError`.
            kind: The slots' memory. With `"pinned"`, processes with no GPU can join too.

        Raises:
            NameInUseError: Another live process holds the name.
            ValueError: An argument is out of range.

        Examples:
            >>> dev.sender("camera", policy="latest").send(torch.ones(480, 640))
            1
        """
        context = self._checked()
        names.check_name(name)
        sizes = slot_bytes, slots, policy, max_receivers, max_held
        options = sender_options(*sizes, require_receiver, context.kind_for_messages(kind))
        sender = Sender(Channel(context, self._site(), name, options))
        self._check_not_overtaken()
        return sender

    def receiver(
        self,
        name: str,
        timeout: float | None = 30.0,
        *,
        copy: bool | None = None,
        policy: Policy | None = None,
        backlog: int = 1,
        reconnect: bool = False,
    ) -> Receiver:
        """Join a channel.

        Args:
            name: The name that its sender gave it.
            timeout: Seconds to wait for it to appear.
            copy: `None` lends a message in place if it is this receiver's alone, and else copies
                it. `False` is for a receiver that only reads: it gets the shared bytes, read-only
                where their kind allows. `True` always copies.
            policy: With `"block"` it gets every message, and the sender waits for it. With
                `"latest"` it skips to the newest, and holds nobody up. `None` is the sender's.
            backlog: Under `"latest"`, how many of the newest it gets, in order; up to 256.
            reconnect: When the sender dies or closes, go on with the next of that name. Calls wait
                meanwhile, and a loop over the messages does not end.

        Raises:
            WaitTimeoutError: No such channel appeared.
            InvalidHandleError: The name is not a channel's.

        Examples:
            >>> viewer = dev.receiver("frames", policy="latest")
            >>> viewer.id in tx.receivers
            True
        """
        context, deadline, copy = self._checked(), Deadline(timeout), choice("copy", copy)
        names.check_name(name)
        terms = receiver_terms(policy, backlog, flag("reconnect", reconnect))
        wanted = context, self._folder, name, terms, copy
        if not reconnect:
            return self._own(Receiver(join_channel(*wanted, deadline, self._checked)))
        (senders := Senders(*wanted)).join_first(deadline, self._checked)
        return self._own(ReconnectingReceiver(senders))

    def publisher(self, name: str | None, snapshots: int = 3, dtype: Any = None) -> Publisher:
        """Offer weights by version, to subscribers that take the newest when it suits them.

        Args:
            name: What subscribers follow. With `None` it offers nothing, and only takes part in
                gathering DTensors.
            snapshots: The most copies of the weights that take turns. Two are usual. One whose
                arrays a subscriber keeps does not count.
            dtype: Casts the arrays that are float32, bfloat16 or float16 to this one of the three.
                Or a function that gets each such array's name and the array, and returns its dtype,
                or `None` to leave it.

        Raises:
            NameInUseError: Another live process holds the name.

        Examples:
            >>> dev.publisher("actor", dtype="bfloat16").publish(model)
            1
        """
        context, cast = self._checked(), casts.parse_choice(dtype)
        snapshots = integer("snapshots", snapshots, MAX_SNAPSHOTS + 1, least=1)
        if name is None:
            return self._own(Publisher(context, None, cast))
        names.check_name(name)
        publisher = Publisher(context, Versions(context, self._site(), name, snapshots), cast)
        self._check_not_overtaken()
        return publisher

    def subscriber(self, name: str, timeout: float | None = 30.0) -> Subscriber:
        """Follow a publisher, and those that come after it under the same name.

        Args:
            name: The publisher's name.
            timeout: Seconds to wait for it to appear.

        Raises:
            WaitTimeoutError: No such publisher appeared.

        Examples:
            >>> engine = dev.subscriber("policy")
            >>> engine.id in pub.subscribers
            True
        """
        context = self._checked()
        names.check_name(name)
        follower = Publishers(context, self._folder, name, Deadline(timeout), self._checked)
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
        copy: bool | None = None,
        kind: str = "auto",
        reconnect: bool = False,
    ) -> Queue:
        """Create a queue and own its memory, or join one. Only its creator gives the sizes.

        Args:
            name: What members join by.
            create: Whether to create it.
            nbytes: The arena in which items lie; 256 MiB by default. Each array starts at a
                multiple of 256 bytes.
            max_items: How many can be in it; 1,024 by default. A request counts while its reply
                lies there.
            retries: How often an item is delivered again, if its consumer raises, closes or dies.
            timeout: Seconds to wait for it to appear.
            reply_nbytes: A second arena, so that a queue full of requests still takes replies. The
                first request allocates it. By default it is as large as the first.
            copy: Whether this member gets its own copy of what it takes. `None` copies an item that
                may be delivered again. `False` says that it only reads items, and `True` copies
                replies too.
            kind: The arenas' memory. With `"pinned"`, processes with no GPU can join too.
            reconnect: For a member: when the owner dies or closes, go on with the next of that
                name. Calls wait meanwhile, and a loop over the items does not end.

        Raises:
            NameInUseError: Another live process holds the name.
            WaitTimeoutError: No such queue appeared.

        Examples:
            >>> owner = dev.queue("images", create=True, nbytes=1 << 20)
            >>> dev.queue("images").nbytes
            1048576
        """
        context, deadline = self._checked(), Deadline(timeout)
        names.check_name(name)
        create, reconnect = flag("create", create), flag("reconnect", reconnect)
        copy, retries = choice("copy", copy), integer("retries", retries, TOO_MANY_RETRIES)
        if create and reconnect:
            raise ValueError("reconnect is for a queue's members; its owner has nobody to follow")
        if create:
            sizes, memory = (nbytes, reply_nbytes, max_items), context.kind_for_messages(kind)
            owner = Owner(context, self._site(), name, *sizes, retries, copy, memory)
            return self._own(Queue(owner.board, owner))
        if not (nbytes is max_items is reply_nbytes is None and (retries, kind) == (2, "auto")):
            raise ValueError("a queue's sizes, kind and retries are its owner's; pass create=True")
        wanted = context, self._folder, name, copy
        if not reconnect:
            return self._own(Queue(join_queue(*wanted, deadline, self._checked)))
        (owners := Owners(*wanted)).join_first(deadline, self._checked)
        return self._own(ReconnectingQueue(owners))

    def export_native(self, obj: Any) -> NativeHandle:
        """Get the driver's own handle, for a program without xipc.

        It carries no lease and no stream order. Hold it for as long as that program uses it.

        Args:
            obj: A Buffer, an array or an Event.

        Raises:
            NotExportableError: The driver has no handle for it.

        Examples:
            >>> dev.export_native(dev.alloc(4096, "pinned")).kind
            'pinned'
        """
        return driver_handles.export_native(self._checked(), obj)

    def import_native(self, handle: NativeHandle) -> Buffer | Event:
        """Open another program's driver handle, as a Buffer or an Event.

        Args:
            handle: Its `fds` stay the caller's.

        Raises:
            InvalidHandleError: The driver does not accept it.

        Examples:
            >>> dev.import_native(dev.export_native(dev.alloc(4096, "pinned"))).nbytes
            4096
        """
        return self._own(driver_handles.import_native(self._checked(), handle))

    def record_stream(self, obj: Any, stream: object) -> None:
        """Say that shared memory is used on another stream too.

        That stream then follows xipc's own copies into the memory, and keeps the memory alive until
        its work has finished.

        Args:
            obj: What xipc allocated or imported, or a tree of such.
            stream: The other stream. One given as an `int` must outlive the memory.

        Raises:
            ValueError: xipc neither allocated nor imported it. Use the framework's own call.

        Examples:
            >>> dev.record_stream(dev.empty(4, "float32"), dev.stream())
        """
        context = self._checked()
        ref, reader = any_stream(context, stream), Reader(context)
        for leaf in tree.flatten(obj)[1]:
            if isinstance(leaf, Shareable):
                counter_of(leaf).lifetime.track(ref)
                continue
            view = reader.read(leaf)
            locate.find_storage(view, addresses())
            for storage in view.storages():
                storage.hand_to(ref)
            if view.storage is None and view.layout.nbytes:
                raise ValueError(f"xipc neither allocated nor imported this {type(leaf).__name__}")

    def revoke(self, handle: str) -> None:
        """Allow no new imports of an export. Those already made stay valid.

        Its standbys stop too. If this process only keeps the export, it leaves it to the others.

        Args:
            handle: Its handle or its name.

        Raises:
            InvalidHandleError: Another process made the handle.

        Examples:
            >>> dev.revoke(dev.export(dev.alloc(8)))
        """
        self._checked()
        server.revoke(self._folder, handle)

    def wait_released(self, handle: str, timeout: float | None = None) -> None:
        """Wait until an export has been imported, every import has ended, and their work with it.

        An export that has been revoked needs no first import.

        Args:
            handle: Its handle or its name.
            timeout: Seconds to wait. `None` waits for ever.

        Raises:
            InvalidHandleError: Another process made the handle, or this one has exported nothing
                under that name.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> handle = dev.export(dev.alloc(8), once=True)
            >>> dev.import_(handle).close()
            >>> dev.wait_released(handle, timeout=30)
        """
        self._checked()
        server.wait_released(self._folder, handle, Deadline(timeout))

    def empty_cache(self, timeout: float | None = 30.0) -> None:
        """Give back unused memory now, and not within the next second or two.

        This process and its importers unmap what they had kept in case of another import, and what
        has been dropped here is freed. Memory that an export or import still holds stays.
        It waits for none of your streams but the default one: memory that was used on another is
        freed when that has caught up, which may be after the call.

        Args:
            timeout: Seconds to wait for the default stream, and for every importer to answer.

        Raises:
            WaitTimeoutError: It names the importer that did not answer.

        Examples:
            >>> dev.empty_cache()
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
        with ExitStack() as last_first:  # one that reports a loss leaves nothing else open
            last_first.callback(self._close_the_rest)
            last_first.callback(self._end_services, cleanly=True)
            for made in still_alive(self._made):
                if isinstance(made, Queue):  # before its owner, which then takes nothing more
                    last_first.callback(made.close)

    def _close_the_rest(self) -> None:
        for counter in still_alive(self._shared_counters):
            self._context.reaper.start(counter.abandon())
        server.server_in(self._folder).retire(self)
        for made in still_alive(self._made):
            made.close()

    def _end_services(self, cleanly: bool) -> None:
        """Channels end first: a publisher may wait for seconds for a slow subscriber."""
        with ExitStack() as last_first:
            for service in sorted(self._services.copy(), key=lambda each: each.what == "channel"):
                last_first.callback(service.end, cleanly)

    def _site(self) -> Site:
        return Site(self._folder, self, self._services)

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


# What the integrations and the command need of a Device, beyond what users get.


def context_in(dev: Device) -> Context:
    return dev._context


def folder_of(dev: Device) -> str:
    return dev._folder


def keeping(
    dev: Device,
    name: object,
    timeout: float | None,
    keep: object,
    on_lost: _OnLost | None,
    use: Callable[[str], _T],
) -> _T:
    """Stand by for a name, as `keep=True` does. `use` gets a handle to import."""
    if keep is not True:
        raise TypeError("keep must be True or False")
    if on_lost is not None:
        raise ValueError("an import with keep=True cannot be lost, so it takes no on_lost")
    name = name.decode(errors="replace") if isinstance(name, bytes) else name
    if not isinstance(name, str):
        raise TypeError(f"keep=True needs a name, not {type(name).__name__}")
    dev._checked()
    return stand_by(dev._folder, dev, name, Deadline(timeout), dev._checked, use)


def export_tensor(dev: Device, tensor: AnyArray, stream: object) -> Handle:
    """As `dev.export(tensor, once=True, stream=stream)`, but quicker."""
    shortcut = dev._shortcut if stream is None else None
    usual = shortcut(_ONE_LEAF, [tensor], True, []) if shortcut else None
    return usual or dev.export(tensor, once=True, stream=stream)


def import_tensors(
    dev: Device, target: str, deadline: Deadline, on_lost: _OnLost | None = None
) -> Imported:
    """As `dev.import_(target, "torch")`, with all else that is known of the import."""
    place = dev._context, dev._folder, target, deadline, dev._checked
    return import_tree(*place, framework="torch", on_lost=on_lost)
