"""With `reconnect=True`, a member follows its queue's name from one owner to the next."""

import asyncio
import multiprocessing
import select
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import MOMENT, eventually, footprint, footprint_within
from xipc.contract.queues import KIB, answer, ask, number_in, payload, put, result, take
from xipc.contract.waits import still_waiting


def own(side: Any, nbytes: int = 64 * KIB) -> Any:
    return side.dev.queue("q", create=True, nbytes=nbytes)


def is_orphaned(q: xipc.Queue) -> bool:
    try:
        q.stats()
    except xipc.PeerLostError:
        return True
    return False


def serve(dev: Device, q: xipc.Queue, count: int) -> list[int]:
    return [answer(dev, q) for _ in range(count)]


@pytest.mark.parametrize("ending", ["kill", "close"])
def test_a_client_and_a_worker_go_on_with_each_owner(
    dev: Device, peer: Peer, spawn: Callable[..., Peer], ending: str
) -> None:
    owned = own(owner := spawn())
    client, worker = dev.queue("q", reconnect=True), peer.dev.queue("q", reconnect=True)
    peer.begin(serve, peer.dev, worker, 3)
    assert result(dev, ask(dev, client, 1)) == 101
    for number in (2, 3):
        owner.kill() if ending == "kill" else owned.close()
        eventually(lambda: is_orphaned(client), "it has parted with that owner")
        with pytest.raises(xipc.WaitTimeoutError, match="the next owner of 'q'"):
            put(dev, client, 0, timeout=MOMENT)
        with still_waiting(ask, dev, client, number) as asking:
            owned = own(owner := spawn(), number * KIB)
            assert result(dev, asking.result(WAIT)) == 100 + number
        assert client.nbytes == number * KIB
    assert peer.result() == [1, 2, 3]


@pytest.mark.parametrize("by", ["reply", "reply_async", "reserve_reply", "a block under way"])
def test_a_request_in_flight_fails_once_and_its_worker_goes_on(
    dev: Device, peer: Peer, third: Peer, by: str
) -> None:
    _first = own(peer)
    client, worker = dev.queue("q", reconnect=True), dev.queue("q", reconnect=True)
    held, waiting = ask(dev, client, 1), ask(dev, client, 2)

    def kill() -> None:
        peer.kill()
        eventually(lambda: is_orphaned(worker), "the worker has parted with the owner")

    with worker.get(timeout=WAIT) as item:
        if by == "a block under way":
            with item.reserve_reply(KIB, "uint8"):
                kill()
        elif by == "reserve_reply":
            kill()
            with item.reserve_reply(KIB, "uint8") as out:
                dev.copy(out, payload(dev, 9))
        else:
            kill()
            done = getattr(item, by)(payload(dev, 9))
            assert done is None or asyncio.run(done) is None
    for request in (held, waiting):
        with pytest.raises(xipc.PeerLostError, match="has gone without closing"):
            request.result(timeout=WAIT)
    _second, again = own(third), ask(dev, client, 3)
    assert (answer(dev, worker), result(dev, again), worker.poll()) == (3, 103, None)


def test_a_put_that_waited_for_room_goes_to_the_next_owner_once(
    dev: Device, peer: Peer, third: Peer
) -> None:
    _first, q = own(peer, KIB), dev.queue("q", reconnect=True)
    _full = ask(dev, q, 1)
    with still_waiting(put, dev, q, 2) as putting:
        peer.kill()
        second = own(third)
        putting.result(WAIT)
    assert (third.run(take, third.dev, second), second.stats().count) == (2, 1)


def test_items_that_die_with_an_owner_are_an_error_for_their_producer(
    dev: Device, peer: Peer, third: Peer, caplog: pytest.LogCaptureFixture
) -> None:
    _first, q = own(peer), dev.queue("q", reconnect=True)
    put(dev, q, 1)
    put(dev, q, 2)
    peer.kill()
    second = own(third)
    put(dev, q, 3)
    assert third.run(take, third.dev, second) == 3
    assert "2 item(s) were lost with its owner" in caplog.text
    with pytest.raises(xipc.PeerLostError, match="has lost items: 2 that this process put"):
        q.close()
    q.close()


