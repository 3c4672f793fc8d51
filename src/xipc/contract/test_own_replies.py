"""A program may make any number of requests before it takes a result, in whatever order."""

import asyncio
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import xipc
from xipc import Device
from xipc._native import ext
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, eventually
from xipc.contract.queues import (
    KIB,
    answer,
    ask,
    create_and_join,
    is_accounted_for,
    is_empty,
    number_in,
    payload,
    put,
    result,
    take,
    waiters,
)
from xipc.contract.reuse import reused_peer
from xipc.queue import own_replies

pytestmark = pytest.mark.asan
peer = pytest.fixture(reused_peer)

LIMITS = [{"max_items": 4}, {"reply_nbytes": 4 * KIB}, {"max_items": 4, "reply_nbytes": KIB}]


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch: pytest.MonkeyPatch) -> None:
    """So that only the calls make room, however slowly a test runs."""
    monkeypatch.setattr(own_replies, "PATIENCE", 10 * WAIT)


def serve(dev: Device, q: xipc.Queue, count: int) -> None:
    for _ in range(count):
        answer(dev, q)


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_all_requests_first(dev: Device, peer: Peer, limits: dict[str, int], order: int) -> None:
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB, **limits)
    peer.begin(serve, peer.dev, theirs, 20)
    requests = [ask(dev, q, number) for number in range(20)]
    stream = dev.stream()
    replies = [each.result(timeout=WAIT, stream=stream) for each in requests[::order]]
    peer.result()
    assert [number_in(dev, reply) for reply in replies] == list(range(100, 120))[::order]
    for reply in replies:
        reply.release()
    eventually(lambda: is_empty(q), "all the room is free")
    assert (q.stats().done, is_accounted_for(q.stats())) == (20, True)


@pytest.mark.parametrize("limits", LIMITS[:2], ids=str)
def test_all_requests_first_in_a_loop(dev: Device, peer: Peer, limits: dict[str, int]) -> None:
    async def main() -> list[int]:
        requests = [await q.request_async(payload(dev, n), n, timeout=WAIT) for n in range(14)]
        replies = await asyncio.gather(*(each.result_async(timeout=WAIT) for each in requests))
        return [number_in(dev, reply) for reply in replies]

    q, theirs = create_and_join(dev, peer.dev, 8 * KIB, **limits)
    peer.begin(serve, peer.dev, theirs, 14)
    assert asyncio.run(main()) == list(range(100, 114))
    peer.result()


def test_a_task_that_is_not_the_first_to_wait_makes_room(dev: Device, peer: Peer) -> None:
    async def main() -> int:
        first = asyncio.ensure_future(requests[2].result_async(timeout=WAIT))
        await asyncio.sleep(0)
        second = asyncio.ensure_future(requests[1].result_async(timeout=WAIT))
        await asyncio.sleep(0)
        first.cancel()
        peer.begin(serve, peer.dev, theirs, 2)
        return number_in(dev, await second)

    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    requests = [ask(dev, q, number) for number in range(3)]
    assert (asyncio.run(main()), result(dev, requests[0])) == (101, 100)
    peer.result()


def test_polling_makes_room(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    requests = [ask(dev, q, number) for number in range(4)]
    peer.begin(serve, peer.dev, theirs, 4)
    eventually(lambda: all(request.done() for request in requests), "every request is done")
    peer.result()
    assert [result(dev, request) for request in requests] == [100, 101, 102, 103]


def test_a_slow_worker_finds_room_and_until_then_holds_the_others_back(
    dev: Device, peer: Peer, third: Peer
) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    requests = [ask(dev, q, number) for number in range(3)]
    slow = theirs.get(timeout=WAIT)
    third.begin(serve, third.dev, third.dev.queue("q"), 2)
    eventually(lambda: waiters(q), "the quick worker waits")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(result, dev, requests[0])
        with pytest.raises(TimeoutError):
            first.result(MOMENT)
        assert waiters(q) == 1
        slow.reply(payload(peer.dev, 100), 100, timeout=WAIT)
        assert first.result(WAIT) == 100
    assert [result(dev, request) for request in requests[1:]] == [101, 102]
    third.result()


@pytest.mark.parametrize("fails", [False, True], ids=["replied", "failed"])
def test_a_thread_that_takes_results_holds_back_one_that_makes_requests(
    dev: Device, monkeypatch: pytest.MonkeyPatch, fails: bool
) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB, max_items=2)
    requests = [ask(dev, q, 0)]
    with ThreadPoolExecutor(1) as reader:
        if fails:
            q.get(timeout=WAIT).release()
        else:
            answer(dev, q)
        assert bool(reader.submit(result, dev, requests.pop()).exception(WAIT)) == fails
        for number in (1, 2):
            requests.append(ask(dev, q, number))
            answer(dev, q)
        with pytest.raises(xipc.WaitTimeoutError, match="must take the replies that have come"):
            ask(dev, q, 3, timeout=MOMENT)
        monkeypatch.setattr(own_replies, "PATIENCE", MOMENT)
        put(dev, q, 3)  # once the reader has stopped
        assert [reader.submit(result, dev, each).result(WAIT) for each in requests] == [101, 102]


