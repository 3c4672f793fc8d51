"""Streams keep their order, and memory outlasts their work."""

import gc
import time
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, filled, held_stream, pattern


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


def test_memory_is_ready_on_other_streams_than_it_was_allocated_on(dev: Device, kind: str) -> None:
    source, other = filled(dev, b"8 bytes!"), dev.stream()
    stream, gate = held_stream(dev)
    buffer = dev.alloc(8, kind, stream=stream)
    dev.copy(buffer, source, other)
    gate.set(1)
    assert buffer.read(stream=other) == b"8 bytes!"
