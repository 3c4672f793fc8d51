"""JAX. It assumes that it owns any memory that it is given, and that the bytes never change."""

import importlib
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType

from xipc._native import ext
from xipc.memory import dtypes
from xipc.memory.frameworks.base import Framework
from xipc.memory.layout import Layout
from xipc.memory.storage import CPU
from xipc.memory.window import TypedWindow, layout_in, place_of, storage_of
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.lifetime import StreamRef

_WIDE = {dtypes.parse(name) for name in ("int64", "uint64", "float64", "complex128")}


def refuse_as_a_target(array: AnyArray) -> None:
    """Raise if it is JAX's, whose DLPack does not say that it is read-only."""
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        raise ValueError(
            "JAX's arrays are read-only, as it assumes they never change. Take new ones, as from "
            'sub.latest("jax") or rx.recv_all("jax")'
        )


class Jax(Framework):
    name = "jax"

    def __init__(self, module: ModuleType) -> None:
        self._jax = module
        super().__init__(importlib.import_module("jax.dlpack"))
        self._compute_streams: dict[Context, StreamRef] = {}
        self._donates_safely = module.__version_info__ >= (0, 11)
        """A result that takes over a donated argument's memory also keeps its owner."""

    def only_stream(self, context: Context) -> StreamRef:
        """The stream of JAX's kernels on that GPU.

        XLA may let go of an argument as soon as its last kernel has been enqueued there, since its
        own allocator is ordered by that stream. JAX 0.11.2 waits, but promises nothing. The stream
        that it names to DLPack is another, which runs no kernel.
        """
        if (stream := self._compute_streams.get(context)) is None:
            stream = self._compute_streams[context] = self._ask_for_stream(context)
        return stream

    def plain_from_dlpack(self, context: Context) -> Callable[[Foreign], AnyArray] | None:
        return self._take if self._donates_safely or context.dlpack_device == CPU else None

    def check_writable(self) -> None:
        raise ValueError(
            "JAX cannot write into an array, so it cannot fill a reservation. Compute the array, "
            "and send that."
        )

    def check(self, array: TypedWindow) -> None:
        layout, (_, ptr, _) = layout_in(array), place_of(array)
        if layout.nbytes and ptr % 64:
            raise self._refusal(array, "it would copy memory that is not aligned to 64 bytes")
        if not layout.gapless:
            raise self._refusal(array, "it takes only arrays with no gaps or negative strides")
        if self._would_narrow(layout):
            raise self._refusal(array, "it would narrow the dtype, as jax_enable_x64 is off")

    def convert(self, array: TypedWindow) -> AnyArray:
        made = super().convert(array)
        if not array.nbytes:
            return made
        _, ptr, host_ptr = place_of(array)
        if made.unsafe_buffer_pointer() != (host_ptr or ptr):
            raise self._refusal(array, "it made a copy")
        may_be_donated = host_ptr or (self._donates_safely and storage_of(array).is_private)
        return made if may_be_donated else self._undonatable(made)

    def _take(self, piece: "ext.Piece") -> AnyArray:
        """JAX's copies to the host follow another stream than its kernels, so none may be owed."""
        if piece.is_settled and not self._would_narrow(piece.layout):
            return self.module.from_dlpack(piece)
        return None

    def _would_narrow(self, layout: Layout) -> bool:
        return layout.dtype in _WIDE and not self._jax.config.jax_enable_x64

    def _ask_for_stream(self, context: Context) -> StreamRef:
        """Only a callback from a computation is told which it is."""
        try:
            callbacks = importlib.import_module("jax.experimental.buffer_callback")
        except ImportError:
            raise ValueError(
                f"JAX {self._jax.__version__} does not say when its kernels have read an array. "
                "Install 0.6.2 or later."
            ) from None
        jax, index, handles = self._jax, context.info.index, []
        try:
            device = next(
                d for d in jax.local_devices(backend="gpu") if d.local_hardware_id == index
            )
        except (RuntimeError, StopIteration):
            raise ValueError(f"this JAX cannot use {context}") from None

        def note(execution: Foreign, *buffers: object) -> None:
            handles.append(execution.stream)

        def run() -> None:
            ask = callbacks.buffer_callback(note, jax.ShapeDtypeStruct((1,), "uint8"))
            here = jax.sharding.SingleDeviceSharding(device)
            jax.jit(ask, out_shardings=here)().block_until_ready()

        asking = threading.Thread(target=run)  # the caller's thread may be tracing, or have a mesh
        asking.start()
        asking.join()
        if not handles:
            raise ValueError(f"JAX could not run a computation on {context}")
        return StreamRef(context, handles[0], device.client)  # the client owns the stream

    def _undonatable(self, made: AnyArray) -> AnyArray:
        """On a GPU, a function's result would overwrite an argument that is donated to it.

        JAX refuses to donate a buffer of which a capsule exists. A capsule may keep its array
        alive, so the user gets a second array on the same buffer.
        """
        given = self._jax.make_array_from_single_device_arrays(made.shape, made.sharding, [made])
        weakref.finalize(given, self._let_go, [made, made.__dlpack__()]).atexit = False
        return given

    def _let_go(self, guard: list[object]) -> None:
        guard.clear()
        # JAX would put off dropping the capsule's array until some later call.
        if collect := getattr(sys.modules.get("jaxlib._jax"), "collect_garbage", None):
            collect()
