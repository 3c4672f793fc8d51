"""Each receiver has its own policy, and only one that blocks can hold the sender up."""

import time
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.frames import FRAME, number_in, send, take
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, eventually, held_stream
from xipc.runtime.hints import Policy


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_a_recorder_a_viewer_and_a_tracker_share_one_channel(
    dev: Device, peer: Peer, third: Peer, policy: Policy
) -> None:
    tx = dev.sender("camera", policy=policy)
    recorder = peer.dev.receiver("camera", policy="block")
    viewer = third.dev.receiver("camera", policy="latest")
    tracker = third.dev.receiver("camera", policy="latest", backlog=5)
    peer.begin(take, peer.dev, recorder, 100)
    send(dev, tx, range(100))
    assert peer.result() == list(range(100))
    assert third.run(take, third.dev, viewer, 1) == [99]
    assert third.run(take, third.dev, tracker, 2) == [95, 96]
    send(dev, tx, [100])
    assert third.run(take, third.dev, tracker, 4) == [97, 98, 99, 100]
    assert (recorder.dropped, viewer.dropped, tracker.dropped) == (0, 99, 95)
    assert [each.dropped for each in tx.stats().peers] == [0, 99, 95]
    assert peer.run(take, peer.dev, recorder, 1) == [100]
    tx.close()


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_only_a_receiver_that_blocks_holds_the_sender_up(
    dev: Device, peer: Peer, policy: Policy
) -> None:
    tx = dev.sender("camera", FRAME, policy=policy, require_receiver=False)
    viewer = peer.dev.receiver("camera", policy="latest")
    send(dev, tx, [0])
    held = viewer.recv(timeout=WAIT)
    with peer.stopped():
        send(dev, tx, range(1, 50))
        recorder = dev.receiver("camera", policy="block")
        send(dev, tx, range(50, 53))
        with pytest.raises(xipc.WaitTimeoutError, match=f"receiver {recorder.id} to release"):
            tx.send(dev.alloc(8), timeout=MOMENT)
    assert peer.run(number_in, peer.dev, held) == 0
    assert take(dev, recorder, 3) == [50, 51, 52]
    idle, slow = tx.stats().peers
    assert (idle.waited, idle.dropped) == (0, 51)
    assert slow.waited >= MOMENT / 2


def test_what_only_a_viewer_skipped_is_no_loss(dev: Device, peer: Peer) -> None:
    with dev.sender("camera") as tx:
        send(dev, tx, range(3))
        viewer = peer.dev.receiver("camera", policy="latest")
        assert peer.run(take, peer.dev, viewer, 1) == [2]
        send(dev, tx, range(3, 20))
        assert peer.run(take, peer.dev, viewer, 1) == [19]
    assert viewer.dropped == 18


def test_memory_follows_what_receivers_really_hold(dev: Device, peer: Peer) -> None:
    tx = dev.sender("camera", FRAME, policy="latest")
    viewers = [peer.dev.receiver("camera", copy=False) for _ in range(8)]
    tracker, held = peer.dev.receiver("camera", backlog=20, copy=False), list[Any]()
    for number in range(5):
        send(dev, tx, [number])
        assert peer.run(take, peer.dev, tracker, 1) == [number]
    assert tx.stats().capacity == 3 * FRAME
    for number, viewer in enumerate([*viewers, *viewers[:2]], 5):
        send(dev, tx, [number])
        held.append(viewer.recv(timeout=WAIT))
    send(dev, tx, range(15, 60))
    assert 30 * FRAME <= tx.stats().used_bytes <= tx.stats().capacity < 40 * FRAME
    assert [peer.run(number_in, peer.dev, message) for message in held] == list(range(5, 15))
    assert peer.run(take, peer.dev, tracker, 20) == list(range(40, 60))
    for message in held:
        message.release()

    def has_shrunk() -> bool:
        send(dev, tx, [60])
        return peer.run(take, peer.dev, tracker, 1) == [60] and tx.stats().capacity == 3 * FRAME

    eventually(has_shrunk, "the slots are given back")


def test_a_viewer_that_hoards_messages_gets_the_error_itself(dev: Device) -> None:
    tx, rx, held = dev.sender("camera", policy="latest"), dev.receiver("camera"), []
    for number in range(64):
        send(dev, tx, [number])
        held.append(rx.recv(timeout=WAIT))
    send(dev, tx, range(64, 70))
    with pytest.raises(ValueError, match="still holds 64"):
        rx.recv(timeout=WAIT)
    held.pop().release()
    assert take(dev, rx, 1) == [69]


