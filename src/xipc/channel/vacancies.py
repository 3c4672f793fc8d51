"""The places of receivers that reconnect, are to get every message, and have failed.

A supervisor is likely to start such a one again. Until then the sender keeps its messages, in more
slots, and does not wait for it. See `succeed` in _native/channel/sender.c.
"""

import weakref

from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import IDLE, PATIENCE, Job
from xipc.runtime.retirer import log


def open_among(ring: SenderRing) -> list[Recipient]:
    """Those who have failed and have no successor, whether or not their places are still kept."""
    ring.survey()
    failed = (member for member in ring.members if member.awaits_a_successor)
    return [] if ring.carries_transfers else list(failed)


def are_owed(ring: SenderRing) -> bool:
    return any(member.vacant and member.next <= ring.published for member in open_among(ring))


def missed_by(joiner: Recipient, before: list[Recipient]) -> int:
    """How many messages could not be kept for it. `before` were open until it joined."""
    if not (joiner.reconnects and before) or joiner.backlog:
        return 0
    predecessor = next((member for member in before if member.succeeded), before[0])
    predecessor.succeeded = True
    return max(0, joiner.first_seq - predecessor.next)


def give_up_all(ring: SenderRing) -> None:
    for member in open_among(ring):
        _give_up(member, ring)


def _give_up(member: Recipient, ring: SenderRing) -> None:
    member.keeps_place = False
    ring.survey()
    if member.awaits_a_successor and member.next <= ring.published and not member.was_given_up:
        member.was_given_up = True
        log.warning(
            "channel %r: no receiver has taken the place of %s, so the messages from %d on are no "
            "longer kept for one",
            *(ring.name, member.title, member.next),
        )


def keep_for_a_while(member: Recipient, ref: "weakref.ref[SenderRing]") -> Job:
    deadline = Deadline(PATIENCE)
    while deadline.left() and member.keeps_place and ref():
        yield IDLE / 4
    if ring := ref():
        _give_up(member, ring)
