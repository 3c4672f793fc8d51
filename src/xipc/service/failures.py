"""Telling whether what ends an item or a receiver means that its user has failed."""

import gc
import inspect
import sys
import traceback
from dis import opname
from types import FrameType, GeneratorType, TracebackType

from xipc._native import ext
from xipc.runtime.exiting import is_failure

_RAISED = b"the worker raised an exception"
_COLLECTED = b"the worker left it to the cycle collector"
_OURS = ("xipc", "xipc.channel", "xipc.queue", "xipc.service")
_AFTER_BREAK = ("POP_TOP", "POP_ITER")
_WHILE_CLOSED = ("YIELD_VALUE", "RESUME", "RERAISE")
"""Where a generator is while `GeneratorExit` passes through it."""


def text_of(error: BaseException | None) -> bytes | None:
    """Why an item that `error` has ended is unfinished, in the words that a requester gets.

    `GeneratorExit` stands for being dropped, along with a generator, an iterator or a frame.
    """
    if isinstance(error, GeneratorExit):
        return _RAISED if _dropped_for_an_exception() else None
    if error is None or not is_failure(error):
        return None
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"the worker raised {text}".encode(errors="backslashreplace")


def text_of_dropping(cause: BaseException, collected: bool) -> bytes | None:
    """As `text_of`, for an item that is dropped unreleased."""
    return _COLLECTED if collected else text_of(cause)


def _dropped_for_an_exception() -> bool:
    """Python does not say why it drops something, but the frame that does so is on the stack.

    A loop over a generator, such as `tqdm(q)`, closes that after `break` and after an exception
    alike.
    """
    if ext.goes_with_a_traceback():
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") in _OURS:
        frame = frame.f_back
    while frame is not None:
        if (doing := opname[frame.f_code.co_code[frame.f_lasti]]) in _AFTER_BREAK:
            return False
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return doing == "RERAISE" or _has_raised_here(frame)
        if doing not in _WHILE_CLOSED and _has_raised_here(frame):
            return True
        frame = frame.f_back
    return False


def _has_raised_here(frame: FrameType) -> bool:
    """Searching for a traceback is slow, so first see whether anything else refers to the frame."""
    own = sys._getframe()
    try:
        if sys.getrefcount(frame) <= sys.getrefcount(own) + 1:  # the caller has it too
            return False
    finally:
        del own
    found = (each for each in gc.get_referrers(frame) if isinstance(each, TracebackType))
    return frame.f_lasti in [each.tb_lasti for each in found]


ext.know_frames(FrameType, GeneratorType)
