"""Events mark a point in a stream for any process."""

import time

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, filled, held_stream, hold, then_open


def test_an_event_is_done_until_it_is_recorded(dev: Device) -> None:
    event = dev.event()
    event.wait(timeout=0)
    assert event.done


def test_an_imported_event_follows_the_exporters_stream(dev: Device, peer: Peer) -> None:
    event = dev.event()
    theirs = peer.dev.import_(dev.export(event))
    stream, gate = held_stream(dev)
    event.record(stream)
    assert not theirs.done
    with pytest.raises(xipc.WaitTimeoutError):
        theirs.wait(MOMENT)
    gate.set(1)
    theirs.wait(DEADLINE / 2)
    assert theirs.done


def test_an_importers_record_orders_the_exporters_stream(dev: Device, peer: Peer) -> None:
    buffer, event = peer.run(filled, peer.dev, b"not yet"), peer.dev.event()
    imported, ours = dev.import_(peer.dev.export([buffer, event]))
    source, landed, their_stream = filled(dev, b"written"), peer.dev.alloc(7), peer.dev.stream()
    stream, gate = held_stream(dev)
    dev.copy(imported, source, stream)
    ours.record(stream)
    with then_open(dev, gate):
        event.wait_on(their_stream)
        peer.dev.copy(landed, buffer, their_stream)
    assert landed.read(stream=their_stream) == b"written"


def test_an_event_can_be_recorded_again_and_again(dev: Device, peer: Peer) -> None:
    event, gate, stream = dev.event(), dev.signal(), dev.stream()
    theirs, their_stream = peer.dev.import_(dev.export(event)), peer.dev.stream()
    for turn in range(1, 101):
        hold(dev, stream, gate, turn)
        event.record(stream)
        with then_open(dev, gate, turn, after=0.001):
            theirs.wait_on(their_stream)
            assert not their_stream.done or gate.value == turn
        their_stream.synchronize(DEADLINE / 2)


@pytest.mark.asan
def test_a_late_earlier_record_does_not_undo_a_later_one(dev: Device) -> None:
    event, other = dev.event(), dev.stream()
    stream, gate = held_stream(dev)
    event.record(stream)
    with then_open(dev, gate):
        event.record(other)
    stream.synchronize(DEADLINE)
    event.wait(DEADLINE / 4)
    assert event.done


def test_an_event_dropped_right_after_its_export_imports(dev: Device, peer: Peer) -> None:
    with dev.event() as event:
        event.record()
        handle = dev.export(event)
    time.sleep(MOMENT)
    theirs = peer.dev.import_(handle)
    theirs.wait(DEADLINE / 2)
    assert theirs.done


def test_an_event_imports_into_its_own_process(dev: Device) -> None:
    event = dev.event()
    alias = dev.import_(dev.export(event))
    stream, gate = held_stream(dev)
    alias.record(stream)
    assert not event.done
    gate.set(1)
    event.wait(DEADLINE)


@pytest.mark.usefixtures("stream_waits")
@pytest.mark.asan
@pytest.mark.relay
def test_a_recorders_death_releases_the_streams_that_wait(dev: Device, peer: Peer) -> None:
    theirs = peer.dev.event()
    event, stream = dev.import_(peer.dev.export(theirs)), dev.stream()
    their_stream, _gate = peer.run(held_stream, peer.dev)
    theirs.record(their_stream)
    event.wait_on(stream)
    assert not stream.done
    peer.kill()
    stream.synchronize(DEADLINE)
    with pytest.raises(xipc.PeerLostError):
        event.wait(DEADLINE)


def test_the_death_of_an_importer_that_only_waits_is_harmless(dev: Device, peer: Peer) -> None:
    event = dev.event()
    handle = dev.export(event)
    theirs = peer.dev.import_(handle)
    theirs.wait()
    peer.kill()
    dev.wait_released(handle, DEADLINE)
    event.record()
    event.wait(DEADLINE)
    assert event.done
