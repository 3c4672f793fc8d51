"""What holds an export's memory, and whether the program itself still has any of its arrays."""

import sys
import weakref
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from xipc._native import ext
from xipc.memory import frameworks
from xipc.memory.views import View
from xipc.runtime import fork
from xipc.runtime.hints import AnyArray
from xipc.sharing.exporting.resizing import protect_storages

frameworks.when_torch_is_used.append(protect_storages)


class _Opaque:
    """As an anchor, for an array of which only a capsule holds the memory, and maybe the array."""

    __slots__ = ("__weakref__", "_keeper", "_references", "owner")

    def __init__(self, array: AnyArray, keeper: object, keepers_references: int) -> None:
        self.owner, self._keeper, self._references = array, keeper, keepers_references + 1

    @property
    def reached(self) -> bool:
        return sys.getrefcount(self.owner) - 1 > self._references


_Source: TypeAlias = ext.Anchor | _Opaque | weakref.ref[object]


@fork.per_process
def _opaque() -> weakref.WeakValueDictionary[tuple[int, int], _Opaque]:
    return weakref.WeakValueDictionary()


class Sources:
    __slots__ = ("_owners", "_unwatched", "_wrappers")

    def __init__(self, anchors: Iterable[ext.Anchor] = ()) -> None:
        self._owners: list[_Source] = list(anchors)
        self._wrappers: list[_Source] = []
        """Frameworks' arrays in xipc's memory. While they are held here, they hide its owner."""
        self._unwatched: list[object] = []

    def hold(self, array: AnyArray, view: View, references: int) -> None:
        """For memory that is shared in place. `view.keeper` has that many references to `array`."""
        if view.keeper is view.storage:
            self._owners.append(ext.anchor(view.storage))
        elif view.storage is None or len(view.twins) > 1:  # then `view.storage` is only a guess
            self._owners.append(_owner_of(array, view, references))
            self._unwatched.append(view.storage)
        else:
            self._wrappers.append(_owner_of(array, view, references))
            self._owners.append(ext.anchor(view.storage))

    def watch(self, original: object) -> None:
        """For what is not held: the original of a copy, or a signal."""
        if type(base := getattr(original, "base", None)) is type(original):
            original = base
        if type(original).__weakrefoffset__:
            self._owners.append(weakref.ref(original))

    def watch_original(self, array: AnyArray, view: View) -> None:
        is_owner = view.keeper is view.storage or _library_of(array) == "torch"
        self.watch(view.keeper if is_owner else array)

    def reached(self) -> bool:
        if any(map(_is_reached, self._wrappers)):
            return True
        self._wrappers.clear()
        return any(map(_is_reached, self._owners))


_framework_of = lru_cache(256)(frameworks.owning)


def _library_of(array: object) -> str | None:
    cls: type = type(array)
    return framework.name if (framework := _framework_of(cls)) else None


def _owner_of(array: AnyArray, view: View, references: int) -> _Source:
    """What all views of a framework's array have in common, as far as the framework shows it."""
    library = _library_of(array)
    if library == "torch":
        return ext.anchor(view.keeper)
    if library == "cupy":
        return ext.anchor(array.data.mem)
    return _opaque().setdefault((id(array), view.ptr), _Opaque(array, view.keeper, references))


def _is_reached(source: _Source) -> bool:
    if isinstance(source, weakref.ref):
        return source() is not None
    if source.reached:
        return True
    # In an older PyTorch, a tensor has no reference to its storage's Python object.
    cdata = getattr(source.owner, "_cdata", None)
    is_storage = cdata and hasattr(source.owner, "resizable")
    return bool(is_storage and sys.modules["torch"]._C._storage_Use_Count(cdata) > 1)  # noqa: SLF001
