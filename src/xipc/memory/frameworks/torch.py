"""PyTorch. Beside its elements a tensor has a storage, a version, and maybe a class of its own."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from types import ModuleType

from xipc._native import ext
from xipc.memory import dlpack, dtypes, torch_fields
from xipc.memory.dlpack import Described
from xipc.memory.frameworks.aliases import OWN_REFERENCES, is_named
from xipc.memory.frameworks.base import Framework, attributes_of, overridden
from xipc.memory.frameworks.sent_tensor import sent_tensor_class
from xipc.memory.layout import Layout
from xipc.memory.storage import CPU
from xipc.memory.window import TypedWindow, layout_in
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.lifetime import StreamRef
from xipc.sync.stream import stream_of


class Torch(Framework):
    name, array_class, to_plain = "torch", "Tensor", "x.as_subclass(torch.Tensor)"
    has_storages = True

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        self.plain = module.Tensor, module.nn.Parameter
        narrow = (f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8))
        self._padded = {getattr(module, name, None) for name in narrow}
        """DLPack would call them int8 and uint8."""
        self._streams: dict[tuple[Context, int], StreamRef] = {}
        self._latest_stream: tuple[object, Foreign] = None, None
        self._sent_class, self._last_sent = sent_tensor_class(module), None
        self._record_stream = module.Tensor.record_stream  # before side_streams.py wraps it
        with suppress(TypeError):  # an older PyTorch has no exchange API
            self.exchange = ext.Exchange(
                getattr(module.Tensor, "__dlpack_c_exchange_api__", None),
                self.plain,
                _has_dtype,
                self._streams,
                self.current_stream,
                module.is_inference_mode_enabled,
            )

    def on_a_gpu(self, context: Context) -> bool:
        """Whether PyTorch has started on such a device. For the host, that means CUDA or ROCm."""
        if (devices := self._device_module(context)) is None:
            return False
        return bool((getattr(devices, "is_initialized", None) or devices.is_available)())

    def current_stream(self, context: Context) -> StreamRef:
        if context.dlpack_device == CPU:
            return StreamRef(context)
        context.admit(self.name)
        # Some versions' exchange API reports the default stream for any device but CUDA or ROCm.
        exchanges = context.conventions.cuda_protocols
        if self.exchange is not None and exchanges and (self._streams or self.on_a_gpu(context)):
            key = context, self.exchange.stream(context.dlpack_device)
            stream = self._streams.get(key)
            if stream is None or not stream.is_named(key[1]):
                stream = stream_of(*key)
                # PyTorch's own streams are few, and never destroyed.
                if stream.owner is None and not stream.thread:
                    self._streams[key] = stream
            return stream
        if context.conventions.torch_device is None:
            raise ValueError(f"PyTorch cannot use {context}: its backend names no torch device")
        if (devices := self._device_module(context)) is None or not devices.is_available():
            raise ValueError(f"this PyTorch has no GPU support, so it cannot use {context}")
        return stream_of(context, devices.current_stream(context.info.index))

    def current_handle(self, context: Context) -> None:
        """C asks its exchange API instead."""

    def describe(self, array: AnyArray, home: Context) -> Described:
        if array.layout is not self.module.strided or array.is_meta or array.is_quantized:
            raise TypeError("only dense tensors that have memory can be shared")
        if array.is_neg() or (array.dtype.is_complex and array.is_conj()):
            raise ValueError("it is lazily negated; call resolve_conj() and resolve_neg() first")
        if array.dtype in self._padded:
            raise dlpack.padded(array.dtype)
        keeper = _real_storage(array)  # not the tensor: assigning to its `.data` frees the memory
        if self.exchange is None or type(array) not in self.plain:
            ptr, device, layout, _, _ = super().describe(array.detach(), home)
            return ptr, device, layout, keeper, False
        try:
            ptr, device, layout, _ = self.exchange.read(array)
        except (BufferError, RuntimeError) as error:
            raise dlpack.indescribable(error) from error
        return ptr, device, layout, keeper, False

    def fingerprint(self, arrays: tuple[AnyArray, ...]) -> bytes | None:
        """Bytes that identify the tensors' addresses and layouts; `None` unless all are plain."""
        return None if self.exchange is None else self.exchange.scan(arrays, self._fields)

    @cached_property
    def _fields(self) -> torch_fields.TensorFields | None:
        return torch_fields.of_tensors(self.module)

    def storages_of(self, tensors: Sequence[AnyArray]) -> list[object]:
        return list(map(self.module.Tensor.untyped_storage, tensors))

    def leave_to_its_allocator(self, tensor: AnyArray, current: StreamRef) -> bool:
        """Have PyTorch hold a tensor's memory for the current stream's work. False if it cannot."""
        if type(tensor) not in self.plain or not getattr(tensor, "is_cuda", False):
            return False
        storage = tensor.untyped_storage()
        if not storage.resizable() or ext.is_loose(storage):  # it has another deleter
            return False
        if (known := self._latest_stream)[0] != current.key:
            known = current.key, self.module.cuda.current_stream(tensor.device)
            self._latest_stream = known
        self._record_stream(tensor, known[1])
        return True

    def is_sharded(self, array: AnyArray) -> bool:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        return isinstance(array, dtensor)

    def gather(self, sharded: AnyArray) -> AnyArray:
        """Collective: every rank of the DTensor's mesh must make the same call."""
        with self.module.no_grad():
            whole = sharded.full_tensor()
        return whole if type(whole) in self.plain else whole.wait()

    def finish_pinned(self, arrays: Sequence[AnyArray], context: Context) -> bool:
        """If any of `arrays` is pinned, wait for PyTorch's GPU stream, and return True.

        A `non_blocking=True` copy may be filling it, and a host Device has no stream to order.
        """
        if not self.on_a_gpu(context):
            return False
        tensors = (array for array in arrays if isinstance(array, self.module.Tensor))
        if pinned := any(tensor.is_pinned() for tensor in tensors):
            self._device_module(context).current_stream().synchronize()
        return pinned

    def check(self, array: TypedWindow) -> None:
        if layout_in(array).backwards:
            raise self._refusal(array, "it has no negative strides")
        if not _has_dtype(layout_in(array).dtype):
            raise self._refusal(array, "it has no such dtype")

    def take_back(self, array: AnyArray) -> bool:
        """PyTorch's own aliases hold the storage or the C++ tensor, so they cannot be missed.

        The arrays of four libraries may keep a tensor's address, and only its Python object.
        Finding the name takes a microsecond, so that is done only if one of them is imported.
        """
        known = sys.modules
        at_risk = "cupy" in known or "numba.cuda" in known or "warp" in known or "pycuda" in known
        names = not at_risk or is_named(array)
        if sys.getrefcount(array) > OWN_REFERENCES + names or array._use_count() > 1:
            return False
        array.data = self._nothing
        return True

    def mark_sent(self, array: AnyArray, layout: Layout) -> None:
        """It is kept until the next, so that freeing it does not delay the next message."""
        self._last_sent = None if array.requires_grad else array
        array.sent_layout, array.__class__ = layout, self._sent_class

    @cached_property
    def _nothing(self) -> AnyArray:
        return self.module.empty(0, device="cpu")

    def note_written(self, arrays: Sequence[AnyArray], all_tensors: bool = False) -> None:
        """As after `copy_`, autograd then refuses a backward pass that needs the old values."""
        base, increment = self.module.Tensor, self.module.autograd.graph.increment_version
        if not all_tensors:
            arrays = [array for array in arrays if isinstance(array, base)]
        if self.exchange is not None:
            increment(list(arrays))
            return
        for tensor in arrays:  # older versions take one at a time, and only one that has a version
            if not tensor.is_inference():
                increment(tensor)

    def tie(self, views: Iterable[tuple[AnyArray, int]], whole: AnyArray) -> None:
        storage = whole.untyped_storage()
        for tensor, offset in views:
            tensor.set_(storage, offset // tensor.element_size(), tensor.shape, tensor.stride())

    def like(self, old: AnyArray, value: AnyArray, requires_grad: bool) -> AnyArray:
        """A tensor with the memory of `value`, and the class and attributes of `old`."""
        attributes = attributes_of(old)
        if type(old) is self.module.Tensor and not attributes:
            return value
        trained = requires_grad and isinstance(old, self.module.nn.Parameter)
        # Not the class's constructor, which may want other arguments, or convert the values.
        made = self.module.Tensor._make_subclass(type(old), value, trained)
        for name, attribute in attributes.items():
            object.__setattr__(made, name, attribute)
        return made

    def wraps_others(self, tensor: AnyArray) -> bool:
        """Whether its values are not simply those in its memory, as with a DTensor."""
        return "__torch_dispatch__" in overridden(tensor, self.plain)

    def _device_module(self, context: Context) -> Foreign:
        return getattr(self.module, context.conventions.torch_device or "", None)

    def _beyond_its_elements(self, array: AnyArray) -> str | None:
        if not isinstance(array, self.module.nn.Parameter) or self.wraps_others(array):
            return super()._beyond_its_elements(array)
        # Engines label their parameters with how to shard and load them, which changes no value.
        for name, value in attributes_of(array).items():
            if not (callable(value) or isinstance(value, int | str | None)):
                return f"the attribute {name!r}"
        own = overridden(array, self.plain)
        if "__torch_function__" in own and _only_delegates(array.__torch_function__):  # as in vLLM
            own = tuple(name for name in own if name != "__torch_function__")
        return f"its own {own[0]}" if own else None


def _only_delegates(method: Foreign) -> bool:
    """Whether it names nothing but the method that it overrides."""
    code = getattr(method, "__code__", None)
    return code is not None and set(code.co_names) == {"super", method.__name__}


@cache
def _has_dtype(dtype: dtypes.DType) -> bool:
    return not dtype[1] * dtype[2] % 8 and hasattr(sys.modules["torch"], dtypes.name_of(dtype))


def _real_storage(tensor: AnyArray) -> object:
    """The tensor's storage. Raises if it has no memory, as its address is then just its offset."""
    try:
        storage = tensor.untyped_storage()
        if storage.data_ptr() or not tensor.numel():
            return storage
    except RuntimeError:
        pass
    raise TypeError(
        "it has no memory of its own: it is fake, its storage was freed, or it wraps other "
        "tensors. For a DTensor, pass to_local() or full_tensor()."
    )
