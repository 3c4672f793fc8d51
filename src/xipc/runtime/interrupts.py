"""Steps that Ctrl-C must not leave half done."""

import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from typing import TypeVar

from xipc._native import ext
from xipc.runtime.deadline import Deadline

_T = TypeVar("_T")

uninterrupted = ext.uninterrupted
"""Make a call, and only then run the signal handlers that became due meanwhile.

It costs some system calls, so it is for steps that open or map something. A wait of no fixed length
inside it must be `interruptible`.
"""
interruptible = ext.interruptible

ext.link(get_handler=_signal.getsignal, set_handler=_signal.signal)  # `signal`'s own are slower


def holding(
    lock: "threading.RLock", deadline: Deadline, awaited: str, call: Callable[[], _T]
) -> _T:
    """Make the call under `lock`, as `with lock` would even at Ctrl-C, but with a time-out."""
    if lock._is_owned():  # type: ignore[attr-defined]
        return call()
    try:
        while not lock.acquire(timeout=deadline.left(0.25)):
            if not deadline.left():
                raise deadline.error(awaited)
        return call()
    finally:
        try:  # noqa: SIM105 - `suppress` would give Ctrl-C a moment to skip the release
            lock.release()
        except RuntimeError:
            pass


def despite_ctrl_c(call: Callable[[], object]) -> None:
    """Run `call`, and again if Ctrl-C cuts it short; then re-raise. It must be safe to repeat."""
    try:
        call()
    except (KeyboardInterrupt, SystemExit):
        call()
        raise
