"""Which of a stage's receivers that have gone is the one that a joiner replaces.

Each joiner makes up for one that has gone. If it could be any of several, it starts at the earliest
of their places. It then counts for one that closed, or else for the one with the latest place. So
whichever it really is, no later joiner misses a message.

A copy (see identity.py) replaces itself if it can. If it takes another copy's place, it is only a
stand-in: the place stays open for that copy. As a restart may change a copy, a joiner that has no
other to make up for starts there too.
"""

from collections import deque
from typing import NamedTuple

from xipc.channel import vacancies
from xipc.channel.sender_ring import Recipient, SenderRing
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import PATIENCE
from xipc.sharing.protocol.messages import Terms

_MOST_REMEMBERED = 1024


class _Gone(NamedTuple):
    terms: Terms
    next: int
    remembered: Deadline
    has_a_stand_in: bool = False


class Succession:
    def __init__(self, ring: SenderRing) -> None:
        self._ring, self._stages = ring, set[str | None]()
        self._closed = deque[_Gone](maxlen=_MOST_REMEMBERED)
        self._replaced = deque[_Gone](maxlen=_MOST_REMEMBERED)

    def note_closed(self) -> None:
        for member in self._ring.members:
            if member.has_closed and not member.is_accounted_for:
                member.is_accounted_for = True
                self._closed.append(_Gone(member.terms, 0, Deadline(PATIENCE)))

    def predecessor_of(self, joiner: Recipient) -> Recipient | None:
        """The one whose place it is to fill. This also sets where it wants to start."""
        terms = joiner.terms
        if not joiner.keeps_place or self._ring.carries_transfers:
            return None
        is_known = terms.stage in self._stages
        self._stages.add(terms.stage)
        if terms.after:  # it replaces nobody, and has been waiting since the last sender
            joiner.next = joiner.owed_from = 1
            return None
        places, closed = self._candidates(terms)
        # A stage that is not yet known may be one that has been renamed.
        wanted = places if is_known else vacancies.open_among(self._ring)
        joiner.next = min((member.next for member in wanted), default=0)
        if closed:
            self._closed.remove(closed[0])
        elif places:
            predecessor = max(places, key=lambda member: member.next)
            joiner.is_heir, joiner.owed_from = True, predecessor.next
            return predecessor
        else:
            joiner.next = joiner.owed_from = self._taken_by_another(terms) or joiner.next
        return None

    def replace(self, predecessor: Recipient, joiner: Recipient) -> None:
        """Call it once the joiner has its own claim on the messages."""
        terms, stands_in = predecessor.terms, predecessor.terms.copy != joiner.terms.copy
        self._replaced.append(_Gone(terms, predecessor.next, Deadline(PATIENCE), stands_in))
        if stands_in and predecessor.keeps_place:
            predecessor.has_a_stand_in = True
        else:
            predecessor.retire()

    def _taken_by_another(self, terms: Terms) -> int:
        """The first message of a place that has been filled, but may be this joiner's; or 0."""
        taken = [gone for gone in _recent(self._replaced) if gone.terms.stage == terms.stage]
        own = (gone.next for gone in taken if gone.terms.copy == terms.copy)
        last_of_each = {gone.terms.copy: gone for gone in taken}.values()
        awaited = (gone.next for gone in last_of_each if gone.has_a_stand_in)
        return max(own, default=min(awaited, default=0))

    def _candidates(self, terms: Terms) -> tuple[list[Recipient], list[_Gone]]:
        """Those of its own copy, if there are any; else those of its stage."""
        places = vacancies.open_among(self._ring)
        self.note_closed()
        closed = _recent(self._closed)
        own_places = [member for member in places if member.terms.copy == terms.copy]
        own_closed = [gone for gone in closed if gone.terms.copy == terms.copy]
        if own_places or own_closed:
            return own_places, own_closed
        unfilled = [m for m in places if m.terms.stage == terms.stage and not m.has_a_stand_in]
        return unfilled, [gone for gone in closed if gone.terms.stage == terms.stage]


def _recent(records: deque[_Gone]) -> list[_Gone]:
    return [gone for gone in records if gone.remembered.left()]
