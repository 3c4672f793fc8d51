"""Queues with frameworks, multiprocessing, Ctrl-C and wrong use. The contract has the rest."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import numpy
import pytest

import xipc
from in_peer import runs_in
from test_interrupts import at_step, ctrl_c
from xipc._native import ext
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.probes import (
    MOMENT,
    eventually,
    footprint,
    footprint_within,
    held_stream,
    torch_device,
)
from xipc.contract.queues import (
    KIB,
    ask,
    is_accounted_for,
    is_empty,
    number_in,
    payload,
    put,
    take,
    waiters,
)


def double(dev, count):
    import torch

    with dev.queue("q") as q, torch.inference_mode():
        for item in itertools.islice(q.items("torch", WAIT), count):
            item.reply({key: 2 * tensor.T for key, tensor in item.data.items()})


def ask_in_torch(dev):
    import torch

    place = torch_device(dev)
    with dev.queue("q", create=True, nbytes=1 << 20) as q:
        for rows in range(20):
            plain = torch.arange(rows * 7.0, device=place).reshape(rows, 7)
            sent = {"plain": plain, "strided": plain.to(torch.bfloat16).T[::2]}
            with q.request(sent, timeout=WAIT).result("torch", DEADLINE) as reply:
                assert all(torch.equal(reply.data[key], 2 * sent[key].T) for key in sent)


@pytest.mark.parametrize("backend", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_of_any_layout_go_there_and_back(spawn, backend):
    front, worker = spawn(backend), spawn(backend)
    worker.begin(double, worker.dev, 20)
    front.run(ask_in_torch, front.dev)
    worker.result()


def arrays_in_every_framework(dev, framework, options):
    q = dev.queue("q", create=True, nbytes=8 * 256, **options)
    items, replies = [], []
    for number in range(12):
        request = q.request(numpy.full(4, number, "float32"), timeout=WAIT)
        with q.get(framework, WAIT) as item:
            items.append(item.data[1:] if framework != "jax" else item.data)
            item.reply(numpy.full(4, -number, "float32"), timeout=WAIT)
        replies.append(request.result(framework, WAIT).data)
    q.close()
    assert [(float(a[0]), -float(b[0])) for a, b in zip(items, replies, strict=True)] == [
        (number, number) for number in range(12)
    ]


def backward_after_the_release(dev):
    import torch

    q = dev.queue("q", create=True, nbytes=4 * 256, retries=0)
    weight, loss = torch.ones(4, requires_grad=True), 0
    for number in range(8):
        q.put(torch.full((4,), float(number)), timeout=WAIT)
        with q.get("torch") as item:
            loss += (weight * item.data).sum()
    loss.backward()
    assert weight.grad.tolist() == [28] * 4


def write_after_the_with(dev, framework):
    q = dev.queue("q", create=True, nbytes=256, copy=False)
    for number in range(4):
        with q.reserve(4, "float32", framework=framework, timeout=WAIT) as out:
            out[:] = number
            alias = out[:2] if number % 2 else out
        with suppress(RuntimeError, ValueError):
            alias[:] = -1
        assert q.get("numpy", WAIT).data.tolist() == [number] * 4


def reserve_with_a_bound_name(dev):
    q = dev.queue("q", create=True, nbytes=256)
    for _ in range(3):
        with q.reserve(4, "float32", framework="torch", timeout=0) as out:
            assert out.data_ptr() == q._board.items.ptr
        assert [record.state for record in q._board.records()] == [ext.State.READY]
        q.get(timeout=0).release()


def move_the_storage_while_it_waits(dev, call):
    import torch

    q, tensor = dev.queue("q", create=True, nbytes=1 << 20), torch.full((1 << 18,), 7.0)
    first, second = dev.queue("q").request(None), q.request(None)
    q.get().reply(tensor + 1)
    item = q.get()
    q.put(tensor + 1)
    calls = {
        "put": q.put,
        "request": q.request,
        "reply": item.reply,
        "put_async": lambda *args, **options: asyncio.run(q.put_async(*args, **options)),
    }
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(calls[call], tensor, timeout=WAIT)
        eventually(lambda: waiters(q), "it waits")
        tensor.share_memory_().fill_(8)  # so that the old memory is wrong, even if it is intact
        first.cancel(), q.get().release()
        _request = waiting.result(WAIT)
    got = second.result("torch", WAIT) if call == "reply" else q.get("torch", WAIT)
    assert got.data.unique().tolist() == [8]


def test_frameworks_arrays_are_their_holders(peer):
    def run(check, *args):
        with closing(peer.run(xipc.open, "host")) as theirs:
            peer.run(check, theirs, *args)

    for framework in ("torch", "numpy", "jax"):
        for options in ({}, {"copy": False}, {"retries": 0}):
            run(arrays_in_every_framework, framework, options)
    run(backward_after_the_release), run(reserve_with_a_bound_name)
    run(write_after_the_with, "torch"), run(write_after_the_with, "numpy")
    for call in ("put", "request", "reply", "put_async"):
        run(move_the_storage_while_it_waits, call)


@pytest.mark.gpu
@runs_in("cuda_peer")
def test_pytorchs_streams_are_followed_and_a_capture_is_refused(dev):
    import torch

    q, side = dev.queue("q", create=True, nbytes=1 << 20), torch.cuda.Stream()
    total, sums = torch.zeros(1 << 18, device="cuda"), []
    for number in range(10):
        torch.cuda._sleep(20_000_000)
        q.put(total + number)
        with torch.cuda.stream(side), q.get("torch", WAIT) as item:
            torch.cuda._sleep(40_000_000)
            sums.append(item.data.mean())
    side.synchronize()
    assert [mean.item() for mean in sums] == list(range(10))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        total += 1
        for call in (lambda: q.put(total), q.reserve(1, "int8", framework="torch").__enter__):
            with pytest.raises(ValueError, match="being captured"):
                call()
    eventually(lambda: is_empty(q), "all the room is free")


def test_what_the_framework_refuses_stays_the_next_or_fails_its_request(dev):
    q, odd = dev.queue("q", create=True, nbytes=KIB), dev.empty(2, "complex32")
    refused = q.request(odd)
    q.put(numpy.arange(3)), q.put(odd, "odd")
    assert [item.data.tolist() for item in q.get_many(5, "numpy")] == [[0, 1, 2]]
    with pytest.raises(xipc.RequestFailedError, match="numpy cannot take"):
        refused.result(timeout=0)
    with pytest.raises(ValueError, match="numpy cannot take"):
        q.get("numpy", 0)
    assert ((item := q.get(timeout=0)).meta, item.attempt) == ("odd", 1)
    request = q.request(None)
    q.get(timeout=0).reply(odd, "as odd")
    with pytest.raises(ValueError, match="numpy cannot take"):
        request.result("numpy")
    assert request.result(timeout=0).meta == "as odd"


def test_a_batch_ends_before_what_the_framework_refuses_and_the_rest_keep_their_order(dev):
    q = dev.queue("q", create=True, nbytes=8 * KIB)
    for number in range(6):
        q.put(dev.empty(2, "complex32" if number == 2 else "uint8"), number)
    assert [item.meta for item in q.get_many(6, "numpy")] == [0, 1]
    assert [(item.meta, item.attempt) for item in q.get_many(6)] == [(n, 1) for n in range(2, 6)]


def test_an_exception_in_a_batch_fails_those_that_have_no_reply(dev):
    q = dev.queue("q", create=True, nbytes=KIB)
    requests = [q.request(None) for _ in range(2)]
    q.put(None), q.put(None)
    with pytest.raises(MemoryError), q.get_many(3) as items:
        items[0].reply(None, "in time")
        raise MemoryError("no room")
    assert requests[0].result(timeout=0).meta == "in time"
    with pytest.raises(xipc.RequestFailedError, match="MemoryError: no room"):
        requests[1].result(timeout=0)
    assert [q.get(timeout=0).attempt for _ in range(2)] == [2, 1]  # and dropped
    assert (q.stats().done, q.stats().failed, q.stats().redelivered) == (3, 1, 1)


def test_confirm_tells_of_an_item_that_a_close_took_away(dev):
    q = dev.queue("q", create=True, nbytes=2 * KIB)
    put(dev, q, 1), put(dev, q, 2)
    finished, unfinished = q.get_many(2)
    finished.release(), q.close(), finished.confirm()
    assert unfinished.data is None
    with pytest.raises(xipc.ClosedError):
        unfinished.confirm()


def test_a_loops_tasks_get_room_in_turn_and_pass_a_stopped_waiter(dev, peer):
    q, order = dev.queue("q", create=True, nbytes=4 * KIB, max_items=3), []

    async def client(number):
        for _ in range(3):
            await q.put_async(payload(dev, number), number, timeout=WAIT)

    async def main():
        clients = asyncio.gather(*map(client, range(8)))
        while len(order) < 24:
            with await q.get_async(timeout=WAIT) as item:
                order.append(item.meta)
        await clients

    put(dev, q, 9)
    peer.begin(put, peer.dev, peer.dev.queue("q"), 9, 4 * KIB)
    eventually(lambda: waiters(q), "it waits")
    peer.stop(), take(dev, q)
    asyncio.run(main())
    assert set(order[:16]) == set(range(8))


def test_a_first_request_needs_none_of_the_loops_threads(dev):
    q, asked = dev.queue("q", create=True, nbytes=KIB), threading.Event()

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        client = asyncio.ensure_future(asyncio.to_thread(asked.wait, WAIT))
        await asyncio.sleep(0)
        await dev.queue("q").request_async(None)
        asked.set()
        return await client

    assert (asyncio.run(main()), q.stats().count) == (True, 1)


def put_from_a_thread_on_a_slow_stream(q):
    def work():
        time.sleep(MOMENT)
        dev = xipc.open("cuda")
        source, (stream, gate) = payload(dev, 1), held_stream(dev)
        q.put(source, 1, stream=stream)
        timer = threading.Timer(MOMENT, gate.set, [1])
        timer.daemon = True
        timer.start()

    threading.Thread(target=work).start()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@runs_in("cuda_peer")
def test_a_childs_exit_waits_for_what_its_last_thread_has_put(dev, method):
    q = dev.queue("q", create=True, nbytes=KIB)
    context = multiprocessing.get_context(method)
    context.Process(target=put_from_a_thread_on_a_slow_stream, args=(q,)).start()
    assert take(dev, q) == 1


def drain(q, results):
    results.put([item.meta for item in q.items(timeout=WAIT)])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_that_starts_after_the_close_still_drains_it(dev, method):
    context = multiprocessing.get_context(method)
    results = context.Queue()
    with dev.queue("q", create=True, nbytes=8 * KIB) as q:
        for number in range(3):
            put(dev, q, number)
        (child := context.Process(target=drain, args=(q, results))).start()
    assert results.get(timeout=DEADLINE) == [0, 1, 2]
    child.join(DEADLINE)
    assert child.exitcode == 0


def say_whether_read_only(q, results):
    results.put(q.get(timeout=WAIT).data.readonly)


def test_a_pickled_queue_keeps_its_choice_of_copies(dev):
    context = multiprocessing.get_context("spawn")
    q, results = dev.queue("q", create=True, nbytes=4 * KIB, copy=False), context.Queue()
    put(dev, q, 1)
    (child := context.Process(target=say_whether_read_only, args=(q, results))).start()
    assert results.get(timeout=DEADLINE) is True
    child.join(DEADLINE)


LATE = """
import multiprocessing, sys, threading, time, xipc, xipc.queue.owner
xipc.queue.owner.GRACE = 0.2

