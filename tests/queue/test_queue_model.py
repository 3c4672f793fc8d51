"""A queue's arenas and records, against a simple model, with every order that Hypothesis finds.

Each member is a Board of this process, so that a call can be left at any stage, and a death is its
dismissal. The contract has the cases in which a stream's work is unfinished.
"""

import itertools
import logging
from collections import Counter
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


class Arena(RuleBasedStateMachine):
    def __init__(self, dev, seen):
        super().__init__()
        self.seen = seen
        self.q = dev.queue(f"q{next(names)}", True, UNITS * ext.UNIT, MOST, RETRIES)
        self.owner, self.stream = self.q._owner, self.q._board.items.default_stream
        self.boards = {number: self.join(number) for number in MEMBERS}
        self.items, self.replies = [], []
        self.numbers, self.counts = itertools.count(), Counter()
        self.corpses = []

    def join(self, number):
        board = Board(replace(self.owner.welcome, number=number, id=number), lambda _: None)
        board.control.enter(number, number, Hello(number, ""))
        return board

    def teardown(self):
        for member in MEMBERS:
            self.die(member)
        while self.having(self.items, "ready"):
            self.take(MEMBERS[0]), self.release(0)
        assert not self.q._board.records()
        with self.q.reserve(UNITS * ext.UNIT, "uint8", timeout=0):
            pass
        self.q.get(timeout=0).release()
        self.q.close()

    def having(self, pieces, *states):
        return [piece for piece in pieces if piece.state in states]

    def pick(self, index, *states, among=None):
        found = self.having(self.items + self.replies if among is None else among, *states)
        return found[index % len(found)] if found else None

    def placed(self, pieces):
        pieces = self.having(pieces, "filling", "ready", "taken")
        return sorted(
            (p.start, p.start + p.nbytes + -p.nbytes % ext.UNIT) for p in pieces if p.nbytes
        )

    def records_in_use(self):
        def lingers(item):
            return item.asker is not None or (item.reply and item.reply.state != "gone")

        return [item for item in self.items if item.state != "gone" or lingers(item)]

    def try_room(self, piece):
        pieces = self.replies if piece.request else self.items
        edges = [0, *itertools.chain(*self.placed(pieces)), UNITS * ext.UNIT]
        widest = max(end - start for start, end in zip(edges[::2], edges[1::2], strict=True))
        others_wait = any(other is not piece for other in self.having(pieces, "waiting"))
        if piece.entry.place(True) is True:
            piece.state, piece.start = "filling", piece.entry.start
            self.seen["overtook" if others_wait else "placed"] += 1
        elif not piece.entry.record:
            assert len(self.records_in_use()) - 1 == MOST, "a record was refused that is free"
            piece.state = "gone"
        else:
            assert piece.nbytes > widest or others_wait, "room was refused that is free"
            self.seen["waited"] += 1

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

    @rule(index=PICK)
    def abandon(self, index):
        if piece := self.pick(index, "waiting", "filling"):
            piece.entry.cancel()
            piece.state = "gone"

    @rule(index=PICK, asks=st.booleans())
    def publish(self, index, asks):
        if not (item := self.pick(index, "filling", among=self.items)):
            return
        item.number = next(self.numbers)
        item.entry.publish(EMPTY, xipc._native.ext.encode_meta(item.number, 0), False, asks)
        item.state, item.outcome = "ready", "asked" * asks
        item.asker = Piece(item.member, item.entry, 0) if asks else None
        self.counts["count"] += 1

    @rule(member=st.sampled_from(MEMBERS))
    def take(self, member):
        entry, ready = self.boards[member].take(self.stream), self.having(self.items, "ready")
        assert isinstance(entry, list) == (not ready)
        if ready:
            item = min(ready, key=lambda item: item.number)
            item.member, item.entry, item.state = member, entry, "taken"
            item.attempt += 1
            found = entry.header()[1], entry.attempt, entry.start, entry.is_request
            assert found == (item.number, item.attempt, item.start, bool(item.outcome))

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
            lambda: self.take(members[1]),
            lambda: self.begin_reply(-1, nbytes),
            lambda: self.finish_reply(-1),
            lambda: self.collect(-1),
        )[:steps]:
            step()

    @rule(index=PICK)
    def release(self, index):
        if not (piece := self.pick(index, "taken")):
            return
        if piece.reply and piece.reply.state in ("waiting", "filling"):
            piece.reply.entry.cancel()
            piece.reply.state = "gone"
        piece.entry.release(None)
        piece.state = "gone"
        if piece.request is None:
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
            self.counts["lost"] += 1
        self.seen.update(key for key in ("redelivered", "lost") if self.counts[key])

    @invariant()
    def nothing_overlaps_and_the_books_agree(self):
        stats, records = self.q.stats(), self.q._board.records()
        for pieces, used in ((self.items, stats.used_bytes), (self.replies, stats.reply_bytes)):
            edges = [0, *itertools.chain(*(spans := self.placed(pieces))), UNITS * ext.UNIT]
            assert edges == sorted(edges)
            assert used == sum(end - start for start, end in spans)
        keys = "count", "done", "failed", "cancelled", "redelivered", "lost"
        assert {key: getattr(stats, key) for key in keys} == {key: self.counts[key] for key in keys}
        assert stats.depth == len(self.having(self.items, "ready"))
        assert is_accounted_for(stats)
        assert sum(not record.is_reply for record in records) == len(self.records_in_use())


@pytest.mark.asan
@pytest.mark.long_only
def test_the_arenas_follow_the_model(dev, caplog):
    caplog.set_level(logging.ERROR, "xipc")
    seen = Counter()
    sized = settings(stateful_step_count=60)
    run_state_machine_as_test(lambda: Arena(dev, seen), settings=sized)
    assert set(seen) >= {"placed", "waited", "overtook", "replied", "failed", "redelivered", "lost"}
