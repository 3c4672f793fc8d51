"""Requests: each gets its own reply or an error, and whatever ends one frees its room."""

import asyncio
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, eventually, held_stream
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
    waiters,
)
from xipc.contract.reuse import reused_peer
from xipc.queue import own_replies

pytestmark = pytest.mark.asan
peer = pytest.fixture(reused_peer)


def test_a_queue_that_is_full_of_requests_still_takes_replies(dev: Device, peer: Peer) -> None:
    theirs, q = create_and_join(peer.dev, dev, 4 * KIB, max_items=4)
    requests = [ask(dev, q, number) for number in range(4)]
    items = [theirs.get(timeout=WAIT) for _ in requests]
    assert not any(request.done() for request in requests)
    for number in (2, 0, 3, 1):
        items[number].reply(payload(peer.dev, 100 + number), 100 + number, timeout=0)
    assert [result(dev, request) for request in requests] == [100, 101, 102, 103]
    with pytest.raises(xipc.ClosedError, match="has ended"):
        requests[0].result()
    for item in items:
        item.release()
    eventually(lambda: is_empty(q), "all the room is free")
    assert q.stats().done == 4


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
def test_the_first_request_and_reply_need_no_owner(
    dev: Device, peer: Peer, third: Peer, awaited: bool
) -> None:
    _owned = third.dev.queue("q", create=True, nbytes=4 * KIB)
    q, theirs = dev.queue("q"), peer.dev.queue("q")
    third.stop()
    asking = q.request_async(payload(dev, 1), 1, timeout=WAIT) if awaited else None
    request = asyncio.run(asking) if asking else ask(dev, q, 1)
    peer.run(answer, peer.dev, theirs)
    kept = request.result(timeout=WAIT).data
    request = ask(dev, q, 2)
    peer.run(answer, peer.dev, theirs, 4 * KIB)  # into the overflow
    assert (result(dev, request), contents(dev, kept)) == (102, bytes([101]) * KIB)


def test_replies_outlast_the_member_that_made_the_first_request(
    dev: Device, peer: Peer, third: Peer
) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB)
    third.dev.queue("q").request(None).cancel()
    third.kill()
    request = ask(dev, q, 1)
    assert (peer.run(answer, peer.dev, theirs), result(dev, request)) == (1, 101)


def reply_in_place(dev: Device, q: xipc.Queue) -> None:
    with q.get(timeout=WAIT) as item, item.reserve_reply(KIB, "uint8", item.meta) as out:
        dev.copy(out, item.data)


def test_a_reply_can_be_written_in_place(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, KIB)
    for number in range(5):
        peer.begin(reply_in_place, peer.dev, theirs)
        assert result(dev, ask(dev, q, number)) == number
        peer.result()


def fail(q: xipc.Queue, error: Exception | None) -> None:
    with q.get(timeout=WAIT):
        if error is not None:
            raise error


def test_a_worker_that_raises_or_gives_no_reply_fails_the_request(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB)
    requests = [ask(dev, q, number) for number in range(4)]
    with pytest.raises(ZeroDivisionError):
        peer.run(fail, theirs, ZeroDivisionError("bad \x1b[2J\nbatch"))
    peer.run(fail, theirs, None)
    theirs.get(timeout=WAIT)  # and dropped
    peer.run(answer, peer.dev, theirs)
    with pytest.raises(xipc.RequestFailedError, match=r"ZeroDivisionError: bad \\x1b\[2J\nbatch"):
        result(dev, requests[0])
    for request in requests[1:3]:
        with pytest.raises(xipc.RequestFailedError, match="without a reply"):
            result(dev, request)
    assert result(dev, requests[3]) == 103
    eventually(lambda: is_empty(q), "all the room is free")
    assert (q.stats().failed, q.stats().done) == (3, 1)


def test_a_reply_is_for_a_request_that_is_held_and_has_none(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB, reply_nbytes=KIB)
    put(dev, q, 1)
    with q.get(timeout=WAIT) as item, pytest.raises(ValueError, match="came from put"):
        item.reply(None)
    request = ask(dev, q, 2)
    with q.get(timeout=WAIT) as item:
        with pytest.raises(ValueError, match=r"reply has 2048 bytes.*1024.*reply_nbytes"):
            item.reply(payload(dev, 3, 2 * KIB))
        with pytest.raises(ValueError, match="in the making"), item.reserve_reply(KIB, "uint8"):
            item.reply(None)
        item.reply(payload(dev, 4), 4, timeout=WAIT)
        with pytest.raises(ValueError, match="a reply already"):
            item.reply(None)
    with pytest.raises(xipc.ClosedError, match="released"):
        item.reply(None)
    assert result(dev, request) == 4


def time_out(request: xipc.Request) -> None:
    with pytest.raises(xipc.WaitTimeoutError, match=r"a reply.*request is now cancelled"):
        request.result(timeout=0)
    with pytest.raises(xipc.ClosedError, match="timed out"):
        request.result(timeout=0)


