"""A queue's arenas and records, against a simple model, with every order that Hypothesis finds.

Each member is a Board of this process, so that a call can be left at any stage, and a death is its
dismissal. A holding's token stands for an array.
The contract has the cases in which a stream's work is unfinished.
"""

import itertools
import logging
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

import xipc
from xipc._native import ext
from xipc.contract.queues import is_accounted_for
from xipc.queue.board import Board
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.protocol.messages import Hello

UNITS, MOST, RETRIES, MEMBERS = 12, 6, 1, (2, 3, 4)
PICK = st.integers(0, 1000)
SIZES = st.integers(0, 3 * ext.UNIT) | st.integers(0, UNITS * ext.UNIT)
EMPTY = b"\x93\x90\x90\xc0"  # a body with no arrays
names = itertools.count()


@dataclass(eq=False)
class Piece:
    """An item or a reply, from its first claim until its room is free."""

    member: int
    entry: object
    nbytes: int
    state: str = "waiting"
    start: int = 0
    number: int = 0
    attempt: int = 0
    asker: "Piece | None" = None
    """For a request: the record that its requester holds."""
    request: "Piece | None" = None
    reply: "Piece | None" = None
    outcome: str = ""
    overflowed: bool = False
    array: object = None
    keeper: int = 0
    """The member whose `array` has outlasted its entry, and so keeps the room."""


def size(piece):
    return piece.nbytes + -piece.nbytes % ext.UNIT


