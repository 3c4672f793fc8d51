"""A channel's life in its sender's process, from the export of its ring until it is ended."""

import weakref
from collections.abc import Callable
from contextlib import suppress

from xipc.backend.errors import XipcError
from xipc.channel.sender_ring import SenderRing
from xipc.runtime import fork
from xipc.runtime.reaper import GRACE, IDLE, Job, the_reaper
from xipc.sync.timeline import Cause


class OpenChannel:
    """A channel, listed in `siblings` until it ends. It outlives its Sender for its receivers."""

    def __init__(self, ring: SenderRing, siblings: "set[OpenChannel]") -> None:
        self.ring: SenderRing | None = ring
        self.revoke: Callable[[], object] = lambda: None
        self.on_end: Callable[[], Callable[[], object] | None] = lambda: None
        self.replaced = False
        self._siblings, self._born = siblings, fork.generation

    def give_to(self, sender: object, on_end: Callable[[], object]) -> None:
        """Tie the channel to `sender`. `on_end` must be its method, and is held weakly."""
        self.on_end = weakref.WeakMethod(on_end)
        self._siblings.add(self)
        the_reaper().when_dropped(sender, self._end_once_unheard())

    def note_replacement(self) -> None:
        """Another export has its name, so no receiver can join any more."""
        self.replaced = True
        the_reaper().start(self._end_once_unheard())

    def end(self, cleanly: bool) -> None:
        ring, self.ring = self.ring, None
        if on_end := self.on_end():
            on_end()
        self._siblings.discard(self)
        if ring is None or self._born != fork.generation:
            return
        ring.end(cleanly)
        self.revoke()
        ring.lender.close()
        if any(member.present for member in ring.members):
            with suppress(XipcError):  # the process may be about to exit, which kills its streams
                ring.filled.wait(ring.published, GRACE, None)
        if not cleanly:
            ring.filled.fail(Cause.OWNER_CLOSED)
            ring.ring_bells()

    def _end_once_unheard(self) -> Job:
        """End the channel once it has no receivers.

        Any sooner, and they would take a Sender that an error dropped for a finished job.
        """
        while self._has_receivers():
            yield IDLE / 4
        self.end(cleanly=True)

    def _has_receivers(self) -> bool:
        ring = self.ring
        return ring is not None and any(member.present for member in ring.members)
