"""Streams keep their order, and so does every hand-off."""

import gc
import time
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, Inbox, eventually, filled, held_stream, pattern, then_open


def test_a_stream_runs_its_work_in_order_and_on_its_own(peer: Peer) -> None:
    """In a new process, whose two streams have no cause to share a hardware queue."""
    chain = [peer.run(filled, peer.dev, data) for data in (b"first", b"empty", b"empty")]
    stream, gate = peer.run(held_stream, peer.dev)
    peer.dev.copy(chain[1:], chain[:-1], stream)
    with pytest.raises(xipc.WaitTimeoutError):
        stream.synchronize(MOMENT)
    assert (stream.done, chain[1].read()) == (False, b"empty")
    gate.set(1)
    stream.synchronize(DEADLINE)
    assert (stream.done, chain[2].read()) == (True, b"first")


def copy_from_garbage(dev: Device, landed: Any) -> tuple[Any, Any]:
    source: list[Any] = [filled(dev, b"collected")]
    source.append(source)
    stream, gate = held_stream(dev)
    dev.copy(landed, source[0], stream)
    del source
    gc.collect()
    return stream, gate


def test_memory_in_a_collected_cycle_outlasts_its_streams(dev: Device, peer: Peer) -> None:
    landed = peer.dev.alloc(9)
    stream, gate = peer.run(copy_from_garbage, peer.dev, landed)
    time.sleep(MOMENT)
    gate.set(1)
    assert landed.read(stream=stream) == b"collected"


def test_work_still_runs_after_everything_is_closed(dev: Device, shared_kind: str) -> None:
    landed, done = dev.alloc(4096), dev.signal()
    source = filled(dev, pattern(4096), shared_kind)
    stream, gate = held_stream(dev)
    dev.copy(landed, source, stream)
    done.set_on(stream.handle, 1)
    source.close()
    stream.close()
    time.sleep(MOMENT)
    gate.set(1)
    done.wait(1, DEADLINE)
    assert landed.read() == pattern(4096)


@pytest.mark.parametrize("stream_is_named", [True, False])
def test_an_importers_stream_sees_what_was_enqueued_before_the_export(
    dev: Device, peer: Peer, shared_kind: str, stream_is_named: bool
) -> None:
    buffer, source = filled(dev, b"not yet", shared_kind), filled(dev, b"written")
    their_stream, landed = peer.dev.stream(), peer.dev.alloc(7)
    stream, gate = held_stream(dev)
    dev.copy(buffer, source, stream)
    handle = dev.export(buffer, stream=stream if stream_is_named else None)
    with then_open(dev, gate):
        peer.dev.copy(landed, peer.dev.import_(handle, stream=their_stream), their_stream)
    assert landed.read(stream=their_stream) == b"written"


def test_a_host_read_of_an_import_waits_too(dev: Device, peer: Peer) -> None:
    buffer, source = filled(dev, b"not yet"), filled(dev, b"written")
    stream, gate = held_stream(dev)
    dev.copy(buffer, source, stream)
    their_stream = peer.dev.stream()
    with then_open(dev, gate):
        peer.begin(peer.dev.import_(dev.export(buffer), stream=their_stream).read)
    assert peer.result() == b"written"


def test_order_carries_through_a_forwarder(dev: Device, peer: Peer, third: Peer) -> None:
    buffer, source = filled(dev, b"not yet"), filled(dev, b"written")
    stream, gate = held_stream(dev)
    dev.copy(buffer, source, stream)
    streams = peer.dev.stream(), third.dev.stream()
    with then_open(dev, gate):
        onward = peer.dev.export(peer.dev.import_(dev.export(buffer), stream=streams[0]))
        third.begin(third.dev.import_(onward, stream=streams[1]).read)
    assert third.result() == b"written"


def test_memory_is_ready_on_other_streams_than_it_was_allocated_on(dev: Device, kind: str) -> None:
    source, other = filled(dev, b"8 bytes!"), dev.stream()
    stream, gate = held_stream(dev)
    buffer = dev.alloc(8, kind, stream=stream)
    dev.copy(buffer, source, other)
    gate.set(1)
    assert buffer.read(stream=other) == b"8 bytes!"


@pytest.mark.usefixtures("stream_waits")
def test_an_exporter_that_dies_with_work_unfinished_is_detected(dev: Device, peer: Peer) -> None:
    buffer = peer.dev.alloc(8)
    their_stream, _gate = peer.run(held_stream, peer.dev)
    inbox, stream = Inbox(), dev.stream()
    imported = dev.import_(
        peer.dev.export(buffer, stream=their_stream), stream=stream, on_lost=inbox
    )
    assert not stream.done
    peer.kill()
    stream.synchronize(DEADLINE)
    eventually(lambda: inbox.errors, "on_lost has run")
    with pytest.raises(xipc.PeerLostError, match="incomplete"):
        imported.read()


@pytest.mark.usefixtures("stream_waits")
def test_unfinished_work_is_detected_through_a_forwarder(
    dev: Device, peer: Peer, third: Peer
) -> None:
    their_stream, _gate = peer.run(held_stream, peer.dev)
    handle = peer.dev.export(peer.dev.alloc(8), stream=their_stream)
    onward = third.dev.export(third.dev.import_(handle, stream=third.dev.stream()))
    imported = dev.import_(onward, stream=dev.stream())
    peer.kill()
    with pytest.raises(xipc.PeerLostError, match="incomplete"):
        imported.read()
