"""Ctrl-C at any step of an export or an import leaks nothing, and the next call works.

A profile hook sends the signal at each step in turn, as in test_interrupts.py.
"""

import asyncio
import ctypes
import gc
import itertools
import operator
import signal
import sys
import threading
import weakref
from functools import partial

import pytest

import xipc
from gpu_tensors import new_tensor
from standins import imitation
from test_interrupts import at_step
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually, filled, footprint, footprint_within
from xipc.runtime.interrupts import interruptible, uninterrupted
from xipc.sharing.exporting.server import local_servers

interrupt = partial(signal.raise_signal, signal.SIGINT)


@pytest.fixture
def stride(request):
    return 1 if request.config.getoption("--xipc-long") else 3


OURS = "xipc", "contextlib", "functools", "socket", "threading", "weakref"
"""Not the imitation of PyTorch, whose callbacks from C would swallow the interrupt."""


def at_each_step(prepare, undo, stride):
    """`prepare` gives the call, and `undo` is given its result if it has one."""
    sys.unraisablehook = id  # Python reports, and drops, an interrupt that falls in a finaliser
    for step in itertools.count(0, stride):
        results = []
        place, error = at_step(
            step, interrupt, partial(results.extend, map(operator.call, [prepare()])), OURS
        )
        assert isinstance(error, KeyboardInterrupt | None), f"{place}: {error!r}"
        del error
        for result in results:
            undo(result)
        if place is None:
            break
    gc.collect()  # each exception is in a cycle with its frames
    return step


def at_rest(dev):
    gc.collect()
    dev.empty_cache()
    return footprint()


def is_back_at(dev, limit):
    at_rest(dev)
    return footprint_within(limit)


def export_at_each_step(dev, how, stride):
    tensors = []

    def prepare():
        if how == "tensor":
            tensors.append(new_tensor(b"data"))
            return partial(dev.export, tensors[-1])
        options = {"name": {"name": "x"}, "ttl": {"ttl": 3600}, "copy": {"copy": True}}
        return partial(dev.export, [dev.alloc(8), dev.alloc(8, "pinned")], **options.get(how, {}))

    dev.revoke(prepare()())
    before = at_rest(dev)
    steps = at_each_step(prepare, dev.revoke, stride)
    # Only an interrupt as the call returns can drop a handle, which is then the caller's loss.
    [server] = local_servers().values()
    left = server.exports.owned_by(dev)
    assert len(left) <= 1
    for export in left:
        server.exports.revoke(export)
    for tensor in tensors[1:]:
        sys.modules["torch"].free(tensor)
    eventually(lambda: is_back_at(dev, before), f"{how}: it is back at {before}")
    return steps


@pytest.mark.asan
@pytest.mark.parametrize("backend", ["host", "cuda"])
def test_an_interrupted_export_leaves_nothing(spawn, backend, stride):
    victim = spawn(backend, **(imitation() if backend == "cuda" else {}))
    for how in ["plain", "name", "ttl", "copy", *(["tensor"] if backend == "cuda" else [])]:
        assert victim.run(export_at_each_step, victim.dev, how, stride) > 20


def import_at_each_step(dev, handles, stride):
    """The last handle is imported in the end, to show that nothing is stuck."""
    unused = itertools.cycle(handles)
    steps = at_each_step(lambda: partial(dev.import_, next(unused), timeout=WAIT), id, stride)
    assert dev.import_(handles[-1])[0].read() == b"data"
    return steps


@pytest.mark.asan
@pytest.mark.parametrize("backend", ["host", "cuda"])
def test_an_interrupted_import_leaves_nothing(spawn, backend, stride):
    owner, victim = spawn(backend), spawn(backend)
    victim.dev.import_(victim.dev.export([victim.dev.alloc(8), victim.dev.signal()], once=True))
    victim.collect()
    before = victim.run(at_rest, victim.dev)

    def export(*more):
        return owner.dev.export([owner.run(filled, owner.dev, b"data"), *more])

    unmapped, with_a_signal = [export() for _ in range(300 // stride)], [export(owner.dev.signal())]
    for handles in (unmapped, unmapped[:1], with_a_signal):
        assert victim.run(import_at_each_step, victim.dev, handles, stride) > 20
    for handle in (*unmapped, *with_a_signal):
        owner.dev.revoke(handle)
        owner.dev.wait_released(handle, WAIT)
    eventually(lambda: victim.run(is_back_at, victim.dev, before), "its connection has closed")


def first_contact_at_each_step(backend, stride):
    """Each Device listens anew, and makes a table. Its import then finds no connection."""
    devices = []

    def share(dev):
        dev.import_(dev.export(dev.empty(0, "int8"), "first", once=True))

    def prepare():
        while devices:
            devices.pop().close()
        devices.append(xipc.open(backend))
        return partial(share, devices[0])

    steps = at_each_step(prepare, id, stride)
    devices.pop().close()
    return steps


def test_an_interrupted_first_export_leaves_nothing(peer, stride):
    peer.dev.alloc(8).close()
    before = peer.run(at_rest, peer.dev)
    assert peer.run(first_contact_at_each_step, "host", 2 * stride - 1) > 20
    eventually(lambda: peer.run(is_back_at, peer.dev, before), "all has closed")


def actions():
    """What the kernel has for SIGUSR1: its handler, and then its flags."""
    ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, action := (ctypes.c_uint64 * 32)())
    return action[0], action[17] & 0xFFFFFFFF


def put_off_two_handlers():
    seen = []
    signal.signal(signal.SIGUSR1, handler := lambda *_: seen.append("handler"))
    signal.siginterrupt(signal.SIGUSR1, False)
    before = actions()

    def steps():
        signal.raise_signal(signal.SIGUSR1)
        seen.append("first")
        interruptible(seen.append, "wait")
        interrupt()
        (other := threading.Thread(target=uninterrupted, args=[seen.append, "thread"])).start()
        other.join(WAIT)
        uninterrupted(seen.append, "last")

    with pytest.raises(KeyboardInterrupt):
        uninterrupted(steps)
    assert seen == ["first", "handler", "wait", "thread", "last"]
    assert (signal.getsignal(signal.SIGUSR1), actions()) == (handler, before)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.asan
def test_handlers_run_at_a_wait_or_at_the_end_and_are_left_as_they_were(peer):
    peer.run(put_off_two_handlers)


def result_is_kept():
    async def main():
        uninterrupted(int)
        return threading.Event()

    result = weakref.ref(asyncio.run(main()))
    gc.collect()
    return result() is not None


def test_a_handler_that_was_put_off_is_not_kept(peer):
    """That of `asyncio.run` refers to its task, and so to the arrays that this has returned."""
    assert not peer.run(result_is_kept)
