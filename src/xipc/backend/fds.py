"""The file descriptors that keep memory allocated, so that a forked child can close its copies.

Forget one before closing it, or the child could close what has since been given its number.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

_held: set[tuple[int, int]] = set()  # several holders may have one fd
_kept: set[tuple[int, int]] = set()


def note(holder: int, fds: Iterable[int]) -> None:
    _held.update([(holder, fd) for fd in fds])


def keep(holder: int, fds: Iterable[int]) -> None:
    """Leave these open in forked children: the user has them, and may mean a child to."""
    _kept.update([(holder, fd) for fd in fds])


def forget(holder: int, fds: Iterable[int]) -> None:
    pairs = [(holder, fd) for fd in fds]
    _held.difference_update(pairs)
    _kept.difference_update(pairs)


def close_inherited() -> None:
    for fd in {fd for _, fd in _held} - {fd for _, fd in _kept}:
        with suppress(OSError):
            os.close(fd)
    _held.clear()
    _kept.clear()
