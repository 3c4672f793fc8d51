"""What the names of a loop that releases nothing would have let go of, had its `get` not failed."""

import sys
from dis import Instruction, get_instructions
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from xipc._native import ext
from xipc.memory.frameworks.aliases import OWN_REFERENCES
from xipc.service.failures import users_frame

_AWAITING = ("YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT", "END_SEND")
_LOOPING = ("GET_ITER", "FOR_ITER")


def about_to_be_replaced() -> list[object]:
    """The value of `name` in the user's `name = call()` or `for name in call()`, or a list's items.

    It leaves out what has another reference. That of a `for` loop's variable does not count.
    """
    if (frame := users_frame()) is None or not (name := _target(frame.f_code, frame.f_lasti)):
        return []
    value = frame.f_locals.get(name)
    variables = _loop_variables(frame.f_code) if isinstance(value, list) else ()
    looped = [id(frame.f_locals.get(each)) for each in variables]
    ext.drop_snapshot(frame)
    if sys.getrefcount(value) != OWN_REFERENCES:
        return []
    if not isinstance(value, list):
        return [value]
    return [
        each
        for each in list.__iter__(value)
        if sys.getrefcount(each) == OWN_REFERENCES + looped.count(id(each))
    ]


@lru_cache(64)
def _target(code: CodeType, at: int) -> str | None:
    """The variable that gets the result of the call or the `await` there."""
    later = (step for step in get_instructions(code) if step.offset > at)
    return next((_stored_by(s) for s in later if s.opname not in _AWAITING + _LOOPING), None)


@lru_cache(64)
def _loop_variables(code: CodeType) -> set[str]:
    steps = pairwise(get_instructions(code))
    return {_stored_by(step) or "" for before, step in steps if before.opname == "FOR_ITER"}


def _stored_by(step: Instruction) -> str | None:
    if not step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF")):
        return None
    return str(step.argval[0] if isinstance(step.argval, tuple) else step.argval)
