"""On a real GPU: a framework's pending work and its aliases keep a message's memory."""

import gc
import time
from functools import partial

import pytest

import xipc
from holdings import Reservation, array_of, ends_of, private_array
from in_peer import runs_in
from test_gpu_frameworks import SMALL_JAX
from xipc._native import ext
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually

pytestmark = pytest.mark.gpu
ROUNDS = 6


@pytest.fixture(scope="module")
def gpu(spawn_for_module):
    return spawn_for_module("cuda", **SMALL_JAX)


def numbered(dev, framework, number):
    time.sleep(0.01)  # for the last one's memory to come back, if nothing holds it
    holding, tensor = private_array(dev, "torch")
    tensor.fill_(number)
    return array_of(holding, framework, 4, "float32")


def received(ends, framework, number):
    time.sleep(0.01)
    with ends[0].reserve(4, "float32", framework="torch", timeout=DEADLINE) as out:
        out.fill_(number)
    with ends[1](framework, DEADLINE) as message:
        return message.data


def slow_jax():
    """Returns a function whose last kernel reads its argument, long after the call."""
    import jax

    def run(x, matrix):
        product = matrix
        for _ in range(40):
            product = jax.numpy.matmul(product, matrix, precision="highest")
        return x + product[0, 1]

    matrix, model = jax.numpy.eye(4096), jax.jit(run)
    model(jax.numpy.zeros(4), matrix).block_until_ready()
    return lambda x: model(x, matrix)


@runs_in("gpu")
def test_pending_jax_work_keeps_a_message_and_an_import(dev):
    import jax
    import torch

    model, channel, queue = slow_jax(), ends_of(dev, "channel"), ends_of(dev, "queue")
    for make in (
        lambda number: numbered(dev, "jax", number),
        lambda number: received(channel, "jax", number),
        lambda number: received(queue, "jax", number),
        lambda number: jax.numpy.from_dlpack(numbered(dev, None, number)),
    ):
        results = [model(make(number)) for number in range(ROUNDS)]
        assert not results[-1].is_ready()
        assert [float(x[0]) for x in results] == list(range(ROUNDS))

    source = torch.from_dlpack(dev.empty(4, "float32")).fill_(1)
    result = model(dev.import_(handle := dev.export(source), "jax"))
    dev.wait_released(handle, DEADLINE / 2)
    source.fill_(2)
    assert result[0] == 1


@runs_in("gpu")
def test_a_result_that_jax_puts_in_a_donated_message_keeps_its_values(dev):
    import jax

    add, model = jax.jit(lambda x: x + 1, donate_argnums=0), slow_jax()
    for way in ("channel", "queue"):
        ends = ends_of(dev, way, f"donated-{way}")
        results = [add(received(ends, "jax", number)) for number in range(20)]
        late = [model(add(received(ends, "jax", number))) for number in range(ROUNDS)]
        gc.collect()
        assert [x.tolist() for x in results] == [[number + 1] * 4 for number in range(20)]
        assert [float(x[0]) for x in late] == list(range(1, ROUNDS + 1))
        del results, late
    eventually(lambda: (gc.collect(), not ext.reached_holdings())[1], "JAX lets go of them")


@runs_in("gpu")
def test_jax_cannot_donate_what_is_read_only_and_lets_go_of_a_message_at_once(dev):
    import jax

    tx, rx = dev.sender("read-only"), dev.receiver("read-only", copy=False)
    with pytest.raises(Exception, match="Donation requested"):
        jax.jit(lambda x: x + 1, donate_argnums=0)(received((tx, rx.recv), "jax", 1)).tolist()
    gc.collect()
    holding = private_array(dev, None)[0]
    array = array_of(holding, "jax", 4, "float32")
    del array
    assert not holding.tokens


def read_late(tensor, side, record):
    import torch

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        result = tensor + 0
    record(tensor, side)
    return result


