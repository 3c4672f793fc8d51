"""Recorders fail, restart, close and join in a random order, and none misses a message.

Unless their names are fixed, none goes between an extra one's joining and the last restart. There
a restarted one can miss messages: see docs/pipelines.md.
"""

import itertools
import random
import sys

import pytest

from xipc.contract.frames import FRAME, send
from xipc.contract.probes import eventually

NAMES = {
    "fixed": lambda recorder, start: f"recorder {recorder}",
    "new at each start": lambda recorder, start: f"start {start}",
    "mixed": lambda recorder, start: f"recorder {recorder}" if recorder % 2 else f"start {start}",
}


def record(dev):
    return dev.receiver("camera", policy="block", reconnect=True)


def take_all(rx):
    numbers = []
    while rx.poll():
        with rx.recv(timeout=0) as message:
            numbers.append(message.meta)
    return numbers


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("names", NAMES)
def test_a_restarted_recorder_gets_all_that_it_had_not_taken(dev, monkeypatch, names, seed):
    chance, tx = random.Random(seed), dev.sender("camera", FRAME, policy="latest")
    recorders, starts, sent = itertools.count(), itertools.count(), 0
    running, owed_from, history, joined_in_a_gap = {}, {}, [], False

    def start(recorder):
        monkeypatch.setattr(sys, "argv", ["recorder.py", NAMES[names](recorder, next(starts))])
        running[recorder] = record(dev)
        return take_all(running[recorder])

    for _ in range(30):
        step = chance.choice(["add", "close", "fail", "fail", "restart", "restart"])
        among = {"add": [next(recorders)], "restart": list(owed_from)}.get(step, list(running))
        # Else the sender sees one recorder that restarts and goes again, and is owed nothing more.
        if not among or (step in ("close", "fail") and joined_in_a_gap and names != "fixed"):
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
