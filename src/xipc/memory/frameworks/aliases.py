"""Telling a name that is still bound to an array from an alias of its memory.

A `memoryview` or `torch.from_numpy` keeps an array's address, and relies on the array itself to
hold the memory. Such an array must not be emptied. All that shows of the alias is one more
reference, as with a name, and `out = memoryview(out)` even leaves the count as it was.
"""

import sys

from xipc._native import ext

_BETWEEN = {"contextlib", "xipc.memory.held", "xipc.queue.sending", "xipc.queue.reconnecting"}
"""The modules whose frames may lie between a `with` and a framework's `take_back`."""


def _count_of(argument: object) -> int:
    return sys.getrefcount(argument)


OWN_REFERENCES = _count_of(object()) + 1
"""What `sys.getrefcount` says of an argument to which only the caller has another reference."""


def is_named(array: object) -> bool:
    """Whether a variable of the code that ends a reservation is bound to `array`."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in _BETWEEN and frame.f_back:
        frame = frame.f_back
    return ext.binds(frame, array)
