"""Taking a step until it succeeds: in a thread, in an event loop, or for several ends at once.

A step never waits. It returns its result, or a list of blockers: see _native/sync/waiting.h.
"""

import select
from collections.abc import Callable, Iterable
from typing import TypeVar

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.runtime import waking
from xipc.runtime.deadline import Deadline
from xipc.runtime.waking import Bell, Blocker

until, until_async = ext.until, waking.until_async


class Doorbell:
    """The bell behind a file descriptor. `look` is a step that takes nothing.

    An owner that rings the bell itself wakes a loop sooner than the thread for watches does. It
    does so when it promises a value on the cell `rung_for`, if `ask` has been called since it last
    did.
    """

    def __init__(
        self,
        look: Callable[[], object],
        bell: Bell | None = None,
        rung_for: ext.Cell | None = None,
        ask: Callable[[], object] = lambda: None,
    ) -> None:
        self._look, self._rung_for, self._ask = look, rung_for, ask
        self.bell = bell or Bell()
        self._watches: list[ext.Watch] = []

    def set_bell(self) -> bool:
        """Leave the bell readable only if a step has a result or an error; return whether so."""
        news = True
        try:
            self._watches = []
            self.bell.silence()
            watches = self._watch_for_interrupts()
            self._ask()  # before the look, so that what comes after it rings the bell
            if isinstance(blockers := self._look(), list):
                self._watches, news = watches + self._watch(blockers), False
        except XipcError:
            pass  # the next step raises it
        finally:
            if news:
                self.bell.ring()
        return news

    async def sleep(self, blockers: list[Blocker], seconds: float) -> None:
        """Others share the bell, so it is rung again unless this goes on to sleep."""
        watches, slept = [], False
        try:
            self.bell.silence()
            watches = self._watch_for_interrupts() + self._watch(blockers)
            self._ask()
            if not ext.any_met(blockers):
                await waking.sleep_on(self.bell, Deadline(seconds))
                slept = True
        finally:
            del watches
            if not slept:
                self.bell.ring()

    def _watch_for_interrupts(self) -> list[ext.Watch]:
        return [self.bell.watch(self._rung_for)] if self._rung_for else []

    def _watch(self, blockers: list[Blocker]) -> list[ext.Watch]:
        others = (b for b in blockers if b[0] is not self._rung_for or b[2] != ext.PROMISE)
        return [self.bell.watch(*blocker) for blocker in others]


class Waitable:
    def _ringer(self) -> Doorbell | None:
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
        with ext.traced("xipc.wait"):
            poller.poll(1e3 * deadline.left(1.0))
