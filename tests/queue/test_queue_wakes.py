"""A change wakes few of the members that wait, and among them one that can use it."""

import asyncio
import operator
import os
import threading
import time
from contextlib import suppress

import pytest

import xipc
from test_queue_costs import full_queue, switches_of
from xipc._native import ext
from xipc.contract.peer import WAIT
from xipc.contract.probes import MOMENT
from xipc.runtime import waking

MANY = 24


@pytest.fixture(autouse=True)
def no_glances(monkeypatch):
    """So a task of this process that nobody wakes sleeps past its test's deadline."""
    monkeypatch.setattr(waking, "GLANCE", 2 * WAIT)


def keep_calling(dev, call):
    async def repeat():
        with suppress(xipc.XipcError):
            while True:
                if asyncio.iscoroutine(result := eval(call, names)):
                    await result

    names = {"q": dev.queue("q"), "unit": dev.alloc(ext.UNIT)}
    (thread := threading.Thread(target=asyncio.run, args=(repeat(),), daemon=True)).start()
    return thread.native_id


def switches_in(peers, callers, call):
    """A blocked call wakes every 50 ms, so a look at it must be quick. A task has helpers."""
    if "async" not in call:
        return switches_of(callers)
    return [switches_of(os.listdir(f"/proc/{peer.process.pid}/task")) for peer in peers]


@pytest.mark.parametrize(
    ("call", "max_items"),
    [
        ("q.get_async()", 64),
        ("q.put_async(unit)", 1),
        ("q.put_async(unit)", 64),
        ("q.put(unit)", 64),
    ],
)
def test_one_change_wakes_few_of_the_processes_that_wait(dev, spawn, call, max_items):
    """Each also wakes by itself now and then, so the quieter tries count."""
    q, peers, woken = dev.queue("q", True, ext.UNIT, max_items), [spawn() for _ in range(MANY)], []
    callers = [peer.run(keep_calling, peer.dev, call) for peer in peers]
    for _ in range(20):
        time.sleep(0.02)
        before = switches_in(peers, callers, call)
        q.put(None, timeout=WAIT) if "get" in call else q.get(timeout=WAIT).release()
        time.sleep(5e-3)
        woken.append(sum(map(operator.ne, before, switches_in(peers, callers, call))))
    assert sorted(woken)[5] < MANY * 2 // 3


def begin_in_a_loop(call, *args, gives_up=False):
    """The loop never runs again, as if it were busy."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(call(*args))
    loop.run_until_complete(asyncio.sleep(0.02))
    if gives_up:
        task.cancel()
        loop.run_until_complete(asyncio.sleep(0.02))
    return task


def begin_puts(peer, name, count):
    unit, members = peer.dev.alloc(ext.UNIT), [peer.dev.queue(name) for _ in range(count)]
    return [peer.run(begin_in_a_loop, xipc.Queue.put_async, q, unit) for q in members]


async def after(change, *waits):
    """Begin `waits` in order, make the change, and give the outcome of the last."""
    tasks = []
    for wait in waits:
        tasks.append(asyncio.create_task(wait))
        await asyncio.sleep(0.02)
    await asyncio.sleep(MOMENT / 5)
    assert not any(task.done() for task in tasks)
    change()
    return await asyncio.wait_for(tasks[-1], WAIT)


@pytest.mark.parametrize("gives_up", [False, True])
def test_loops_that_are_busy_or_wait_no_more_keep_no_item_from_another(dev, spawn, gives_up):
    q, peers = dev.queue("q", create=True, nbytes=8), [spawn() for _ in range(10)]
    _held = [
        peer.run(begin_in_a_loop, xipc.Queue.get_async, peer.dev.queue("q"), gives_up=gives_up)
        for peer in peers
    ]
    assert asyncio.run(after(lambda: q.put(None, "mine"), q.get_async())).meta == "mine"


def test_room_for_a_small_item_wakes_it_behind_many_large_ones(dev):
    q, unit = full_queue(dev, 8, max_items=64)
    items = q.get_many(8)
    larger = [dev.queue("q8").put_async(dev.alloc(4 * ext.UNIT)) for _ in range(10)]
    asyncio.run(after(items[0].release, *larger, dev.queue("q8").put_async(unit, "small")))
    assert q.get(timeout=0).meta == "small"


def test_room_for_many_that_opens_at_once_wakes_them_all(dev):
    q, unit = dev.queue("q", True, MANY * ext.UNIT, 64), dev.alloc(ext.UNIT)
    q.put(dev.alloc(MANY * ext.UNIT))

    async def put_all():
        await asyncio.gather(*(dev.queue("q").put_async(unit) for _ in range(MANY)))

    asyncio.run(after(q.get().release, put_all()))
    assert len(q.get_many(64, timeout=0)) == MANY


def test_waiters_that_do_not_answer_are_not_woken_again_in_place_of_another(dev, peer):
    q, unit = full_queue(dev, 8, max_items=64)
    items = q.get_many(8)
    _held = begin_puts(peer, "q8", 6)
    asyncio.run(after(lambda: [item.release() for item in items], q.put_async(unit, "mine")))
    assert q.get(timeout=0).meta == "mine"


@pytest.mark.parametrize(
    ("end", "error"),
    [
        ("ours.close()", xipc.ClosedError),
        ("theirs.close()", xipc.EndOfStreamError),
        ("peer.kill()", xipc.PeerLostError),
    ],
)
def test_an_end_wakes_the_last_of_many_that_wait_for_room(dev, peer, end, error):
    theirs, unit = peer.dev.queue("q", True, ext.UNIT, 64), dev.alloc(ext.UNIT)
    (ours := dev.queue("q")).put(unit)
    _held = begin_puts(peer, "q", MANY)
    names = {"ours": ours, "theirs": theirs, "peer": peer}
    with pytest.raises(error):
        asyncio.run(after(lambda: eval(end, names), ours.put_async(unit)))


def test_a_cancelled_request_wakes_the_last_of_many_replies_that_wait_for_room(dev):
    q, unit = dev.queue("q", True, ext.UNIT, 64), dev.alloc(ext.UNIT)
    requests = [q.request(None) for _ in range(MANY)]
    first, *others = (dev.queue("q").get() for _ in requests)
    first.reply(unit)
    asyncio.run(after(requests[-1].cancel, *(item.reply_async(unit) for item in others)))
    assert requests[0].result(timeout=0).data.nbytes == ext.UNIT