@pytest.mark.parametrize("how", ["plain", "view", "subclass", "torch.Stream", "compiled"])
@runs_in("gpu")
def test_record_stream_keeps_a_message(dev, how):
    import torch

    class Frame(torch.Tensor):
        pass

    def plain(tensor, stream):
        tensor.record_stream(stream)
        return tensor + 1

    record = {
        "view": lambda tensor, stream: plain(tensor[2:], stream),
        "subclass": lambda tensor, stream: plain(tensor.as_subclass(Frame), stream),
        "torch.Stream": lambda tensor, stream: plain(tensor, generic),
        "compiled": torch.compile(plain, backend="eager"),
    }.get(how, plain)
    side = torch.cuda.Stream()
    generic = torch.Stream(side.stream_id, side.device_index, side.device_type)
    read_late(numbered(dev, "torch", 0), side, record).tolist(), side.synchronize()
    for make in (partial(numbered, dev), partial(received, ends_of(dev, "channel", how))):
        results = [read_late(make("torch", n), side, record) for n in range(ROUNDS)]
        side.synchronize()
        assert [x[0].item() for x in results] == list(range(ROUNDS))


@runs_in("gpu")
def test_record_stream_keeps_an_import_and_pytorchs_own_tensors(dev):
    import torch

    side, record = torch.cuda.Stream(), torch.Tensor.record_stream
    source = torch.from_dlpack(dev.empty(4, "float32")).fill_(1)
    result = read_late(dev.import_(handle := dev.export(source), "torch"), side, record)
    dev.wait_released(handle, DEADLINE / 2)
    source.fill_(2)
    own = [read_late(torch.full((4,), n, device="cuda"), side, record) for n in range(ROUNDS)]
    side.synchronize()
    assert [x[0].item() for x in (result, *own)] == [1, *range(ROUNDS)]


@runs_in("gpu")
def test_cupy_keeps_a_message_for_the_stream_that_took_it(dev):
    import cupy
    import torch

    side, results = cupy.cuda.Stream(non_blocking=True), []
    cupy.zeros(4, "float32") + 0
    for number in range(ROUNDS):
        array = numbered(dev, None, number)
        with side, torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            array = cupy.from_dlpack(array)
            torch.cuda._sleep(100_000_000)
            results.append(array + 0)
        del array
    side.synchronize()
    assert [float(x[0]) for x in results] == list(range(ROUNDS))


CUPY_ALIASES = "out[:]", "torch.from_dlpack(out)", "torch.as_tensor(out, device='cuda')"
TORCH_ALIASES = "out[:]", "cupy.from_dlpack(out)", "cupy.asarray(out)"


@pytest.mark.parametrize("way", ["channel", "queue"])
@runs_in("gpu")
def test_a_reservation_is_emptied_unless_it_has_an_alias(dev, way):
    import cupy
    import torch

    ends, modules = ends_of(dev, way, f"reserved-{way}"), {"cupy": cupy, "torch": torch}
    for framework, aliases in (("cupy", CUPY_ALIASES), ("torch", TORCH_ALIASES)):
        with (reservation := Reservation(*ends, framework)) as out:
            out[...] = 1
        assert (reservation.copied, reservation.received) == (False, [[1, 1], [1, 1]])
        with pytest.raises((xipc.ClosedError, TypeError)):
            out.sum()
        for alias in aliases:
            with (reservation := Reservation(*ends, framework)) as out:
                out[...] = 7
                out = eval(alias, modules, {"out": out})
            out += 1
            assert (reservation.copied, reservation.received) == (True, [[7, 7], [7, 7]]), alias
            assert out.tolist() == [[8, 8], [8, 8]]


@pytest.mark.parametrize("way", ["channel", "queue"])
@runs_in("gpu")
def test_a_send_follows_the_pending_work_of_cupy_and_jax(dev, way):
    import cupy
    import jax
    import torch

    (sender, receive), model = ends_of(dev, way, f"pending-{way}"), slow_jax()
    send, side = (
        sender.send if way == "channel" else sender.put,
        cupy.cuda.Stream(non_blocking=True),
    )
    for number, stream in enumerate([cupy.cuda.Stream.null, side] * 3):
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            array = cupy.zeros(4, "float32")
            torch.cuda._sleep(100_000_000)
            array += number
            send(array)
            array += 1
        send(model(jax.numpy.full(4, number, "float32")))
        for framework in ("cupy", "jax"):
            with receive(framework, DEADLINE) as message:
                assert message.data.tolist() == [number] * 4
