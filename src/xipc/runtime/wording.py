"""Pieces of errors' and warnings' text."""

import sys
import warnings
from collections.abc import Callable, Collection
from itertools import islice
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")

_PACKAGE = f"{Path(__file__).parents[1]}/"


def some_of(names: Collection[_T], most: int = 3, spell: Callable[[_T], str] = repr) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(spell, islice(names, most))) + more or "nothing"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in xipc the caller is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
