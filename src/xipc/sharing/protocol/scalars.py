"""NumPy's scalars, and frameworks' dtypes, as plain values of a tree. See docs/formats.md.

A peer names only a dtype. The libraries that are loaded to look for it are fixed here.
"""

import importlib
import re
import sys
from contextlib import suppress
from functools import lru_cache

from xipc._native import ext
from xipc.runtime.hints import Foreign, Tree

_SCALAR, _DTYPE = ext.TreeForm.SCALAR.value, ext.TreeForm.DTYPE_OF.value
_BUILT_IN = re.compile(r"[<>|][biufcmMSU]\d{1,9}(\[\w{1,12}\])?")
_MAX_ITEMSIZE = 32


def may_encode(cls: type) -> bool:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    ours = (getattr(numpy, "generic", ()), getattr(numpy, "dtype", ()), getattr(torch, "dtype", ()))
    return issubclass(cls, (type, *(base for base in ours if isinstance(base, type))))


def encode(value: Foreign) -> object:
    """`None` for a class that is no scalar type."""
    if type(value).__module__ == "torch" and not isinstance(value, type):
        return _DTYPE, "torch", str(value).removeprefix("torch.")
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    if isinstance(value, type):  # numpy.float32, or JAX's stand-in for it
        typed = issubclass(value, numpy.generic) or value.__module__.startswith("jax")
        return encode(numpy.dtype(value)) if typed else None
    if isinstance(value, numpy.dtype):
        return _DTYPE, "numpy", _name_of(value), value.name
    if isinstance(value, str | bytes):
        return value.item()  # type: ignore[union-attr]
    name, plain = _name_of(value.dtype), value.item()
    fits = type(plain) in (bool, int, float)
    return _SCALAR, name, numpy.asarray(value).tobytes(), plain if fits else str(value)


def decode(node: Tree) -> Foreign:
    """Without the library, a scalar is Python's own number, and a dtype is its name."""
    if node[0] == _SCALAR:
        name, raw, plain = node[1:4]
        if type(plain) not in (bool, int, float, str):
            raise TypeError
        if (dtype := _dtype("numpy", name)) is None:
            return plain
        if type(raw) is not bytes or not len(raw) == dtype.itemsize <= _MAX_ITEMSIZE:
            raise ValueError
        return sys.modules["numpy"].frombuffer(raw, dtype)[0]
    found = _dtype(*node[1:3])
    return str(node[3 if node[1] == "numpy" else 2]) if found is None else found


def _name_of(dtype: Foreign) -> str:
    if dtype.type.__module__ == "ml_dtypes":
        return str(dtype.name)
    if not _BUILT_IN.fullmatch(dtype.str):
        raise TypeError(f"a tree holds NumPy's numbers, times and text, but not the dtype {dtype}")
    return str(dtype.str)


@lru_cache(256)
def _dtype(library: str, name: str) -> Foreign:
    if library not in ("numpy", "torch") or type(name) is not str:
        raise ValueError
    with suppress(ImportError):
        module = importlib.import_module(library)
        if library == "torch":
            return found if isinstance(found := vars(module).get(name), module.dtype) else None
        if _BUILT_IN.fullmatch(name):
            return module.dtype(name)
        added = vars(importlib.import_module("ml_dtypes")).get(name)
        if isinstance(added, type) and issubclass(added, module.generic):
            return module.dtype(added)
    return None
