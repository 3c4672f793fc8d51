"""Telling whether what ends an item or a receiver means that its user has failed."""

import gc
import inspect
import sys
import traceback
from dis import get_instructions, opname
from functools import lru_cache
from types import CodeType, FrameType, TracebackType

from xipc.memory.frameworks.aliases import OWN_REFERENCES, drop_snapshot
from xipc.runtime.exiting import is_failure

_RAISED = b"the worker raised an exception"
_OURS = ("xipc", "xipc.channel", "xipc.queue", "xipc.service")
_AWAITING = ("YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT", "END_SEND")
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


def text_of_dropping(cause: BaseException) -> bytes | None:
    """As `text_of`, for an item that is dropped unreleased. Some programs drop every item, so this
    never searches for a traceback."""
    if not isinstance(cause, GeneratorExit):
        return text_of(cause)
    frame = sys._getframe().f_back
    return _RAISED if frame and _ends_a_handler(frame.f_code.co_code, frame.f_lasti) else None


def about_to_be_replaced() -> object:
    """What the user's `name = call()` would have dropped, had that call not failed; or `None`."""
    if (frame := _users_frame()) is None or not (name := _target(frame.f_code, frame.f_lasti)):
        return None
    value = frame.f_locals.get(name)
    drop_snapshot(frame)
    return value if sys.getrefcount(value) == OWN_REFERENCES else None


@lru_cache(64)
def _target(code: CodeType, at: int) -> str | None:
    """The variable that gets the result of the call or the `await` there."""
    for step in get_instructions(code):
        if step.offset > at and step.opname not in _AWAITING:
            stores = step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF"))
            name = step.argval[0] if isinstance(step.argval, tuple) and stores else step.argval
            return name if stores else None
    return None


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") in _OURS:
        frame = frame.f_back
    return frame


def _dropped_for_an_exception() -> bool:
    """Python does not say why it drops something, but the frame that does so is on the stack.

    A loop over a generator, such as `tqdm(q)`, closes that after `break` and after an exception
    alike. The names of a function that has raised are dropped only when the exception is.
    """
    frame = _users_frame()
    while frame is not None:
        code, at = frame.f_code.co_code, frame.f_lasti
        if _ends_a_handler(code, at):
            return True
        if (doing := opname[code[at]]) in _AFTER_BREAK:
            return False
        if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            return doing == "RERAISE" or _has_raised_here(frame)
        if doing not in _WHILE_CLOSED and _has_raised_here(frame):
            return True
        frame = frame.f_back
    return False


def _ends_a_handler(code: bytes, at: int) -> bool:
    """`except ... as error` ends with two more instructions, which set that name to `None`."""
    if opname[code[at]] == "POP_EXCEPT":
        return True
    if at < 4 or opname[code[at - 4]] != "POP_EXCEPT":
        return False
    return opname[code[at + 2]].startswith("DELETE_")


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
