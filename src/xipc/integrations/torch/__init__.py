"""`torch.multiprocessing` by way of xipc, for PyTorch 2.11 and later. See docs/from-torch.md."""

import multiprocessing
import threading
from contextlib import ExitStack

from xipc.integrations.parcels import pickle_ttl
from xipc.integrations.torch import ordering, reducers
from xipc.integrations.torch.moving import share_
from xipc.integrations.torch.pool import shared_pool

__all__ = ["install", "share_", "shared_pool", "uninstall"]

_lock = threading.Lock()
_undo: list[ExitStack] = []


def install() -> None:
    """Send tensors by xipc wherever `multiprocessing` pickles them, here and in later children.

    What xipc cannot share goes by PyTorch's route. Calling it again changes nothing.

    Raises:
        RuntimeError: PyTorch is too old.

    Examples:
        >>> xipc.integrations.torch.install()
        >>> xipc.integrations.torch.uninstall()
    """
    pickle_ttl()  # a wrong setting is refused here, and not on a queue's thread
    with _lock, ExitStack() as stack:
        if not _undo:
            reducers.take_over_tensors(stack)
            ordering.follow_callers_streams(stack)
            _undo.append(stack.pop_all())
        _settings()[__name__] = _Inherited()


def uninstall() -> None:
    """Go back to PyTorch's route. Tensors that are under way still arrive.

    Examples:
        >>> xipc.integrations.torch.uninstall()
    """
    with _lock:
        _settings().pop(__name__, None)
        while _undo:
            _undo.pop().close()


class _Inherited:
    """A spawned child unpickles this before it runs anything of the user's."""

    def __reduce__(self) -> tuple[object, ...]:
        return _install_in_a_child, ()


def _install_in_a_child() -> _Inherited:
    install()
    return _Inherited()


def _settings() -> dict[str, object]:
    """Every new `Process` takes a copy, as it does of the authentication key in them."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]
