"""Each framework's arrays go through C's steps, and keep every check that Python's have."""

import asyncio
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import xipc
from holdings import ends_of
from in_peer import runs_in
from xipc._native import ext
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, eventually, held_stream
from xipc.memory import held
from xipc.transfer.outgoing import Outgoing


class Anyones:
    def __init__(self, values, fails_with=None):
        self.array, self.fails_with = np.array(values, "float32"), fails_with

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        if error := self.fails_with:
            self.fails_with = None
            raise error
        return self.array.__dlpack__(**options)


def own(dev, values):
    np.from_dlpack(array := dev.empty(len(values), "float32"))[:] = values
    return array


def read_only(dev, values):
    return np.frombuffer(np.array(values, "float32").tobytes(), "float32")


MAKERS = {
    "torch": lambda dev, values: torch.tensor(values, dtype=torch.float32),
    "numpy": lambda dev, values: np.array(values, "float32"),
    "read-only": read_only,
    "bfloat16": lambda dev, values: np.array(values, ml_dtypes.bfloat16),
    "xipc.Array": own,
    "anyone's": lambda dev, values: Anyones(values),
}


@pytest.fixture(params=["channel", "queue"])
def ends(request, dev):
    """The call that sends, and one that gives the next message's arrays as lists."""
    sender, receive = ends_of(dev, request.param)

    def take():
        with receive("torch", DEADLINE) as message:
            return [tensor.tolist() for tensor in message.data]

    return sender.send if request.param == "channel" else sender.put, take


@pytest.mark.parametrize("kind", MAKERS)
def test_c_copies_a_message_of_one_framework(dev, ends, kind):
    (send, take), values = ends, [[1, 2, 3], [4]]
    with mock.patch.object(Outgoing, "__init__", side_effect=AssertionError):
        send([MAKERS[kind](dev, each) for each in values])
    assert take() == values


def test_any_two_frameworks_share_a_message_and_follow_each_other(dev, ends):
    send, take = ends
    for first in MAKERS.values():
        for second in MAKERS.values():
            send([first(dev, [1, 2]), second(dev, [3])])
            assert take() == [[1, 2], [3]]


def test_strides_a_subclass_and_a_closed_array_are_not_missed(dev, ends):
    (send, take), plain = ends, np.arange(4.0)
    send([plain, plain[::-2]])
    assert take() == [[0, 1, 2, 3], [3, 1]]
    for arrays in ([np.ma.array(plain, mask=True)], [plain, np.ma.array(plain, mask=True)]):
        with pytest.raises(TypeError, match="MaskedArray is more than its elements"):
            send(arrays)
    (closed := own(dev, [1])).close()
    with pytest.raises(xipc.ClosedError):
        send([closed])


def test_an_error_in_reading_an_array_is_not_swallowed(ends):
    """A signal's handler may raise there. A second reading would succeed."""
    send, take = ends
    with pytest.raises(TimeoutError, match="an alarm"):
        send([Anyones([1], TimeoutError("an alarm"))])
    send([Anyones([2])])
    assert take() == [[2]]


def test_numpy_gets_its_arrays_with_no_xipc_array_between(dev):
    tx, receive = ends_of(dev, "channel")
    with mock.patch.object(held, "Array", side_effect=AssertionError):
        for number in range(10):
            with tx.reserve(2, "int32", framework="numpy") as out:
                out[:] = number
            assert receive("numpy", DEADLINE).data.tolist() == [number] * 2


CLASSES = {"torch": torch.Tensor, "numpy": np.ndarray, None: xipc.Array}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("then", CLASSES)
@pytest.mark.parametrize("first", CLASSES)
def test_an_array_that_was_made_ahead_is_for_its_own_framework(dev, first, then, named):
    (tx, receive), shape = ends_of(dev, "channel"), (2,)
    stream = dev.stream() if named else None
    for number, framework in enumerate([first] * 4 + [then] * 4):
        with tx.reserve(shape, "int32", framework=framework, stream=stream) as out:
            assert type(out) is CLASSES[framework]
            np.from_dlpack(out)[:] = number
        with receive(framework, DEADLINE, stream=stream) as message:
            assert type(message.data) is CLASSES[framework]
            assert np.from_dlpack(message.data).tolist() == [number] * 2
        with pytest.raises(xipc.WaitTimeoutError):
            receive(framework, 0, stream=stream)


def test_waiting_refuses_no_message_that_has_yet_to_come(dev):
    tx, receive = ends_of(dev, "channel")
    for _ in range(3):
        tx.send(dev.empty(4, "float8_e4m3b11fnuz"))
        receive(None, DEADLINE).release()
    with pytest.raises(xipc.WaitTimeoutError):
        receive("torch", 0)


