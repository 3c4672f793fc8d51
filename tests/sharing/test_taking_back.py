"""A reservation's array lets go of its memory as the `with` ends, unless it has an alias."""

import contextlib
import sys
import types
import weakref

import numpy as np
import pytest
import torch

import xipc
from holdings import private_array
from xipc.memory import frameworks, held


class Reservation(contextlib.ExitStack):
    def __init__(self, dev, framework, dtype="float32"):
        super().__init__()
        self.holding, out = private_array(dev, framework, (2, 2), dtype)
        self.callback(held.take_back, out, frameworks.named(framework))
        self.out = weakref.ref(out)

    def __enter__(self):
        return self.out()

    @property
    def copied(self):
        return self.holding.tokens > 0


@pytest.fixture
def reserve(dev):
    return lambda *args: Reservation(dev, *args)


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
        self.owner, self.address = array, array.data_ptr()

    def __getitem__(self, index):
        return np.ctypeslib.ctypes.c_float.from_address(self.address).value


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
    kept, names = 5, locals()
    with reserve("numpy"):
        pass
    assert names["kept"] == kept


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_can_fill_a_reservation(reserve):
    fill = torch.compile(lambda out: out.fill_(3), backend="eager")

    @torch.compile(backend="eager")
    def whole(reservation, x):
        with reservation as out:
            out.copy_(x + 1)
        return x * 2

    copied = []
    for _ in range(3):
        with (reservation := reserve("torch")) as out:
            fill(out)
        other = reserve("torch")
        assert whole(other, torch.ones(2, 2)).sum() == 8
        copied.append((reservation.copied, other.copied))
    assert copied[1:] == [(False, False)] * 2
