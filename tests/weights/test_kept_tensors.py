"""What each framework can keep of a version, and which of those arrays may be moved."""

import itertools
import multiprocessing
import sys
import threading
from contextlib import suppress
from inspect import CO_GENERATOR
from types import SimpleNamespace

import numpy as np
import pytest

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually

SIZE = 1024


class Job:
    def __init__(self, dev):
        self.pub, self.sub = dev.publisher("w", 1), dev.subscriber("w")
        self.publish(1)
        self.one = self.pub.stats().used_bytes

    def publish(self, number):
        self.pub.publish({name: np.full(SIZE, number, "f4") for name in "abcd"}, timeout=WAIT)

    def copies_after_the_next(self):
        self.publish(2)
        return self.pub.stats().used_bytes / self.one


class ByAddress:
    """Has an array's address, and relies on the array to hold the memory, as CuPy's aliases do."""

    def __init__(self, array):
        self.array, address = array, np.from_dlpack(array).ctypes.data
        self.__array_interface__ = {"shape": (SIZE,), "typestr": "f4", "data": (address, True)}


def saved_by_autograd(tensor):
    import torch

    loss = (tensor * (x := torch.ones(SIZE, requires_grad=True))).sum()
    return lambda: torch.autograd.grad(loss, x)[0]


ALIASES = {
    "a slice": lambda array: array[1:] if not isinstance(array, xipc.Array) else np.asarray(array),
    "NumPy's": np.asarray,
    "DLPack's": np.from_dlpack,
    "by address": lambda array: np.asarray(ByAddress(array)),
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("framework", [None, "torch", "numpy", "jax"])
def test_an_alias_keeps_its_values_although_its_array_has_a_name(dev, framework, alias):
    job = Job(dev)
    with job.sub.latest(framework, WAIT) as snapshot:
        array = snapshot.weights["b"]
        kept = ALIASES[alias](array)
    job.publish(2)
    assert set(np.asarray(array)) == {1}
    del array
    job.publish(3)
    assert set(np.asarray(kept)) == {1}


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_loops_variable_and_a_list_take_no_snapshot(dev, framework):
    job, kept = Job(dev), {"history": []}
    with job.sub.latest(framework, WAIT) as snapshot:
        for name, array in snapshot.weights.items():
            assert array[0] == 1, name
        kept["history"].append(snapshot.weights["a"])
    assert job.copies_after_the_next() == 1
    assert array.tolist() == kept["history"][0].tolist() == [1] * SIZE


def test_a_tensor_is_moved_in_inference_mode(dev):
    import torch

    job = Job(dev)
    with torch.inference_mode(), job.sub.latest("torch", WAIT) as snapshot:
        w = snapshot.weights["a"]
    assert (job.copies_after_the_next(), w.is_inference(), w.sum()) == (1, True, SIZE)


def test_a_name_at_the_top_of_a_program_takes_no_snapshot(dev):
    names = {"job": Job(dev)}
    exec("with job.sub.latest('torch') as s:\n    w = s.weights['a']", names)
    assert (names["job"].copies_after_the_next(), names["w"].sum()) == (1, SIZE)


def test_a_tensor_that_another_thread_has_is_left_where_it_is(dev):
    job, go, seen = Job(dev), threading.Event(), []

    def work(tensor):
        go.wait(WAIT)
        seen.append((tensor.data_ptr(), tensor.sum()))

    with job.sub.latest("torch", WAIT) as snapshot:
        address = (w := snapshot.weights["a"]).data_ptr()
        (thread := threading.Thread(target=work, args=[w])).start()
    assert job.copies_after_the_next() == 2
    go.set()
    thread.join(WAIT)
    assert seen == [(address, SIZE)]


def test_a_tensor_that_was_changed_in_its_block_stays_so(dev):
    job = Job(dev)
    with job.sub.latest("torch", WAIT) as snapshot:
        row, leaf = snapshot.weights["a"].unsqueeze_(0), snapshot.weights["b"].requires_grad_()
    job.publish(2)
    assert (row.shape, leaf.requires_grad, row.sum(), leaf.sum()) == ((1, SIZE), True, SIZE, SIZE)


def test_autograd_keeps_what_it_saved(dev):
    job = Job(dev)
    with job.sub.latest("torch", WAIT) as snapshot:
        gradient = saved_by_autograd(w := snapshot.weights["a"])
    job.publish(2)
    assert gradient().sum() == w.sum() == SIZE


def test_an_exception_ends_a_block_and_what_it_keeps_stays_right(dev):
    job, holder = Job(dev), SimpleNamespace()
    with pytest.raises(ZeroDivisionError), job.sub.latest("torch", WAIT) as snapshot:
        holder.w = snapshot.weights["a"]
        raise ZeroDivisionError
    job.publish(2)
    assert holder.w.sum() == SIZE


@pytest.mark.parametrize("names", ["a", "abc"], ids=["moved", "pinned"])
def test_no_ctrl_c_spoils_what_is_kept_or_leaves_it_pinned(dev, names):
    job, kept = Job(dev), []

    def interrupt(frame, event, argument):
        nonlocal steps
        if not (steps := steps - (event == "call" and not frame.f_code.co_flags & CO_GENERATOR)):
            raise KeyboardInterrupt

    for first in itertools.count(1):
        steps = first
        with suppress(KeyboardInterrupt):
            with job.sub.latest(timeout=WAIT) as snapshot:
                kept += [snapshot.weights[name] for name in names]
                sys.setprofile(interrupt)
            sys.setprofile(None)
        job.publish(first + 1)
        assert {np.asarray(array)[0] for array in kept} == {first}
        kept.clear()
        if steps > 0:
            break
    del snapshot
    eventually(lambda: job.pub.stats().used_bytes == job.one, "nothing is pinned")
    assert first > 10


def test_a_kept_tensor_may_be_passed_on(dev, peer):
    job, queue = Job(dev), multiprocessing.get_context("spawn").SimpleQueue()
    with job.sub.latest("torch", WAIT) as snapshot:
        imported = peer.dev.import_(dev.export(snapshot.weights["a"]), "numpy")
        queue.put(snapshot.weights["b"])
    job.publish(2)
    job.publish(3)
    assert (imported.tolist(), queue.get().tolist()) == ([1] * SIZE, [1] * SIZE)
