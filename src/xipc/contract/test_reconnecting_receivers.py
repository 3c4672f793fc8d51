"""With `reconnect=True`, a receiver follows its channel's name from one sender to the next."""

import asyncio
import itertools
import multiprocessing
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.channel.receiver_ring import ReceiverRing
from xipc.contract.frames import FRAME, number_in, send, take
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import (
    MOMENT,
    contents,
    eventually,
    filled,
    finish_work,
    footprint,
    footprint_within,
    held_stream,
)
from xipc.contract.waits import still_waiting
from xipc.sharing.protocol import names


def camera(side: Peer, *numbers: int, **options: Any) -> Any:
    tx = side.dev.sender("camera", **options)
    side.run(send, side.dev, tx, numbers)
    side.run(finish_work, side.dev)
    return tx


@pytest.mark.usefixtures("lasting_memory")
@pytest.mark.parametrize("ending", ["kill", "close", "exit", "raise"])
def test_it_takes_what_a_sender_left_and_then_goes_on_with_the_next(
    dev: Device, peer: Peer, third: Peer, ending: str
) -> None:
    first = camera(peer, 1, 2)
    rx, epochs = dev.receiver("camera", reconnect=True), [first.epoch]
    endings: dict[str, Callable[[], object]] = {
        "close": first.close,
        "raise": lambda: peer.run(xipc.Sender.__exit__, first, OSError, OSError(), None),
    }
    endings.get(ending, getattr(peer, ending, int))()
    epochs.append((second := camera(third, 3)).epoch)
    seen = []
    with pytest.raises(xipc.WaitTimeoutError, match="message 2 of the channel"):
        for message in rx.messages(timeout=1):
            seen.append((number_in(dev, message), message.seq, epochs.index(message.epoch)))
    assert seen == [(1, 1, 0), (2, 2, 0), (3, 1, 1)]
    assert (second.receivers, rx.dropped) == ([rx.id], 0)


def test_calls_wait_through_the_gap_within_their_time_outs(
    dev: Device, peer: Peer, third: Peer
) -> None:
    _first, rx = camera(peer), dev.receiver("camera", reconnect=True)
    with still_waiting(take, dev, rx, 1) as waiting:
        peer.kill()
        with pytest.raises(xipc.WaitTimeoutError, match="the next sender of 'camera'"):
            eventually(lambda: rx.recv(timeout=MOMENT), "it is over")
        assert rx.poll() is None
        assert xipc.wait([rx], MOMENT) == []
        _second = camera(third, 5)
        assert waiting.result(WAIT) == [5]


