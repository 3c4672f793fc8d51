"""Channels: messages through a ring, in stream order, to receivers that come and go."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import (
    MOMENT,
    contents,
    eventually,
    filled,
    footprint,
    footprint_within,
    held_stream,
    pattern,
)
from xipc.contract.waits import still_waiting
from xipc.runtime.hints import Policy
from xipc.sharing.protocol.transport import Transport

FRAME = 4096


def frames(dev: Device, count: int) -> list[Any]:
    """Frame n is the byte n, repeated."""
    whole = filled(dev, b"".join(bytes([n]) * FRAME for n in range(count)))
    return [whole[n * FRAME : (n + 1) * FRAME] for n in range(count)]


def drain(dev: Device, rx: xipc.Receiver) -> list[tuple[int, list[int]]]:
    """Each message's number and distinct bytes, copied on a stream with no wait in between."""
    stream, landed, numbers = dev.stream(), dev.alloc(256 * FRAME), []
    for index, message in enumerate(rx.messages(stream=stream, timeout=DEADLINE / 2)):
        dev.copy(landed[index * FRAME :][:FRAME], message.data, stream)
        numbers.append(message.seq)
    data = landed.read(stream=stream)
    return [(seq, list(set(data[i * FRAME :][:FRAME]))) for i, seq in enumerate(numbers)]


def test_block_delivers_everything_to_everyone_and_then_ends(
    dev: Device, peer: Peer, third: Peer
) -> None:
    with dev.sender("frames", FRAME, slots=2) as tx:
        for side in (peer, third):
            side.begin(drain, side.dev, side.dev.receiver("frames"))
        tx.wait_for_receivers(2, DEADLINE)
        streams = [dev.stream(), dev.stream(), None]
        for number, frame in enumerate(frames(dev, 100)):
            assert tx.send(frame, stream=streams[number % 3], timeout=DEADLINE) == number + 1
    assert peer.result() == third.result() == [(number + 1, [number]) for number in range(100)]


