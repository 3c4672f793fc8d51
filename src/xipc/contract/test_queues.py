"""Queues: each item goes to one consumer, whole, and its room is reused only when that is safe."""

import asyncio
import os
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, eventually, filled, held_stream, pattern
from xipc.contract.queues import (
    KIB,
    create_and_join,
    is_empty,
    number_in,
    payload,
    put,
    take,
    waiters,
)
from xipc.contract.reuse import reused_peer

peer = pytest.fixture(reused_peer)


def test_trees_of_any_size_arrive_in_order(dev: Device, peer: Peer) -> None:
    q, sizes = dev.queue("q", create=True, nbytes=64 * KIB), [1, 5000, 0, 255, 60 * KIB, 257] * 3
    peer.begin(put_trees, peer.dev, sizes)
    for number, size in enumerate(sizes):
        with q.get(timeout=WAIT) as item:
            assert (item.meta, item.attempt, item.is_request) == ({"n": number}, 1, False)
            assert (item.data["a"].nbytes, item.data["b"][1]) == (size, "text")
            assert not size or contents(dev, item.data["a"]) == pattern(size, number)
            assert contents(dev, item.data["b"][0]) == b"xyz"
            item.confirm()
        assert item.data is None
    peer.result()
    eventually(lambda: is_empty(q), "all the room is free")


def put_trees(dev: Device, sizes: list[int]) -> None:
    with dev.queue("q") as q:
        for number, size in enumerate(sizes):
            first = filled(dev, pattern(size, number)) if size else dev.empty(0, "uint8")
            q.put({"a": first, "b": (filled(dev, b"xyz"), "text")}, {"n": number}, timeout=WAIT)


def test_a_reservation_is_put_unless_its_block_raises(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, KIB)
    with pytest.raises(KeyError), q.reserve(KIB, "uint8", 1):
        raise KeyError
    with q.reserve((KIB,), "uint8", 2, timeout=WAIT) as out:
        assert theirs.poll() is None
        dev.copy(out, payload(dev, 2))
    assert (peer.run(take, peer.dev, theirs), theirs.poll(), q.stats().count) == (2, None, 1)


def work(dev: Device, threads: int) -> list[list[tuple[int, int]]]:
    def consume(unused: int) -> list[tuple[int, int]]:
        return [(item.meta[0], item.meta[1]) for item in q.items(timeout=WAIT) if is_whole(item)]

    def is_whole(item: xipc.Item) -> bool:
        return set(contents(dev, item.data)) == {item.meta[1]}

    with dev.queue("q") as q, ThreadPoolExecutor(threads) as pool:
        return list(pool.map(consume, range(threads)))


def test_each_item_goes_to_exactly_one_consumer(dev: Device, peer: Peer, third: Peer) -> None:
    def produce(producer: int) -> None:
        for number in range(40):
            q.put(payload(dev, number, 1 + 97 * number), (producer, number), timeout=WAIT)

    with dev.queue("q", create=True, nbytes=16 * KIB) as q:
        for worker in (peer, third):
            worker.begin(work, worker.dev, 2)
        eventually(lambda: len(q.stats().peers) == 3, "both have joined")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(produce, range(3)))
    shares = [*peer.result(), *third.result()]
    everything = [(producer, number) for producer in range(3) for number in range(40)]
    assert sorted(pair for share in shares for pair in share) == everything
    for share in shares:
        assert sorted(share, key=lambda pair: pair[0]) == sorted(share)


def test_the_owner_takes_no_part(dev: Device, spawn: Any) -> None:
    owner = spawn()
    theirs = owner.dev.queue("q", create=True, nbytes=2 * KIB)
    producer, consumer = dev.queue("q"), dev.queue("q")
    owner.stop()
    for number in range(20):
        put(dev, producer, number)
        assert take(dev, consumer) == number
    owner.resume()
    eventually(lambda: theirs.stats().done == 20, "the owner has the count")


def test_a_full_queue_makes_put_wait_and_items_are_released_in_any_order(
    dev: Device, peer: Peer
) -> None:
    q, theirs = create_and_join(dev, peer.dev, 3 * KIB)
    for number in range(3):
        put(dev, q, number)
    items = [theirs.get(timeout=WAIT) for _ in range(3)]
    with pytest.raises(xipc.WaitTimeoutError, match=f"3072 of 3072.*process {peer.process.pid} "):
        put(dev, q, 3, timeout=MOMENT)
    items[1].release()
    put(dev, q, 4)
    items.append(theirs.get(timeout=WAIT))
    assert [peer.run(number_in, peer.dev, items[n]) for n in (0, 2, 3)] == [0, 2, 4]


def test_max_items_bounds_it_too(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=64 * KIB, max_items=2)
    q.put(None, 0), q.put(None, 1)  # type: ignore[func-returns-value]
    with pytest.raises(xipc.WaitTimeoutError, match=r"2 of 2 items.*has no consumer to take"):
        q.put(None, 2, timeout=0)
    q.get(timeout=WAIT).release()
    q.put(None, 3, timeout=WAIT)
    assert [q.get(timeout=WAIT).meta for _ in range(2)] == [1, 3]


