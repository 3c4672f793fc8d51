"""Telling whether what ends an item or a receiver means that its user has failed."""

import gc
import inspect
import sys
import traceback
from contextvars import ContextVar
from dis import opname
from types import FrameType, TracebackType

from xipc.memory.frameworks.aliases import drop_snapshot
from xipc.runtime.exiting import is_failure
from xipc.runtime.waking import running_task

RAISED = b"the worker raised an exception"
_OURS = ("xipc", "xipc.channel", "xipc.queue", "xipc.service")
_EXITS = ("__exit__", "__aexit__")
"""As of `contextlib`'s managers, which close a generator or drop its names."""
_AFTER_BREAK = ("POP_TOP", "POP_ITER")
_WHILE_CLOSED = ("YIELD_VALUE", "RESUME", "RERAISE")
"""Where a generator is while `GeneratorExit` passes through it."""
_generator_failed = ContextVar("xipc_generator_failed", default=False)
"""Of the async generator that was dropped last. The task that closes it inherits this."""


def text_of(error: BaseException | None) -> bytes | None:
    """Why an item that `error` has ended is unfinished, in the words that a requester gets.

    `GeneratorExit` stands for being dropped, along with a generator, an iterator or a frame.
    """
    if isinstance(error, GeneratorExit) or _cancels_a_closing(error):
        return RAISED if _dropped_for_an_exception() else None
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
    if frame and frame.f_code.co_name in _EXITS:
        error = _exception_given_to(frame)
        return None if isinstance(error, GeneratorExit) else text_of(error)
    return RAISED if frame and _ends_a_handler(frame.f_code.co_code, frame.f_lasti) else None


def note_why_generator_dropped() -> None:
    if running_task() and (failed := _dropped_for_an_exception()) != _generator_failed.get():
        _generator_failed.set(failed)


def _cancels_a_closing(error: BaseException | None) -> bool:
    """A loop that is about to stop cancels the task that was to close an async generator."""
    task = running_task() if type(error).__name__ == "CancelledError" else None
    return task is not None and type(task.get_coro()).__name__ == "async_generator_athrow"


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") in _OURS:
        frame = frame.f_back
    return frame


def _dropped_for_an_exception() -> bool:
    """Python does not say why it drops something, but the frame that does so is on the stack.

    A loop over a generator, such as `tqdm(q)`, closes that after `break` and after an exception
    alike. The names of a function that has raised are dropped only when the exception is.
    """
    frame, closes_async = users_frame(), False
    while frame is not None:
        code, at, flags = frame.f_code.co_code, frame.f_lasti, frame.f_code.co_flags
        if _ends_a_handler(code, at):
            return True
        if (doing := opname[code[at]]) in _AFTER_BREAK:
            return False
        if frame.f_code.co_name in _EXITS:
            if not isinstance(error := _exception_given_to(frame), GeneratorExit):
                return is_failure(error)
        elif not flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            if closes_async and not flags & inspect.CO_COROUTINE:
                return _generator_failed.get()
            return doing == "RERAISE" or _has_raised_here(frame)
        elif doing not in _WHILE_CLOSED and _has_raised_here(frame):
            return True
        frame, closes_async = frame.f_back, bool(flags & inspect.CO_ASYNC_GENERATOR)
    return False


def _exception_given_to(frame: FrameType) -> BaseException | None:
    values = list(frame.f_locals.values())
    drop_snapshot(frame)
    values += [each for value in values if type(value) is tuple for each in value]
    return next((value for value in values if isinstance(value, BaseException)), None)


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
