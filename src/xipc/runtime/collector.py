"""Keeping Python's cycle collector out of bulk work."""

import gc
from contextlib import AbstractContextManager, nullcontext

_BULK = 1000
_FEW_FROZEN = 1000  # Python 3.12 freezes some hundreds by itself
_UNCHANGED = nullcontext()


class _Paused(AbstractContextManager[None]):
    def __enter__(self) -> None:
        gc.collect(1)  # the program's own young garbage, which `__exit__` would make old
        gc.disable()

    def __exit__(self, *exc_info: object) -> None:
        # Freezing and unfreezing moves the new objects to the oldest generation without a walk. It
        # is skipped if the program has frozen its own heap, which must stay frozen.
        if gc.get_freeze_count() < _FEW_FROZEN:
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def paused_for(items: int) -> AbstractContextManager[None]:
    """Pause the collector if `items` is large: each full collection walks a framework's heap."""
    return _Paused() if items >= _BULK and gc.isenabled() else _UNCHANGED
