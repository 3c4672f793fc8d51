"""CuPy."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

from xipc.memory.frameworks.aliases import OWN_REFERENCES, is_named
from xipc.memory.frameworks.base import Framework
from xipc.memory.frameworks.numpy import NumPy
from xipc.memory.storage import CPU
from xipc.memory.window import TypedWindow, storage_of
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamRef
from xipc.sync.stream import stream_of


class CuPy(Framework):
    name, array_class, to_plain = "cupy", "ndarray", "x.view(type=cupy.ndarray)"

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        self.plain = (module.ndarray,)
        self._on_the_host = NumPy(importlib.import_module("numpy"))

    def current_stream(self, context: Context) -> StreamRef:
        if context.dlpack_device == CPU:
            return StreamRef(context)
        _check_device(context)
        return stream_of(context, self.module.cuda.get_current_stream(context.info.index))

    def current_handle(self, context: Context) -> Callable[[], int]:
        current, index = self.module.cuda.get_current_stream, context.info.index
        return lambda: current(index).ptr

    def plain_from_dlpack(self, context: Context) -> Callable[[object], AnyArray] | None:
        """It raises while another device is current, and `convert` then sees to that."""
        return self._on_the_host.plain_from_dlpack(context) or self.module.from_dlpack

    def convert(self, array: TypedWindow) -> AnyArray:
        if storage_of(array).context.dlpack_device == CPU:
            return self._on_the_host.convert(array)
        _check_device(storage_of(array).context)
        with self.module.cuda.Device(array.device):  # CuPy takes only the current device's arrays
            if array.__dlpack_device__() == CPU:
                return self.module.from_dlpack(_AsTheGpuSeesIt(array))
            return super().convert(array)

    def take_back(self, array: AnyArray) -> None:
        names = is_named(array)
        if sys.getrefcount(array) != OWN_REFERENCES + names:
            return
        if type(array) not in self.plain:
            self._on_the_host.empty(array)
        elif initialise := getattr(array, "_init", None):
            cuda = self.module.cuda
            nowhere = cuda.MemoryPointer(cuda.UnownedMemory(0, 0, None, array.data.device_id), 0)
            initialise((0,), "V1", nowhere)  # no kernel takes that dtype


class _AsTheGpuSeesIt:
    """Shows a pinned array to CuPy as GPU memory.

    It uses DLPack, because older CuPy refuses the CUDA array interface on ROCm.
    """

    def __init__(self, array: AnyArray) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return storage_of(self._array).context.dlpack_device

    def __dlpack__(self, **options: object) -> object:
        return self._array.__dlpack__(**{**options, "dl_device": self.__dlpack_device__()})


def _check_device(context: Context) -> None:
    if not context.conventions.cuda_protocols:
        raise ValueError(f"CuPy cannot use {context}")