def test_what_can_never_fit_is_refused_with_both_sizes(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    with pytest.raises(ValueError, match=r"1025 bytes.*1024"):
        put(dev, q, 1, KIB + 1)
    with pytest.raises(ValueError, match=r"2048 bytes.*1024"):
        q.reserve(512, "float32")
    with pytest.raises(ValueError, match=r"meta.*the limit is 65520"):
        q.put(None, bytes(64 * KIB))
    put(dev, q, 2)
    assert take(dev, q) == 2


def test_small_items_do_not_starve_a_large_one(dev: Device, peer: Peer) -> None:
    q, taken = dev.queue("q", create=True, nbytes=8 * KIB), []
    theirs = peer.dev.queue("q")
    for _ in range(4):
        put(dev, q, 1)
    peer.begin(put, peer.dev, theirs, 2, 8 * KIB)  # so none can pass while it wakes
    eventually(lambda: waiters(q), "it waits")
    while 2 not in taken:  # this tries to keep four small ones there at all times
        try:
            while q.stats().depth < 4:
                put(dev, q, 1, timeout=0)
        except xipc.WaitTimeoutError:
            pass
        taken.append(take(dev, q))
        assert len(taken) < 20
    peer.result()


@pytest.mark.parametrize("place", [0, 3, 9])
def test_a_large_item_gets_in_while_a_consumer_holds_one(
    dev: Device, peer: Peer, place: int
) -> None:
    def pass_one_on() -> int:
        with suppress(xipc.WaitTimeoutError):
            while True:
                put(dev, q, 1, timeout=0)
        return take(dev, q)

    q, theirs = create_and_join(dev, peer.dev, 16 * KIB)
    for _ in range(16):
        put(dev, q, 1)
    peer.begin(put, peer.dev, theirs, 2, 5 * KIB)
    eventually(lambda: waiters(q), "it waits")
    seen = [pass_one_on() for _ in range(place)]
    with q.get(timeout=WAIT) as held:
        # Items must keep moving until it has come out: a waiter that is late goes to the back.
        eventually(lambda: 2 in (*seen, held.meta) or pass_one_on() == 2, "it has got in")
        peer.result()


def overtake_the_waiter(dev: Device, q: xipc.Queue) -> None:
    eventually(lambda: waiters(q), "it waits")
    for number in range(10, 30):
        put(dev, q, number)
        assert take(dev, q) == number


def test_a_large_item_that_waits_holds_up_no_small_ones(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB)
    put(dev, q, 1, 4 * KIB)
    with q.get(timeout=WAIT) as kept:
        put(dev, q, 2, KIB)
        with q.get(timeout=WAIT) as also_kept:
            kept.release()
            peer.begin(put, peer.dev, theirs, 3, 5 * KIB)
            overtake_the_waiter(dev, q)
            assert number_in(dev, also_kept) == 2
    assert take(dev, q) == 3
    peer.result()


def test_nor_if_a_consumer_is_in_its_way_and_waits_for_them(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB)
    put(dev, q, 1, 3 * KIB)
    with q.get(timeout=WAIT):
        peer.begin(put, peer.dev, theirs, 3, 6 * KIB)
        overtake_the_waiter(dev, q)
    assert take(dev, q) == 3
    peer.result()


def test_room_is_reused_only_after_the_consumers_work(dev: Device, peer: Peer) -> None:
    q, landed = dev.queue("q", create=True, nbytes=KIB), peer.dev.alloc(KIB)
    theirs = peer.dev.queue("q")
    put(dev, q, 1)
    eventually(theirs.poll, "it is whole")
    stream, gate = peer.run(held_stream, peer.dev)
    item = theirs.get(timeout=WAIT, stream=stream)
    peer.dev.copy(landed, item.data, stream)
    item.release()
    with pytest.raises(xipc.WaitTimeoutError, match=f"process {peer.process.pid} "):
        put(dev, q, 2, timeout=MOMENT)
    gate.set(1)
    put(dev, q, 3)
    assert (landed.read(stream=stream), take(dev, q)) == (b"\1" * KIB, 3)


def test_an_unfinished_item_holds_back_only_its_own_producers(dev: Device, peer: Peer) -> None:
    q = dev.queue("q", create=True, nbytes=8 * KIB)
    theirs, first = peer.dev.queue("q"), payload(peer.dev, 1)
    stream, gate = peer.run(held_stream, peer.dev)
    theirs.put(first, 1, stream=stream)
    theirs.put(None, 2, stream=stream)
    with pytest.raises(xipc.WaitTimeoutError, match=f"process {peer.process.pid} .*finish"):
        q.get(timeout=MOMENT)
    put(dev, q, 3)
    assert take(dev, q) == 3
    gate.set(1)
    assert (take(dev, q), q.get(timeout=WAIT).meta) == (1, 2)


def test_get_many_waits_for_one_and_takes_what_is_there(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB)
    with pytest.raises(xipc.WaitTimeoutError):
        q.get_many(4, timeout=0)
    for number in range(6):
        put(peer.dev, theirs, number)
    theirs.close()  # which waits until they are whole
    for expected in ([0, 1, 2, 3], [4, 5]):
        assert [number_in(dev, item) for item in q.get_many(4, timeout=WAIT)] == expected


def test_each_item_of_a_large_batch_is_its_consumers_own(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 64 * KIB)
    for number in range(40):
        put(peer.dev, theirs, number, 1 + 37 * number)
    theirs.close()
    with q.get_many(64, timeout=WAIT) as items:
        arrays = [item.data for item in items]
    for _ in range(56):
        put(dev, q, 255)
    assert [contents(dev, a) for a in arrays] == [bytes([n]) * (1 + 37 * n) for n in range(40)]
    assert [take(dev, q) for _ in range(56)] == [255] * 56


def test_select_and_wait_see_items_and_the_end(dev: Device, peer: Peer) -> None:
    theirs = peer.dev.queue("q", create=True, nbytes=8 * KIB)
    q, other = dev.queue("q"), dev.queue("other", create=True, nbytes=KIB)
    assert (select.select([q], [], [], MOMENT)[0], xipc.wait([q, other], 0)) == ([], [])
    source = payload(peer.dev, 1)
    stream, gate = peer.run(held_stream, peer.dev)
    theirs.put(source, 1, stream=stream)
    assert (q.poll(MOMENT), select.select([q], [], [], 0)[0]) == (None, [])
    gate.set(1)
    assert (select.select([q], [], [], WAIT)[0], q.poll(), take(dev, q)) == ([q], "item", 1)
    assert select.select([q], [], [], 0)[0] == []
    peer.begin(close_soon, theirs)
    assert xipc.wait([other, q], WAIT) == [q]
    with pytest.raises(xipc.EndOfStreamError):
        q.poll()
    peer.result()


def close_soon(q: xipc.Queue) -> None:
    time.sleep(MOMENT)
    q.close()


def test_async_calls_wait_without_blocking_and_can_be_cancelled(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, KIB)

    async def main() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(q.get_async(), MOMENT)
        getting = asyncio.ensure_future(q.get_many_async(3, timeout=WAIT))
        await asyncio.sleep(MOMENT / 5)
        put(peer.dev, theirs, 1)
        (item,) = await getting
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(q.put_async(payload(dev, 2), 2), MOMENT)
        putting = asyncio.ensure_future(q.put_async(payload(dev, 3), 3, timeout=WAIT))
        await asyncio.sleep(MOMENT / 5)
        assert (putting.done(), number_in(dev, item)) == (False, 1)
        item.release()
        await putting
        assert peer.run(take, peer.dev, theirs) == 3
        async with q.reserve(KIB, "uint8", 4, timeout=WAIT) as out:
            dev.copy(out, payload(dev, 4))
        joined = dev.queue("q")
        q.close()
        assert [number_in(dev, item) async for item in joined.items(timeout=WAIT)] == [4]

    asyncio.run(main())


@pytest.mark.asan
def test_closing_wakes_its_other_threads(dev: Device) -> None:
    owner = dev.queue("q", create=True, nbytes=KIB)
    put(dev, owner, 1)
    q, kept = dev.queue("q"), owner.get(timeout=WAIT)
    with ThreadPoolExecutor(2) as pool:
        waits: list[Any] = [pool.submit(q.get, timeout=WAIT), pool.submit(put, dev, q, 2)]
        eventually(lambda: waiters(owner), "it waits")
        q.close()
        assert [type(wait.exception(WAIT)) for wait in waits] == [xipc.ClosedError] * 2
    kept.release()
    eventually(lambda: is_empty(owner) and not waiters(owner), "all the room is free")


def test_stats_count_items_and_name_members(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB)
    for number in range(4):
        put(dev, q, number, 1000)
    peer.run(take, peer.dev, theirs)
    held = theirs.get(timeout=WAIT)
    with pytest.raises(KeyError), q.get(timeout=WAIT):
        raise KeyError
    eventually(lambda: q.stats().used_bytes == 3 * KIB, "the streams are through")
    stats = q.stats()
    assert (stats.count, stats.nbytes, stats.capacity) == (4, 4000, 8 * KIB)
    assert (stats.depth, stats.held, stats.done, stats.redelivered) == (2, 1, 1, 1)
    assert [(p.id, p.pid, p.lag, p.put, p.got) for p in stats.peers] == [
        (q.id, os.getpid(), 0, 4, 1),
        (theirs.id, peer.process.pid, 1, 0, 2),
    ]
    assert (theirs.stats().depth, held.meta) == (2, 1)
