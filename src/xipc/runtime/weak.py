"""Sets of weak references. Unlike a `WeakSet`, one can be read while another thread adds to it."""

import weakref
from typing import TypeVar

_T = TypeVar("_T")


def note_weakly(refs: set[weakref.ref[_T]], target: _T) -> None:
    refs.add(weakref.ref(target, refs.discard))


def still_alive(refs: set[weakref.ref[_T]]) -> list[_T]:
    return [target for ref in list(refs) if (target := ref()) is not None]
