"""The places of receivers that reconnect, are to get every message, and have gone unclosed.

A supervisor is likely to start such a one again. Until then the sender keeps its messages, in more
slots, and does not wait for it. Only the same copy of the stage ends a place; see identity.py.
Another copy gets the messages too, but as a stand-in: the same one may yet come.
"""

import weakref

from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import IDLE, PATIENCE, Job
from xipc.runtime.retirer import log

_MOST_KNOWN = 1024


def open_among(ring: SenderRing) -> list[Recipient]:
    """Those who have no successor yet, whether or not their messages are still kept."""
    ring.survey()
    return [] if ring.carries_transfers else [m for m in ring.members if m.awaits_a_successor]


def are_owed(ring: SenderRing) -> bool:
    unfilled = (member for member in open_among(ring) if not member.has_a_stand_in)
    return any(member.vacant and member.next <= ring.published for member in unfilled)


def predecessor_of(joiner: Recipient, ring: SenderRing) -> Recipient | None:
    """It also sets where the joiner wants to start.

    Of several places that may be its own, it wants the earliest and fills the latest. So whichever
    of them it really replaces, no successor misses a message. A copy that is not yet known may have
    been restarted with other arguments, and such a stage may have been renamed.
    """
    if not joiner.keeps_place or ring.carries_transfers:
        return None
    stage, copy, anyones = joiner.terms.stage, joiner.terms.copy, open_among(ring)
    kin = [member for member in anyones if member.terms.stage == stage and copy not in ring.known]
    own = [member for member in anyones if member.terms.copy == copy]
    places = own or [member for member in kin if not member.has_a_stand_in]
    wanted = places or kin or ([] if stage in ring.known else anyones)
    # One that has been waiting since the last sender is owed all.
    owed = 1 if joiner.terms.after else ring.known.get(copy, 0)
    joiner.next = min((member.next for member in wanted), default=owed)
    joiner.is_heir = bool(places)
    return max(places, key=lambda member: member.next, default=None)


def note_joined(joiner: Recipient, predecessor: Recipient | None, ring: SenderRing) -> None:
    for name in (joiner.terms.copy, joiner.terms.stage):
        _remember(ring, name, 0)
    if predecessor is None:
        return
    if predecessor.terms.copy == joiner.terms.copy:
        predecessor.retire()
    else:
        predecessor.has_a_stand_in = True
        if not predecessor.keeps_place:
            _give_up(predecessor, ring)


def _remember(ring: SenderRing, name: str | None, owed_from: int) -> None:
    ring.known.pop(name, None)
    ring.known[name] = owed_from
    if len(ring.known) > _MOST_KNOWN:
        ring.known.popitem(last=False)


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
        _remember(ring, member.terms.copy, member.next)
        member.retire()
    elif member.next <= ring.published and not member.was_given_up:
        member.was_given_up = True
        log.warning(
            "channel %r: no receiver has taken the place of %s, so the messages from %d on are no "
            "longer kept for one",
            *(ring.name, member.title, member.next),
        )