def own(in_a_thread=False):
    q = xipc.open("host").queue("q", create=True, nbytes=1024)
    threading.Timer(0.2, q.put, [None]).start() if in_a_thread else q.put(None, "it")

def consume():
    time.sleep(0.6)
    print(xipc.open("host").queue("q").get().meta)

if __name__ == "__main__":
    method, case = sys.argv[1:]
    context = multiprocessing.get_context(method)
    if case == "a slow child takes it":
        context.Process(target=consume).start()
        own()
    else:
        (child := context.Process(target=own, args=(case == "a child's thread",))).start()
        child.join()
        print(child.exitcode)
"""


@pytest.mark.parametrize(
    ("method", "case", "printed"),
    [
        ("spawn", "a slow child takes it", "it"),
        ("fork", "a child", "1"),
        ("spawn", "a child's thread", "1"),
        ("fork", "a child's thread", "1"),
    ],
)
def test_exit_judges_losses_after_children_and_threads(python, tmp_path, method, case, printed):
    (tmp_path / "late.py").write_text(LATE)
    result = python("late.py", method, case, timeout=DEADLINE)
    assert (result.returncode, result.stdout) == (0, printed + "\n"), result.stderr
    assert ("1 item(s) were not taken" in result.stderr) == (printed == "1")


HASTY = """
import multiprocessing, time, xipc