def test_what_is_set_aside_ends_as_any_request_does(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB, max_items=4)
    failed, cancelled, empty, late = (ask(dev, q, number) for number in range(4))
    theirs.get(timeout=WAIT).release()
    peer.run(answer, peer.dev, theirs)
    item = theirs.get(timeout=WAIT)
    item.reply(None, "nothing")
    item.release()
    peer.run(answer, peer.dev, theirs)
    for number in range(4):
        put(dev, q, number)
    assert all(each.done() and "ended" not in repr(each) for each in (failed, cancelled, late))
    with pytest.raises(xipc.RequestFailedError, match="without a reply"):
        failed.result(timeout=0)
    cancelled.cancel()
    reply = empty.result(timeout=0)
    assert (reply.data, reply.meta) == (None, "nothing")
    for request in (failed, cancelled, empty):
        with pytest.raises(xipc.ClosedError, match="has ended"):
            request.result(timeout=0)
    for _ in range(4):
        theirs.get(timeout=WAIT).release()
    q.close()
    assert result(dev, late) == 103


def test_threads_that_each_make_all_their_requests_first(dev: Device, peer: Peer) -> None:
    def client(first: int) -> list[int]:
        together.wait(WAIT)
        requests = [ask(dev, q, number) for number in range(first, first + 15)]
        return [result(dev, request) - 100 for request in requests]

    q, theirs = create_and_join(dev, peer.dev, 16 * KIB, max_items=8)
    peer.begin(serve, peer.dev, theirs, 60)
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        got = [number for each in pool.map(client, range(0, 60, 15)) for number in each]
    peer.result()
    assert got == list(range(60))
    eventually(lambda: is_empty(q), "all the room is free")


@pytest.mark.parametrize("first", [KIB, 3 * KIB, 4 * KIB])
def test_a_reply_in_hand_leaves_room_for_the_next(dev: Device, peer: Peer, first: int) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB)
    replies = []
    for number, nbytes in enumerate([first, 4 * KIB, KIB, 4 * KIB]):
        peer.begin(answer, peer.dev, theirs, nbytes)
        replies.append(ask(dev, q, number).result(timeout=WAIT))
        peer.result()
    assert [number_in(dev, reply) for reply in replies] == [100, 101, 102, 103]
    for reply in replies:
        reply.release()
        assert reply.data is None
    eventually(lambda: is_empty(q), "all the room is free")


def test_a_task_that_takes_its_own_results_is_no_reader(dev: Device, peer: Peer) -> None:
    async def batch() -> list[int]:
        requests = [await q.request_async(payload(dev, n), n, timeout=WAIT) for n in range(6)]
        return [number_in(dev, await each.result_async(timeout=WAIT)) for each in requests]

    async def main() -> list[int]:
        return await batch() + await batch()

    q, theirs = create_and_join(dev, peer.dev, 8 * KIB, max_items=4)
    peer.begin(serve, peer.dev, theirs, 12)
    assert asyncio.run(main()) == 2 * list(range(100, 106))
    peer.result()


def test_a_reader_holds_back_no_result(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    requests = [ask(dev, q, number) for number in range(3)]
    peer.begin(serve, peer.dev, theirs, 3)
    with ThreadPoolExecutor(1) as reader:
        assert reader.submit(result, dev, requests[0]).result(WAIT) == 100
    assert [result(dev, request) for request in requests[:0:-1]] == [102, 101]
    peer.result()


def test_a_worker_that_puts_before_it_replies(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, max_items=2)
    first, second = ask(dev, q, 1), ask(dev, q, 2)
    peer.run(answer, peer.dev, theirs)
    peer.begin(put_and_reply, peer.dev, theirs)
    assert (result(dev, second), result(dev, first), take(dev, q)) == (2, 101, 9)
    peer.result()


def put_and_reply(dev: Device, q: xipc.Queue) -> None:
    with q.get(timeout=WAIT) as item:
        put(dev, q, 9)
        item.reply(item.data, item.meta, timeout=WAIT)


def reply_and_put(dev: Device, q: xipc.Queue, items: list[xipc.Item]) -> None:
    for item in items:
        item.reply(item.data, item.meta, timeout=WAIT)
        item.release()
    put(dev, q, 9)


def test_waiting_for_an_item_makes_room(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    requests = [ask(dev, q, number) for number in range(3)]
    peer.begin(reply_and_put, peer.dev, theirs, [theirs.get(timeout=WAIT) for _ in requests])
    assert (take(dev, q), [result(dev, request) for request in requests]) == (9, [0, 1, 2])
    peer.result()


def test_what_is_set_aside_keeps_no_arena(dev: Device) -> None:
    with dev.queue("q", create=True, nbytes=4 * KIB, max_items=1) as q:
        request = ask(dev, q, 1)
        answer(dev, q)
        put(dev, q, 2)
        take(dev, q)
        arena = weakref.ref(q._checked().arena(ext.REPLIES).storage.lifetime)
    eventually(lambda: arena() is None, "the arena has gone")
    assert result(dev, request) == 101


@pytest.mark.parametrize("waits_on", ["another queue", "a pipe"])
def test_a_client_that_waits_elsewhere_holds_up_no_worker(
    dev: Device, peer: Peer, monkeypatch: pytest.MonkeyPatch, waits_on: str
) -> None:
    monkeypatch.setattr(own_replies, "PATIENCE", MOMENT)
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    other = dev.queue("other", create=True, nbytes=4 * KIB)
    requests = [ask(dev, q, number) for number in range(4)]
    last = ask(dev, other, 7)
    peer.begin(serve_two, peer.dev, theirs, peer.dev.queue("other"))
    if waits_on == "a pipe":
        peer.result()
    assert [result(dev, each) for each in (last, *requests)] == [107, 100, 101, 102, 103]
    if waits_on != "a pipe":
        peer.result()
    eventually(lambda: is_empty(q), "all the room is free")


def serve_two(dev: Device, first: xipc.Queue, second: xipc.Queue) -> None:
    serve(dev, first, 4)
    serve(dev, second, 1)