def test_an_error_while_arrays_are_made_ahead_reaches_the_caller(dev):
    tx, receive = ends_of(dev, "channel")
    for number in range(3):
        tx.send(np.full(2, number))
        receive(None, DEADLINE).release()
    with mock.patch.object(held, "Array", side_effect=KeyboardInterrupt):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            receive(None, 0)
    tx.send(np.full(2, 7))
    assert np.from_dlpack(receive(None, DEADLINE).data).tolist() == [7, 7]


@runs_in("cuda_peer")
def test_cupys_current_stream_is_followed_from_call_to_call(dev):
    """This CuPy has only the calls that a receive makes."""
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    current = types.SimpleNamespace(ptr=0, device_id=0)
    cupy.ndarray, cupy.from_dlpack = type("ndarray", (), {}), lambda array: array.__dlpack__()
    cupy.cuda = types.SimpleNamespace(get_current_stream=lambda index: current)
    tx, rx, frame = dev.sender("frames", 8, slots=4), dev.receiver("frames"), dev.alloc(8)
    for _ in range(4):
        tx.send(frame, timeout=DEADLINE)
    frame.read()
    slow, gate = held_stream(dev)
    try:
        for current.ptr in (0, 0, 0, slow.handle):
            rx.recv("cupy", DEADLINE).release()
        time.sleep(MOMENT)
        assert tx.stats().depth > 0
    finally:
        gate.set(1)
    eventually(lambda: tx.stats().depth == 0, "its stream has finished")


def test_passing_a_message_on_does_not_keep_it(cuda_peer):
    assert cuda_peer.run(holdings_after_a_relay, cuda_peer.dev) == 0


def holdings_after_a_relay(dev):
    """The relay's stream has yet to make the copy."""
    (tx, receive), onward = ends_of(dev, "channel"), ends_of(dev, "channel", "onward")
    tx.send(dev.empty(4, "uint8"))
    message, gate = receive(None, DEADLINE), dev.signal()
    gate.wait_on(None, 1)
    try:
        onward[0].send(message.data, timeout=DEADLINE)
        message.release()
        return len(ext.reached_holdings())
    finally:
        gate.set(1)


def test_a_time_out_fires_although_the_arrays_own_stream_is_busy(dev):
    (tx, receive), full, rx = (
        ends_of(dev, "channel"),
        dev.sender("full", 8, 1),
        dev.receiver("full"),
    )
    tx.send(array := own(dev, [1])), full.send(array)
    message = receive(None, DEADLINE, stream=(stream := dev.stream()))
    (gate := dev.signal()).wait_on(stream, 1)
    with ThreadPoolExecutor(1) as pool:
        try:
            error = pool.submit(full.send, message.data, timeout=0.1).exception(DEADLINE / 4)
        finally:
            gate.set(1)
    assert isinstance(error, xipc.WaitTimeoutError)
    rx.close()


def test_an_array_may_be_closed_while_its_put_waits(dev):
    async def put_late():
        with own(dev, [2]) as array:
            task = asyncio.create_task(q.put_async(array, timeout=DEADLINE))
            await asyncio.sleep(0)
        q.get(timeout=DEADLINE).release()
        await task

    (q := dev.queue("q", create=True, nbytes=4096, max_items=1)).put(own(dev, [1]))
    asyncio.run(put_late())
    assert q.get("numpy", DEADLINE).data.tolist() == [2]


@runs_in("peer")  # JAX's threads would make this process unsafe to fork
def test_c_copies_jaxs_arrays_too(dev):
    import jax.numpy as jnp

    tx, receive = ends_of(dev, "channel")
    with mock.patch.object(Outgoing, "__init__", side_effect=AssertionError):
        tx.send([jnp.arange(3), jnp.ones(1)])
    assert [array.tolist() for array in receive("jax", DEADLINE).data] == [[0, 1, 2], [1]]


@runs_in("peer")
def test_jax_takes_weights_only_as_new_arrays(dev):
    import jax.numpy as jnp

    pub, sub = dev.publisher("policy"), dev.subscriber("policy")
    pub.publish({"w": jnp.ones(4)})
    with pytest.raises(ValueError, match=r"cannot receive into 'w': JAX.*latest"):
        sub.update({"w": (target := jnp.zeros(4))}, timeout=DEADLINE)
    with sub.latest("jax", timeout=DEADLINE) as snapshot:
        assert (snapshot.weights["w"].tolist(), target.tolist()) == ([1] * 4, [0] * 4)
    with pytest.raises(TypeError, match=r"cannot send 'layer': .* weights are flat"):
        pub.publish({"layer": {"w": target}})
