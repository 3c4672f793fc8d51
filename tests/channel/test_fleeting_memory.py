"""A channel on a backend that has no memory which outlives its exporter."""

from contextlib import suppress
from subprocess import TimeoutExpired
from unittest import mock

import pytest

import xipc
from xipc.channel.ring import Segment
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, contents, eventually, filled
from xipc.contract.test_channel_losses import be_impatient

fleeting = mock.patch.object(Segment, "outlives_its_sender", False)


@pytest.fixture(autouse=True)
def here_too():
    with fleeting:
        yield


def open_sender(dev, policy="block"):
    fleeting.start()
    return dev.sender("frames", 256, policy=policy)


def send_and_close(dev, tx):
    tx.send(filled(dev, b"last"))
    tx.close()


def test_its_sender_stays_until_the_messages_have_been_copied(dev, spawn):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev), dev.receiver("frames")
    peer.run(send_and_close, peer.dev, tx)
    peer.dev.close()
    with mock.patch("xipc.contract.peer.DEADLINE", 2 * MOMENT), pytest.raises(TimeoutExpired):
        peer.exit()
    array = rx.recv(timeout=DEADLINE).data
    assert peer.exit() == 0
    assert (contents(dev, array), array._storage.lease) == (b"last", None)
    assert list(rx) == []


def send_and_fail(dev, tx):
    with suppress(MemoryError), tx:
        tx.send(filled(dev, b"last"))
        raise MemoryError


def test_a_sender_that_has_failed_is_read_while_its_process_lives(dev, spawn):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev), dev.receiver("frames")
    peer.run(send_and_fail, peer.dev, tx)
    await_the_news(rx)
    assert contents(dev, rx.recv(timeout=DEADLINE).data) == b"last"
    with pytest.raises(xipc.PeerLostError, match="without closing"):
        rx.recv(timeout=DEADLINE)


def be_hasty():
    be_impatient().start()


def await_the_news(rx):
    eventually(rx._checked().filled.cell.failure, "this process has noticed")


@pytest.mark.parametrize("what", ["message", "transfer"])
def test_nothing_is_read_once_its_sender_has_died(dev, spawn, what):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev), dev.receiver("frames")
    (tx.send if what == "message" else tx.send_all)({"w": peer.dev.alloc(4)})
    assert rx.poll(DEADLINE) == what
    peer.kill()
    await_the_news(rx)
    for call in (rx.poll, rx.recv if what == "message" else rx.recv_all):
        with pytest.raises(xipc.PeerLostError, match="does not outlive"):
            call(timeout=DEADLINE)


def test_nothing_is_read_once_a_sender_that_had_failed_has_died(dev, spawn):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev), dev.receiver("frames")
    peer.run(send_and_fail, peer.dev, tx)
    await_the_news(rx)
    peer.kill()
    with pytest.raises(xipc.PeerLostError, match="does not outlive"):
        rx.recv(timeout=DEADLINE)


def test_a_receiver_that_is_too_late_is_a_loss_on_both_sides(dev, spawn):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev), dev.receiver("frames")
    peer.run(be_hasty)
    peer.run(send_and_close, peer.dev, tx)
    assert peer.exit() == 1
    assert f"receiver {rx.id}" in peer.output()
    await_the_news(rx)
    with pytest.raises(xipc.PeerLostError, match="does not outlive"):
        rx.recv(timeout=DEADLINE)


def test_under_latest_it_only_misses_the_last_message(dev, spawn):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev, "latest"), dev.receiver("frames")
    peer.run(send_and_close, peer.dev, tx)
    assert peer.exit() == 0
    await_the_news(rx)
    assert list(rx) == []
