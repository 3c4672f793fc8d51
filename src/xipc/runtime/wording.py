"""Pieces of errors' and warnings' text."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")


def some_of(names: Collection[_T], most: int = 3, spell: Callable[[_T], str] = repr) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(spell, islice(names, most))) + more or "nothing"