def test_a_file_descriptor_and_a_task_outlast_the_sender(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    _tx, rx = camera(side := spawn()), dev.receiver("camera", reconnect=True)
    fd = rx.fileno()
    side.kill()
    _tx = camera(side := spawn(), 1)
    while not rx.poll():
        assert select.select([fd], [], [], WAIT)[0]
    assert take(dev, rx, 1) == [1]
    assert not select.select([fd], [], [], MOMENT)[0]

    async def across_a_restart() -> int:
        waiting = asyncio.create_task(rx.recv_async(timeout=WAIT))
        await asyncio.to_thread(side.kill)
        _tx = await asyncio.to_thread(camera, spawn(), 2)
        with await waiting as message:
            return number_in(dev, message)

    assert asyncio.run(across_a_restart()) == 2


def test_close_ends_a_wait_in_the_gap(dev: Device, peer: Peer) -> None:
    _tx, rx = camera(peer), dev.receiver("camera", reconnect=True)
    peer.kill()
    with still_waiting(rx.recv, timeout=WAIT) as waiting:
        rx.close()
        with pytest.raises(xipc.ClosedError, match="this Receiver is closed"):
            waiting.result(WAIT)


def is_waiting_for(folder: Any, count: int) -> bool:
    return len(list(folder.rglob(f"{names.stem_of('camera')}-*"))) == count


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_all_who_wait_for_a_name_get_its_first_message(
    dev: Device, peer: Peer, third: Peer, folder: Any, policy: Any
) -> None:
    for side in (peer, third):
        side.begin(side.dev.receiver, "camera", policy="block")
    eventually(lambda: is_waiting_for(folder, 2), "both wait")
    send(dev, _tx := dev.sender("camera", policy=policy), [1, 2])
    for side in (peer, third):
        assert side.run(take, side.dev, side.result(), 2) == [1, 2]


@pytest.mark.parametrize("closes", [True, False])
def test_no_receiver_misses_a_message_of_a_sender_that_comes_at_once(
    dev: Device, peer: Peer, third: Peer, closes: bool
) -> None:
    """Unless it `closes` first, a sender takes the name over."""
    tx = dev.sender("camera")
    for side in (peer, third):
        side.begin(take, side.dev, side.dev.receiver("camera", reconnect=True), 10)
    for number in range(0, 10, 2):
        if closes:
            tx.close()
        tx = dev.sender("camera")
        send(dev, tx, [number, number + 1])
    assert peer.result() == third.result() == list(range(10))


def test_a_message_that_its_sender_never_finished_counts_as_dropped(
    dev: Device, peer: Peer, third: Peer, caplog: pytest.LogCaptureFixture
) -> None:
    tx, rx = camera(peer), dev.receiver("camera", reconnect=True)
    frame, (slow, _gate) = peer.dev.alloc(FRAME), peer.run(held_stream, peer.dev)
    tx.send(frame, stream=slow)
    peer.kill()
    _second = camera(third, 2)
    assert (take(dev, rx, 1), rx.dropped) == ([2], 1)
    assert "the last 1 message(s) of process" in caplog.text


def test_a_viewer_skips_to_the_new_sender_and_keeps_nothing_of_the_old(
    dev: Device, peer: Peer
) -> None:
    tx, rx = camera(peer), dev.receiver("camera", policy="latest", reconnect=True)
    before = footprint()
    for number in range(20):
        tx.close()
        tx = camera(peer, number)
    eventually(lambda: footprint_within((before[0] + 8, before[1] + 8)), "the old ones have gone")
    assert (take(dev, rx, 1), rx.dropped) == ([19], 19)


def test_a_receiver_that_was_disconnected_stays_out(dev: Device, peer: Peer) -> None:
    tx, rx = camera(peer), dev.receiver("camera", reconnect=True)
    tx.disconnect(rx.id)
    for _ in range(2):
        with pytest.raises(xipc.PeerLostError, match="disconnected"):
            rx.recv(timeout=WAIT)
    tx.close()
    _second = camera(peer, 1)
    assert take(dev, rx, 1) == [1]


def test_a_transfer_comes_from_the_next_sender(dev: Device, peer: Peer, third: Peer) -> None:
    _first, rx = camera(peer), dev.receiver("camera", reconnect=True)
    peer.kill()
    second, target = camera(third), dev.alloc(4)
    second.send_all({"w": third.run(filled, third.dev, b"next")}, "meta")
    assert rx.recv_into({"w": target, "more": dev.alloc(1)}, strict=False, timeout=WAIT) == "meta"
    assert (contents(dev, target), rx.missing) == (b"next", ["more"])


@pytest.mark.parametrize("policy", ["block", "latest"])
@pytest.mark.parametrize("beside", ["block", "latest"])
def test_a_recorders_successor_misses_only_what_that_had_in_hand(
    dev: Device, peer: Peer, third: Peer, policy: Any, beside: Any
) -> None:
    tx, other = dev.sender("camera", policy=policy), dev.receiver("camera", policy=beside)
    recorder = peer.dev.receiver("camera", policy="block", reconnect=True)

    def film(*numbers: int) -> None:
        for number in numbers:
            send(dev, tx, [number])
            with other.recv(timeout=WAIT) as message:
                dev.copy(message.data, filled(dev, bytes(FRAME)))  # its writes are its own

    film(1, 2, 3)
    assert peer.run(take, peer.dev, recorder, 1) == [1]
    _in_hand = recorder.recv(timeout=WAIT)
    peer.kill()
    film(*range(4, 60))
    successor = third.dev.receiver("camera", policy="block", reconnect=True)
    film(60, 61)
    assert third.run(take, third.dev, successor, 59) == list(range(3, 62))
    assert successor.dropped == 0

    def has_shrunk() -> bool:
        film(62)
        third.run(take, third.dev, successor, 1)
        return tx.stats().capacity == 3 * tx.slot_bytes

    eventually(has_shrunk, "the slots are given back")


def test_a_place_is_kept_only_so_far_and_the_successor_is_told(
    dev: Device, peer: Peer, third: Peer, caplog: pytest.LogCaptureFixture
) -> None:
    tx, frame = dev.sender("camera", 8, policy="latest"), dev.alloc(8)
    _recorder = peer.dev.receiver("camera", policy="block", reconnect=True)
    peer.kill()
    for _ in range(1100):
        tx.send(frame, timeout=WAIT)
    eventually(lambda: "messages from 1 on are no longer kept" in caplog.text, "it is logged")
    eventually(lambda: tx.send(frame) and tx.stats().capacity < 2048, "the slots are given back")
    send(dev, tx, [6], 8)
    sent = tx.stats().count
    successor = third.dev.receiver("camera", policy="block", reconnect=True)
    send(dev, tx, [7], 8)
    assert (third.run(take, third.dev, successor, 2), successor.dropped) == ([6, 7], sent - 1)
    successor.close()


def test_no_place_is_kept_for_a_recorder_that_closed(dev: Device, peer: Peer) -> None:
    tx = dev.sender("camera", FRAME, policy="latest")
    peer.dev.receiver("camera", policy="block", reconnect=True).close()
    send(dev, tx, range(10))
    assert tx.stats().capacity == 3 * FRAME


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_it_leaves_nothing_behind(dev: Device, peer: Peer, folder: Any, how: str) -> None:
    tx = camera(peer)
    dev.receiver("camera").close()
    before, rx = footprint(), dev.receiver("camera", reconnect=True)
    if how == "closed":
        rx.close()
    else:
        del rx
    eventually(lambda: not tx.receivers and is_waiting_for(folder, 0), "it has left")
    eventually(lambda: footprint_within(before), "all is given back")


def record(dev: Device) -> xipc.Receiver:
    return dev.receiver("camera", policy="block", reconnect=True)


@pytest.mark.parametrize("ending", ["kill", "exit", "drop"])
def test_a_place_is_for_the_same_stage_however_that_went_unclosed(
    dev: Device, peer: Peer, third: Peer, ending: str
) -> None:
    tx, recorders = dev.sender("camera", policy="latest"), [peer.run(record, peer.dev)]
    dev.receiver("camera", policy="block", reconnect=True).close()
    if ending == "drop":
        recorders.clear()
    getattr(peer, ending, peer.collect)()
    eventually(lambda: not tx.receivers, "it has gone")
    send(dev, tx, range(1, 11))
    detector = dev.receiver("camera", policy="block", reconnect=True)
    renamed = third.dev.receiver("camera", policy="block", reconnect=True)
    successor = third.run(record, third.dev)
    send(dev, tx, [11])
    assert take(dev, detector, 1) == [11]
    assert third.run(take, third.dev, renamed, 11) == list(range(1, 12))
    assert third.run(take, third.dev, successor, 11) == list(range(1, 12))


def record_to(dev: Device, disk: str, given_by: str = "an argument") -> xipc.Receiver:
    """As one of several copies of a stage. Like systemd, it gives each start a new id."""
    os.environ["INVOCATION_ID"] = str(os.getpid())
    if given_by == "an argument":
        sys.argv[1:] = [disk]
    elif given_by == "a variable":
        os.environ["DISK"] = disk
    else:
        multiprocessing.current_process().name = disk
    return record(dev)


def kill_a_recorder(dev: Device, tx: xipc.Sender, side: Peer, numbers: range, *copy: str) -> None:
    """Those messages are sent after its death."""
    before, _rx = tx.receivers, side.run(record_to, side.dev, *copy)
    side.kill()
    eventually(lambda: tx.receivers == before, "it has gone")
    send(dev, tx, numbers)


def test_a_recorder_that_is_new_at_each_start_gets_its_messages_after_another_copy_has(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    tx = dev.sender("camera", FRAME, policy="latest")
    kill_a_recorder(dev, tx, spawn(), range(1, 11), "first pod", "a variable")
    recorders = []
    for newest, pod in (11, "an extra pod"), (12, "the restarted pod"):
        recorders.append(rx := (side := spawn()).run(record_to, side.dev, pod, "a variable"))
        send(dev, tx, [newest])
        assert (side.run(take, side.dev, rx, newest), rx.dropped) == ([*range(1, newest + 1)], 0)


def record_in_a_new_pod(dev: Device, disk: str, given_by: str) -> xipc.Receiver:
    os.environ["HOSTNAME"] = str(os.getpid())
    return record_to(dev, disk, given_by)


@pytest.mark.parametrize("given_by", ["an argument", "a variable", "its name"])
@pytest.mark.parametrize("killed", [True, False])
def test_a_recorder_in_a_new_pod_gets_its_messages_once_though_another_copy_came_and_went(
    dev: Device, spawn: Callable[..., Peer], given_by: str, killed: bool
) -> None:
    tx = dev.sender("camera", FRAME, policy="latest")
    starts = ("a", [1]), ("b", [2, 3]), ("a", [2, 3, 4, 5]), ("a", [6, 7])
    for disk, owed in starts:
        rx = (side := spawn()).run(record_in_a_new_pod, side.dev, disk, given_by)
        send(dev, tx, owed[-1:])
        assert (side.run(take, side.dev, rx, len(owed)), rx.dropped) == (owed, 0)
        (side.kill if killed or disk == "a" else rx.close)()
        eventually(lambda: not tx.receivers, "it has gone")
        send(dev, tx, [owed[-1] + 1])


def test_a_new_copy_is_owed_nothing_once_the_one_that_died_is_back(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    tx, recorders = dev.sender("camera", FRAME, policy="latest"), []
    kill_a_recorder(dev, tx, spawn(), range(1, 4), "a")
    for disk, owed in ("b", [1, 2, 3]), ("a", [1, 2, 3]), ("c", []):
        recorders.append(rx := (side := spawn()).run(record_to, side.dev, disk))
        assert side.run(take, side.dev, rx, len(owed)) == owed
    send(dev, tx, [4])
    (first,) = side.run(take, side.dev, rx, 1)  # the newest, unless that was written on
    assert (first >= 3, rx.dropped) == (True, 0)


@pytest.mark.parametrize("given_by", ["an argument", "a variable", "its name"])
def test_another_copy_of_a_recorder_does_not_take_its_place_away(
    dev: Device, third: Peer, spawn: Callable[..., Peer], given_by: str
) -> None:
    tx = dev.sender("camera", FRAME, policy="latest")
    kill_a_recorder(dev, tx, spawn(), range(1, 11), "a", given_by)
    other = third.run(record_to, third.dev, "b", given_by)
    send(dev, tx, [11])
    assert third.run(take, third.dev, other, 11) == list(range(1, 12))
    successor = (side := spawn()).run(record_to, side.dev, "a", given_by)
    assert (side.run(take, side.dev, successor, 11), successor.dropped) == (list(range(1, 12)), 0)
    eventually(lambda: tx.stats().used_bytes <= FRAME, "the place has ended")


@pytest.mark.parametrize("policy", ["block", "latest"])
@pytest.mark.parametrize(
    ("disks", "reopened_gets"), [("abba", [4]), ("aaaa", [1, 2, 3, 4]), ("abcd", [1, 2, 3, 4])]
)
def test_a_copy_that_is_restarted_cleanly_leaves_anothers_place_open(
    dev: Device, spawn: Callable[..., Peer], policy: Any, disks: str, reopened_gets: list[int]
) -> None:
    """The copies differ, or are alike, or are new at each start."""
    tx = dev.sender("camera", FRAME, slots=4, policy=policy)
    closing = (side := spawn()).run(record_to, side.dev, disks[1])
    kill_a_recorder(dev, tx, spawn(), range(0), disks[0])
    closing.close()
    send(dev, tx, range(1, 4))
    reopened = side.run(record_to, side.dev, disks[2])
    send(dev, tx, [4])
    if policy == "block":  # it kept them for whoever came first
        reopened_gets = [1, 2, 3, 4]
    assert side.run(take, side.dev, reopened, len(reopened_gets)) == reopened_gets
    successor = (last := spawn()).run(record_to, last.dev, disks[3])
    assert (last.run(take, last.dev, successor, 4), successor.dropped) == ([1, 2, 3, 4], 0)


@pytest.mark.parametrize("disks", ["aaaaa", "abcde", "abacd"])
def test_one_recorder_gets_each_message_once_whatever_its_arguments(
    dev: Device, spawn: Callable[..., Peer], disks: str
) -> None:
    tx, numbers, missed = dev.sender("camera", policy="latest"), itertools.count(1), list[int]()
    for disk, killed in zip(disks, [False, True, True, False, False], strict=True):
        rx = (side := spawn()).run(record_to, side.dev, disk)
        send(dev, tx, [newest := next(numbers)])
        assert side.run(take, side.dev, rx, len(missed) + 1) == [*missed, newest]
        assert rx.dropped == 0
        (side.kill if killed else rx.close)()
        send(dev, tx, missed := [next(numbers) for _ in range(5 * killed)])


def test_a_receiver_that_joins_first_does_not_write_on_a_recorders_messages(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    tx = dev.sender("camera", FRAME)
    kill_a_recorder(dev, tx, spawn(), range(1, 3), "a")
    with dev.receiver("camera") as other, other.recv(timeout=WAIT) as message:
        dev.copy(message.data, filled(dev, bytes(FRAME)))
    successor = (side := spawn()).run(record_to, side.dev, "a")
    assert (side.run(take, side.dev, successor, 2), successor.dropped) == ([1, 2], 0)


def test_processes_without_a_name_are_one_copy(dev: Device, spawn: Callable[..., Peer]) -> None:
    tx = dev.sender("camera", FRAME, policy="latest")
    kill_a_recorder(dev, tx, spawn(), range(1, 11), "SpawnProcess-1", "its name")
    successor = (side := spawn()).run(record_to, side.dev, "SpawnProcess-2", "its name")
    assert side.run(take, side.dev, successor, 10) == list(range(1, 11))
    eventually(lambda: tx.stats().used_bytes <= FRAME, "the place has ended")


def release(rx: xipc.Receiver, count: int) -> None:
    for _ in range(count):
        rx.recv(timeout=WAIT).release()


@pytest.mark.parametrize("disks", ["aaa", "aba", "abc"])
def test_a_recorder_whose_place_has_gone_to_another_is_told_what_it_missed(
    dev: Device, spawn: Callable[..., Peer], caplog: pytest.LogCaptureFixture, disks: str
) -> None:
    tx = dev.sender("camera", 8, policy="latest")
    kill_a_recorder(dev, tx, spawn(), range(0), disks[0])
    other = (third := spawn()).run(record_to, third.dev, disks[1])
    third.begin(release, other, 1100)
    with dev.alloc(8) as frame:
        for _ in range(1100):
            tx.send(frame, timeout=WAIT)
    third.result()
    eventually(lambda: tx.stats().used_bytes <= 256, "nothing is kept")
    successor = (side := spawn()).run(record_to, side.dev, disks[2])
    send(dev, tx, [1], 8)
    missed = successor.recv(timeout=WAIT).seq - 1  # it gets the newest, unless that was written on
    assert (successor.dropped, caplog.text) == (missed, "")
    assert missed >= 1099
    assert f"has missed {missed} message(s)" in side.output()


@contextmanager
def late_for_the_next_sender(side: Peer, elsewhere: Peer) -> Iterator[Any]:
    """The first is `elsewhere`, or the next could answer a request that was under way to it."""
    first, recorder = camera(elsewhere, policy="latest"), side.run(record_to, side.dev, "b")
    with side.stopped():
        first.close()
        yield recorder


def test_a_recorder_that_only_reconnects_takes_no_place(
    dev: Device, peer: Peer, third: Peer, spawn: Callable[..., Peer]
) -> None:
    with late_for_the_next_sender(peer, third) as late:
        send(dev, tx := dev.sender("camera", policy="latest"), range(1, 11))
        kill_a_recorder(dev, tx, spawn(), range(11, 13), "a")
    (got,) = peer.run(take, peer.dev, late, 1)
    assert late.dropped == got - 1 > 0


def test_a_recorder_that_joins_the_next_sender_late_is_told_what_it_missed(
    dev: Device, peer: Peer, third: Peer
) -> None:
    with late_for_the_next_sender(peer, third) as recorder:
        send(dev, tx := dev.sender("camera", policy="latest"), range(1, 11))
    (got,) = peer.run(take, peer.dev, recorder, 1)
    assert (got, recorder.dropped, tx.stats().peers[0].dropped) == (10, 9, 9)
    assert "has missed 9 message(s)" in peer.output()


def test_a_join_that_fails_leaves_no_place(dev: Device, peer: Peer) -> None:
    tx = peer.dev.sender("camera", FRAME, policy="latest")
    refusal = mock.patch.object(ReceiverRing, "start_mapping", side_effect=xipc.DriverError)
    with refusal, pytest.raises(xipc.DriverError):
        record(dev)
    peer.run(send, peer.dev, tx, range(10))
    assert tx.stats().capacity == 3 * FRAME


def test_transfers_that_are_left_or_polled_behave_as_for_any_receiver(
    dev: Device, peer: Peer
) -> None:
    tx, rx = peer.dev.sender("camera", FRAME, slots=16), dev.receiver("camera", reconnect=True)
    weights = {name: peer.run(filled, peer.dev, bytes(FRAME)) for name in "abc"}
    tx.send_all(weights), tx.send_all(weights), tx.close()
    next(iter(_left := rx.recv_all(timeout=WAIT)))
    assert [(name, rx.poll()) for name, _ in rx.recv_all(timeout=WAIT)] == [
        (name, None) for name in "abc"
    ]