def consume(q):
    time.sleep(0.3)
    print([item.meta for item in q])

def produce(q):
    for number in range(3):
        q.put(None, number)  # and it exits with no close

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with xipc.open("host") as dev, dev.queue("q", create=True, nbytes=1024) as q:
        (producer := context.Process(target=produce, args=(q,))).start()
        producer.join()
        context.Process(target=consume, args=(q,)).start()
"""


def test_a_program_that_closes_and_joins_nothing_loses_nothing_and_is_silent(python, tmp_path):
    (tmp_path / "hasty.py").write_text(HASTY)
    result = python("hasty.py", timeout=DEADLINE)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[0, 1, 2]\n", "")


@runs_in("peer")
def test_a_forked_child_disturbs_nothing(dev):
    q = dev.queue("q", create=True, nbytes=8 * KIB)
    put(dev, q, 1)
    item, request = q.get(), ask(dev, q, 2)
    if not (pid := os.fork()):
        calls = q.get, q.stats, item.release, request.result, partial(q.put, None)
        refused = 0
        for call in calls:
            try:
                call()
            except xipc.ClosedError:
                refused += 1
        q.close()
        del item, request, q, calls, call
        os._exit(5 - refused)
    assert os.waitpid(pid, 0)[1] == 0
    assert (q.stats().held, q.stats().depth, item.meta, request.done()) == (1, 1, 1, False)


def interrupt_every_step(dev, name):
    copy = {"keep": False, "loop": False, "copied_result": True}.get(name)
    answered = name in ("result", "copied_result", "set_aside", "result_from_aside")
    q, stream = dev.queue("q", create=True, nbytes=4 * KIB, max_items=3, copy=copy), dev.stream()
    source, on = payload(dev, 7), {"stream": stream, "timeout": WAIT}

    def reserve():
        with q.reserve(KIB, "uint8", 7, **on) as out:
            dev.copy(out, source, stream)

    def alias():
        with q.reserve(KIB, "uint8", 7, **on) as out:
            dev.copy(out, source, stream)
            got.append(out.__dlpack__(stream=-1 if dev.backend == "cuda" else None))

    def keep():
        with q.get(**on) as item:
            got.append(item.data)

    def loop():
        for item in q.items(**on):
            got.append(item.data)
            break

    def serve():
        with q.get(**on) as item:
            item.reply(source, 7, **on)

    def set_aside():
        q.put(None, **on)

    def is_drained():
        with suppress(xipc.WaitTimeoutError), q.get(timeout=0) as item:
            assert item.meta is None if "aside" in name else number_in(dev, item) == 7
        return is_empty(q) and not q._board.records()

    gc.disable()
    for step in itertools.count():
        got = []
        request = q.request(source, 7, **on) if answered or name in ("get", "serve") else None
        if answered:
            serve()
        if "aside" in name:
            q.put(None), q.put(None)
        if name == "result_from_aside":
            set_aside()
        if name in ("keep", "loop"):
            q.put(source, 7, **on)
        eventually(lambda: stream.done, "all is written")
        calls = {
            "put": lambda: q.put(source, 7, **on),
            "reserve": reserve,
            "request": lambda: q.request(source, 7, **on),
            "get": lambda got=got: got.append(q.get_many(2, **on)),
            "serve": serve,
            "alias": alias,
            "keep": keep,
            "loop": loop,
            "set_aside": set_aside,
            "result": lambda got=got, request=request: got.append(request.result(**on)),
        }
        place, error = at_step(step, ctrl_c, calls.get(name, calls["result"]), ("xipc",))
        raised = place and "__del__" not in place  # which swallows it
        assert isinstance(error, KeyboardInterrupt) if raised else error is None, (place, error)
        if name == "loop" and not got:
            assert q.poll(WAIT), f"Ctrl-C lost an item, at {place}"
        if name == "get" and not got:
            assert q.stats().depth == 1, f"Ctrl-C lost an item, at {place}"
        if answered and not got:
            got.append(request.result(**on))
            stream.synchronize()
            assert number_in(dev, got[0]) == 7, place
        got.clear()
        del error, calls, request
        gc.collect(1)  # the traceback is in a cycle
        eventually(is_drained, f"all is free after {place}")
        assert is_accounted_for(q.stats())
        if place is None:
            break
    return step


@pytest.mark.parametrize("backend", ["host", "cuda"])
@pytest.mark.parametrize(
    "name",
    [
        *["put", "reserve", "alias", "request", "get", "keep", "loop", "serve", "result"],
        *["copied_result", "set_aside", "result_from_aside"],
    ],
)
def test_ctrl_c_at_any_step_loses_and_leaks_nothing(spawn, backend, name):
    peer = spawn(backend)
    assert peer.run(interrupt_every_step, peer.dev, name) > 10


def test_a_queue_that_has_ended_leaves_nothing_behind(dev, peer):
    def live_a_life():
        with dev.queue("q", create=True, nbytes=KIB) as q:
            theirs = peer.dev.queue("q")
            request = ask(peer.dev, theirs, 1)
            q.fileno(), q.get(timeout=WAIT).reply(None)
            request.result(timeout=WAIT).release()
            theirs.close()
        return q

    dev.export(None), dev.signal()
    before = footprint()[0] + 3, footprint()[1]  # the rescue thread's, and the table's
    _closed = [live_a_life() for _ in range(5)]
    dev.queue("dropped", create=True, nbytes=KIB)
    peer.collect()
    eventually(lambda: footprint_within(before), "the memory has gone")


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("dev.queue('n', True, 0)", ValueError, "nbytes must be from 1"),
        ("dev.queue('n', True, max_items=16385)", ValueError, "max_items must be from 1 to 16384"),
        ("dev.queue('n', True, reply_nbytes=1.5)", TypeError, "reply_nbytes"),
        ("dev.queue('n', True, retries=-1)", ValueError, "retries"),
        ("dev.queue('q', copy=0)", TypeError, "copy must be"),
        ("dev.queue('n', 1024)", TypeError, "create must be"),
        ("dev.queue('q', nbytes=1024)", ValueError, "pass create=True"),
        ("dev.queue('n', timeout=0)", xipc.WaitTimeoutError, "named 'n'"),
        ("dev.import_('q')", xipc.InvalidHandleError, "a queue; use queue"),
        ("dev.receiver('q')", xipc.InvalidHandleError, "a queue; use queue"),
        ("dev.sender('s', 8), dev.queue('s')", xipc.InvalidHandleError, "a channel; use receiver"),
        ("q.put(object())", TypeError, "cannot put the value.*not an array"),
        ("q.put(None, dev.empty(1, 'int8'))", TypeError, "meta holds only plain values"),
        ("q.put(None, timeout=-1)", ValueError, "timeout"),
        ("q.get('pytorch')", ValueError, "framework"),
        ("q.get_many(0)", ValueError, "max_items"),
        ("pickle.dumps(q)", TypeError, "send its name"),
        ("q.close(), q.get()", xipc.ClosedError, "closed"),
    ],
)
def test_wrong_use_is_refused_with_its_cause(dev, call, error, cause):
    q = dev.queue("q", create=True, nbytes=KIB)
    with pytest.raises(error, match=cause):
        eval(call, {"dev": dev, "q": q, "pickle": pickle})


def test_members_are_limited_and_their_places_are_reused(dev):
    q = dev.queue("q", create=True, nbytes=KIB, max_items=1)
    members = [dev.queue("q") for _ in range(254)]
    with pytest.raises(xipc.XipcError, match=r"cannot join the queue 'q'.*at most 255") as caught:
        dev.queue("q")
    assert not isinstance(caught.value, xipc.DriverError)
    members.pop(7).close()
    put(dev, late := dev.queue("q"), 5)
    assert (take(dev, members[-1]), late.id > 255, len(q.stats().peers)) == (5, True, 255)


def test_a_slow_consumer_does_not_let_small_items_starve_a_large_one(dev):
    def put_small_ones():
        while not done.is_set():
            with suppress(xipc.WaitTimeoutError):
                q.put(dev.alloc(256), "small", timeout=0.05)

    q, done, seen = dev.queue("q", create=True, nbytes=1024), threading.Event(), []
    q.put(dev.alloc(256), "small")
    with ThreadPoolExecutor(2) as pool:
        with q.get():
            large = pool.submit(q.put, dev.alloc(1024), "large", timeout=WAIT)
            eventually(lambda: waiters(q), "it waits")
            pool.submit(put_small_ones)
            time.sleep(0.8)
        try:
            while "large" not in seen and len(seen) < 6:
                with q.get(timeout=WAIT) as item:
                    seen.append(item.meta)
                    time.sleep(0.8 * (item.meta == "small"))
        finally:
            done.set()
    assert seen[-1] == "large" and large.result() is None


def test_a_small_put_does_not_wait_for_a_large_one_of_its_loop(dev):
    q = dev.queue("q", create=True, nbytes=4096)
    q.put(dev.alloc(2048)), q.put(dev.alloc(256))

    async def main():
        first, second = q.get(), q.get()
        first.release()
        large = asyncio.create_task(q.put_async(dev.alloc(2560), "large"))
        await asyncio.sleep(0.05)
        await asyncio.wait_for(q.put_async(dev.alloc(256), "small"), WAIT)
        second.release()
        with q.get(timeout=WAIT) as item:
            assert item.meta == "small"
        await asyncio.wait_for(large, WAIT)

    asyncio.run(main())
