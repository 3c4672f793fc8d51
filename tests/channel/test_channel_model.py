"""A channel's pool, against a simple model, with every order that Hypothesis finds.

Both ends are in this process, so that each call can be made without waiting. A receiver's stream
can be stalled, which leaves what it releases draining.
"""

import ctypes
import itertools
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import xipc
from xipc.channel import delivery
from xipc.contract.probes import eventually, filled

SIZE, MOST_KEPT, MOST_OWN = 256, 8, 2
PICK = st.integers(0, 1000)
names = itertools.count()


@dataclass(eq=False)
class Sent:
    seq: int
    shared: bool
    heard: bool = False
    declined: bool = False
    lent_writable: bool = False

    @property
    def value(self):
        return self.seq % 200


@dataclass(eq=False)
class Use:
    """One receiver's claim on one message, and its array."""

    sent: Sent
    message: object
    array: object
    in_place: bool
    value: int
    draining: bool = False

    @property
    def takes_its_slot(self):
        return bool(self.message or self.draining or (self.array and self.in_place))


@dataclass(eq=False)
class Member:
    rx: object
    copy: object
    stream: object
    gate: object
    first: int
    next: int
    uses: list = field(default_factory=list)
    stalled: bool = False
    present: bool = True

    def having(self, what):
        return [use for use in self.uses if getattr(use, what)]

    @property
    def keeps(self):
        return sum(use.in_place and not use.message for use in self.having("array"))


def read(array):
    return set(ctypes.string_at(array._host_ptr, SIZE))


def one_of(things, pick):
    return things[pick % len(things)] if things else None


