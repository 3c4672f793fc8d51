"""A reservation's array lets go of its memory as the `with` ends, unless it has an alias."""

import asyncio
import ctypes
import sys
import types
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

import xipc
from holdings import Reservation, ends_of, reserved_holdings
from xipc.contract.peer import DEADLINE
from xipc.memory import frameworks


@pytest.fixture(params=["channel", "queue"])
def reserve(request, dev):
    return partial(Reservation, *ends_of(dev, request.param))


@pytest.fixture(params=["torch", "inference", "no exchange API", "beside CuPy", "numpy"])
def framework(request, monkeypatch):
    if request.param == "no exchange API":
        monkeypatch.setattr(frameworks.named("torch"), "exchange", None)
    if request.param == "beside CuPy":
        monkeypatch.setitem(sys.modules, "cupy", types.ModuleType("cupy"))
    with torch.inference_mode(request.param == "inference"):
        yield "numpy" if request.param == "numpy" else "torch"


@pytest.mark.parametrize("dtype", ["float32", "int64", "bfloat16"])
def test_a_name_that_stays_bound_costs_no_copy(reserve, framework, dtype):
    with (reservation := reserve(framework, dtype)) as out:
        out[0][:] = 1
    assert not reservation.copied
    assert (tuple(out.shape), out.ndim) == ((2, 2), 2)
    assert "already sent" in repr(out)


def test_what_has_been_sent_cannot_be_sent_again(dev, reserve, framework):
    with reserve(framework, "float32") as out:
        out[0][:] = 1
    again = dev.queue("again", create=True, nbytes=4096)
    with pytest.raises(xipc.ClosedError, match="was a reservation"):
        again.put(out)


def test_an_async_with_and_a_reply_cost_no_copy_either(dev, framework):
    async def fill(reservation):
        async with reservation as out:
            (holding,) = reserved_holdings()
            out[...] = 1
        return holding.tokens

    q = dev.queue("q", create=True, nbytes=4096)
    request = q.request(np.zeros(1))
    with q.get(timeout=DEADLINE) as item:
        for reserve in (q.reserve, item.reserve_reply):
            assert asyncio.run(fill(reserve(4, "float32", framework=framework))) == 0
    assert request.result("numpy", DEADLINE).data.tolist() == [1] * 4
    q.get(timeout=DEADLINE).release()


def test_a_later_write_does_not_reach_the_message(reserve, framework):
    with (reservation := reserve(framework)) as out:
        out[...] = 1
    with suppress(xipc.ClosedError):
        out[...] = 2
    assert reservation.received == [[1, 1], [1, 1]]


def test_jax_is_refused_and_nothing_is_sent(reserve):
    with pytest.raises(ValueError, match="JAX cannot write"), reserve("jax"):
        pass
    with (reservation := reserve("numpy")) as out:
        out[...] = 1
    assert reservation.received == [[1, 1], [1, 1]]


def test_a_global_name_or_none_at_all_costs_no_copy(reserve, framework):
    for target in (" as out", ""):
        names = {"reservation": reserve(framework)}
        exec(f"with reservation{target}: pass", names)
        assert not names["reservation"].copied


READS = ["out.sum()", "float(out[0, 0])", "ones @ out", "ones + out", "ones.__iadd__(out)"]


@pytest.mark.parametrize("read", [*READS, "dev.export(out, copy=True)"])
def test_a_later_read_raises(dev, reserve, framework, read):
    with reserve(framework) as out:
        out[...] = 1
    names = {"out": out, "ones": sys.modules[framework].ones((2, 2)), "dev": dev}
    with pytest.raises((xipc.ClosedError, TypeError)):
        eval(read, names)


class Wrapper:
    """As `cupy.asarray` and Numba hold another library's array."""

    def __init__(self, array):
        self.owner, self.first = array, ctypes.c_float.from_address(array.data_ptr())

    def __getitem__(self, index):
        return self.first.value

    def __setitem__(self, index, value):
        self.first.value = value


ALIASES = {
    "numpy": [
        *("out[:]", "out.T", "memoryview(out)", "torch.from_numpy(out)", "torch.from_dlpack(out)"),
        *("out.view(np.recarray)", "np.lib.stride_tricks.as_strided(out)"),
    ],
    "torch": ["out[:]", "out.detach()", "out.numpy()", "np.from_dlpack(out)", "Wrapper(out)"],
}


@pytest.mark.parametrize("rebinds", [False, True], ids=["a new name", "the same name"])
@pytest.mark.parametrize(("name", "alias"), [(n, a) for n in ALIASES for a in ALIASES[n]])
def test_an_alias_keeps_its_memory(reserve, monkeypatch, name, alias, rebinds):
    if alias.startswith("Wrapper") and rebinds:
        monkeypatch.setitem(sys.modules, "cupy", types.ModuleType("cupy"))
    with (reservation := reserve(name)) as out:
        out[...] = 7
        if rebinds:
            out = eval(alias, globals(), {"out": out})
        kept = out if rebinds else eval(alias, globals(), {"out": out})
    assert reservation.copied
    assert kept[0, 0] == 7
    kept[0, 0] = 8
    assert reservation.received == [[7, 7], [7, 7]]


def test_an_array_that_is_put_in_a_list_keeps_its_values(reserve, framework):
    kept = []
    with (reservation := reserve(framework)) as out:
        out[...] = 7
        kept.append(out)
    assert reservation.copied
    assert kept[0].tolist() == [[7, 7], [7, 7]]


def test_a_tensor_that_autograd_has_saved_keeps_its_values(reserve):
    weight = torch.ones(2, 2, requires_grad=True)
    with (reservation := reserve("torch")) as out:
        loss = (out.fill_(7) * weight).sum()
    loss.backward()
    assert reservation.copied
    assert weight.grad.tolist() == [[7, 7], [7, 7]]


def test_a_tensor_that_was_filled_from_a_graph_costs_no_copy(reserve):
    with (reservation := reserve("torch")) as out:
        out.copy_(torch.ones(2, 2, requires_grad=True) * 2)
    assert not reservation.copied


@pytest.mark.parametrize("traced", [False, True])
def test_looking_for_the_name_neither_keeps_nor_loses_other_variables(reserve, traced):
    def trace(frame, event, argument):
        return trace

    def work():
        dropped, kept = np.zeros(1), 5
        with (reservation := reserve("numpy")) as out:
            out[...] = 1
        ref, dropped = weakref.ref(dropped), None
        return reservation.copied, traced or ref() is None, kept  # a tracer keeps copies itself

    earlier = sys.gettrace()
    sys.settrace(trace if traced else None)
    try:
        assert work() == (False, True, 5)
    finally:
        sys.settrace(earlier)


def test_a_functions_own_locals_dict_is_left_whole(reserve):
    kept = 5
    names = locals()
    with reserve("numpy"):
        pass
    assert names["kept"] == kept


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_can_fill_a_reservation(dev):
    tx, receive = ends_of(dev, "channel")
    fill = torch.compile(lambda out: out.fill_(3), backend="eager")

    @torch.compile(backend="eager")
    def whole(reservation, x):
        with reservation as out:
            out.copy_(x + 1)
        return x * 2

    for number in range(3):
        with (reservation := Reservation(tx, receive, "torch")) as out:
            fill(out)
        assert (reservation.copied, reservation.received) == (False, [[3, 3], [3, 3]])
        other = tx.reserve(2, "float32", framework="torch")
        assert whole(other, torch.full((2,), float(number))).tolist() == [2 * number] * 2
        assert receive("torch", DEADLINE).data.tolist() == [number + 1] * 2
