"""Before a sender goes: seeing that what it has sent will arrive, or saying that it is lost."""

from contextlib import suppress

from xipc.backend.errors import PeerLostError, WaitTimeoutError, XipcError
from xipc.channel.sender_ring import TO_DROP, Recipient, SenderRing
from xipc.channel.vacancies import are_owed
from xipc.runtime.deadline import Deadline, await_progress
from xipc.runtime.reaper import GRACE, IDLE, PATIENCE


def see_delivered(ring: SenderRing) -> None:
    """Return once the receivers need nothing more of this process. Raises if anything is lost."""
    with suppress(WaitTimeoutError):  # the first receiver may be starting up just now
        Deadline(GRACE).poll(lambda: not (ring.survey() or are_owed(ring)), "", longest=0.01)
    _await_the_stream(ring)
    _await_mappings(ring, Deadline(GRACE))
    check_nothing_lost(ring)


def await_readers(ring: SenderRing) -> None:
    """For memory that goes with this process: stay for as long as others go on reading it."""

    def readers() -> list[Recipient]:
        ring.survey()
        owed = (member for member in ring.members if member.present and not member.backlog)
        return [member for member in owed if member.active and not member.is_this_process]

    try:
        await_progress(lambda: [member.active for member in readers()], GRACE, "")
    except WaitTimeoutError:
        if late := ", ".join(member.title for member in readers() if member.unread):
            raise PeerLostError(
                f"{late} took no message of the channel {ring.name!r} for {GRACE:g} s. The rest "
                "are lost, as this backend's memory does not outlive its process"
            ) from None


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
            f"none had joined, or it raised or died first. Call wait_for_receivers. {TO_DROP}"
        )


def _await_the_stream(ring: SenderRing) -> None:
    """Exit would kill the stream."""
    filled = ring.filled.cell

    def awaited() -> str:
        return (
            f"the sender's own stream to finish message {filled.value() + 1} of the channel "
            f"{ring.name!r}, which is lost with those after it"
        )

    def unfinished() -> int:
        failed, left = filled.failure(), max(0, ring.published - filled.value())
        if not any(member.present for member in ring.members):
            return 0
        if left and failed:
            raise Deadline(0).error(awaited())
        return left

    await_progress(unfinished, PATIENCE, awaited)


def _await_mappings(ring: SenderRing, deadline: Deadline) -> None:
    """A receiver that may skip messages is owed none, and gets only a moment."""
    with suppress(WaitTimeoutError):
        Deadline(deadline.left(IDLE / 4)).poll(lambda: not _unready(ring, skipping=True), "")
    deadline.poll(lambda: not _unready(ring), lambda: _name_the_unready(ring))


def _unready(ring: SenderRing, skipping: bool = False) -> list[Recipient]:
    """The receivers that have yet to map a slot that may hold a message for them."""
    ring.survey()
    present = (member for member in ring.members if member.present)
    return [
        member
        for member in present
        if (member.unread or (skipping and member.backlog and ring.added))
        and not ring.has_mapped_all(member)
    ]


def _name_the_unready(ring: SenderRing) -> str:
    names = ", ".join(member.title for member in _unready(ring))
    return f"{names} to map the newest slots of the channel {ring.name!r}, whose messages are lost"
