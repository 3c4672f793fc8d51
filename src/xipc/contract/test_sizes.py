"""With no `slot_bytes`, a channel's slots follow its messages."""

import asyncio
import math
import os
import signal
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.channel import sender_ring, sizing
from xipc.contract.frames import number_in, send, take
from xipc.contract.peer import WAIT, Peer, PeerDiedError
from xipc.contract.probes import MOMENT, contents, eventually, filled, finish_work, pattern
from xipc.runtime.block import Block

MIB = 1 << 20


def take_sizes(dev: Device, rx: xipc.Receiver, count: int) -> list[tuple[int, int]]:
    """It keeps every array, and looks at them last."""
    arrays = [rx.recv(timeout=WAIT).data for _ in range(count)]
    return [(array.nbytes, *set(contents(dev, array))) for array in arrays]  # type: ignore[misc]


def test_frames_of_any_size_arrive_in_order(dev: Device, peer: Peer, third: Peer) -> None:
    tx, sizes = dev.sender("camera"), [1, 70_000, 3 * MIB, 5, 3 * MIB + 1, 9 * MIB, 100, 9 * MIB]
    for side in (peer, third):
        side.begin(take_sizes, side.dev, side.dev.receiver("camera"), len(sizes))
    for number, nbytes in enumerate(sizes):
        if number % 2:
            send(dev, tx, [number], nbytes)
            continue
        with tx.reserve(nbytes, "uint8", timeout=WAIT) as out:
            dev.copy(out, filled(dev, bytes([number]) * nbytes))
    expected = [(nbytes, number) for number, nbytes in enumerate(sizes)]
    assert peer.result() == third.result() == expected


