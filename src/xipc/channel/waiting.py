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
    """Those receivers, subscribers and queues that have something, have ended or have failed.

    It sleeps until there is one, takes nothing, and returns an empty list after `timeout` seconds.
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
    ends = [receiver._ringer() for receiver in receivers]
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
