"""What differs between PyTorch, CuPy, JAX and NumPy. None is imported unless it is asked for."""

import importlib
import sys
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from xipc._native import ext
from xipc.memory import dtypes
from xipc.memory.storage import CPU
from xipc.runtime.context import Context
from xipc.runtime.lifetime import StreamRef
from xipc.sync.stream import stream_of

if TYPE_CHECKING:
    from xipc.memory.array import Array


class Framework:
    name: str
    exchange: ext.Exchange | None = None
    """DLPack's C interface to its arrays, if it has one."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def current_stream(self, context: Context) -> StreamRef:
        return StreamRef(context)

    def check(self, array: "Array") -> None:
        """Refuse what the framework would copy, change or crash on."""

    def convert(self, array: "Array") -> Any:
        self.check(array)
        try:
            return self.module.from_dlpack(array)
        except (RuntimeError, BufferError, TypeError) as error:
            raise self._refusal(array, str(error)) from error

    def _refusal(self, array: "Array", why: str) -> ValueError:
        return ValueError(
            f"{self.name} cannot take {array!r} as it is: {why}. "
            "Import it with another framework, or with framework=None."
        )


class _NumPy(Framework):
    name = "numpy"

    def check(self, array: "Array") -> None:
        if array.__dlpack_device__() != CPU:
            raise self._refusal(array, "it is not in host memory")


class _CuPy(Framework):
    name = "cupy"

    def current_stream(self, context: Context) -> StreamRef:
        if context.dlpack_device == CPU:
            return StreamRef(context)
        return stream_of(context, self.module.cuda.get_current_stream(context.info.index))

    def convert(self, array: "Array") -> Any:
        if array._checked().context.dlpack_device == CPU:
            return _load("numpy").convert(array)  # CuPy's own counterpart on the host
        with self.module.cuda.Device(array.device):  # CuPy takes only the current device's arrays
            if array.__dlpack_device__() == CPU:
                return self.module.asarray(array)  # pinned, so by the CUDA array interface
            return super().convert(array)


class _Torch(Framework):
    name = "torch"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._streams: dict[tuple[Context, int], StreamRef] = {}
        with suppress(TypeError):  # an older PyTorch has no exchange API
            self.exchange = ext.Exchange(
                getattr(module.Tensor, "__dlpack_c_exchange_api__", None),
                (module.Tensor, module.nn.Parameter),
                _torch_has,
                self._streams,
                self.current_stream,
                module.is_inference_mode_enabled,
            )

    def current_stream(self, context: Context) -> StreamRef:
        if context.dlpack_device == CPU:
            return StreamRef(context)
        if self.exchange is not None and (self._streams or self.module.cuda.is_initialized()):
            key = context, self.exchange.stream(context.dlpack_device)
            stream = self._streams.get(key)
            if stream is None:
                stream = stream_of(*key)
                # PyTorch's own streams are few, and never destroyed.
                if stream.owner is None and not stream.thread:
                    self._streams[key] = stream
            return stream
        if not self.module.cuda.is_available():
            raise ValueError(f"this PyTorch has no GPU support, so it cannot use {context}")
        return stream_of(context, self.module.cuda.current_stream(context.info.index))

    def check(self, array: "Array") -> None:
        if array._layout.backwards:
            raise self._refusal(array, "it has no negative strides")
        if not _torch_has(array._layout.dtype):
            raise self._refusal(array, "it has no such dtype")


@cache
def _torch_has(dtype: dtypes.DType) -> bool:
    return not dtype[1] * dtype[2] % 8 and hasattr(sys.modules["torch"], dtypes.name_of(dtype))


class _Jax(Framework):
    name = "jax"

    def __init__(self, module: Any) -> None:
        self._jax = module
        super().__init__(importlib.import_module("jax.dlpack"))

    def check(self, array: "Array") -> None:
        layout = array._layout
        if layout.nbytes and array.ptr % 64:
            raise self._refusal(array, "it would copy memory that is not aligned to 64 bytes")
        if not layout.gapless:
            raise self._refusal(array, "it takes only arrays with no gaps or negative strides")
        wide = array.dtype in ("int64", "uint64", "float64", "complex128")
        if wide and not self._jax.config.jax_enable_x64:
            raise self._refusal(array, "it would narrow the dtype, as jax_enable_x64 is off")

    def convert(self, array: "Array") -> Any:
        made = super().convert(array)
        ptr = array._ptr if array._host_ptr is None else array._host_ptr
        if array.nbytes and made.unsafe_buffer_pointer() != ptr:
            raise self._refusal(array, "it made a copy")
        return made


_FRAMEWORKS = {cls.name: cls for cls in (_Torch, _CuPy, _Jax, _NumPy)}


@cache
def _load(name: str) -> Framework:
    return _FRAMEWORKS[name](importlib.import_module(name))


def named(name: str) -> Framework:
    if not isinstance(name, str) or name not in _FRAMEWORKS:
        raise ValueError(f"framework must be None or one of {', '.join(_FRAMEWORKS)}, not {name!r}")
    return _load(name)


def torch_exchange() -> ext.Exchange | None:
    """PyTorch's, if this process has imported it."""
    loaded = hasattr(sys.modules.get("torch"), "from_dlpack")  # another thread may be importing it
    return _load("torch").exchange if loaded else None


def current_streams(context: Context) -> list[StreamRef]:
    """The current streams of the GPU frameworks that this process has started."""
    torch = sys.modules.get("torch")
    started = {"torch": torch and torch.cuda.is_initialized(), "cupy": "cupy.cuda" in sys.modules}
    return [_load(name).current_stream(context) for name, on in started.items() if on]
