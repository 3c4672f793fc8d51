"""Telling, before a test starts, that it may kill a process."""

from collections.abc import Iterator
from types import CodeType, FunctionType

import pytest


def mentions_a_kill(test: pytest.Function) -> bool:
    """Whether its parameters, its code or that of its helpers has the word."""
    functions, given = [test.function], getattr(test, "callspec", None)
    if given and "kill" in given.id.split("-"):
        return True
    for function in functions:
        for word in _words_in(function.__code__):
            if word == "kill":
                return True
            helper = function.__globals__.get(word)
            ours = isinstance(helper, FunctionType) and helper.__module__.startswith(__package__)
            if ours and helper not in functions:
                functions.append(helper)
    return False


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant
