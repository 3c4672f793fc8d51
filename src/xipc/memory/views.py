"""Reading anyone's array: where its bytes are, what holds them, and which stream wrote them."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from xipc._native import ext
from xipc.backend.errors import NotExportableError
from xipc.memory import dtypes, frameworks
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.layout import Layout, from_byte_strides, layout_of
from xipc.memory.storage import CPU, Storage
from xipc.runtime.context import Context, context_of, host
from xipc.runtime.deadline import FOREVER
from xipc.runtime.lifetime import StreamMarker, StreamRef
from xipc.sync.stream import any_stream, stream_of

_CUDA = 2
_HOST_TYPES = (1, 3, 11)  # DLPack's CPU, and pinned memory of CUDA and ROCm
_MANAGED = 13
_READ_ONLY, _PADDED = 1, 4  # DLPack's flags
_FIT_THE_CACHE = 128  # tensors, so that only the first of several passes waits for memory


class View:
    """`stream` is the producer's stream. `storage` and `offset` are set if the memory is xipc's.

    A framework's array cannot be traced to one of several imports of the same bytes, so the
    other candidates are its `twins`.
    """

    __slots__ = (
        "context",
        "keeper",
        "layout",
        "offset",
        "ptr",
        "readonly",
        "storage",
        "stream",
        "twins",
    )

    def __init__(
        self, stream: StreamRef, ptr: int, layout: Layout, keeper: object, readonly: bool = False
    ) -> None:
        self.context, self.stream, self.ptr, self.layout = stream.context, stream, ptr, layout
        self.keeper, self.readonly = keeper, readonly
        self.storage: Storage | None = None
        self.twins: Sequence[Storage] = ()
        self.offset = 0

    @property
    def in_host_memory(self) -> bool:
        """Pinned memory counts, although it has a GPU's streams."""
        return self.context.dlpack_device == CPU or bool(self.storage and self.storage.host_ptr)

    def storages(self) -> Sequence[Storage]:
        return () if self.storage is None else (self.storage, *self.twins)


def foreign_keepers(views: Iterable[View]) -> list[object]:
    """What must be held while a stream uses these. xipc's own arrays follow their streams."""
    return [view.keeper for view in views if view.keeper is not view.storage]