def test_slots_grow_and_shrink_and_their_memory_is_given_back(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("camera"), peer.dev.receiver("camera")

    def capacity_after(nbytes: int) -> int:
        send(dev, tx, [1], nbytes)
        assert peer.run(take, peer.dev, rx, 1) == [1]
        return tx.stats().capacity

    assert 3 * 8 * MIB <= capacity_after(8 * MIB) < 4 * 8 * MIB
    eventually(lambda: capacity_after(MIB) < 4 * MIB, "the slots have shrunk")
    assert tx.slot_bytes == MIB
    eventually(lambda: capacity_after(10) < MIB, "only the first slots are left")


def test_a_steady_stream_costs_no_allocation(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("camera"), peer.dev.receiver("camera")
    frames = filled(dev, bytes(MIB))
    peer.begin(take_and_drop, rx, 301)
    tx.send(frames)
    with mock.patch.object(Block, "allocate", side_effect=AssertionError):
        for number in range(300):  # their sizes vary, as compressed frames' do
            tx.send(frames[: MIB - 3000 * (number * 7 % 300)], timeout=WAIT)
    assert peer.result() == 301


def take_and_drop(rx: xipc.Receiver, count: int) -> int:
    for _ in range(count):
        with rx.recv(timeout=WAIT) as message:
            pass
    return message.seq


def test_a_frame_that_the_memory_cannot_hold_leaves_the_channel_as_it_was(
    dev: Device, peer: Peer
) -> None:
    tx, rx = dev.sender("camera"), peer.dev.receiver("camera")
    send(dev, tx, [1], MIB)
    full = mock.patch.object(Block, "allocate", side_effect=xipc.DriverError("out of memory"))
    cause = f"cannot make a slot for a message of {2 * MIB} bytes: out of memory"
    with full, pytest.raises(xipc.DriverError, match=cause), tx.reserve(2 * MIB, "uint8"):
        pass
    send(dev, tx, [2], MIB)
    send(dev, tx, [3], 2 * MIB)
    assert peer.run(take, peer.dev, rx, 3) == [1, 2, 3]


def test_a_tracker_loses_its_oldest_frames_when_memory_runs_out(dev: Device, peer: Peer) -> None:
    tx, frame = dev.sender("camera", policy="latest"), filled(dev, bytes(8))
    rx = peer.dev.receiver("camera", backlog=10)
    with mock.patch.object(Block, "allocate", side_effect=xipc.DriverError("out of memory")):
        for _ in range(10):
            tx.send(frame, 0, timeout=WAIT)
    message = rx.recv(timeout=WAIT)
    assert (message.seq, peer.run(number_in, peer.dev, message), rx.dropped) == (8, 0, 7)


def as_bytes(dev: Device, rx: xipc.Receiver) -> dict[str, bytes]:
    return {name: contents(dev, array) for name, array in rx.recv_all(timeout=WAIT)}


@pytest.mark.parametrize("form", [dict, iter])
def test_a_transfer_needs_no_size_either(dev: Device, peer: Peer, form: Any) -> None:
    tx, rx = dev.sender("weights"), peer.dev.receiver("weights")
    for nbytes in (100, 3 * MIB, 100):
        sent = {"a": pattern(nbytes, 1), "b": pattern(nbytes, 2)}
        peer.begin(as_bytes, peer.dev, rx)
        tx.send_all(form([(name, filled(dev, data)) for name, data in sent.items()]), timeout=WAIT)
        assert peer.result() == sent


def send_and_die(dev: Device, tx: xipc.Sender) -> None:
    send(dev, tx, [1], MIB)
    finish_work(dev)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.usefixtures("lasting_memory")
def test_a_frame_in_a_new_slot_outlives_a_sender_that_dies_at_once(dev: Device, peer: Peer) -> None:
    tx, rx = peer.dev.sender("camera"), dev.receiver("camera")
    with pytest.raises(PeerDiedError):
        peer.run(send_and_die, peer.dev, tx)
    assert take(dev, rx, 1) == [1]


def test_small_frames_do_not_each_take_a_large_slot(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("camera", policy="latest"), peer.dev.receiver("camera", backlog=31)
    send(dev, tx, [0], 8 * MIB)
    send(dev, tx, range(1, 31), 10)
    assert tx.stats().capacity < 4 * 8 * MIB
    assert peer.run(take, peer.dev, rx, 31) == list(range(31))


def test_a_channel_that_lies_idle_gives_its_slots_back(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("camera"), peer.dev.receiver("camera")
    with mock.patch.object(sizing, "_IDLE_TIMES", 1):
        for number in (1, 2):
            send(dev, tx, [number], MIB)
            assert peer.run(take, peer.dev, rx, 1) == [number]
            eventually(lambda: tx.stats().capacity < MIB, "only the first slots are left")


def test_a_send_waits_for_a_stopped_receiver_to_map_only_within_its_time_out(
    dev: Device, peer: Peer
) -> None:
    tx, rx = dev.sender("camera"), peer.dev.receiver("camera")
    with mock.patch.object(sender_ring, "_MAPPING_TIME", math.inf), peer.stopped():
        tx.send(filled(dev, bytes(MIB)), 0, timeout=MOMENT)
    assert peer.run(take, peer.dev, rx, 1) == [0]


def test_tasks_that_wait_for_new_slots_to_be_mapped_keep_their_order_and_their_loop_free(
    dev: Device, peer: Peer
) -> None:
    tx, rx = dev.sender("camera", slots=16), peer.dev.receiver("camera")
    frames = [filled(dev, bytes([number]) * MIB) for number in range(12)]

    async def send_while_stopped() -> None:
        with peer.stopped():
            await tx.send_async(frames[0], 0, timeout=0)  # which spares no later one the wait
            tasks = [asyncio.create_task(tx.send_async(frames[n], n)) for n in range(1, 12)]
            assert not (await asyncio.wait(tasks, timeout=MOMENT))[0]
        await asyncio.wait_for(asyncio.gather(*tasks), WAIT)

    with mock.patch.object(sender_ring, "_MAPPING_TIME", math.inf):
        asyncio.run(send_while_stopped())
    assert peer.run(take, peer.dev, rx, 12) == list(range(12))
