"""Waiting for any of several receivers, subscribers and queues."""

import select
from collections.abc import Iterable
from typing import Protocol, TypeVar

from xipc.runtime.deadline import Deadline
from xipc.runtime.waking import Bell


class Ringer(Protocol):
    @property
    def bell(self) -> Bell: ...

    def set_bell(self) -> bool:
        """Leave the bell readable only if something has come or gone wrong, and say whether."""


class Waitable:
    def _ringer(self) -> Ringer | None:
        """`None` once it is closed."""
        raise NotImplementedError


_W = TypeVar("_W", bound=Waitable)


def wait(receivers: Iterable[_W], timeout: float | None = None) -> list[_W]:
    """Sleep until any of several receivers, subscribers and queues needs attention.

    Args:
        receivers: What to watch. Nothing is taken from them.
        timeout: Seconds to wait. `None` waits for ever.

    Returns:
        Those that have something, have ended or have failed; an empty list after the time-out.

    Raises:
        TypeError: One of them is something else.

    Examples:
        >>> q.put(torch.ones(2))
        >>> xipc.wait([rx, q]) == [q]
        True
    """
    receivers, deadline = list(receivers), Deadline(timeout)
    for receiver in receivers:
        if not isinstance(receiver, Waitable):
            raise TypeError(
                "only a Receiver, Subscriber or Queue can be waited for, not a "
                + type(receiver).__name__
            )
    if not receivers and timeout is None:
        raise ValueError("there is nothing to wait for, and no timeout")
    ends = [receiver._ringer() for receiver in receivers]  # noqa: SLF001
    poller = select.poll()
    for end in ends:
        if end is not None:
            poller.register(end.bell, select.POLLIN)
    while True:
        pairs = zip(receivers, ends, strict=True)
        ready = [receiver for receiver, end in pairs if end is None or end.set_bell()]
        if ready or not deadline.left():
            return ready
        poller.poll(1e3 * deadline.left(1.0))
