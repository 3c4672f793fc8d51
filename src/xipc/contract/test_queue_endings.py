"""A queue's members die, are stopped or close it, and every item is accounted for."""

import logging
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, eventually, held_stream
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


def test_a_dead_consumers_items_go_to_another_in_order(
    dev: Device, peer: Peer, caplog: pytest.LogCaptureFixture
) -> None:
    caplog.set_level(logging.INFO, "xipc")
    q, theirs = create_and_join(dev, peer.dev, 8 * KIB)
    for number in range(5):
        put(dev, q, number)
    held = [theirs.get(timeout=WAIT) for _ in range(3)]
    held[1].release()
    peer.kill()
    eventually(lambda: "redelivered" in caplog.text, "its death is logged")
    items = [q.get(timeout=WAIT) for _ in range(4)]
    assert [(number_in(dev, i), i.attempt) for i in items] == [(0, 2), (2, 2), (3, 1), (4, 1)]
    assert (q.stats().redelivered, len(q.stats().peers)) == (2, 1)
    for event in ("has joined", "has died", "held 2 item"):
        assert f"process {peer.process.pid}, {event}" in caplog.text


def test_after_its_retries_an_item_is_lost_and_a_request_fails(
    dev: Device, peer: Peer, third: Peer, caplog: pytest.LogCaptureFixture
) -> None:
    q = dev.queue("q", create=True, nbytes=8 * KIB, retries=1)
    put(dev, q, 1)
    request = ask(dev, q, 2)
    for attempt, worker in enumerate((peer, third), 1):
        theirs = worker.dev.queue("q")
        held = [theirs.get(timeout=WAIT) for _ in range(2)]
        assert [item.attempt for item in held] == [attempt] * 2
        worker.kill()
    with pytest.raises(xipc.RequestFailedError, match=f"2 worker.*process {third.process.pid}"):
        result(dev, request)
    eventually(lambda: "2 item(s), which are lost" in caplog.text, "the loss is logged")
    assert (q.stats().lost, is_empty(q), is_accounted_for(q.stats())) == (2, True, True)
    with pytest.raises(xipc.PeerLostError, match=r": 1 item\(s\) were given up after 2 attempt"):
        q.close()  # the request's asker has been told


def test_a_producers_finished_items_survive_it_and_no_others(dev: Device, peer: Peer) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB)
    theirs, source = peer.dev.queue("q"), payload(peer.dev, 2)
    put(peer.dev, theirs, 1)
    eventually(q.poll, "it is whole")
    (reservation := theirs.reserve(KIB, "uint8")), peer.run(enter, reservation)
    stream, _gate = peer.run(held_stream, peer.dev)
    theirs.put(source, 2, stream=stream)
    peer.kill()
    eventually(lambda: len(q.stats().peers) == 1, "its death is noticed")
    assert (take(dev, q), q.poll(MOMENT), q.stats().unfinished) == (1, None, 1)
    put(dev, q, 3, 4 * KIB)
    assert take(dev, q) == 3


def enter(block: Any) -> None:
    block.__enter__()


def test_a_request_is_redone_only_if_its_reply_was_not_finished(dev: Device, peer: Peer) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB)
    theirs, source = peer.dev.queue("q"), payload(peer.dev, 9)
    answered, unanswered = ask(dev, q, 1), ask(dev, q, 2)
    first = theirs.get(timeout=WAIT)
    first.reply(source, 9)
    eventually(answered.done, "the reply is whole")
    stream, _gate = peer.run(held_stream, peer.dev)
    second = theirs.get(timeout=WAIT, stream=stream)
    second.reply(source, 9, stream=stream)
    second.release()
    peer.kill()
    assert (answer(dev, q), result(dev, unanswered), result(dev, answered)) == (2, 102, 9)
    eventually(lambda: is_empty(q), "all the room is free")
    assert (q.stats().done, q.stats().redelivered, q.poll()) == (2, 1, None)


