"""xipc's calls are named ranges in the traces of torch.profiler."""

import asyncio
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import MOMENT

X = torch.ones(4)


def ranges_in(trace):
    return Counter(e.name.removeprefix("xipc.") for e in trace.events() if "xipc." in e.name)


def use_a_channel(dev):
    tx, rx = dev.sender("frames"), dev.receiver("frames")
    tx.send(X)
    tx.send(X.numpy())
    with tx.reserve(4, "uint8"):
        pass
    rx.recv().release(), rx.recv().release()
    asyncio.run(tx.send_async(X))
    asyncio.run(rx.recv_async()).release(), rx.recv().release()
    tx.send_all({"x": X})
    rx.recv_into({"x": X.clone()})
    return {"send": 4, "reserve": 1, "recv": 4, "send_all": 1, "recv_into": 1}


def use_a_queue(dev):
    q = dev.queue("jobs", create=True, nbytes=4096)
    q.put(X)
    with q.reserve(4, "uint8"):
        pass
    request = q.request(X)
    q.get().release(), asyncio.run(q.get_async()).release()
    with q.get() as item:
        item.reply(X)
    request.result().release()
    return {"put": 2, "reserve": 1, "request": 1, "get": 3, "reply": 1, "result": 1}


def use_a_publisher(dev):
    pub, sub = dev.publisher("weights"), dev.subscriber("weights")
    pub.publish({"x": X})
    sub.update({"x": X.clone()}, timeout=WAIT)
    return {"publish": 1, "update": 1}


@pytest.mark.parametrize("use", [use_a_channel, use_a_queue, use_a_publisher])
def test_each_call_is_one_range(dev, use):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        expected = use(dev)
    found = ranges_in(trace)
    del found["wait"]
    assert found == expected


def test_a_wait_is_a_range_inside_its_call_and_ends_with_its_time_out(dev):
    _tx, rx, signal = dev.sender("frames"), dev.receiver("frames"), dev.signal()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        with suppress(xipc.WaitTimeoutError):
            rx.recv(timeout=MOMENT)
        with suppress(xipc.WaitTimeoutError):
            signal.wait(1, MOMENT)
        torch.add(X, X)
    inner, outer = (event for event in trace.events() if event.name == "xipc.wait")
    assert (inner.cpu_parent.name, outer.cpu_parent) == ("xipc.recv", None)
    assert min(inner.cpu_time, outer.cpu_time) >= 0.9e6 * MOMENT
    assert next(e for e in trace.events() if e.name == "aten::add").cpu_parent is None


@pytest.mark.parametrize("use", [use_a_channel, use_a_queue, use_a_publisher])
def test_with_no_profiler_pytorch_is_not_called(dev, use):
    with mock.patch("torch.autograd.profiler.record_function") as record:
        use(dev)
    record.assert_not_called()
