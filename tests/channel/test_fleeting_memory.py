"""A channel on a backend that has no memory which outlives its exporter."""

from subprocess import TimeoutExpired
from unittest import mock

import pytest

from xipc.channel.ring import Segment
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, contents, filled

fleeting = mock.patch.object(Segment, "outlives_its_sender", False)


@pytest.fixture(autouse=True)
def here_too():
    with fleeting:
        yield


def open_sender(dev):
    fleeting.start()
    return dev.sender("frames", 256)


def send_and_close(dev, tx):
    tx.send(filled(dev, b"last"))
    tx.close()


def test_its_sender_stays_until_the_messages_have_been_copied(dev, spawn):
    peer = spawn()
    tx, rx = peer.run(open_sender, peer.dev), dev.receiver("frames")
    peer.run(send_and_close, peer.dev, tx)
    with mock.patch("xipc.contract.peer.DEADLINE", 2 * MOMENT), pytest.raises(TimeoutExpired):
        peer.exit()
    array = rx.recv(timeout=DEADLINE).data
    assert peer.exit() == 0
    assert (contents(dev, array), array._storage.lease) == (b"last", None)