class Arena(RuleBasedStateMachine):
    def __init__(self, dev, seen):
        super().__init__()
        self.seen = seen
        self.q = dev.queue(f"q{next(names)}", True, UNITS * ext.UNIT, MOST, RETRIES)
        self.owner, self.stream = self.q._owner, StreamRef(dev._context)
        self.boards = {number: self.join(number) for number in MEMBERS}
        self.items, self.replies = [], []
        self.numbers, self.counts = itertools.count(), Counter()
        self.corpses = []

    def join(self, number):
        board = Board(replace(self.owner.welcome, number=number, id=number), None)
        board.control.enter(number, number, Hello(number, "", ""))
        board.overflows = 0b11 * (number != MEMBERS[0])
        return board

    def teardown(self):
        for member in MEMBERS:
            self.die(member)
        while self.having(self.items, "ready"):
            self.take(MEMBERS[0], False), self.release(0, False)
        assert not self.q._board.records()
        with self.q.reserve(UNITS * ext.UNIT, "uint8", timeout=0):
            pass
        self.q.get(timeout=0).release()
        with pytest.raises(xipc.PeerLostError) if self.counts["unheard"] else nullcontext():
            self.q.close()

    def having(self, pieces, *states):
        return [piece for piece in pieces if piece.state in states]

    def pick(self, index, *states, among=None):
        found = self.having(self.items + self.replies if among is None else among, *states)
        return found[index % len(found)] if found else None

    def placed(self, pieces, overflowed=False):
        there = [p for p in pieces if p.keeper or p.state in ("filling", "ready", "taken")]
        spans = ((p.start, p.start + size(p)) for p in there if p.overflowed == overflowed)
        return sorted(span for span in spans if span[0] < span[1])

    def kept(self, pieces):
        return sum(size(piece) for piece in pieces if piece.keeper and piece.state == "gone")

    def records_in_use(self):
        def lingers(item):
            return item.asker is not None or (item.reply and item.reply.state != "gone")

        return [item for item in self.items if item.state != "gone" or lingers(item)]

    def try_room(self, piece):
        pieces = self.replies if piece.request else self.items
        edges = [0, *itertools.chain(*self.placed(pieces)), UNITS * ext.UNIT]
        widest = max(end - start for start, end in zip(edges[::2], edges[1::2], strict=True))
        others_wait = any(other is not piece for other in self.having(pieces, "waiting"))
        in_use = sum(map(size, self.having(pieces, "filling", "ready", "taken")))
        fits = in_use + size(piece) <= UNITS * ext.UNIT
        crowded = fits and self.kept(pieces)
        piece.entry.patience = 0
        if (answer := piece.entry.place(True)) is True:
            piece.state, piece.start = "filling", piece.entry.start
            piece.overflowed = piece.entry.arena >= ext.OVERFLOW
            assert fits
            assert crowded or not piece.overflowed, "the overflow was used with no need"
            self.seen[
                "overflowed" if piece.overflowed else "overtook" if others_wait else "placed"
            ] += 1
        elif not piece.entry.record:
            assert len(self.records_in_use()) - 1 == MOST, "a record was refused that is free"
            piece.state = "gone"
        else:
            assert piece.nbytes > widest or others_wait or not fits, "room was refused that is free"
            if crowded and not others_wait and not self.placed(pieces, True):
                assert answer is None, "kept arrays hold up a put"
            assert answer is not None or (crowded and piece.member == MEMBERS[0])
            self.seen["waited"] += 1

    def lend(self, piece):
        if piece.entry.lendable and piece.nbytes:
            assert not (piece.keeper or piece.overflowed)
            piece.array = piece.entry.lend(self.boards[piece.member].items.lendable).token()

    def end(self, piece):
        piece.state = "gone"
        if piece.array and not piece.keeper:
            piece.keeper = piece.member
            self.seen["kept"] += 1

    @rule(index=PICK)
    def drop_an_array(self, index):
        if lent := [piece for piece in self.items + self.replies if piece.array]:
            piece = lent[index % len(lent)]
            piece.array, piece.keeper = None, 0

    @rule(member=st.sampled_from(MEMBERS), nbytes=SIZES)
    def claim(self, member, nbytes):
        self.items.append(
            Piece(member, self.boards[member].entry(nbytes, self.stream, None), nbytes)
        )
        self.try_room(self.items[-1])

    @rule(index=PICK)
    def try_again(self, index):
        if piece := self.pick(index, "waiting"):
            self.try_room(piece)

    @rule(index=PICK, aliased=st.booleans())
    def abandon(self, index, aliased):
        if piece := self.pick(index, "waiting", "filling"):
            if aliased and piece.state == "filling":
                self.lend(piece)
            piece.entry.cancel()
            self.end(piece)

    @rule(index=PICK, asks=st.booleans())
    def publish(self, index, asks):
        if not (item := self.pick(index, "filling", among=self.items)):
            return
        item.number = next(self.numbers)
        item.entry.publish(EMPTY, xipc._native.ext.encode_meta(item.number, 0), False, asks)
        item.state, item.outcome = "ready", "asked" * asks
        item.asker = Piece(item.member, item.entry, 0) if asks else None
        self.counts["count"] += 1

    @rule(member=st.sampled_from(MEMBERS), lends=st.booleans())
    def take(self, member, lends):
        entry, ready = self.boards[member].take(self.stream), self.having(self.items, "ready")
        assert isinstance(entry, list) == (not ready)
        if ready:
            item = min(ready, key=lambda item: item.number)
            item.member, item.entry, item.state = member, entry, "taken"
            item.attempt += 1
            found = entry.header()[1], entry.attempt, entry.start, entry.is_request
            assert found == (item.number, item.attempt, item.start, bool(item.outcome))
            if lends:
                self.lend(item)

    @rule(index=PICK, nbytes=SIZES)
    def begin_reply(self, index, nbytes):
        item = self.pick(index, "taken", among=[i for i in self.items if i.outcome == "asked"])
        if item and (not item.reply or item.reply.state == "gone"):
            entry = self.boards[item.member].entry(nbytes, self.stream, item.entry)
            item.reply = Piece(item.member, entry, nbytes, request=item)
            self.replies.append(item.reply)
            self.try_room(item.reply)

    @rule(index=PICK)
    def finish_reply(self, index):
        if reply := self.pick(index, "filling", among=self.replies):
            reply.entry.publish(EMPTY, b"", False, False)
            reply.state = "ready" if reply.request.asker else "gone"
            reply.request.outcome = "replied" if reply.request.asker else "unheard"

    @rule(members=st.permutations(MEMBERS), nbytes=SIZES, steps=st.integers(2, 6))
    def begin_a_round_trip(self, members, nbytes, steps):
        """Chance alone seldom gets as far as a reply."""
        for step in (
            lambda: self.claim(members[0], nbytes // 4),
            lambda: self.publish(-1, True),
            lambda: self.take(members[1], nbytes % 2),
            lambda: self.begin_reply(-1, nbytes),
            lambda: self.finish_reply(-1),
            lambda: self.collect(-1),
        )[:steps]:
            step()

    @rule(member=st.sampled_from(MEMBERS), nbytes=SIZES, raises=st.booleans())
    def keep_an_item(self, member, nbytes, raises):
        self.claim(member, nbytes // 2), self.publish(-1, False)
        self.take(member, True), self.release(-1, raises)

    @rule(index=PICK, raises=st.booleans())
    def release(self, index, raises):
        if not (piece := self.pick(index, "taken")):
            return
        if piece.reply and piece.reply.state in ("waiting", "filling"):
            piece.reply.entry.cancel()
            piece.reply.state = "gone"
        piece.entry.release(b"" if raises else None)
        self.end(piece)
        if piece.request is None and raises and not piece.outcome:
            self.decide(piece)
        elif piece.request is None:
            self.counts["failed" if piece.outcome == "asked" else "done"] += 1
            piece.outcome = "failed" if piece.outcome == "asked" else piece.outcome

    @rule(index=PICK)
    def collect(self, index):
        if not (asked := [item for item in self.items if item.asker]):
            return
        item = asked[index % len(asked)]
        if item.outcome == "asked":
            assert isinstance(item.asker.entry.collect(self.stream), list)
            return
        if item.outcome == "replied":
            assert item.asker.entry.collect(self.stream) is True
            assert item.asker.entry.start == item.reply.start
            item.reply.member, item.reply.entry = item.asker.member, item.asker.entry
            item.reply.state = "taken"
            self.lend(item.reply)
        else:
            cause = "without a reply" if item.outcome == "failed" else "died"
            with pytest.raises(xipc.RequestFailedError, match=cause):
                item.asker.entry.collect(self.stream)
        self.seen[item.outcome] += 1
        item.asker = None

    @rule(index=PICK)
    def cancel(self, index):
        if asked := [item for item in self.items if item.asker]:
            (item := asked[index % len(asked)]).asker.entry.cancel()
            self.forget_asker(item)

    def forget_asker(self, item):
        item.asker = None
        if item.reply and item.reply.state == "ready":
            item.reply.state = "gone"
        if item.state == "ready":
            item.state = "gone"
            self.counts["cancelled"] += 1

    @rule(member=st.sampled_from(MEMBERS))
    def die(self, member):
        self.corpses += self.boards[member].entries()  # a dead process drops nothing
        self.owner.take_back(member, member)
        self.boards[member] = self.join(member)
        for piece in self.items + self.replies:
            if piece.array and (piece.keeper or piece.member) == member:
                self.corpses.append(piece.array)
                piece.array, piece.keeper = None, 0
        for item in self.items:
            if item.asker and item.asker.member == member:
                self.forget_asker(item)
        for piece in self.having(self.items + self.replies, "waiting", "filling", "taken"):
            if piece.member == member:
                held, piece.state = piece.state == "taken" and not piece.request, "gone"
                if held:
                    self.decide(piece)

    def decide(self, item):
        if item.outcome and not (item.outcome == "asked" and item.asker):
            self.counts["done" if item.outcome == "replied" else "cancelled"] += 1
        elif item.attempt <= RETRIES:
            item.state = "ready"
            self.counts["redelivered"] += 1
        else:
            item.outcome = item.outcome and "lost"
            self.counts.update(lost=1, unheard=not item.outcome)
        self.seen.update(key for key in ("redelivered", "lost") if self.counts[key])

    @invariant()
    def nothing_overlaps_and_the_books_agree(self):
        stats, records = self.q.stats(), self.q._board.records()
        for pieces, used in ((self.items, stats.used_bytes), (self.replies, stats.reply_bytes)):
            for overflowed in (False, True):
                spans = self.placed(pieces, overflowed)
                edges = [0, *itertools.chain(*spans), UNITS * ext.UNIT]
                assert edges == sorted(edges)
                used -= sum(end - start for start, end in spans)
            assert not used
        keys = "count", "done", "failed", "cancelled", "redelivered", "lost"
        assert {key: getattr(stats, key) for key in keys} == {key: self.counts[key] for key in keys}
        assert stats.depth == len(self.having(self.items, "ready"))
        assert is_accounted_for(stats)
        assert self.q._board.counts().unheard == self.counts["unheard"]
        assert sum(r.counted for r in records if not r.is_reply) == len(self.records_in_use())
        grouped = Counter()
        for group in self.q._board.groups():
            grouped[group.is_reply, group.state, group.holder, group.asker] += group.records
        assert grouped == Counter((r.is_reply, r.state, r.holder, r.asker) for r in records)

    @invariant()
    def a_member_is_live_for_exactly_what_it_has(self):
        pieces = self.items + self.replies
        live = Counter(p.member for p in self.having(pieces, "waiting", "filling", "taken"))
        live.update(item.asker.member for item in self.items if item.asker)
        for member, board in self.boards.items():
            kept = sum(piece.keeper == member for piece in pieces)
            assert live[member] + kept == board.live

    @invariant()
    def a_request_is_due_once_it_has_an_outcome(self):
        for item in self.items:
            assert not item.asker or item.asker.entry.is_due == (item.outcome not in ("asked", ""))


@pytest.mark.asan
@pytest.mark.long_only
def test_the_arenas_follow_the_model(dev, caplog):
    caplog.set_level(logging.ERROR, "xipc")
    seen = Counter()
    sized = settings(stateful_step_count=60)
    run_state_machine_as_test(lambda: Arena(dev, seen), settings=sized)
    assert set(seen) >= {"placed", "waited", "overtook", "replied", "failed", "redelivered", "lost"}
    assert set(seen) >= {"kept", "overflowed"}
