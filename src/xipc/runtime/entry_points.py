"""Handing a backend's `EntryPoints` to the C module, as numbers."""

from functools import partial

from xipc._native import ext
from xipc.backend import Driver, EntryPoints, NativeCall

# Both are in the order of the enums in _native/driver.c.
ENTRIES = (
    *("get_current", "set_current", "clear_error", "swap_capture_mode", "capturing"),
    *("independent", "query", "write", "wait", "copy", "record", "query_event", "identity"),
)
OPERANDS = ("stream", "ptr", "value", "dst", "src", "nbytes", "event", "out")
_MOST_ARGUMENTS = 6


def calls_of(driver: Driver) -> ext.Calls:
    return ext.Calls(driver, driver.inline_default_stream, partial(_table, driver))


def _table(driver: Driver) -> tuple[int, int, int, list[object]]:
    points = driver.entry_points() or EntryPoints()
    rows = [_row(getattr(points, name) or NativeCall(0, ())) for name in ENTRIES]
    return points.current, points.relaxed, points.not_ready, rows


def _row(call: NativeCall) -> object:
    arguments = [*call.arguments, *[0] * (_MOST_ARGUMENTS - len(call.arguments))]
    operands = tuple(OPERANDS.index(a) if isinstance(a, str) else -1 for a in arguments)
    return call.address, operands, tuple(0 if isinstance(a, str) else a for a in arguments)
