"""A refusal says what happened: in its error, and in the owner's log."""

import logging
import os

import pytest

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually

OFFERS = {
    "export": lambda dev: dev.export(None, name="it"),
    "channel": lambda dev: dev.sender("it", 8),
    "publisher": lambda dev: dev.publisher("it"),
    "queue": lambda dev: dev.queue("it", create=True, nbytes=8),
}
JOINS = {"channel": "receiver", "publisher": "subscriber", "queue": "queue"}


def offer(dev, what):
    return OFFERS[what](dev)


@pytest.mark.parametrize("what", OFFERS)
def test_a_name_in_use_names_its_holder_even_while_that_is_stopped(dev, peer, what):
    _theirs = peer.run(offer, peer.dev, what)
    with peer.stopped(), pytest.raises(xipc.NameInUseError, match=f"process {peer.process.pid} "):
        offer(dev, what)


def test_one_receiver_too_many_is_told_who_has_the_places(dev, peer, caplog):
    caplog.set_level(logging.INFO, "xipc")
    _tx, _rx = dev.sender("it", 8, max_receivers=1), dev.receiver("it")
    cause = rf"cannot join the channel 'it'.*max_receivers.*receiver 1 \(process {os.getpid()},"
    with pytest.raises(xipc.XipcError, match=cause) as caught:
        peer.dev.receiver("it", WAIT)
    assert type(caught.value) is xipc.XipcError
    assert f"process {peer.process.pid} (python) was refused" in caplog.text


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("what", JOINS)
def test_a_join_that_fails_is_no_death(dev, peer, caplog, what, exits):
    caplog.set_level(logging.INFO, "xipc")
    _made = offer(dev, what)
    (service,) = dev._services
    right = service.offer
    service.offer = lambda welcome: right({**welcome, "id": 0})
    with pytest.raises(xipc.InvalidHandleError):
        getattr(peer.dev, JOINS[what])("it")
    peer.exit() if exits else peer.collect()
    eventually(lambda: len(caplog.records) == 2, "it is dismissed")
    assert caplog.records[1].levelno == logging.INFO
    assert caplog.messages[1].endswith("left" if what == "publisher" else "did not finish joining")