def test_a_message_keeps_its_shape_tree_and_meta(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("frames", FRAME), peer.dev.receiver("frames")
    data = pattern(64)
    source = filled(dev, data)
    tree = {
        "odd": source.view(3, "float16"),
        "rest": (source.view((2, 3), "float32", 0, (4, 16)), 7),
    }
    tx.send({**tree, "none": dev.empty((0, 2), "int8")}, meta={"step": (1, "a")})
    message = rx.recv()
    odd, (turned, seven) = message.data["odd"], message.data["rest"]
    assert (message.seq, message.meta, seven) == (1, {"step": (1, "a")}, 7)
    assert (turned.shape, turned.dtype, turned.ptr % 256) == ((2, 3), "float32", 0)
    assert message.data["none"].shape == (0, 2)
    assert peer.run(contents, peer.dev, odd) == data[:6]
    assert peer.run(contents, peer.dev, turned) == b"".join(
        data[at : at + 4] for at in (0, 16, 32, 4, 20, 36)
    )


def test_reserve_fills_in_place_and_an_exception_sends_nothing(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("frames", FRAME, slots=1), peer.dev.receiver("frames")
    with pytest.raises(ZeroDivisionError), tx.reserve(4, "uint8") as out:
        dev.copy(out, filled(dev, b"lost"))
        raise ZeroDivisionError
    with pytest.raises(xipc.WaitTimeoutError):
        rx.recv(timeout=0.05)
    with tx.reserve((2, 2), "uint8", meta="kept") as out:
        dev.copy(out, filled(dev, b"sent"))
    message = rx.recv()
    assert (message.seq, message.meta) == (1, "kept")
    assert peer.run(contents, peer.dev, message.data) == b"sent"


def test_a_message_that_is_too_large_names_both_sizes(dev: Device) -> None:
    tx = dev.sender("frames", 1000)
    with pytest.raises(ValueError, match=r"1004 bytes.* 1000"):
        tx.reserve(251, "float32")
    with pytest.raises(ValueError, match=r"1001 bytes.* 1000"):
        tx.send(dev.alloc(1001))


@pytest.mark.parametrize("named_to_reserve", [True, False])
def test_a_receiver_sees_what_the_senders_stream_wrote(
    dev: Device, peer: Peer, named_to_reserve: bool
) -> None:
    tx, rx = dev.sender("frames", FRAME), peer.dev.receiver("frames")
    source, own, (slow, gate) = filled(dev, b"late"), dev.stream(), held_stream(dev)
    with tx.reserve(4, "uint8", stream=slow if named_to_reserve else own) as out:
        dev.copy(out, source, slow)
    landed, stream, other = peer.dev.alloc(4), peer.dev.stream(), peer.dev.stream()
    assert rx.poll() is None
    with pytest.raises(xipc.WaitTimeoutError, match="sender's stream to finish message 1"):
        rx.recv(stream=stream, timeout=0.05)
    gate.set(1)
    peer.dev.copy(landed, rx.recv(stream=stream, timeout=WAIT).data, other)
    assert landed.read(stream=other) == b"late"


def test_a_slot_is_reused_only_after_the_slowest_receivers_work(
    dev: Device, peer: Peer, third: Peer
) -> None:
    tx, first, second = dev.sender("frames", FRAME, slots=1), *frames(dev, 2)
    fast, slow = third.dev.receiver("frames"), peer.dev.receiver("frames")
    tx.send(first)
    fast.recv().release()
    landed, (their_stream, gate) = peer.dev.alloc(FRAME), peer.run(held_stream, peer.dev)
    message, stream = slow.recv(stream=their_stream), dev.stream()
    peer.dev.copy(landed, message.data, their_stream)
    with pytest.raises(xipc.WaitTimeoutError, match=f"receiver {slow.id}"):
        tx.send(second, stream=stream, timeout=0.05)
    message.release()
    peer.collect()
    with still_waiting(tx.send, second, stream=stream, timeout=DEADLINE) as sending:
        gate.set(1)
        sending.result()
    assert landed.read(stream=their_stream) == bytes(FRAME)
    slow.close()


def test_messages_may_be_released_in_any_order(dev: Device, peer: Peer) -> None:
    tx = dev.sender("frames", FRAME, slots=2)
    rx = peer.dev.receiver("frames")
    (frame,) = frames(dev, 1)
    tx.send(frame)
    tx.send(frame)
    first, second = rx.recv(), rx.recv()
    with pytest.raises(ValueError, match="still holds 2"):
        rx.recv()
    second.release()
    assert tx.send(frame, timeout=DEADLINE) == 3
    with pytest.raises(xipc.WaitTimeoutError, match="release message 1"):
        tx.send(frame, timeout=0.05)
    first.release()
    assert tx.send(frame, timeout=DEADLINE) == 4
    rx.close()


def test_receivers_join_and_leave_at_any_time(dev: Device, peer: Peer) -> None:
    tx = dev.sender("frames", FRAME, slots=1, max_receivers=1, require_receiver=False)
    (frame,) = frames(dev, 1)
    for _ in range(3):
        tx.send(frame, timeout=DEADLINE)  # to nobody
        rx = peer.dev.receiver("frames")
        assert tx.receivers == [rx.id]
        with pytest.raises(xipc.XipcError, match="max_receivers"):
            peer.dev.receiver("frames")
        seq = tx.send(frame, timeout=DEADLINE)
        message = rx.recv()
        assert message.seq == seq
        rx.close()
        assert tx.receivers == []


@pytest.mark.asan
def test_latest_never_waits_and_counts_what_it_drops(dev: Device, peer: Peer) -> None:
    tx, pictures = dev.sender("frames", FRAME, policy="latest", max_receivers=1), frames(dev, 50)
    assert tx.slots == 3
    tx.send(pictures[0])
    rx = peer.dev.receiver("frames")
    landed, (stream, gate) = peer.dev.alloc(FRAME), peer.run(held_stream, peer.dev)
    message = rx.recv(stream=stream)
    peer.dev.copy(landed, message.data, stream)
    message.release()
    peer.stop()
    own = dev.stream()
    for picture in pictures[1:]:
        tx.send(picture, stream=own, timeout=0)
    own.synchronize(DEADLINE)
    peer.resume()
    gate.set(1)
    assert landed.read(stream=stream) == bytes(FRAME)
    message = rx.recv()
    assert (message.seq, rx.dropped) == (50, 48)
    assert peer.run(contents, peer.dev, message.data) == bytes([49]) * FRAME


@pytest.mark.asan
def test_latest_never_shows_a_torn_frame(dev: Device, peer: Peer, third: Peer) -> None:
    pictures, stream = frames(dev, 250), dev.stream()
    with dev.sender("frames", FRAME, policy="latest", max_receivers=2) as tx:
        for side in (peer, third):
            side.begin(drain, side.dev, side.dev.receiver("frames"))
        for picture in pictures:
            tx.send(picture, stream=stream, timeout=0)
            stream.synchronize(DEADLINE)
    for seen in (peer.result(), third.result()):
        assert seen[-1][0] == 250
        assert all(values == [seq - 1] for seq, values in seen)


def test_a_dead_sender_is_an_error_after_what_it_finished(dev: Device, peer: Peer) -> None:
    tx, rx = peer.dev.sender("frames", FRAME), dev.receiver("frames")
    frame = peer.run(filled, peer.dev, b"whole")
    tx.send(frame)
    frame.read()
    their_stream, _gate = peer.run(held_stream, peer.dev)
    tx.send(frame, stream=their_stream)
    whole = rx.recv(timeout=WAIT)
    with still_waiting(rx.recv, stream=dev.stream(), timeout=WAIT) as unfinished:
        peer.kill()
        with pytest.raises(xipc.PeerLostError, match="finished no message 2"):
            unfinished.result()
    assert contents(dev, whole.data) == b"whole"


def send_one_and_leave(dev: Device, tx: xipc.Sender, cleanly: bool) -> None:
    try:
        with tx:
            tx.send(filled(dev, b"last"))
            if not cleanly:
                raise ZeroDivisionError
    except ZeroDivisionError:
        pass


@pytest.mark.parametrize("cleanly", [True, False])
def test_only_a_clean_close_ends_the_iteration(dev: Device, peer: Peer, cleanly: bool) -> None:
    tx, rx = peer.dev.sender("frames", FRAME), dev.receiver("frames")
    peer.run(send_one_and_leave, peer.dev, tx, cleanly)
    with rx.recv() as message:
        assert contents(dev, message.data) == b"last"
    peer.exit()
    with pytest.raises(xipc.EndOfStreamError if cleanly else xipc.PeerLostError):
        rx.recv(timeout=DEADLINE)


@pytest.mark.parametrize("policy", ["block", "latest"])
@pytest.mark.asan
def test_a_dead_receiver_frees_its_slots(
    dev: Device, peer: Peer, third: Peer, policy: Policy
) -> None:
    tx = dev.sender(
        "frames", FRAME, slots=3, policy=policy, max_receivers=1, require_receiver=False
    )
    rx, (frame,), stream = peer.dev.receiver("frames"), frames(dev, 1), dev.stream()
    their_stream, _gate = peer.run(held_stream, peer.dev)
    tx.send(frame)
    rx.recv(stream=their_stream).release()
    for _ in range(2):
        tx.send(frame, stream=stream, timeout=DEADLINE)
    peer.kill()
    for _ in range(6):
        tx.send(frame, stream=stream, timeout=DEADLINE)
    stream.synchronize(DEADLINE)
    assert third.dev.receiver("frames").id == 2


def test_disconnect_ends_the_back_pressure_of_a_stopped_receiver(dev: Device, peer: Peer) -> None:
    tx = dev.sender("frames", FRAME, slots=1, require_receiver=False)
    rx, (frame, later) = peer.dev.receiver("frames"), frames(dev, 2)
    tx.send(frame)
    message = rx.recv()
    peer.stop()
    with still_waiting(tx.send, later, timeout=DEADLINE) as blocked:
        tx.disconnect(*tx.receivers)
        assert blocked.result() == 2
    peer.resume()
    with pytest.raises(xipc.PeerLostError, match="disconnected"):
        rx.recv()
    assert peer.run(contents, peer.dev, message.data) == bytes(FRAME)


def test_asyncio_runs_both_ends_on_one_loop(dev: Device) -> None:
    tx, rx, (frame,) = dev.sender("frames", FRAME, slots=1), dev.receiver("frames"), frames(dev, 1)

    async def produce() -> None:
        with tx:
            for number in range(5):
                await tx.send_async(frame, meta=number, timeout=DEADLINE)

    async def main() -> list[int]:
        with pytest.raises(xipc.WaitTimeoutError):
            await rx.recv_async(timeout=0.05)
        producer = asyncio.create_task(produce())
        numbers = [message.meta async for message in rx]
        await producer
        return numbers

    assert asyncio.run(asyncio.wait_for(main(), DEADLINE)) == list(range(5))


def slow_calls_while_streaming(dev: Device) -> list[str]:
    tx, (frame,) = dev.sender("frames", FRAME, slots=2), frames(dev, 1)
    rx = dev.receiver("frames")
    tx.send(frame, timeout=DEADLINE)
    rx.recv(timeout=DEADLINE).release()  # where it is a copy, this makes their pool
    watched = [(dev._context.driver, c) for c in ("allocate", "import_memory", "register_host")]
    with ExitStack() as patches:
        spies = {
            call: patches.enter_context(mock.patch.object(owner, call))
            for owner, call in [*watched, (Transport, "send"), (Transport, "post")]
        }
        for seq in range(2, 20):
            tx.send(frame, timeout=DEADLINE)
            with rx.recv(timeout=DEADLINE) as message:
                assert message.seq == seq
    return [call for call, spy in spies.items() if spy.called]


def test_steady_state_makes_no_allocation_import_or_socket_call(peer: Peer) -> None:
    """In a new process, since here the clean-up after other tests makes such calls."""
    assert peer.run(slow_calls_while_streaming, peer.dev) == []


def test_a_channel_and_an_export_are_not_taken_for_each_other(dev: Device) -> None:
    tx = dev.sender("frames", FRAME)
    dev.export(1, name="plain")
    with pytest.raises(xipc.InvalidHandleError, match="use receiver"):
        dev.import_("frames")
    with pytest.raises(xipc.InvalidHandleError, match="use import_"):
        dev.receiver("plain")
    assert tx.receivers == []


def test_channels_leak_nothing(spawn: Callable[..., Peer]) -> None:
    owner, user = spawn(), spawn()

    def use() -> Any:
        tx, rx = owner.dev.sender("frames", FRAME), user.dev.receiver("frames")
        tx.send(owner.dev.alloc(8))
        rx.recv().release()
        return tx, rx

    ends = use()
    limits = owner.run(footprint), user.run(footprint)
    for _ in range(15):
        for end in ends:
            end.close()
        ends = use()
    eventually(lambda: user.run(footprint_within, limits[1]), "the receiver has leaked nothing")
    eventually(lambda: owner.run(footprint_within, limits[0]), "the sender has leaked nothing")


def test_closing_keeps_a_slot_for_every_stream_that_was_handed_its_message(dev: Device) -> None:
    tx, rx = dev.sender("frames", FRAME, 1, require_receiver=False), dev.receiver("frames")
    (old, new), landed, ours = frames(dev, 2), dev.alloc(FRAME), dev.stream()
    tx.send(old, stream=ours)
    message, (slow, gate) = rx.recv(stream=dev.stream()), held_stream(dev)
    dev.copy(landed, message.data, slow)
    rx.close()
    del message
    tx.send(new, stream=ours)
    time.sleep(MOMENT)
    gate.set(1)
    assert landed.read(stream=slow) == old.read()