def test_a_dead_requester_leaves_nothing_behind(dev: Device, peer: Peer) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB, max_items=4)
    requests = [ask(peer.dev, theirs, number) for number in range(4)]
    answer(dev, q), answer(dev, q)
    reply, item = requests[0].result(timeout=WAIT), q.get(timeout=WAIT)
    assert reply.meta == 100
    peer.kill()
    eventually(lambda: len(q.stats().peers) == 1, "its death is noticed")
    item.reply(payload(dev, 1))
    item.release()
    eventually(lambda: is_empty(q), "all the room is free")
    for number in range(4):
        put(dev, q, number)


@pytest.mark.parametrize("fate", ["stop", "kill"])
def test_a_producer_that_was_waiting_for_room_holds_up_nobody(
    dev: Device, peer: Peer, fate: str
) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB)
    put(dev, q, 1)
    peer.begin(put, peer.dev, theirs, 2, 4 * KIB)
    eventually(lambda: waiters(q), "it waits")
    getattr(peer, fate)()
    assert take(dev, q) == 1
    put(dev, q, 3)
    assert take(dev, q) == 3
    if fate == "stop":
        peer.resume()
        assert take(dev, q) == 2


def leave_by_an_error(q: xipc.Queue) -> None:
    q.__exit__(KeyError, KeyError(), None)


@pytest.mark.parametrize("how", ["kill", "raise"])
def test_the_owners_death_is_an_error_for_everyone(
    dev: Device, peer: Peer, third: Peer, how: str
) -> None:
    owned = peer.dev.queue("q", create=True, nbytes=2 * KIB)
    q, theirs = dev.queue("q"), third.dev.queue("q")
    request, item = ask(dev, q, 1), q.get(timeout=WAIT)
    third.begin(put, third.dev, theirs, 2, 2 * KIB)
    eventually(lambda: waiters(q), "it waits")
    peer.kill() if how == "kill" else peer.run(leave_by_an_error, owned)
    calls = (third.result, lambda: take(dev, q), lambda: put(dev, q, 3), q.poll, item.confirm)
    for call in (*calls, lambda: item.reply(None), lambda: result(dev, request)):
        with pytest.raises(xipc.PeerLostError, match=f"process {peer.process.pid} .*without clos"):
            call()
    assert xipc.wait([q], 0) == [q]
    item.release()
    dev.queue("q", create=True, nbytes=KIB).close()


def test_after_a_clean_close_consumers_drain_it(dev: Device, peer: Peer, third: Peer) -> None:
    owned = peer.dev.queue("q", create=True, nbytes=4 * KIB)
    q, theirs = dev.queue("q"), third.dev.queue("q")
    for number in range(3):
        put(peer.dev, owned, number)
    held = theirs.get(timeout=WAIT)
    peer.dev.close()
    with pytest.raises(xipc.EndOfStreamError, match="has closed it"):
        put(dev, q, 9)
    assert [take(dev, q), take(dev, q), held.meta] == [1, 2, 0]
    with pytest.raises(xipc.WaitTimeoutError, match=f"process {third.process.pid} "):
        q.get(timeout=MOMENT)
    third.kill()
    assert [number_in(dev, item) for item in q.items(timeout=WAIT)] == [0]


def close_and_exit(peer: Peer, q: Any) -> None:
    q.close()
    peer._pipe.close()


def test_an_owner_that_has_closed_may_exit_at_once(dev: Device, peer: Peer) -> None:
    owned = peer.dev.queue("q", create=True, nbytes=4 * KIB)
    assert (q := dev.queue("q")).poll() is None
    for number in range(3):
        put(peer.dev, owned, number)
    close_and_exit(peer, owned)
    with pytest.raises(xipc.WaitTimeoutError):
        dev.queue("q", timeout=MOMENT)
    assert [number_in(dev, item) for item in q.items(timeout=WAIT)] == [0, 1, 2]
    assert (peer.exit(), peer.output()) == (0, "")


def test_a_request_ends_when_its_only_worker_closes_the_queue(dev: Device, peer: Peer) -> None:
    owned, q = create_and_join(peer.dev, dev, 4 * KIB)
    taken, waiting = ask(dev, q, 1), ask(dev, q, 2)
    item = owned.get(timeout=WAIT)
    owned.close()
    with pytest.raises(xipc.RequestFailedError, match="without a reply"):
        result(dev, taken)
    with pytest.raises(xipc.EndOfStreamError, match="has closed it"):
        result(dev, waiting)
    assert item.meta == 1