@pytest.mark.parametrize("end", [time_out, xipc.Request.cancel, id], ids=["late", "cancel", "drop"])
def test_a_request_that_is_given_up_frees_its_room(dev: Device, peer: Peer, end: Any) -> None:
    q, theirs = create_and_join(dev, peer.dev, KIB, max_items=1)
    end(ask(dev, q, 1))
    request = ask(dev, q, 2)
    item = theirs.get(timeout=WAIT)
    end(request)
    del request
    item.reply(payload(peer.dev, 2))
    item.release()
    request = ask(dev, q, 3)
    assert peer.run(answer, peer.dev, theirs) == 3
    if end is time_out:
        request.cancel()
    del request
    request = ask(dev, q, 4)
    assert (peer.run(answer, peer.dev, theirs), result(dev, request)) == (4, 104)
    eventually(lambda: is_empty(q), "all the room is free")
    assert (q.stats().cancelled, is_accounted_for(q.stats())) == (1, True)


def test_a_time_out_names_the_worker(dev: Device, peer: Peer) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    request, item = ask(dev, q, 1), peer.dev.queue("q").get(timeout=WAIT)
    with pytest.raises(xipc.WaitTimeoutError, match=f"a reply from process {peer.process.pid} "):
        request.result(timeout=MOMENT)
    assert item.meta == 1


def test_cancelling_a_request_makes_room_for_a_worker(
    dev: Device, peer: Peer, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(own_replies, "PATIENCE", 10 * WAIT)
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, reply_nbytes=KIB)
    requests = [ask(dev, q, number) for number in range(3)]
    peer.run(answer, peer.dev, theirs)
    for number, make_room in ((1, lambda: requests[1].cancel()), (2, lambda: requests[0].cancel())):
        peer.begin(answer, peer.dev, theirs)
        eventually(lambda: waiters(q), "the worker waits")
        make_room()  # type: ignore[no-untyped-call]
        assert peer.result() == number
    assert result(dev, requests[2]) == 102


def test_a_reply_is_given_only_when_it_is_whole(dev: Device, peer: Peer) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    theirs, source = peer.dev.queue("q"), payload(peer.dev, 7)
    first = ask(dev, q, 1)
    assert (peer.run(answer, peer.dev, theirs), result(dev, first)) == (1, 101)
    request, item = ask(dev, q, 2), theirs.get(timeout=WAIT)
    stream, gate = peer.run(held_stream, peer.dev)
    item.reply(source, 7, stream=stream)

    async def main() -> int:
        waiting = asyncio.ensure_future(request.result_async(timeout=WAIT))
        await asyncio.sleep(MOMENT)
        assert not waiting.done()
        gate.set(1)
        return number_in(dev, await waiting)

    assert asyncio.run(main()) == 7


def serve(dev: Device) -> None:
    async def main() -> None:
        async for item in dev.queue("q").items(timeout=WAIT):
            await item.reply_async(item.data, item.meta, timeout=WAIT)

    asyncio.run(main())


def test_many_tasks_each_get_their_own_reply(dev: Device, peer: Peer) -> None:
    async def call(number: int) -> int:
        request = await q.request_async(payload(dev, number, 1 + 40 * number), number, timeout=WAIT)
        with await request.result_async(timeout=WAIT) as reply:
            return number_in(dev, reply)

    async def main() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call(200), MOMENT)
        peer.begin(serve, peer.dev)
        assert await asyncio.gather(*map(call, range(60))) == list(range(60))

    with dev.queue("q", create=True, nbytes=8 * KIB, max_items=16) as q:
        asyncio.run(main())
        eventually(lambda: is_empty(q), "all the room is free")
        assert q.stats().done == 60
    peer.result()


def echo(dev: Device, q: xipc.Queue, count: int) -> None:
    for _ in range(count):
        with q.get(timeout=WAIT) as item:
            item.reply(payload(dev, number := number_in(dev, item)), number, timeout=WAIT)


@pytest.mark.parametrize("limit", [{"max_items": 8}, {"reply_nbytes": 8 * KIB}], ids=str)
def test_replies_that_are_collected_do_not_fill_the_queue(
    dev: Device, peer: Peer, limit: dict[str, int]
) -> None:
    async def one(number: int) -> Any:
        request = await q.request_async(payload(dev, number), number, timeout=WAIT)
        return await request.result_async(timeout=WAIT)

    async def gather() -> list[xipc.Reply]:
        return list(await asyncio.gather(*map(one, range(40))))

    q, theirs = create_and_join(dev, peer.dev, 64 * KIB, **limit)
    peer.begin(echo, peer.dev, theirs, 40)
    replies = asyncio.run(gather())
    peer.result()
    assert [number_in(dev, reply) for reply in replies] == list(range(40))
    for reply in replies:
        reply.release()
        assert reply.data is None
    eventually(lambda: is_empty(q), "all the room is free")


def test_a_time_out_names_the_replies_in_hand(dev: Device) -> None:
    q, other = create_and_join(dev, dev, 4 * KIB, max_items=2, copy=False)
    request = ask(dev, q, 1)
    echo(dev, q, 1)
    other.put(None, timeout=WAIT)
    with (
        request.result(timeout=WAIT),
        pytest.raises(xipc.WaitTimeoutError, match="replies in hand"),
    ):
        other.put(None, timeout=MOMENT)
