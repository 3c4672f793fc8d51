"""The places of receivers that reconnect, are to get every message, and have gone unclosed.

A supervisor is likely to start such a one again. Until then the sender keeps its messages, in more
slots, and does not wait for it. succession.py says who gets a place.
"""

import weakref

from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import IDLE, PATIENCE, Job
from xipc.runtime.retirer import log


def open_among(ring: SenderRing) -> list[Recipient]:
    """Those who have no successor yet, whether or not their messages are still kept."""
    ring.survey()
    return [] if ring.carries_transfers else [m for m in ring.members if m.awaits_a_successor]


def are_owed(ring: SenderRing) -> bool:
    unfilled = (member for member in open_among(ring) if not member.has_a_stand_in)
    return any(member.vacant and member.next <= ring.published for member in unfilled)


def give_up_all(ring: SenderRing) -> None:
    for member in open_among(ring):
        _give_up(member, ring)


def keep_for_a_while(member: Recipient, ref: "weakref.ref[SenderRing]") -> Job:
    deadline = Deadline(PATIENCE)
    while deadline.left() and member.keeps_place and ref():
        yield IDLE / 4
    if ring := ref():
        _give_up(member, ring)


def _give_up(member: Recipient, ring: SenderRing) -> None:
    member.keeps_place = False
    ring.survey()
    if not member.awaits_a_successor:
        return
    if member.has_a_stand_in:
        member.retire()
    elif member.next <= ring.published and not member.was_given_up:
        member.was_given_up = True
        log.warning(
            "channel %r: no receiver has taken the place of %s, so the messages from %d on are no "
            "longer kept for one",
            *(ring.name, member.title, member.next),
        )
