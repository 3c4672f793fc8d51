"""No message is dropped in silence, from the first send to the sender's exit."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.channel import delivery
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, eventually, filled, held_stream
from xipc.contract.reuse import reused_peer
from xipc.contract.waits import still_waiting

peer = pytest.fixture(reused_peer)


def be_impatient() -> Any:
    return mock.patch.multiple(delivery, GRACE=MOMENT, PATIENCE=MOMENT)


def metas(rx: xipc.Receiver, count: int) -> list[Any]:
    return [rx.recv(timeout=WAIT).meta for _ in range(count)]


@pytest.mark.asan
def test_what_is_sent_to_nobody_is_kept_for_the_first_receiver(dev: Device, peer: Peer) -> None:
    tx = dev.sender("frames", 8, slots=2)
    tx.send(filled(dev, b"early"), 1)
    tx.send(None, 2)
    assert tx.stats().depth == 2
    with pytest.raises(xipc.WaitTimeoutError, match=r"a receiver to join.*require_receiver=False"):
        tx.send(None, timeout=0)
    with still_waiting(tx.send, None, 3, timeout=WAIT) as sending:
        first = peer.dev.receiver("frames")
        message = first.recv(timeout=WAIT)
        assert peer.run(contents, peer.dev, message.data) == b"early"
        message.release()
        assert sending.result() == 3
    second = dev.receiver("frames")
    assert peer.run(metas, first, 2) == [2, 3]
    tx.send(None, 4)
    assert metas(second, 1) == [4]


@pytest.mark.parametrize("direct", [False, True])
def test_a_transfer_to_nobody_waits_for_the_first_receiver(
    dev: Device, peer: Peer, direct: bool
) -> None:
    tx, source, target = dev.sender("w", 4), filled(dev, data := b"a model" * 4), peer.dev.alloc(28)
    with still_waiting(tx.send_all, {"w": source}, direct=direct, timeout=WAIT) as sending:
        peer.dev.receiver("w").recv_into({"w": target}, timeout=WAIT)
        sending.result()
    assert target.read() == data


def test_a_transfer_that_timed_out_is_not_kept(dev: Device) -> None:
    tx, target = dev.sender("w", 4, slots=4), dev.alloc(4)
    tx.send(None, "before")
    with pytest.raises(xipc.WaitTimeoutError):
        tx.send_all({"w": dev.alloc(64)}, timeout=MOMENT / 3)
    rx = dev.receiver("w")
    assert (metas(rx, 1), rx.poll(MOMENT)) == (["before"], None)
    tx.send_all({"w": filled(dev, b"next")}, timeout=WAIT)
    rx.recv_into({"w": target}, timeout=WAIT)
    assert target.read() == b"next"


@pytest.mark.parametrize("how", ["close", "kill"])
def test_the_next_receiver_gets_what_the_last_left_unread(
    dev: Device, spawn: Callable[..., Peer], how: str
) -> None:
    peer = spawn()
    tx, rx = dev.sender("frames", 8), peer.dev.receiver("frames")
    for number in range(3):
        tx.send(None, number)
    assert peer.run(metas, rx, 1) == [0]
    rx.close() if how == "close" else peer.kill()
    eventually(lambda: not tx.receivers, "the sender has noticed")
    tx.send(None, 3, timeout=WAIT)
    assert metas(dev.receiver("frames"), 3) == [1, 2, 3]


def test_a_close_waits_a_moment_for_the_first_receiver(dev: Device, peer: Peer) -> None:
    tx = dev.sender("frames", 8)
    tx.send(None, "only")
    with still_waiting(tx.close) as closing:
        rx = peer.dev.receiver("frames")
        closing.result()
    assert peer.run(metas, rx, 1) == ["only"]
    with pytest.raises(xipc.EndOfStreamError):
        rx.recv(timeout=WAIT)


@pytest.mark.parametrize("closed", ["sender", "device"])
def test_a_close_says_what_nobody_took(dev: Device, closed: str) -> None:
    with xipc.open(dev.backend) as ours, be_impatient():
        tx, other = ours.sender("frames", 8, slots=8), ours.sender("other", 8)
        tx.send(None)
        tx.send_all({"w": ours.alloc(8)})
        with pytest.raises(xipc.PeerLostError, match=r"'frames'.*no receiver took 2 of"):
            (tx if closed == "sender" else ours).close()
        if closed == "device":
            with pytest.raises(xipc.ClosedError):
                other.send(None)
    dev.sender("frames", 8).close()  # the name is free


def test_what_a_dead_receiver_left_is_a_loss_and_what_one_declined_is_not(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    peer = spawn()
    declined, lost = dev.sender("declined", 8), dev.sender("lost", 8)
    receivers = dev.receiver("declined"), peer.dev.receiver("lost")
    for tx in (declined, lost):
        tx.send(None)
    receivers[0].close()
    declined.close()
    dev.receiver("lost").close()  # what it leaves is only what came after it had joined
    later = dev.receiver("lost")
    peer.kill()
    eventually(lambda: lost.receivers == [later.id], "the sender has noticed")
    with pytest.raises(xipc.PeerLostError, match="no receiver took 1 of"):
        lost.close()
    assert list(later) == []


def test_a_receiver_that_exits_normally_has_declined_the_rest(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    peer = spawn()
    tx, _rx = dev.sender("frames", 8), peer.dev.receiver("frames")
    tx.send(None)
    assert peer.exit() == 0
    eventually(lambda: not tx.receivers, "the sender has noticed")
    assert tx.stats().depth == 1
    tx.close()


def in_its_with(dev: Device, work: Callable[[], object]) -> None:
    with dev.receiver("frames"):
        work()


def in_its_devices_with(dev: Device, work: Callable[[], object]) -> None:
    with xipc.open(dev.backend) as other:
        _rx = other.receiver("frames")
        work()


def closed_in_a_finally(dev: Device, work: Callable[[], object]) -> None:
    rx = dev.receiver("frames")
    try:
        work()
    finally:
        rx.close()


def in_a_generators_with(dev: Device, work: Callable[[], object]) -> None:
    def receivers() -> Iterator[None]:
        with dev.receiver("frames"):
            yield

    for _ in receivers():
        work()
        break


def in_a_generators_device(dev: Device, work: Callable[[], object]) -> None:
    def receivers() -> Iterator[None]:
        with xipc.open(dev.backend) as other:
            _rx = other.receiver("frames")
            yield

    for _ in receivers():
        work()
        break


def only_dropped(dev: Device, work: Callable[[], object]) -> None:
    _rx = dev.receiver("frames")
    work()


ENDINGS = [in_its_with, in_its_devices_with, closed_in_a_finally, only_dropped]
ENDINGS += [in_a_generators_with, in_a_generators_device]


@pytest.mark.parametrize("receive", ENDINGS)
def test_a_receiver_that_an_exception_ends_has_declined_nothing(dev: Device, receive: Any) -> None:
    def send_and_fail() -> None:
        tx.send(None)
        raise MemoryError

    with dev.sender("frames", 8) as tx:
        receive(dev, lambda: tx.send(None))
        eventually(lambda: not tx.receivers, "the sender has noticed")
    tx = dev.sender("frames", 8)
    with suppress(MemoryError):
        receive(dev, send_and_fail)
    eventually(lambda: not tx.receivers, "the sender has noticed")
    with be_impatient(), pytest.raises(xipc.PeerLostError, match="no receiver took 1 of"):
        tx.close()


def take_the_first_array(rx: xipc.Receiver) -> object:
    next(transfer := rx.recv_all(timeout=WAIT))
    return transfer


@pytest.mark.parametrize("successor", [False, True])
@pytest.mark.parametrize("how", ["close", "kill"])
def test_a_transfer_is_lost_if_its_receiver_dies_before_its_end(
    dev: Device, spawn: Callable[..., Peer], how: str, successor: bool
) -> None:
    peer = spawn()
    tx, rx = dev.sender("w", 8, slots=8), peer.dev.receiver("w")
    tx.send_all({name: dev.alloc(8) for name in "abc"}, timeout=WAIT)
    _unfinished = peer.run(take_the_first_array, rx)
    rx.close() if how == "close" else peer.kill()
    eventually(lambda: not tx.receivers, "the sender has noticed")
    if successor:
        tx.send(None, "next")
        assert metas(dev.receiver("w"), 1) == ["next"]
    if how == "kill":
        with be_impatient(), pytest.raises(xipc.PeerLostError, match="no receiver took 1 of"):
            tx.close()
    tx.close()


def test_an_async_send_that_requires_a_receiver_fails_when_the_last_has_left(dev: Device) -> None:
    tx, rx = dev.sender("frames", 8, slots=1, require_receiver=True), dev.receiver("frames")
    tx.send(None)
    rx.close()
    with pytest.raises(xipc.PeerLostError, match="no receiver"):
        asyncio.run(tx.send_async(None, timeout=WAIT))


def test_it_may_be_dropped_by_choice(dev: Device) -> None:
    with dev.sender("frames", 8, slots=1, require_receiver=False) as tx:
        assert [tx.send(None, timeout=0) for _ in range(3)] == [1, 2, 3]
        assert dev.receiver("frames").poll() is None
    with pytest.raises(TypeError, match="True, False or None"):
        dev.sender("frames", 8, require_receiver=0)  # type: ignore[arg-type]


def send_to_nobody(dev: Device, dropped: bool) -> object:
    be_impatient().start()
    (tx := dev.sender("frames", 8)).send(None)
    return None if dropped else tx


@pytest.mark.parametrize("dropped", [False, True])
def test_an_exit_with_messages_that_nobody_took_fails(
    spawn: Callable[..., Peer], dropped: bool
) -> None:
    peer = spawn()
    _tx = peer.run(send_to_nobody, peer.dev, dropped)
    assert peer.exit() == 1
    assert "no receiver took 1 of its messages" in peer.output()


def send_late(dev: Device, tx: xipc.Sender) -> object:
    """Its stream takes longer than the second that an exit gives to any signal's write."""
    source, (slow, gate) = filled(dev, b"late"), held_stream(dev)
    (timer := threading.Timer(1.3, gate.set, [1])).daemon = True
    timer.start()
    tx.send(source, stream=slow)
    return slow, gate


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.usefixtures("lasting_memory")
def test_a_clean_end_waits_for_the_senders_stream(
    dev: Device, spawn: Callable[..., Peer], closes: bool
) -> None:
    peer = spawn()
    tx, rx = peer.dev.sender("frames", 8), dev.receiver("frames")
    _held = peer.run(send_late, peer.dev, tx)
    if closes:
        tx.close()
    assert (peer.exit(), peer.output()) == (0, "")
    assert contents(dev, rx.recv(timeout=WAIT).data) == b"late"
    with pytest.raises(xipc.EndOfStreamError if closes else xipc.PeerLostError):
        rx.recv(timeout=WAIT)


def test_a_stream_that_never_finishes_is_an_error_on_both_sides(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("frames", 8), peer.dev.receiver("frames")
    slow, gate = held_stream(dev)
    tx.send(None, stream=slow)
    with (
        be_impatient(),
        pytest.raises(xipc.WaitTimeoutError, match="own stream to finish message 1"),
    ):
        tx.close()
    with pytest.raises(xipc.PeerLostError, match="finished no message 1"):
        rx.recv(timeout=WAIT)
    gate.set(1)
