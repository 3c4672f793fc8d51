"""Recorders fail, restart, close and join in a random order, and none misses a message.

Where nothing that lasts tells them apart, an extra one that joins in a gap is the successor. It is
then not made to go again, as the next to come would be its own successor.
"""

import itertools
import random
import sys

import pytest

from xipc.contract.frames import FRAME, send
from xipc.contract.probes import eventually

GIVEN = {
    "fixed": lambda recorder, start: ([f"disk {recorder}"], {}),
    "a new pod": lambda recorder, start: ([f"disk {recorder}"], {"POD": start}),
    "a new file": lambda recorder, start: ([f"file {start}"], {"DISK": recorder}),
    "variables only": lambda recorder, start: ([], {"DISK": recorder, "POD": start}),
    "mixed": lambda recorder, start: ([f"disk {recorder}"], {"POD": recorder % 2 and start}),
    "nothing that lasts": lambda recorder, start: ([], {"POD": start}),
}
"""The arguments and variables of a recorder at one of its starts."""


def record(dev):
    return dev.receiver("camera", policy="block", reconnect=True)


def take_all(rx):
    numbers = []
    while rx.poll():
        with rx.recv(timeout=0) as message:
            numbers.append(message.meta)
    return numbers


@pytest.mark.parametrize("seed", range(7, 10))  # in 7 and 9, an extra one comes and goes in a gap
@pytest.mark.parametrize("given", GIVEN)
def test_a_restarted_recorder_gets_all_that_it_had_not_taken(dev, monkeypatch, given, seed):
    chance, tx = random.Random(seed), dev.sender("camera", FRAME, policy="latest")
    recorders, starts, sent = itertools.count(), itertools.count(), 0
    running, owed_from, history, joined_in_a_gap = {}, {}, [], False

    def start(recorder):
        arguments, variables = GIVEN[given](recorder, next(starts))
        monkeypatch.setattr(sys, "argv", ["recorder.py", *arguments])
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        running[recorder] = record(dev)
        return take_all(running[recorder])

    for _ in range(30):
        step = chance.choice(["add", "close", "fail", "fail", "restart", "restart"])
        among = {"add": [next(recorders)], "restart": list(owed_from)}.get(step, list(running))
        must_stay = joined_in_a_gap and given == "nothing that lasts"
        if not among or (step in ("close", "fail") and must_stay):
            continue
        history.append((step, recorder := chance.choice(among)))
        if step == "add":
            start(recorder)
        elif step == "restart":
            owed = range(owed_from.pop(recorder), sent + 1)
            assert set(start(recorder)) >= set(owed), str(history)
        elif step == "close":
            running.pop(recorder).close()
        else:
            del running[recorder]
            owed_from[recorder] = sent + 1
        joined_in_a_gap = bool(owed_from) and (joined_in_a_gap or step == "add")
        eventually(lambda: len(tx.receivers) == len(running), "the sender knows")
        send(dev, tx, numbers := [sent + 1, sent := sent + 2])
        for each in running:
            assert take_all(running[each]) == numbers, str(history)
