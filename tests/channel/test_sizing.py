"""A stream whose need comes and goes stops costing allocations."""

import pytest

from xipc.channel import sizing

MIB = 1 << 20


@pytest.mark.parametrize("nbytes", [1, 65537, MIB, MIB + 1, 1920 * 1080 * 3, sizing.LARGEST])
def test_a_slot_is_at_most_a_quarter_larger_than_its_message(nbytes):
    assert nbytes <= sizing.size_for(nbytes) <= max(sizing.SMALLEST, 1.25 * nbytes)


@pytest.mark.parametrize("period", [1, 3, 10, 60])
def test_a_large_message_now_and_then_comes_to_rest(period):
    rule, slot, changes = sizing.Sizing(), sizing.SMALLEST, []
    due = False
    for second in range(1000):
        nbytes = 1000 if second % period else 8 * MIB
        if nbytes > slot or due:
            before, slot = slot, rule.choose(nbytes, slot)
            changes += [second] * (slot != before)
        assert slot >= nbytes
        due = rule.should_shrink(nbytes, slot)
    assert changes[-1] <= 6 * period


def test_slots_that_are_needed_every_few_seconds_are_kept():
    need, total, grown = sizing.Need(1, 8), 3, []
    for second in range(100):
        needed = 3 if second % 3 else 64
        if needed > total:
            need.note_growth()
            total, grown = needed, [*grown, second]
        if (peak := need.peak(needed) or total) < total:
            total, need.gave_back = peak, True
    assert grown == [0, 3, 6]
