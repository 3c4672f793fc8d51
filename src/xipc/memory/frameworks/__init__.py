"""A framework's array is more than its bytes. Each framework's file says what else xipc must keep,
tell it, or refuse. No framework is imported unless it is asked for.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache

from xipc._native import ext
from xipc.memory.frameworks.base import Framework
from xipc.memory.frameworks.cupy import CuPy
from xipc.memory.frameworks.jax import Jax
from xipc.memory.frameworks.numpy import NumPy
from xipc.memory.frameworks.torch import Torch
from xipc.memory.storage import CPU
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamRef

__all__ = ["Framework"]

_FRAMEWORKS: dict[str, type[Framework]] = {cls.name: cls for cls in (Torch, CuPy, Jax, NumPy)}

when_torch_is_used: list[Callable[[Torch], object]] = []


@cache
def _load(name: str) -> Framework:
    framework = _FRAMEWORKS[name](importlib.import_module(name))
    if isinstance(framework, Torch):
        for call in when_torch_is_used:
            call(framework)
    return framework


def named(name: str) -> Framework:
    if not isinstance(name, str) or name not in _FRAMEWORKS:
        raise ValueError(f"framework must be None or one of {', '.join(_FRAMEWORKS)}, not {name!r}")
    return _load(name)


def owning(cls: type) -> Framework | None:
    """The framework whose array class `cls` is, if plain DLPack is not enough to read it."""
    for name, framework in _FRAMEWORKS.items():
        base = getattr(sys.modules.get(name), framework.array_class, None)
        if base is not None and issubclass(cls, base):
            return _load(name)
    return None


def torch() -> Torch | None:
    """PyTorch, if this process has imported it."""
    loaded = hasattr(sys.modules.get("torch"), "from_dlpack")  # another thread may be importing it
    return _load("torch") if loaded else None  # type: ignore[return-value]


def torch_exchange() -> ext.Exchange | None:
    return loaded.exchange if (loaded := torch()) else None


def on_a_gpu(context: Context) -> list[Framework]:
    """The frameworks with their own streams that this process has started on such a device."""
    started: list[Framework] = [loaded] if (loaded := torch()) and loaded.on_a_gpu(context) else []
    has_cupy = "cupy.cuda" in sys.modules and context.conventions.cuda_protocols
    return [*started, _load("cupy")] if has_cupy else started


def current_streams(context: Context) -> list[StreamRef]:
    if context.dlpack_device == CPU:
        return []
    return [framework.current_stream(context) for framework in on_a_gpu(context)]


def unnamed_streams(context: Context, consumer: str) -> list[StreamRef]:
    """The streams that the module `consumer` will use a GPU's array on, and does not name."""
    torch()  # so that, if it is PyTorch, `record_stream` knows xipc
    jax = _load("jax") if consumer.startswith("jax.") else None
    return [jax.only_stream(context)] if isinstance(jax, Jax) else []


def note_written(arrays: Sequence[AnyArray], all_tensors: bool = False) -> None:
    """Tell the frameworks that keep track of it that xipc has written into these."""
    if loaded := torch():
        loaded.note_written(arrays, all_tensors)
