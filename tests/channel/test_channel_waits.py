"""A channel's waits on the CPU: for its own stream, or for the other side's."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xipc
from xipc.contract.probes import MOMENT, contents, filled, held_stream
from xipc.runtime.reaper import IDLE
from xipc.transfer.copies import Moves


@pytest.fixture
def held(dev):
    """A slow stream. It runs on by itself in the end, so that a wait which is deaf returns."""
    stream, gate = held_stream(dev)
    (timer := threading.Timer(20, gate.set, [1])).start()
    yield stream, gate
    timer.cancel()


def test_ctrl_c_in_recv_into_gives_its_slot_back(dev, monkeypatch):
    tx, rx = dev.sender("weights", 8), dev.receiver("weights")
    tx.send_all({"w": np.ones(1)})

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Moves, "enqueue", interrupt)
        rx.recv_into({"w": np.zeros(1)})
    tx.send_all({"w": np.ones(1)}, "again", timeout=5)
    assert (rx.recv_into({"w": np.zeros(1)}), caught.type) == ("again", KeyboardInterrupt)


def test_a_retry_takes_a_transfer_whose_names_had_come_already(dev, monkeypatch):
    tx, rx = dev.sender("weights", 8), dev.receiver("weights")
    enqueue, target = Moves.enqueue, np.zeros(1)

    def poll_first(*args):
        monkeypatch.setattr(Moves, "enqueue", enqueue)
        with pytest.raises(xipc.WaitTimeoutError):
            rx.recv_into({"w": np.zeros(1)}, timeout=0)
        enqueue(*args)

    monkeypatch.setattr(Moves, "enqueue", poll_first)
    tx.send_all({"w": np.ones(1)}, "meta")
    assert (rx.recv_into({"w": target}, timeout=5), target[0]) == ("meta", 1)


def test_a_time_out_fires_while_the_cpu_waits_for_its_own_stream(dev, held):
    (slow, gate), column = held, np.zeros((2, 2))[:, 0]
    tx, rx = dev.sender("frames", 64, slots=8), dev.receiver("frames")
    weights, loader = dev.sender("weights", 64), dev.receiver("weights")
    latest = dev.sender("latest", 64, policy="latest")
    tx.send(np.ones(1))
    weights.send_all({"w": column})
    latest.send(None, stream=slow)
    for call in (
        lambda: tx.send(column, stream=slow, timeout=0.01),
        lambda: tx.reserve(1, "int8", framework="numpy", stream=slow, timeout=0.01).__enter__(),
        lambda: rx.recv("numpy", stream=slow, timeout=0.01),
        lambda: loader.recv_into({"w": column}, stream=slow, timeout=0.01),
        lambda: latest.send(None, timeout=0.01),
    ):
        with pytest.raises(xipc.WaitTimeoutError):
            call()
    gate.set(1)
    assert (rx.recv("numpy", 5).data[0], tx.send(None)) == (1, 2)


def held_up_by(dev, stream, end):
    """A channel whose `end` can go on with message 2 once `stream` has run."""
    tx, rx = dev.sender("frames", 64, slots=1), dev.receiver("frames")
    tx.send(None)
    rx.recv(stream=stream if end == "sender" else None).release()
    if end == "receiver":
        tx.send(None, stream=stream)
    return tx, rx


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_close_ends_a_wait_for_the_other_sides_stream(dev, held, end):
    tx, rx = held_up_by(dev, held[0], end)
    threading.Timer(MOMENT, tx.close if end == "sender" else rx.close).start()
    with pytest.raises(xipc.ClosedError):
        tx.send(None) if end == "sender" else rx.recv()
    assert not held[0].done
    held[1].set(1)


def await_until_opened(call, open_gate):
    """The loop itself ends the wait, which it could not do if the call had blocked it."""

    async def main():
        task = asyncio.ensure_future(call)
        await asyncio.sleep(MOMENT)
        assert not task.done()
        open_gate()
        return await asyncio.wait_for(task, 30)

    return asyncio.run(main())


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_an_async_call_leaves_the_loop_free_while_a_stream_works(dev, held, end):
    tx, rx = held_up_by(dev, held[0], end)
    call = tx.send_async(np.ones(1)) if end == "sender" else rx.recv_async()
    result = await_until_opened(call, lambda: held[1].set(1))
    assert (result if end == "sender" else result.seq) == 2


def test_an_async_receive_leaves_the_loop_free_while_its_own_stream_works(dev, held):
    tx, rx = dev.sender("frames", 64), dev.receiver("frames")
    tx.send(np.ones(1))
    message = await_until_opened(rx.recv_async("numpy", stream=held[0]), lambda: held[1].set(1))
    assert message.data[0] == 1


def test_an_async_send_leaves_the_loop_free_while_an_abandoned_slot_is_written(dev, held):
    tx, rx, (slow, gate) = dev.sender("frames", 8), dev.receiver("frames"), held
    with pytest.raises(InterruptedError), tx.reserve(8, "uint8", stream=slow) as out:
        dev.copy(out, filled(dev, b"given up"), slow)
        raise InterruptedError

    def open_gate():
        later.wait_on(slow, 1)  # work that came after the call is not waited for
        gate.set(1)

    later = dev.signal()
    assert await_until_opened(tx.send_async(filled(dev, b"the next")), open_gate) == 1
    later.set(1)
    slow.synchronize()
    assert contents(dev, rx.recv(timeout=30).data) == b"the next"


def test_async_for_leaves_the_loop_free_while_an_earlier_release_waits(dev, held):
    tx, rx, (slow, gate) = dev.sender("frames", 8, slots=2), dev.receiver("frames"), held
    tx.send(None), tx.send(None)
    rx.recv(stream=slow).release()

    async def main():
        async for message in rx.messages(timeout=MOMENT):
            assert message.seq == 2

    with pytest.raises(xipc.WaitTimeoutError):
        asyncio.run(main())
    assert not slow.done
    assert tx.send(None, timeout=30) == 3
    with pytest.raises(xipc.WaitTimeoutError):
        tx.send(None, timeout=MOMENT)  # the first slot is still being read
    gate.set(1)
    assert tx.send(None, timeout=30) == 4


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_a_message_that_a_framework_refuses_can_be_received_again(dev, policy):
    tx, rx = dev.sender("frames", 64, policy=policy), dev.receiver("frames")
    tx.send(dev.empty(2, "float4_e2m1fn_x2"), "kept")
    with pytest.raises(ValueError, match="another framework"):
        rx.recv("numpy")
    with rx.recv(timeout=5) as message:
        assert (message.meta, message.data.dtype, rx.dropped) == ("kept", "float4_e2m1fn_x2", 0)


LEFT_OPEN = """
import numpy as np, xipc

