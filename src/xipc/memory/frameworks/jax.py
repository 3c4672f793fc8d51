"""JAX. It assumes that it owns any memory that it is given, and that the bytes never change."""

import importlib
import weakref
from types import ModuleType

from xipc.memory.frameworks.base import Framework
from xipc.memory.window import TypedWindow, layout_in, place_of
from xipc.runtime.hints import AnyArray


class Jax(Framework):
    name = "jax"

    def __init__(self, module: ModuleType) -> None:
        self._jax = module
        super().__init__(importlib.import_module("jax.dlpack"))

    def check(self, array: TypedWindow) -> None:
        layout, (_, ptr, _) = layout_in(array), place_of(array)
        if layout.nbytes and ptr % 64:
            raise self._refusal(array, "it would copy memory that is not aligned to 64 bytes")
        if not layout.gapless:
            raise self._refusal(array, "it takes only arrays with no gaps or negative strides")
        wide = array.dtype in ("int64", "uint64", "float64", "complex128")
        if wide and not self._jax.config.jax_enable_x64:
            raise self._refusal(array, "it would narrow the dtype, as jax_enable_x64 is off")

    def convert(self, array: TypedWindow) -> AnyArray:
        made = super().convert(array)
        if not array.nbytes:
            return made
        _, ptr, host_ptr = place_of(array)
        if made.unsafe_buffer_pointer() != (host_ptr or ptr):
            raise self._refusal(array, "it made a copy")
        return made if host_ptr else self._undonatable(made)

    def _undonatable(self, made: AnyArray) -> AnyArray:
        """On a GPU, a function's result would overwrite an argument that is donated to it.

        JAX refuses to donate a buffer of which a capsule exists. A capsule may keep its array
        alive, so the user gets a second array on the same buffer.
        """
        given = self._jax.make_array_from_single_device_arrays(made.shape, made.sharding, [made])
        weakref.finalize(given, list.clear, [made, made.__dlpack__()]).atexit = False
        return given