def test_a_producer_that_has_lost_items_exits_with_an_error(peer: Peer, third: Peer) -> None:
    _owned, q = own(peer), third.dev.queue("q", reconnect=True)
    third.run(put, third.dev, q, 1)
    peer.kill()
    eventually(partial(third.run, is_orphaned, q), "it has parted with the owner")
    del q
    third.collect()
    assert third.exit() == 1
    assert "has lost items: 1 that this process put" in third.output()


@pytest.mark.parametrize("closes", [True, False])
def test_a_worker_drains_an_owner_that_has_a_successor(
    dev: Device, peer: Peer, closes: bool
) -> None:
    first, worker = own(peer), dev.queue("q", reconnect=True)
    for number in (1, 2):
        peer.run(put, peer.dev, first, number)
    if closes:
        first.close()
    peer.run(put, peer.dev, _second := own(peer), 3)
    assert [take(dev, worker) for _ in range(3)] == [1, 2, 3]


def test_every_way_to_put_and_get_follows(dev: Device, peer: Peer, third: Peer) -> None:
    _first, q = own(peer), dev.queue("q", reconnect=True)
    fd = q.fileno()
    peer.kill()
    eventually(lambda: is_orphaned(q), "it has parted with the owner")

    async def reserve(number: int) -> None:
        async with q.reserve(KIB, "uint8", number, timeout=WAIT) as out:
            dev.copy(out, payload(dev, number))

    async def across_the_gap() -> Any:
        calls = q.put_async(payload(dev, 1), 1), reserve(2), q.request_async(payload(dev, 3), 3)
        return await asyncio.wait_for(asyncio.gather(*calls, asyncio.to_thread(own, third)), WAIT)

    _request_and_owner = asyncio.run(across_the_gap())
    with q.reserve(KIB, "uint8", 4) as out:
        dev.copy(out, payload(dev, 4))
    assert select.select([fd], [], [], WAIT)[0]
    assert xipc.wait([q], WAIT) == [q]
    numbers = list[int]()
    while len(numbers) < 4:
        with asyncio.run(q.get_many_async(3, timeout=WAIT)) as items:
            numbers += [number_in(dev, item) for item in items]
    assert sorted(numbers) == [1, 2, 3, 4]


def test_an_idle_member_lets_go_of_a_dead_owners_memory(dev: Device, peer: Peer) -> None:
    _owned = own(peer)
    q = dev.queue("q", reconnect=True)
    files, mappings = footprint()
    peer.kill()
    eventually(lambda: footprint_within((files, mappings - 2)), "the queue is unmapped")
    assert q.poll() is None


@pytest.mark.usefixtures("lasting_memory")
def test_items_that_a_closed_owner_left_to_its_members_are_their_error(
    dev: Device, peer: Peer
) -> None:
    owned, q = own(peer), dev.queue("q", reconnect=True)
    put(dev, q, 1)
    _request = ask(dev, q, 2)  # which keeps it a member until the owner has gone
    owned.close()
    assert peer.exit() == 0
    eventually(lambda: is_orphaned(q), "it has parted with the owner")
    _request.cancel()
    with pytest.raises(xipc.PeerLostError, match=r"1 item\(s\) were not taken"):
        q.close()


def test_a_worker_that_is_busy_keeps_no_other_from_the_next_owner(dev: Device, peer: Peer) -> None:
    first = own(peer)
    busy, free = (dev.queue("q", reconnect=True) for _ in range(2))
    peer.run(put, peer.dev, first, 1)
    with busy.get(timeout=WAIT) as item, still_waiting(take, dev, free) as taking:
        first.close()
        peer.run(put, peer.dev, _second := own(peer), 2)
        assert (taking.result(WAIT), number_in(dev, item)) == (2, 1)


def serve_in_a_child(backend: str, q: xipc.Queue) -> None:
    with xipc.open(backend) as dev, q:
        serve(dev, q, 2)


def test_a_queue_that_is_passed_to_a_child_reconnects_there(
    dev: Device, peer: Peer, third: Peer
) -> None:
    _first, q = own(peer), dev.queue("q", reconnect=True)
    start = multiprocessing.get_context("spawn").Process
    (child := start(target=serve_in_a_child, args=(dev.backend, q), daemon=True)).start()
    try:
        assert result(dev, ask(dev, q, 1), DEADLINE) == 101
        peer.kill()
        _second = own(third)
        assert result(dev, ask(dev, q, 2)) == 102
        child.join(DEADLINE)
        assert child.exitcode == 0
    finally:
        child.kill()
