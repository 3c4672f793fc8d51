"""Telling whether what ends an item or a receiver means that its user has failed."""

import gc
import inspect
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dis import get_instructions, opname
from functools import lru_cache
from types import CodeType, FrameType, TracebackType

from xipc._native import ext
from xipc.runtime.exiting import is_failure
from xipc.runtime.waking import running_task

RAISED = b"the worker raised an exception"
_OURS = frozenset(("xipc", "xipc.channel", "xipc.queue", "xipc.service"))
ext.link(own_packages=_OURS)
_EXITS = ("__exit__", "__aexit__", "_exit_wrapper")
"""As of `contextlib`'s managers, which close a generator or drop its names."""
_ANSWER_BY_RAISING = ("__next__", "__anext__", "__getattr__")
_CLOSES = ("close", "aclose")
_CALLING = ("PRECALL", "CALL", "GET_AWAITABLE", "LOAD_CONST", "SEND", "YIELD_VALUE")
_AFTER_BREAK = ("POP_TOP", "POP_ITER")
GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_WHILE_CLOSED = ("YIELD_VALUE", "RESUME", "RERAISE", "CLEANUP_THROW")
"""Where a generator is while `GeneratorExit` passes through it."""
_generator_failed = ContextVar("xipc_generator_failed", default=False)
"""Of the async generator that was dropped last. The task that closes it inherits this."""


def text_of(error: BaseException | None) -> bytes | None:
    """Why an item that `error` has ended is unfinished, in the words that a requester gets.

    `GeneratorExit` stands for being dropped, along with a generator, an iterator or a frame.
    """
    cancelled = type(error).__name__ == "CancelledError" and _in_a_closing_task()
    if cancelled or isinstance(error, GeneratorExit):
        return RAISED if dropped_for_an_exception() else None
    if error is None or not is_failure(error):
        return None
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"the worker raised {text}".encode(errors="backslashreplace")


def has_raised(run: ext.Run, closed: Callable[[], bool] = lambda: True) -> bool:
    """Whether an exception has ended that function, or one of its callers.

    One that a generator has only passed on may be `GeneratorExit`, and `closed` says if it was.
    That of `sys.exit` is dropped with no function running, and exit has rules of its own.
    """
    for code, at in run.endings():
        last, argument = opname[code.co_code[at]], code.co_code[at + 1]
        raises = last == "RAISE_VARARGS"
        if last.startswith("RETURN_") or (raises and code.co_name in _ANSWER_BY_RAISING):
            continue
        passes_on = last == "RERAISE" or (raises and not argument)
        if not (code.co_flags & GENERATORS and (closed() if passes_on else last in _WHILE_CLOSED)):
            return users_frame() is not None
    return False


def is_closing_a_generator() -> bool:
    if (frame := users_frame()) is None:
        return False
    return frame.f_code.co_name in _EXITS or _calls_close(frame.f_code, frame.f_lasti)


def note_async_generator_dropped() -> None:
    if running_task() and (failed := dropped_for_an_exception()) != _generator_failed.get():
        _generator_failed.set(failed)


def _in_a_closing_task() -> bool:
    """A task closes each async generator that is dropped. A loop that stops may cancel it."""
    task = running_task()
    return task is not None and type(task.get_coro()).__name__ == "async_generator_athrow"


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") in _OURS:
        frame = frame.f_back
    return frame


def dropped_for_an_exception(search: bool = True) -> bool:
    """Python does not say why it drops something, but the frame that does so is on the stack.

    A loop over a generator, such as `tqdm(q)`, closes that after `break` and after an exception
    alike. The names of a function that has raised are dropped only when the exception is.
    """
    frame, closes_async = users_frame(), _in_a_closing_task()
    while frame is not None:
        code, at, flags = frame.f_code.co_code, frame.f_lasti, frame.f_code.co_flags
        if _ends_a_handler(code, at):
            return True
        if (doing := opname[code[at]]) in _AFTER_BREAK:
            return False
        if _closes_one_in_a_handler(frame):
            return True
        if frame.f_code.co_name in _EXITS:
            if not isinstance(error := _exception_given_to(frame), GeneratorExit):
                return is_failure(error)
        elif not flags & GENERATORS:
            if closes_async and not flags & inspect.CO_COROUTINE:
                return _generator_failed.get()
            return doing == "RERAISE" or (search and _has_raised_here(frame))
        elif search and doing not in _WHILE_CLOSED and _has_raised_here(frame):
            return True
        frame, closes_async = frame.f_back, bool(flags & inspect.CO_ASYNC_GENERATOR)
    return False


def _closes_one_in_a_handler(frame: FrameType) -> bool:
    error = sys.exception()
    while isinstance(error, GeneratorExit):
        error = error.__context__
    if error is None or not is_failure(error):
        return False
    return error.__traceback__ is None or _calls_close(frame.f_code, frame.f_lasti)


@lru_cache(64)
def _calls_close(code: CodeType, at: int) -> bool:
    loads = [s for s in get_instructions(code) if s.offset <= at and s.opname not in _CALLING]
    return loads[-1].opname in ("LOAD_METHOD", "LOAD_ATTR") and loads[-1].argval in _CLOSES


def _exception_given_to(frame: FrameType) -> BaseException | None:
    values = list(frame.f_locals.values())
    ext.drop_snapshot(frame)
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
