"""What belongs to one process. A forked child starts afresh and frees nothing of its parent's."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Protocol, TypeVar, TypeVarTuple

from xipc._native import ext
from xipc.backend.errors import ClosedError


class _Closable(Protocol):
    def close(self) -> None: ...


_T = TypeVar("_T")
_C = TypeVar("_C", bound=_Closable)
_Args = TypeVarTuple("_Args")

generation = 0
"""The number of forks in this process's ancestry. An object with an older one was inherited."""

lock = threading.RLock()
"""Holds off forks, so that an fd can be opened and made `private` in one step."""

_creating = threading.RLock()
_instances: dict[Hashable, object] = {}
_private: weakref.WeakSet[_Closable] = weakref.WeakSet()


def inherited() -> ClosedError:
    return ClosedError(
        "this object belongs to the process that this one was forked from. Export it there "
        'and import it here, and start GPU processes with "spawn" or "forkserver".'
    )


def check(born: int) -> None:
    if born != generation:
        raise inherited()


def per_process(make: Callable[[*_Args], _T]) -> Callable[[*_Args], _T]:
    """Call `make` once for each process and set of arguments.

    Two uses of one `make` share its result: every `per_process(threading.RLock)` is the same lock.
    """

    @wraps(make)
    def get(*args: *_Args) -> _T:
        key = (make, args)
        if key not in _instances:
            with _creating:
                if key not in _instances:
                    _instances[key] = make(*args)
        return _instances[key]  # type: ignore[return-value]

    return get


def private(file: _C) -> _C:
    """Close `file` in forked children, where it would hide this process's death."""
    with lock:
        _private.add(file)
    return file


def _start_afresh() -> None:
    global generation, _creating
    generation += 1
    _creating = threading.RLock()
    for file in list(_private):
        file.close()
    _private.clear()
    _instances.clear()
    lock.release()


ext.link(inherited=inherited)
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_start_afresh)
