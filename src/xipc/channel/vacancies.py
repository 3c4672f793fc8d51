"""The places of receivers that reconnect, are to get every message, and have gone unclosed.

A supervisor is likely to start such a one again. Until then the sender keeps its messages, in more
slots, and does not wait for it.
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
    return any(member.vacant and member.next <= ring.published for member in open_among(ring))


def predecessor_of(joiner: Recipient, ring: SenderRing, is_known: bool) -> Recipient | None:
    """It also sets where the joiner wants to start.

    Of several places of one stage, it wants the earliest and ends the latest. So whichever of them
    it really replaces, no successor misses a message. A stage that is not yet known may be one that
    has been renamed, so it too starts at the earliest place, but ends none.
    """
    if not joiner.keeps_place or ring.carries_transfers:
        return None
    anyones = open_among(ring)
    places = [member for member in anyones if member.terms.stage == joiner.terms.stage]
    wanted = places if is_known else anyones
    joiner.next = min((member.next for member in wanted), default=_owed_from(joiner, ring))
    joiner.is_heir, joiner.heir_from = bool(places), joiner.next
    return max(places, key=lambda member: member.next, default=None)


def _owed_from(joiner: Recipient, ring: SenderRing) -> int:
    """For one that finds no open place. It is told of what it cannot get any more."""
    if joiner.terms.after:  # it has been waiting since the last sender
        return 1
    heirs = (member for member in ring.members if member.is_heir and member.present)
    copies = (member for member in heirs if member.terms.stage == joiner.terms.stage)
    # Another copy of its stage may have taken the place that was this one's.
    return min((member.heir_from for member in copies if member.is_new.left()), default=0)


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
    if member.awaits_a_successor and member.next <= ring.published and not member.was_given_up:
        member.was_given_up = True
        log.warning(
            "channel %r: no receiver has taken the place of %s, so the messages from %d on are no "
            "longer kept for one",
            *(ring.name, member.title, member.next),
        )
