"""Showing other people's text, sizes and times."""

from rich.filesize import pick_unit_and_suffix
from rich.text import Text

from xipc.sharing.protocol.messages import printable


def plain(text: object, style: str = "") -> Text:
    """`text` as it is, with neither rich's markup nor a terminal's escapes in effect."""
    return Text(printable(str(text)), style)


def size(nbytes: int) -> str:
    unit, suffix = pick_unit_and_suffix(nbytes, ["bytes", "KiB", "MiB", "GiB", "TiB"], 1024)
    return f"{nbytes / unit:,.{0 if unit == 1 else 1}f} {suffix}"


def duration(seconds: float) -> str:
    unit, suffix = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{seconds / unit:,.1f} {suffix}"
