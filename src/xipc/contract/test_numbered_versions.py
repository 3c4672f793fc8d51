"""Versions that ranks can agree on: the trainer's numbers, exactly one of them, and `release`."""

import asyncio
import time
from typing import Any

import pytest

from xipc import Device, MismatchError, PeerLostError, StaleHandleError, WaitTimeoutError
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import contents, eventually, filled
from xipc.runtime.block import addresses, being_freed, new_id

_LARGE = 4 << 20


def weights(dev: Device, value: int, nbytes: int = 4, name: str = "w") -> dict[str, Any]:
    return {name: filled(dev, bytes([value]) * nbytes).view(nbytes, "uint8")}


def take(dev: Device, sub: Any, nbytes: int = 4, **options: Any) -> tuple[int, int, int]:
    new = sub.update(own := weights(dev, 255, nbytes), **options)
    return new.version, contents(dev, own["w"])[-1], new.epoch


def test_the_trainers_numbers_arrive_and_must_rise(dev: Device, peer: Peer) -> None:
    pub = dev.publisher("w")
    sub = peer.dev.subscriber("w")
    for asked, given in [(0, 0), (None, 1), (100, 100), (None, 101), (1 << 60, 1 << 60)]:
        assert pub.publish(weights(dev, given % 251), version=asked) == pub.version == given
        assert sub.poll(WAIT) == given and sub.poll()
        assert peer.run(take, peer.dev, sub, timeout=WAIT) == (given, given % 251, pub.epoch)
        with pytest.raises(ValueError, match=f"{given} is not above the last, {given}"):
            pub.publish(weights(dev, 9), version=given)
    for wrong in (-1, 1 << 64, 1.5):
        with pytest.raises((TypeError, ValueError), match="version"):
            pub.publish(weights(dev, 9), version=wrong)  # type: ignore[arg-type]
    assert (sub.poll(), pub.stats().count, pub.stats().depth) == (None, 5, 0)


def test_exactly_one_is_waited_for_and_may_be_taken_again(dev: Device, peer: Peer) -> None:
    pub = dev.publisher("w")
    sub = peer.dev.subscriber("w")
    pub.publish(weights(dev, 10), version=10)
    with pytest.raises(WaitTimeoutError):
        peer.run(take, peer.dev, sub, version=20, timeout=0)
    peer.begin(take, peer.dev, sub, version=20)
    pub.publish(weights(dev, 20), version=20)
    assert peer.result()[:2] == (20, 20)
    pub.publish(weights(dev, 30), version=30)
    assert sub.poll(WAIT) == 30
    assert peer.run(take, peer.dev, sub, version=20)[:2] == (20, 20)
    assert peer.run(take, peer.dev, sub, timeout=WAIT)[:2] == (30, 30)


@pytest.mark.parametrize("gone", [10, 25])
def test_one_that_has_gone_or_was_left_out_raises(dev: Device, gone: int) -> None:
    pub, sub, own = dev.publisher("w", 2), dev.subscriber("w"), weights(dev, 255)
    for version in (10, 20, 30):
        pub.publish(weights(dev, version), version=version)
        sub.poll(WAIT)
    with pytest.raises(StaleHandleError, match=f"version {gone} has gone.* is 30"):
        sub.update(own, version=gone)
    with pytest.raises(StaleHandleError), sub.latest(version=gone):
        pass
    with pytest.raises(StaleHandleError):
        asyncio.run(sub.update_async(own, version=gone))
    assert contents(dev, own["w"]) == b"\xff" * 4


def test_a_wait_ends_when_its_version_is_left_out(dev: Device, peer: Peer) -> None:
    pub = dev.publisher("w")
    peer.begin(take, peer.dev, peer.dev.subscriber("w"), version=5)
    pub.publish(weights(dev, 6), version=6)
    with pytest.raises(StaleHandleError, match="version 5 has gone"):
        peer.result()


def test_latest_and_update_async_take_exactly_one(dev: Device) -> None:
    pub, sub, own = dev.publisher("w"), dev.subscriber("w"), weights(dev, 255)
    for version in (7, 8):
        pub.publish(weights(dev, version), version=version)
    with sub.latest(timeout=WAIT, version=7) as snapshot:
        assert (snapshot.version, snapshot.epoch) == (7, pub.epoch)
        assert contents(dev, snapshot.weights["w"]) == b"\7" * 4
    assert asyncio.run(sub.update_async(own, version=8)) is not None
    with pytest.raises(WaitTimeoutError):
        asyncio.run(sub.update_async(own, timeout=0.05, version=9))
    assert contents(dev, own["w"]) == b"\x08" * 4


