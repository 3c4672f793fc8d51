"""Before a sender goes: seeing that what it has sent will arrive, or saying that it is lost."""

import os
from contextlib import nullcontext, suppress

from xipc._native import ext
from xipc.backend.errors import PeerLostError, WaitTimeoutError, XipcError
from xipc.channel.sender_ring import TO_DROP, Recipient, SenderRing
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import GRACE, PATIENCE


def see_delivered(ring: SenderRing) -> None:
    """Return once the receivers need nothing more of this process. Raises if anything is lost."""
    with suppress(WaitTimeoutError):  # the first receiver may be starting up just now
        Deadline(GRACE).poll(lambda: not ring.survey(), "", longest=0.01)
    _await_the_stream(ring)
    with suppress(WaitTimeoutError) if ring.max_held else nullcontext():  # `latest` owes nothing
        _await_mappings(ring, Deadline(GRACE))
    check_nothing_lost(ring)


def await_readers(ring: SenderRing) -> None:
    """For memory that goes with this process: stay for as long as others go on reading it."""

    def loads() -> list[int]:
        ring.survey()
        return [m.active for m in ring.members if m.present and m.who.pid != os.getpid()]

    with suppress(WaitTimeoutError):
        while any(before := loads()):
            Deadline(GRACE).poll(lambda: loads() != before, "", longest=0.01)


def hurry(ring: SenderRing) -> None:
    """After a failure: give what was sent a moment to arrive, as the process may exit next."""
    deadline = Deadline(GRACE)
    with suppress(XipcError):
        ring.filled.wait(ring.published, deadline, None)
        _await_mappings(ring, deadline)


def check_nothing_lost(ring: SenderRing) -> None:
    if lost := ring.survey() + ring.lost:
        raise PeerLostError(
            f"the channel {ring.name!r} has ended, and no receiver took {lost} of its messages: "
            f"none had joined, or it died first. Call wait_for_receivers. {TO_DROP}"
        )


def _await_the_stream(ring: SenderRing) -> None:
    """Exit would kill the stream."""
    filled, patience = ring.filled.cell, Deadline(PATIENCE)
    while (finished := filled.value()) < ring.published and any(m.present for m in ring.members):
        if filled.wait(finished + 1, patience.left(0.1)):
            patience = Deadline(PATIENCE)
        elif filled.failure() or not patience.left():
            raise patience.error(
                f"the sender's own stream to finish message {finished + 1} of the channel "
                f"{ring.name!r}, which is lost with those after it"
            )


def _await_mappings(ring: SenderRing, deadline: Deadline) -> None:
    deadline.poll(lambda: not _unready(ring), lambda: _name_the_unready(ring))


def _unready(ring: SenderRing) -> list[Recipient]:
    """The receivers that have yet to map a slot that may hold a message for them."""
    ring.survey()
    present = (member for member in ring.members if member.present)
    return [
        member
        for member in present
        if (member.unread or (ring.max_held and ring.added))
        and not (member.ready and member.row.load(ext.ROW_MAPPED) >= ring.generation)
    ]


def _name_the_unready(ring: SenderRing) -> str:
    names = ", ".join(member.title for member in _unready(ring))
    return f"{names} to map the newest slots of the channel {ring.name!r}, whose messages are lost"
