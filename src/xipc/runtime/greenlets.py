"""Running under gevent's monkey-patching, which turns xipc's background threads into greenlets.

It has to be detected: the two threads that sleep in C would stop every other greenlet, and only
gevent can say whether a new thread would be a real one.
"""

import sys
import warnings
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

_USED_BY_THREADS = ("threading", "queue", "select", "socket")


def _patched(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched(module))


def in_use() -> bool:
    return _patched("threading")


def warn_if_patched() -> None:
    if in_use():
        harm = (
            "xipc's background threads are greenlets. Signal.wait, Receiver.recv and a full "
            "Sender's send stop them all, so no peer can import from this process meanwhile. Make "
            "such calls with gevent.get_hub().threadpool.apply, or leave these modules unpatched"
        )
    else:
        harm = (
            "xipc's background threads, which are real ones, can fail or crash. Patch threading "
            "too, or leave these modules unpatched"
        )
    if modules := ", ".join(filter(_patched, _USED_BY_THREADS)):
        warnings.warn(f"gevent has patched {modules}, so {harm}.", RuntimeWarning, stacklevel=1)


def sleep_in_c(sleep: Callable[..., _T], *args: object) -> _T:
    """A greenlet that slept in C would stop the whole program, so a real thread does it."""
    if not in_use():
        return sleep(*args)
    result: _T = sys.modules["gevent"].get_hub().threadpool.apply(sleep, args)
    return result
