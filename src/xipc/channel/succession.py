"""Which of a stage's receivers that have gone is the one that a joiner replaces.

Each joiner makes up for one that has gone. If it could be any of several, it starts at the earliest
of their places. It then counts for one that closed, or else for the one with the latest place. So
whichever it really is, no later joiner misses a message.

A copy (see identity.py) replaces itself if it can. If it takes another copy's place, it is only a
stand-in: the place stays open for that copy. As a restart may change a copy, a joiner starts there
too if it has a trait of that copy which the stand-in lacks, or if it has no other to make up for.
"""

from collections import deque
from collections.abc import Iterable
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
    served: list[frozenset[bytes]]
    """The copies that have been given its place."""

    @property
    def has_a_stand_in(self) -> bool:
        return self.terms.copy not in self.served

    def may_be(self, joiner: Terms) -> bool:
        """Whether the joiner is like it in some way in which each of those was not."""
        shared = self.terms.copy & joiner.copy
        return not any(shared <= other for other in self.served)


class Succession:
    def __init__(self, ring: SenderRing) -> None:
        self._ring, self._stages = ring, set[str | None]()
        self._closed = deque[_Gone](maxlen=_MOST_REMEMBERED)
        self._replaced = deque[_Gone](maxlen=_MOST_REMEMBERED)

    def note_closed(self) -> None:
        for member in self._ring.members:
            if member.has_closed and not member.is_accounted_for:
                member.is_accounted_for = True
                self._closed.append(_Gone(member.terms, 0, Deadline(PATIENCE), []))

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
        places, closed, is_itself = self._candidates(terms)
        # A stage that is not yet known may be one that has been renamed.
        wanted = places if is_known else vacancies.open_among(self._ring)
        predecessor, owed = None, []
        if closed:
            self._closed.remove(closed[0])
        elif places:
            predecessor = max(places, key=lambda member: member.next)
            joiner.is_heir, owed = True, [predecessor.next]
        else:
            owed = self._taken_by_another(terms)
        if not is_itself:
            # With one to make up for, a likeness to another from long ago is chance.
            among = _recent(self._replaced) if places or closed else self._replaced
            owed += self._claim(terms, among)
        joiner.owed_from = min(owed, default=0)
        joiner.next = min([*owed, *(member.next for member in wanted)], default=0)
        return predecessor

    def replace(self, predecessor: Recipient, joiner: Recipient) -> None:
        """Call it once the joiner has its own claim on the messages."""
        gone = _Gone(predecessor.terms, predecessor.next, Deadline(PATIENCE), [joiner.terms.copy])
        self._replaced.append(gone)
        if gone.has_a_stand_in and predecessor.keeps_place:
            predecessor.has_a_stand_in = True
        else:
            predecessor.retire()

    def _taken_by_another(self, terms: Terms) -> list[int]:
        """The first messages of places that have been filled, but may be this joiner's."""
        taken = _last_of_each_copy(terms, _recent(self._replaced))
        own = [gone.next for gone in taken if gone.terms.copy == terms.copy]
        return own or [gone.next for gone in taken if gone.has_a_stand_in]

    def _claim(self, terms: Terms, among: Iterable[_Gone]) -> list[int]:
        """The first messages of places to which the joiner has a better right than their takers."""
        likely = [gone for gone in _last_of_each_copy(terms, among) if gone.may_be(terms)]
        for gone in likely:
            gone.served.append(terms.copy)
        return [gone.next for gone in likely]

    def _candidates(self, terms: Terms) -> tuple[list[Recipient], list[_Gone], bool]:
        """Those of its own copy, if there are any; else those of its stage. It says which."""
        places = vacancies.open_among(self._ring)
        self.note_closed()
        closed = _recent(self._closed)
        own_places = [member for member in places if member.terms.copy == terms.copy]
        own_closed = [gone for gone in closed if gone.terms.copy == terms.copy]
        if own_places or own_closed:
            return own_places, own_closed, True
        unfilled = [m for m in places if m.terms.stage == terms.stage and not m.has_a_stand_in]
        return unfilled, [gone for gone in closed if gone.terms.stage == terms.stage], False


def _last_of_each_copy(terms: Terms, records: Iterable[_Gone]) -> list[_Gone]:
    last = {gone.terms.copy: gone for gone in records if gone.terms.stage == terms.stage}
    return list(last.values())


def _recent(records: deque[_Gone]) -> list[_Gone]:
    return [gone for gone in records if gone.remembered.left()]
