"""A channel, a publisher and a queue are joined and ended in one way."""

import gc
import weakref

import pytest

import xipc
from xipc.contract.probes import eventually

JOINS = {"channel": "receiver", "publisher": "subscriber", "queue": "queue"}


def offer(dev, what):
    made = {
        "channel": lambda: dev.sender("it", 8),
        "publisher": lambda: dev.publisher("it"),
        "queue": lambda: dev.queue("it", create=True, nbytes=8),
    }[what]()
    (service,) = dev._services
    return made, service


@pytest.mark.parametrize(
    ("what", "field", "value"),
    [
        *((what, "id", 0) for what in JOINS),
        *((what, "control", b"no buffer") for what in JOINS),
        ("channel", "slots", 1025),
        ("channel", "backlog", 1000),
        ("channel", "done", None),
        ("publisher", "snapshots", True),
        ("queue", "number", 256),
        ("queue", "to_read", "a name, not a handle"),
    ],
)
def test_a_wrong_welcome_is_refused_and_its_member_forgotten(dev, peer, what, field, value):
    _made, service = offer(dev, what)
    right = service.offer
    service.offer = lambda welcome: right({**welcome, field: value})
    with pytest.raises(xipc.InvalidHandleError, match=f"{what}'s welcome: .*{field}"):
        getattr(peer.dev, JOINS[what])("it")
    peer.collect()
    eventually(lambda: not service.members, "the member is dismissed")
    del service.offer
    assert getattr(peer.dev, JOINS[what])("it").id == (3 if what == "queue" else 2)


@pytest.mark.parametrize("what", JOINS)
def test_an_object_that_is_closed_and_kept_does_not_keep_its_service(dev, what):
    made, service = offer(dev, what)
    service = weakref.ref(service)
    gc.disable()
    try:
        made.close()
        eventually(lambda: service() is None, "it has gone, with no help from the collector")
    finally:
        gc.enable()


def test_a_device_ends_its_channels_before_a_publisher_waits_for_its_subscribers(dev):
    pub, _senders = dev.publisher("weights"), [dev.sender(f"c{n}", 8) for n in range(30)]
    still_open = []
    pub._versions._deliver_the_last = lambda cleanly: still_open.append(len(dev._services))
    dev.close()
    assert still_open == [0]