class Reader:
    """Reads the arrays of one call. `stream` overrides the streams of its own device."""

    def __init__(self, home: Context, stream: object = None) -> None:
        self.home = home
        self.given = None if stream is None else any_stream(home, stream)
        self._streams: dict[tuple[str | None, tuple[int, int]], StreamRef] = {}

    def read(self, array: Any) -> View:
        cls: type = type(array)
        return _route(cls)(self, array)

    def stream(self, context: Context, framework: str | None = None) -> StreamRef:
        if self.given is not None and self.given.context is context:
            return self.given
        return (
            frameworks.named(framework).current_stream(context) if framework else StreamRef(context)
        )

    def _stream_at(self, device: tuple[int, int], framework: str | None = None) -> StreamRef:
        stream = self._streams.get((framework, device))
        if stream is None:
            stream = self._streams[framework, device] = self.stream(
                self._context(device), framework
            )
        return stream

    def _context(self, device: tuple[int, int]) -> Context:
        if device[0] in _HOST_TYPES:
            return host()
        if (_CUDA if device[0] == _MANAGED else device[0]) != self.home.driver.dlpack_type:
            raise NotExportableError(
                f"it is on DLPack device type {device[0]}, which the backend "
                f"{self.home.backend!r} does not drive; open a Device of that vendor's backend"
            )
        return context_of(self.home.backend, device[1])

    def _own(self, array: Array | Buffer) -> View:
        storage = array._checked()
        if isinstance(array, Array):
            layout = array._layout
        else:
            layout = layout_of(dtypes.BYTE, (array.nbytes,), None)
        view = View(self.stream(storage.context), array._ptr, layout, storage, storage.readonly)
        view.storage, view.offset = storage, array._offset
        return view

    def _torch(self, tensor: Any) -> View:
        torch = sys.modules["torch"]
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            raise TypeError("only dense tensors that have memory can be shared")
        if tensor.is_neg() or (tensor.dtype.is_complex and tensor.is_conj()):
            raise ValueError("it is lazily negated; call resolve_conj() and resolve_neg() first")
        keeper = _storage_of(tensor)  # not the tensor: assigning to its `.data` frees the memory
        exchange = frameworks.named("torch").exchange
        if exchange is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return self._dlpack(tensor.detach(), "torch")
        try:
            ptr, device, layout, _ = exchange.read(tensor)
        except (BufferError, RuntimeError) as error:
            raise _indescribable(error) from error
        return View(self._stream_at(device, "torch"), ptr, layout, keeper)

    def _cupy(self, array: Any) -> View:
        return self._dlpack(array, "cupy")

    def _dlpack(self, array: Any, framework: str | None = None) -> View:
        kind, index = array.__dlpack_device__()
        ref = self._stream_at((int(kind), int(index)), framework)
        stream: int | None = ref.handle or (1 if ref.context.dlpack_device[0] == _CUDA else 0)
        if ref.context.dlpack_device == CPU:
            stream = None
        elif framework:
            stream = -1  # its current stream is known, so it has nothing to order
        try:
            try:
                capsule = array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
            except TypeError:
                capsule = array.__dlpack__(stream=stream)
        except (BufferError, RuntimeError) as error:
            raise _indescribable(error) from error
        ptr, _, layout, flags = ext.read_capsule(capsule)
        if flags & _PADDED:
            raise TypeError("its elements are padded to whole bytes; view them as uint8")
        return View(ref, ptr, layout, capsule, bool(flags & _READ_ONLY))

    def _cuda_array(self, array: Any) -> View:
        described = array.__cuda_array_interface__
        if described.get("mask") is not None:
            raise TypeError("masked arrays cannot be shared")
        if self.home.dlpack_device == CPU:
            self._context((_CUDA, 0))
        ptr, readonly = described["data"]
        dtype = dtypes.from_typestr(described["typestr"])
        layout = from_byte_strides(dtype, tuple(described["shape"]), described.get("strides"))
        found = self.home.driver.locate(ptr, 1) if layout.nbytes else None
        context = context_of(self.home.backend, found.device) if found else self.home
        stream = producer = stream_of(context, described.get("stream"))
        if self.given is not None and self.given.context is context:
            stream = self.given
            if described.get("stream") is not None:
                StreamMarker(producer).wait_on(stream, FOREVER)
        return View(stream, ptr or 0, layout, array, readonly)

    def _other(self, array: Any) -> View:
        if hasattr(array, "__cuda_array_interface__"):
            return self._cuda_array(array)
        raise TypeError(
            f"a {type(array).__name__} is not an array: it has neither DLPack nor the CUDA "
            "array interface"
        )


def _storage_of(tensor: Any) -> Any:
    """PyTorch describes a tensor with no memory as one at the address of its offset."""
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


def _indescribable(error: Exception) -> TypeError:
    reason = str(error).partition("\n")[0]  # PyTorch's C++ stack follows
    return TypeError(f"its framework cannot describe it through DLPack: {reason}")


@cache
def _route(cls: type) -> Callable[[Reader, Any], View]:
    if issubclass(cls, Array | Buffer):
        return Reader._own
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return Reader._torch
    if (cupy := sys.modules.get("cupy")) and issubclass(cls, cupy.ndarray):
        return Reader._cupy
    return Reader._dlpack if hasattr(cls, "__dlpack_device__") else Reader._other


def fingerprint(arrays: tuple[Any, ...]) -> tuple[list[bytes], list[object]] | None:
    """For plain PyTorch tensors: scans that match only if the views would, and the keepers."""
    if (exchange := frameworks.torch_exchange()) is None:
        return None
    torch = sys.modules["torch"]
    plain, scans = {torch.Tensor, torch.nn.Parameter}, []
    keepers: list[object] = []
    try:
        for start in range(0, len(arrays), _FIT_THE_CACHE):
            some = arrays[start : start + _FIT_THE_CACHE]
            if not plain.issuperset(map(type, some)) or any(map(torch.Tensor.is_neg, some)):
                return None
            keepers += map(torch.Tensor.untyped_storage, some)
            scans.append(exchange.scan(some))
    except (RuntimeError, BufferError, ValueError):  # reading them one by one will say why
        return None
    return scans, keepers
