"""What a trainer tells an engine's workers, and the page on which they answer."""

from msgspec import Struct

REPORT_BYTES, MOST_WORKERS = 1024, 256
"""Each worker has that much of the report, for `DONE` or for the text of its error."""
DONE = "done"
UNDER_WAY = "under way"
"""Below the report's name: a signal that fails when the push ends, in whatever way."""


class Source(Struct, forbid_unknown_fields=True):
    """A trainer's rank, as a publisher or a sender."""

    name: str
    backend: str | None = None
    """By default, the worker's own."""
    device: str | None = None
    """Its UUID."""


class Order(Struct, forbid_unknown_fields=True):
    sources: list[Source]
    lock_step: bool = False
    timeout: float = 300.0
    report: str | None = None
    """An export of the trainer's. With one, the sources serve for a single push."""
    strict: bool = True
    """Whether the weights must cover the whole model."""