class Channel(RuleBasedStateMachine):
    def __init__(self, dev, seen):
        super().__init__()
        self.dev, self.seen, self.name, self.tx = dev, seen, f"model {next(names)}", None
        self.sent, self.members, self.aliases = [], [], []
        self.unheard_from = 1

    @initialize(
        slots=st.integers(1, 3), latest=st.booleans(), keeps=st.booleans(), early=st.integers(0, 2)
    )
    def open(self, slots, latest, keeps, early):
        self.latest, self.keeps, self.slots = latest, keeps and not latest, slots
        sizes = {"policy": "latest", "max_held": slots} if latest else {"slots": slots}
        required = None if keeps else False
        self.tx = self.dev.sender(self.name, SIZE, require_receiver=required, **sizes)
        for _ in range(early):
            self.send("send")

    def teardown(self):
        if self.tx is None:
            return
        for member in self.members:
            self.run_on(member)
        if len(self.sent) % 2:  # it ends with a message for nobody
            while self.present():
                self.leave(0, disconnected=False)
                self.the_slots_in_use_are_those_that_somebody_needs()  # so the sender sees each go
            self.send("send")
        self.drop_all_but_the_last_array()
        owed = [sent for sent in self.unheard() if not sent.declined]
        with mock.patch.object(delivery, "GRACE", 0.01 if owed else 5):
            if owed:
                with pytest.raises(xipc.PeerLostError, match=f"took {len(owed)} of"):
                    self.tx.close()
                self.seen["reported"] += 1
            else:
                self.tx.close()
        self.arrays_keep_their_values()
        for member in self.members:
            member.rx.close()
            member.stream.close()

    def drop_all_but_the_last_array(self):
        self.aliases.clear()
        for member, use in [(each, use) for each in self.members for use in each.uses][:-1]:
            use.message = use.array = None
            self.note_streams_work(member, use)
        self.the_slots_in_use_are_those_that_somebody_needs()
        self.let_time_pass()

    def present(self):
        return [member for member in self.members if member.present]

    def unheard(self):
        return self.sent[self.unheard_from - 1 :] if self.keeps and not self.present() else []

    def unread(self, member):
        return [] if self.latest else self.sent[member.next - 1 :]

    def is_held_up(self):
        loads = [
            len(self.unread(member) + member.having("message") + member.having("draining"))
            for member in self.present()
        ]
        return not self.latest and max([*loads, len(self.unheard())]) >= self.slots

    @rule(pick=PICK, count=st.integers(1, 12))
    def stream_and_keep(self, pick, count):
        for _ in range(count):
            self.send("send")
            self.receive(pick, "keep")

    @rule(way=st.sampled_from(["send", "send", "reserve", "alias"]))
    def send(self, way):
        sent = Sent(len(self.sent) + 1, shared=len(self.present()) > 1)
        source = filled(self.dev, bytes([sent.value]) * SIZE)
        try:
            if way == "send":
                self.tx.send(source, timeout=0)
            else:
                with self.tx.reserve(SIZE, "uint8", timeout=0) as out:
                    self.dev.copy(out, source)
                    alias = way == "alias" and xipc.Array(out._storage, 0, out._layout, out)
        except xipc.WaitTimeoutError:
            assert self.is_held_up()
            self.seen["held up"] += 1
            return
        assert not self.is_held_up()
        self.sent.append(sent)
        if way == "alias":
            ctypes.memset(alias._host_ptr, 254, SIZE)
            self.aliases.append((alias, sum(own for _, own in self.aliases) < MOST_OWN))

    @rule(pick=PICK)
    def drop_an_alias(self, pick):
        if self.aliases:
            del self.aliases[pick % len(self.aliases)]

    @precondition(lambda self: len(self.present()) < 3)
    @rule(copy=st.sampled_from([None, None, False, True]))
    def join(self, copy):
        first = self.unheard_from if self.unheard() else len(self.sent) + 1
        self.seen["got a backlog"] += first <= len(self.sent)
        rx, start = self.dev.receiver(self.name, copy=copy), max(1, first - self.latest)
        self.members.append(Member(rx, copy, self.dev.stream(), self.dev.signal(), first, start))

    @precondition(lambda self: len(self.present()) <= 1)
    @rule()
    def join_just_after_a_receive(self):
        if not self.present():
            self.join(None)
        self.send("send")
        self.receive(0, "release")
        self.join(None)
        self.receive(1, "release")

    @rule(pick=PICK, disconnected=st.booleans())
    def leave(self, pick, disconnected):
        if (member := one_of(self.present(), pick)) and pick % 3 == 0:
            self.tx.disconnect(member.rx.id) if disconnected else member.rx.close()
            member.present = False
            for sent in self.sent[member.first - 1 :]:
                sent.declined = True
            if rest := self.present():  # what only it was to get is not kept for them
                self.unheard_from = max(self.unheard_from, min(each.first for each in rest))

    def comes_next(self, member):
        if member.next > len(self.sent):
            return None
        if not self.latest:
            return self.sent[member.next - 1]
        newest = self.sent[-1]
        if newest.seq < member.first and newest.lent_writable:
            self.seen["withheld"] += 1
            return None
        return newest

    @rule(pick=PICK, ends=st.sampled_from(["", "release", "keep", "keep"]))
    def receive(self, pick, ends):
        member = one_of([each for each in self.present() if not each.stalled], pick)
        if member is None or len(member.having("message")) >= self.slots:
            return
        if (sent := self.comes_next(member)) is None:
            with pytest.raises(xipc.WaitTimeoutError):
                member.rx.recv(timeout=0)
            return
        message = member.rx.recv(timeout=5, stream=member.stream)
        member.stream.synchronize(5)
        alone = not sent.shared and sent.seq >= member.first and not (sent.heard and self.latest)
        writable = member.copy is None and alone and member.keeps < MOST_KEPT
        in_place = message.data._storage.lease is not None
        assert (message.seq, in_place) == (sent.seq, writable or member.copy is False)
        assert message.data.readonly == (member.copy is False)
        sent.heard, sent.lent_writable, member.next = True, writable, sent.seq + 1
        self.unheard_from = max(self.unheard_from, member.next)
        member.uses.append(use := Use(sent, message, message.data, in_place, sent.value))
        self.seen["in place" if in_place else "copied"] += 1
        del message
        if ends == "release":
            use.array = None
        if ends:
            self.end(member, use, dropped=False)

    def some(self, what, pick):
        pairs = [(member, use) for member in self.members for use in member.having(what)]
        return one_of(pairs, pick) or (None, None)

    def end(self, member, use, dropped):
        if not dropped:
            use.message.release()
        use.message = None
        self.note_streams_work(member, use)

    def note_streams_work(self, member, use):
        """A slot that nothing refers to any more goes back behind its stream's work."""
        if not use.takes_its_slot:
            use.draining = member.stalled
            self.seen["drained"] += member.stalled
        if member.present:
            member.rx._ring_end.tidy()  # as its next call would
        if not member.stalled:
            member.stream.synchronize(5)

    @rule(pick=PICK, dropped=st.booleans())
    def end_a_message(self, pick, dropped):
        member, use = self.some("message", pick)
        if use:
            self.end(member, use, dropped)

    @rule(pick=PICK)
    def drop_an_array(self, pick):
        member, use = self.some("array", pick)
        if use:
            took_its_slot, use.array = use.takes_its_slot, None
            if took_its_slot:
                self.note_streams_work(member, use)

    @rule(pick=PICK)
    def write(self, pick):
        member, use = self.some("array", pick)
        if use and member.copy is not False:
            ctypes.memset(use.array._host_ptr, 255, SIZE)
            use.value = 255

    @rule(pick=PICK)
    def stall_or_run_on(self, pick):
        if (member := one_of(self.members, pick)) and member.stalled:
            self.run_on(member)
        elif member and member.present:
            member.gate.wait_on(member.stream, member.gate.value + 1)
            member.stalled = True

    @rule(pick=PICK)
    def release_behind_a_stalled_stream(self, pick):
        self.send("send")
        self.receive(pick, "")
        self.stall_or_run_on(pick)
        self.end_a_message(pick, dropped=False)
        self.drop_an_array(pick)

    def run_on(self, member):
        member.gate.set(member.gate.value + 1)
        member.stream.synchronize(5)
        member.stalled = False
        for use in member.uses:
            use.draining = False

    @rule()
    def let_time_pass(self):
        """The sender gives back what it does not need, and keeps enough."""
        ring = self.tx._ring_end
        before = ring.total
        for _ in range(2):
            ring.give_back_idle()
        self.seen["gave back"] += ring.total < before
        assert ring.total >= max(ring.slots, ring.busy)

    @invariant()
    def arrays_keep_their_values(self):
        for member in self.members:
            assert all(read(use.array) == {use.value} for use in member.having("array"))
        assert all(read(alias) == {254} for alias, _ in self.aliases)

    @invariant()
    def the_slots_in_use_are_those_that_somebody_needs(self):
        needed = {*self.unheard(), *(self.sent[-1:] if self.latest else ())}
        for member in self.members:
            needed.update(use.sent for use in member.having("takes_its_slot"))
            needed.update(self.unread(member) if member.present else ())
        used = SIZE * (len(needed) + sum(own for _, own in self.aliases))
        eventually(lambda: self.tx.stats().used_bytes == used, f"{used} bytes are in use", 5)
        self.seen["grew"] += self.tx.stats().capacity > self.tx.slots * SIZE


@pytest.mark.asan
@pytest.mark.long_only
def test_the_pool_follows_the_model(dev):
    seen = Counter()
    sized = settings(stateful_step_count=80, max_examples=settings().max_examples // 3)
    run_state_machine_as_test(lambda: Channel(dev, seen), settings=sized)
    assert set(+seen) >= {"in place", "copied", "held up", "drained", "grew", "gave back"}
    assert set(+seen) >= {"got a backlog", "withheld", "reported"}
