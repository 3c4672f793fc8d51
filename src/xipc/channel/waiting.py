"""Waiting for any of several receivers."""

import select
from collections.abc import Iterable

from xipc.channel.receiver import Receiver
from xipc.runtime.deadline import Deadline


def wait(receivers: Iterable[Receiver], timeout: float | None = None) -> list[Receiver]:
    """Those of `receivers` that have something, have ended or have failed, in the order given.

    It sleeps until there is one, takes nothing, and returns an empty list after `timeout` seconds.
    """
    receivers, deadline = list(receivers), Deadline(timeout)
    for receiver in receivers:
        if not isinstance(receiver, Receiver):
            raise TypeError(f"only a Receiver can be waited for, not a {type(receiver).__name__}")
    if not receivers and timeout is None:
        raise ValueError("there is nothing to wait for, and no timeout")
    ends = [receiver._end_unless_closed() for receiver in receivers]
    for receiver in receivers:
        receiver._hurry_transfer()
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
