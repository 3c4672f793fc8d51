"""Handing a backend's `EntryPoints` to the C module, as numbers."""

from functools import partial

from xipc._native import ext
from xipc.backend import Driver, EntryPoints, NativeCall

# Both are in the order of the enums in _native/sync/driver.c.
ENTRIES = (
    *("get_current", "set_current", "clear_error", "swap_capture_mode", "capturing"),
    *("independent", "query", "write", "wait", "copy", "record", "query_event", "identity"),
)
OPERANDS = ("stream", "ptr", "value", "dst", "src", "nbytes", "event", "out")


def calls_of(driver: Driver) -> ext.Calls:
    return ext.Calls(driver, driver.inline_default_stream, partial(_table, driver))


def _table(driver: Driver) -> tuple[int, int, int, list[object]]:
    points = driver.entry_points() or EntryPoints()
    rows = [row_of(getattr(points, name) or NativeCall(0, ())) for name in ENTRIES]
    return points.current, points.relaxed, points.not_ready, rows


def row_of(call: NativeCall) -> object:
    """Each argument becomes an operand's number, or -1 and a constant."""
    arguments = [(OPERANDS.index(a), 0) if isinstance(a, str) else (-1, a) for a in call.arguments]
    return call.address, arguments