def test_an_update_says_which_publisher_it_came_from(dev: Device, peer: Peer, third: Peer) -> None:
    first = peer.dev.publisher("w")
    sub = dev.subscriber("w")
    first.publish(peer.run(weights, peer.dev, 1), version=5)
    assert (before := take(dev, sub, version=5)) == (5, 1, first.epoch)
    peer.kill()
    with pytest.raises(PeerLostError, match="after version 5"):
        take(dev, sub, version=6)
    second = third.dev.publisher("w")
    second.publish(third.run(weights, third.dev, 2), version=5)
    assert take(dev, sub, version=5) == (5, 2, second.epoch)
    assert second.epoch != before[2]


def test_a_skipped_version_is_named_by_its_number(dev: Device) -> None:
    pub, sub = dev.publisher("w"), dev.subscriber("w")
    pub.publish(weights(dev, 1, name="x"), version=40)
    pub.publish(weights(dev, 2), version=50)
    with pytest.raises(MismatchError, match="skipped version 40"):
        sub.update(weights(dev, 0) | weights(dev, 0, name="x"), strict=False, version=50)


def large_ranges() -> set[int]:
    return {at for at, end in addresses()._ends.copy().items() if end - at >= _LARGE}


def large_blocks(since: int) -> dict[int, int]:
    """Where each lies, by id. Older ones may be another test's, and go at any moment."""
    found = ((block.id, at) for at in large_ranges() for block in addresses().find(at)[1])
    return {block_id: at for block_id, at in found if block_id > since}


def not_given_back(seen: dict[int, int], since: int) -> set[int]:
    """The blocks that are in use, or that were `seen` and are still mapped or being freed."""
    mapped = {block_id for block_id, at in seen.items() if at in large_ranges()}
    return mapped | (seen.keys() & being_freed().copy()) | large_blocks(since).keys()


def test_release_gives_back_every_snapshot_in_every_process(dev: Device, peer: Peer) -> None:
    pub, ours = dev.publisher("w"), weights(dev, 3, _LARGE)
    sub, theirs = peer.dev.subscriber("w"), peer.run(weights, peer.dev, 0, _LARGE)
    since, peer_since = new_id(), peer.run(new_id)
    for version in (1, 3):
        for _ in range(2):
            sub.update(theirs, version=pub.publish(ours))
        snapshots, mappings = large_blocks(since), peer.run(large_blocks, peer_since)
        assert snapshots and mappings
        pub.release(WAIT)
        assert not not_given_back(snapshots, since)
        if not dev._context.lasting_kind.outlives_exporter:
            peer.dev.empty_cache()  # there `update` goes through a copy, whose memory is cached
        assert not peer.run(not_given_back, mappings, peer_since)
        assert pub.stats().used_bytes == 0
        assert sub.poll() is sub.update(theirs) is None
        with pytest.raises(StaleHandleError, match="released"):
            sub.update(theirs, version=version + 1)
    assert peer.run(contents, peer.dev, theirs["w"]) == b"\3" * _LARGE


def test_release_waits_for_a_reader_and_loses_nothing_if_that_stays(
    dev: Device, peer: Peer, third: Peer, lasting_memory: None
) -> None:
    pub = dev.publisher("w")
    pub.publish(weights(dev, 4))
    reading = peer.dev.subscriber("w").latest(timeout=WAIT)
    peer.run(_enter, reading)
    third.begin(_take_in_a_moment, third.dev, third.dev.subscriber("w"))
    with pytest.raises(WaitTimeoutError, match=f"process {peer.process.pid}.*to finish reading"):
        pub.release(0.6)
    assert third.result()[:2] == (1, 4)
    peer.kill()
    pub.release(WAIT)
    eventually(lambda: not pub.stats().used_bytes, "the snapshot to go")


def _take_in_a_moment(dev: Device, sub: Any) -> tuple[int, int, int]:
    time.sleep(0.2)
    return take(dev, sub, version=1)


def _enter(block: Any) -> None:
    block.__enter__()


def _keep_a_view(sub: Any) -> Any:
    with sub.latest(timeout=WAIT) as snapshot:
        return snapshot.weights["w"]


def test_what_a_subscriber_keeps_outlasts_release(dev: Device, peer: Peer) -> None:
    pub = dev.publisher("w")
    pub.publish(weights(dev, 4))
    kept = peer.run(_keep_a_view, _sub := peer.dev.subscriber("w"))
    pub.release(WAIT)
    pub.publish(weights(dev, 5))
    assert peer.run(take, peer.dev, _sub, version=2)[:2] == (2, 5)
    assert peer.run(contents, peer.dev, kept) == b"\4" * 4


def test_release_names_a_subscriber_that_is_stopped(dev: Device, peer: Peer) -> None:
    pub = dev.publisher("w")
    pub.publish(weights(dev, 4))
    peer.run(take, peer.dev, sub := peer.dev.subscriber("w"), version=1)
    peer.dev.empty_cache()
    with peer.stopped(), pytest.raises(WaitTimeoutError, match=f"{peer.process.pid}.*to unmap"):
        pub.release(0.3)
    pub.publish(weights(dev, 5))
    assert peer.run(take, peer.dev, sub, version=2)[:2] == (2, 5)