def test_a_viewer_gets_the_newest_only_when_its_stream_is_free(dev: Device, peer: Peer) -> None:
    tx = peer.dev.sender("camera")
    rx, (slow, gate) = dev.receiver("camera", policy="latest"), held_stream(dev)
    peer.run(send, peer.dev, tx, [0])
    rx.recv(timeout=WAIT, stream=slow).release()
    peer.run(send, peer.dev, tx, range(1, 10))
    with pytest.raises(xipc.WaitTimeoutError, match="own work on earlier messages"):
        rx.recv(timeout=MOMENT, stream=slow)
    gate.set(1)
    assert take(dev, rx, 1) == [9]


def test_a_backlog_is_refused_where_the_senders_policy_would_block(dev: Device, peer: Peer) -> None:
    tx = dev.sender("camera")
    send(dev, tx, [7])
    with pytest.raises(ValueError, match='backlog is for policy="latest"'):
        peer.dev.receiver("camera", backlog=4)
    assert peer.run(take, peer.dev, peer.dev.receiver("camera"), 1) == [7]


def test_a_transfer_never_meets_a_receiver_that_may_skip(dev: Device, peer: Peer) -> None:
    tx, weights = dev.sender("weights", require_receiver=False), {"w": dev.alloc(8)}
    viewer = peer.dev.receiver("weights", policy="latest")
    with pytest.raises(ValueError, match=f"receiver {viewer.id} .* could drop part"):
        tx.send_all(weights)
    peer.dev.receiver("weights", policy="latest").close()
    viewer.close()
    tx.send_all(weights)
    with pytest.raises(ValueError, match="carries transfers"):
        peer.dev.receiver("weights", policy="latest")


def test_a_message_says_when_it_was_sent_and_by_which_sender(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("camera"), peer.dev.receiver("camera")
    before = time.monotonic()
    send(dev, tx, [1])
    after = time.monotonic()
    time.sleep(MOMENT)
    message = rx.recv(timeout=WAIT)
    assert before <= message.time <= after
    assert message.epoch == tx.epoch != dev.sender("another").epoch
    [stats] = tx.stats().peers
    assert stats.got == 1
    assert MOMENT <= stats.age <= time.monotonic() - before


@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_a_viewer_that_has_gone_holds_the_sender_up_no_more_than_before(
    dev: Device, peer: Peer, ending: str, caplog: pytest.LogCaptureFixture
) -> None:
    tx, _viewer = dev.sender("camera", FRAME), peer.dev.receiver("camera", policy="latest")
    getattr(peer, ending)()
    send(dev, tx, range(10))
    with dev.receiver("camera") as recorder:
        assert recorder.dropped == 10
    assert "has missed 10 message(s)" in caplog.text
    dev.receiver("camera", policy="latest").close()
    eventually(lambda: not tx._checked().members, "both have gone")
    send(dev, tx, [10, 11])  # a recorder has been there, so these wait for the next
    assert take(dev, dev.receiver("camera"), 2) == [10, 11]


def test_the_first_recorder_is_told_just_what_was_sent_between_viewers(dev: Device) -> None:
    tx = dev.sender("camera", FRAME)
    for unseen in (range(1, 4), range(5, 12)):
        with dev.receiver("camera", policy="latest") as viewer:
            send(dev, tx, [unseen.start - 1])
            assert take(dev, viewer, 1) == [unseen.start - 1]
        eventually(lambda: not tx._checked().members, "the viewer has gone")
        send(dev, tx, unseen)
    with dev.receiver("camera", policy="latest"):
        send(dev, tx, range(12, 20))
        with dev.receiver("camera") as first, dev.receiver("camera") as second:
            assert (first.dropped, second.dropped) == (10, 0)


def test_a_recorder_has_missed_nothing_that_was_sent_while_a_viewer_was_there(dev: Device) -> None:
    tx, idle = dev.sender("camera", FRAME), dev.receiver("camera", policy="latest")
    with dev.receiver("camera", policy="latest"):
        idle.close()
        eventually(lambda: len(tx._checked().members) == 1, "one viewer has gone")
        send(dev, tx, range(10))
    assert dev.receiver("camera").dropped == 0
