"""A channel's waits on the CPU: for its own stream, or, on the host, for the other side's."""

import threading

import numpy as np
import pytest

import xipc
from xipc.channel.packing import Moves
from xipc.contract.probes import held_stream


@pytest.fixture
def held(dev):
    """A slow stream. It runs on by itself in the end, so that a wait which is deaf returns."""
    stream, gate = held_stream(dev)
    (timer := threading.Timer(10, gate.set, [1])).start()
    yield stream, gate
    timer.cancel()


def test_ctrl_c_in_recv_into_gives_its_slot_back(dev, monkeypatch):
    tx, rx = dev.sender("weights", 8), dev.receiver("weights")
    tx.send_all({"w": np.ones(1)})

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Moves, "enqueue", interrupt)
        rx.recv_into({"w": np.zeros(1)})
    tx.send_all({"w": np.ones(1)}, "again", timeout=5)
    assert (rx.recv_into({"w": np.zeros(1)}), caught.type) == ("again", KeyboardInterrupt)


def test_a_retry_takes_a_transfer_whose_names_had_come_already(dev, monkeypatch):
    tx, rx = dev.sender("weights", 8), dev.receiver("weights")
    enqueue, target = Moves.enqueue, np.zeros(1)

    def poll_first(*args):
        monkeypatch.setattr(Moves, "enqueue", enqueue)
        with pytest.raises(xipc.WaitTimeoutError):
            rx.recv_into({"w": np.zeros(1)}, timeout=0)
        enqueue(*args)

    monkeypatch.setattr(Moves, "enqueue", poll_first)
    tx.send_all({"w": np.ones(1)}, "meta")
    assert (rx.recv_into({"w": target}, timeout=5), target[0]) == ("meta", 1)
