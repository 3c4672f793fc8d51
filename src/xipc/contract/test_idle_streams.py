"""The host may write a signal in an idle stream's place. Order must hold as it turns busy and back.

The streams that are held back are another process's, so that this one's are free to look.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import (
    MOMENT,
    contents,
    filled,
    held_stream,
    hold,
    pattern,
)
from xipc.contract.reuse import reused_peer

SIZE, GLANCE = 256, MOMENT / 3
BUSY = [False, True, False, False, True, True, False]
ROUNDS = range(1, len(BUSY) + 1)
peer = pytest.fixture(reused_peer)


class Producer:
    """Writes round n's bytes on one stream, behind a gate if that round is a busy one."""

    def __init__(self, dev: Device, own_stream: bool) -> None:
        self.dev, self.gate = dev, dev.signal()
        self.stream = dev.stream() if own_stream else None
        self.sources = [filled(dev, pattern(SIZE, n)) for n in range(len(BUSY) + 1)]
        self.buffer = filled(dev, bytes(SIZE))

    def copy(self, n: int, dst: Any, src: Any) -> None:
        if BUSY[n - 1]:
            hold(self.dev, self.stream, self.gate, n)
        self.dev.copy(dst, src, self.stream)
        if not BUSY[n - 1]:
            self.buffer.read(stream=self.stream)  # which leaves the stream idle

    def signal(self, n: int, signal: xipc.Signal) -> None:
        self.copy(n, self.buffer, self.sources[n])
        signal.set_on(self.stream, n)

    def record(self, n: int, event: xipc.Event) -> None:
        self.copy(n, self.buffer, self.sources[n])
        event.record(self.stream)

    def export(self, n: int) -> str:
        self.copy(n, self.buffer, self.sources[n])
        return self.dev.export(self.buffer, stream=self.stream)

    def publish(self, n: int, tx: xipc.Sender) -> None:
        with tx.reserve(SIZE, "uint8", stream=self.stream, timeout=WAIT) as out:
            self.copy(n, out, self.sources[n])

    def release(self, n: int, rx: xipc.Receiver) -> None:
        with rx.recv(stream=self.stream, timeout=WAIT) as message:
            self.copy(n, self.buffer, message.data)


@pytest.fixture(params=["stream", "default"])
def theirs(request: pytest.FixtureRequest, dev: Device, peer: Peer) -> Any:
    """The peer's `Producer`, on a stream of its own or on the default one."""
    own_stream = request.param == "stream"
    if not own_stream and dev._context.driver.inline_default_stream:
        pytest.skip("the backend's default stream is the caller, which is never busy")
    return peer.run(Producer, peer.dev, own_stream)


def await_round(theirs: Any, n: int, wait: Callable[[float], Any]) -> Any:
    if BUSY[n - 1] and theirs.gate.value < n:
        with pytest.raises(xipc.WaitTimeoutError):
            wait(GLANCE)
        theirs.gate.set(n)
    return wait(WAIT)


def test_a_signal_follows_its_stream(dev: Device, peer: Peer, theirs: Any) -> None:
    written = peer.dev.signal()
    buffer, signal = dev.import_(peer.dev.export([theirs.buffer, written]))
    for n in ROUNDS:
        theirs.signal(n, written)
        await_round(theirs, n, partial(signal.wait, n))
        assert (signal.value, buffer.read()) == (n, pattern(SIZE, n))


def test_an_event_follows_its_stream(dev: Device, peer: Peer, theirs: Any) -> None:
    recorded = peer.dev.event()
    buffer, event = dev.import_(peer.dev.export([theirs.buffer, recorded]))
    for n in ROUNDS:
        theirs.record(n, recorded)
        await_round(theirs, n, event.wait)
        assert buffer.read() == pattern(SIZE, n)


def test_an_export_follows_its_stream(dev: Device, peer: Peer, theirs: Any) -> None:
    mapped = dev.import_(peer.dev.export(theirs.buffer))  # mapping may wait for streams
    for n in ROUNDS:
        await_round(theirs, n, partial(dev.import_, theirs.export(n), None, None, None))
        assert mapped.read() == pattern(SIZE, n)


def test_a_message_follows_its_stream(dev: Device, peer: Peer, theirs: Any) -> None:
    tx, rx, stream = peer.dev.sender("ring", SIZE, slots=2), dev.receiver("ring"), dev.stream()
    for n in ROUNDS:
        theirs.publish(n, tx)
        with await_round(theirs, n, partial(rx.recv, None, stream=stream)) as message:
            assert contents(dev, message.data) == pattern(SIZE, n)


def test_a_release_follows_its_stream(dev: Device, peer: Peer, theirs: Any) -> None:
    tx, rx, stream = dev.sender("ring", SIZE, slots=1), peer.dev.receiver("ring"), dev.stream()
    sources = [filled(dev, pattern(SIZE, n)) for n in range(len(BUSY) + 2)]
    tx.send(sources[1], stream=stream)

    def send(source: Any, timeout: float) -> None:
        tx.send(source, stream=stream, timeout=timeout)

    for n in ROUNDS:
        theirs.release(n, rx)
        await_round(theirs, n, partial(send, sources[n + 1]))
        assert theirs.buffer.read(stream=theirs.stream) == pattern(SIZE, n)


@pytest.mark.usefixtures("stream_waits")
def test_a_record_on_an_idle_stream_does_not_overtake_that_of_a_peer(
    dev: Device, peer: Peer
) -> None:
    event, idle = dev.event(), dev.stream()
    theirs = peer.dev.import_(dev.export(event))
    slow, gate = peer.run(held_stream, peer.dev)
    theirs.record(slow)
    event.record(idle)
    with pytest.raises(xipc.WaitTimeoutError):
        event.wait(MOMENT)
    gate.set(1)
    slow.synchronize(WAIT)
    event.wait(WAIT)


def test_a_message_on_an_idle_stream_does_not_overtake_the_one_before(
    dev: Device, peer: Peer
) -> None:
    tx, rx, stream = peer.dev.sender("ring", SIZE), dev.receiver("ring"), dev.stream()
    source, idle = peer.run(filled, peer.dev, b"late"), peer.dev.stream()
    slow, gate = peer.run(held_stream, peer.dev)
    tx.send(source, stream=slow)
    tx.send(None, stream=idle)
    with pytest.raises(xipc.WaitTimeoutError):
        rx.recv(stream=stream, timeout=MOMENT)
    gate.set(1)
    assert contents(dev, rx.recv(stream=stream, timeout=WAIT).data) == b"late"


def test_a_release_on_an_idle_stream_frees_its_own_slot_alone(dev: Device, peer: Peer) -> None:
    tx, rx, stream = dev.sender("ring", SIZE, slots=2), peer.dev.receiver("ring"), dev.stream()
    sources = [filled(dev, data) for data in (b"one", b"two", b"new")]
    for source in sources[:2]:
        tx.send(source, stream=stream)
    stream.synchronize(WAIT)
    landed, idle = peer.dev.alloc(3), peer.dev.stream()
    slow, gate = peer.run(held_stream, peer.dev)
    first, second = rx.recv(stream=slow), rx.recv(stream=idle)
    peer.dev.copy(landed, first.data, slow)
    first.release()
    second.release()
    tx.send(sources[2], stream=stream, timeout=WAIT)
    with pytest.raises(xipc.WaitTimeoutError):
        tx.send(sources[2], stream=stream, timeout=MOMENT)
    gate.set(1)
    assert landed.read(stream=slow) == b"one"
    stream.synchronize(WAIT)
