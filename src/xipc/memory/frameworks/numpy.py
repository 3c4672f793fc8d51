"""NumPy. Its DLPack knows none of the types that `ml_dtypes` adds, so those pass as integers."""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

from xipc.memory import dlpack, dtypes
from xipc.memory.dlpack import Described
from xipc.memory.frameworks.aliases import OWN_REFERENCES, is_named
from xipc.memory.frameworks.base import Framework, already_sent
from xipc.memory.layout import layout_of
from xipc.memory.storage import CPU
from xipc.memory.window import TypedWindow, layout_in, storage_of
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray

_ADDED = ("bfloat16", "float8_")


class NumPy(Framework):
    name, array_class, to_plain = "numpy", "ndarray", "numpy.asarray(x)"

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        self.plain = module.ndarray, module.memmap
        self._sent = module.dtype([("already sent", [])])

    def plain_from_dlpack(self, context: Context) -> Callable[[object], AnyArray] | None:
        return self.module.from_dlpack if context.dlpack_device == CPU else None

    def describe(self, array: AnyArray, home: Context) -> Described:
        if (dtype := array.dtype).names == self._sent.names:
            raise already_sent("array", "copy")
        if dtype.type.__module__ != "ml_dtypes":
            return super().describe(array, home)
        real = dtypes.parse(dtype)
        if real[1] % 8:
            raise dlpack.padded()
        raw = self.module.asarray(array).view(f"uint{real[1]}")
        ptr, device, layout, keeper, readonly = super().describe(raw, home)
        return ptr, device, layout_of(real, layout.shape, layout.strides), keeper, readonly

    def check(self, array: TypedWindow) -> None:
        if array.__dlpack_device__() != CPU:
            raise self._refusal(array, "it is not in host memory")

    def convert(self, array: TypedWindow) -> AnyArray:
        (_, bits, lanes), shape, strides = layout_in(array)[:3]
        if lanes > 1 or not array.dtype.startswith(_ADDED):
            return super().convert(array)
        self.check(array)
        with suppress(ImportError, AttributeError):
            added = getattr(importlib.import_module("ml_dtypes"), array.dtype)
            raw = layout_of(dtypes.parse(f"uint{bits}"), shape, strides)
            return super().convert(type(array)(storage_of(array), 0, raw, array)).view(added)
        raise self._refusal(array, "it has that dtype only through ml_dtypes; install that")

    def take_back(self, array: AnyArray) -> None:
        names = is_named(array)
        if sys.getrefcount(array) == OWN_REFERENCES + names:
            self.empty(array)

    def empty(self, array: AnyArray) -> None:
        """Give it a dtype of no bytes, which needs no memory, and on which arithmetic raises."""
        array.__setstate__((array.shape, self._sent, False, b""))
