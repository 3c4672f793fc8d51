"""Keeping Python's cycle collector out of bulk work."""

import gc
from contextlib import AbstractContextManager, nullcontext

_BULK = 1000
_UNCHANGED = nullcontext()


class _Paused(AbstractContextManager[None]):
    def __enter__(self) -> None:
        gc.disable()

    def __exit__(self, *exc_info: object) -> None:
        gc.enable()


def paused_for(items: int) -> AbstractContextManager[None]:
    """Making many objects sets off full collections, each of which walks a framework's heap."""
    return _Paused() if items >= _BULK and gc.isenabled() else _UNCHANGED
