"""Checks of the users' numbers."""

import operator
from typing import SupportsIndex

SIZE_LIMIT = 1 << 47


def integer(name: str, value: SupportsIndex, below: int = SIZE_LIMIT, least: int = 0) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        value = operator.index(value)
    if not least <= value < below:
        raise ValueError(f"{name} must be from {least} to {below - 1}, not {value}")
    return value


def count(name: str, given: int | None, most: int = SIZE_LIMIT - 1) -> int | None:
    """At least 1, or `None` for the default."""
    return None if given is None else integer(name, given, most + 1, least=1)


def seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds or None, not {type(value).__name__}")
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {value}")
    return value


def choice(name: str, value: bool | None) -> bool | None:
    if value is not None and type(value) is not bool:
        raise TypeError(f"{name} must be True, False or None, not {type(value).__name__}")
    return value


def flag(name: str, value: bool) -> bool:
    if type(value) is not bool:
        raise TypeError(f"{name} must be True or False")
    return value