dev = xipc.open("host")
tx, rx, stream = dev.sender("weights", 8), dev.receiver("weights"), dev.stream()
tx.send_all({"w": np.ones(1)})
for name, view in rx.recv_all():
    (gate := dev.signal()).wait_on(stream, 1)
    dev.copy(dev.alloc(8), view, stream)
    break
"""


def test_exit_does_not_wait_for_a_transfer_that_was_left(python):
    result = python("-c", LEFT_OPEN, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_transfer_that_one_thread_left_gives_way_to_another(dev):
    tx, rx = dev.sender("weights", 8, slots=8), dev.receiver("weights")
    tx.send_all({name: dev.alloc(8) for name in "abc"})
    tx.send(None, "after")
    with ThreadPoolExecutor(1) as pool:
        left = pool.submit(rx.recv_all).result(30)
        assert rx.recv(timeout=30).meta == "after"
    with pytest.raises(xipc.ClosedError):
        next(left)


def test_a_slow_loop_over_a_transfer_keeps_it_from_other_threads(dev):
    tx, rx = dev.sender("weights", 8, slots=8), dev.receiver("weights")
    tx.send_all({name: dev.alloc(8) for name in "ab"})
    tx.send(None, "after")
    names = []
    with ThreadPoolExecutor(1) as pool:
        for name, _ in rx.recv_all():
            if not names:
                other = pool.submit(rx.recv, timeout=30)
                time.sleep(1.5 * IDLE)
            names.append(name)
        assert (names, other.result().meta) == (["a", "b"], "after")


def test_an_async_send_that_waits_sends_what_it_was_given(dev):
    tx, rx, meta = dev.sender("frames", 8, slots=1), dev.receiver("frames"), ["given"]
    tx.send(None)

    async def main():
        sending = asyncio.ensure_future(tx.send_async(None, meta))
        await asyncio.sleep(0)
        meta[0] = "changed"
        rx.recv().release()
        await asyncio.wait_for(sending, 30)

    asyncio.run(main())
    assert rx.recv(timeout=30).meta == ["given"]


def test_an_async_receive_that_timed_out_leaves_the_newest_to_the_next(dev, held):
    tx, rx = dev.sender("frames", 8, policy="latest"), dev.receiver("frames")
    tx.send(None, stream=held[0])
    with pytest.raises(xipc.WaitTimeoutError):
        asyncio.run(rx.recv_async(timeout=0.05))
    held[1].set(1)
    assert tx.send(None) == rx.recv(timeout=30).seq
