"""xipc's own threads leave the user's streams and graph captures as they were, on either vendor."""

import ctypes
import queue
import threading
import time

import pytest
from cuda.bindings import driver as cu
from hip import hip

import standins
import test_cuda
import test_hip
import xipc
from in_peer import runs_in
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, eventually, filled
from xipc.contract.queues import KIB, answer, ask, result
from xipc.contract.waits import assert_held

WAIT = DEADLINE / 8
HOOKS = []  # a thread may still be inside one


@pytest.fixture(params=["cuda", "hip-6.4", "hip-7.2", "hip-7.15"])
def start(request, spawn):
    backend, _, version = request.param.partition("-")

    def process(under=standins.cuda, **env):
        return spawn(backend, **(standins.hip(version, under) if version else under()), **env)

    return process


@pytest.fixture
def process(start):
    return start()


@pytest.fixture
def standin(start):
    return start(standins.standin_cuda)


def users_stream(dev, blocking):
    if dev.backend == "hip":
        return test_hip.call("hipStreamCreateWithFlags", int(not blocking))
    test_cuda.enter_context()
    return int(test_cuda.call("cuStreamCreate", int(not blocking)))


def capture(dev, stream, meanwhile):
    """Fails if the capture was ruined."""
    if dev.backend == "hip":
        call, prefix, mode = test_hip.call, "hip", hip.hipStreamCaptureMode(0)
    else:
        call, prefix, mode = test_cuda.call, "cu", cu.CUstreamCaptureMode(0)
    call(f"{prefix}StreamBeginCapture", stream, mode)  # 0 is the strictest mode
    try:
        meanwhile()
    finally:
        call(f"{prefix}StreamEndCapture", stream)


def lease_on(dev, stream):
    """Drop an import that `stream` has used. The result tells whether its lease ends in time."""
    handle = dev.export(dev.alloc(8), once=True, stream=dev.stream())
    dev.import_(handle, stream=stream).close()

    def ends(within):
        try:
            dev.wait_released(handle, within)
        except xipc.WaitTimeoutError:
            return False
        return True

    return ends


@runs_in("process", silent=True)
def test_the_default_streams_leases_outlast_a_blocking_streams_capture(dev):
    """Nothing may be asked of the default stream meanwhile."""
    stream, gate = users_stream(dev, True), dev.signal()
    handle = dev.export(dev.alloc(8), once=True)
    imports = [dev.import_(handle)]
    gate.wait_on(None, 1)
    capture(dev, stream, lambda: (imports.clear(), time.sleep(MOMENT)))
    assert_held(dev, handle, MOMENT / 3)
    gate.set(1)
    dev.wait_released(handle, WAIT)


def capture_while_a_stream_is_followed(dev, the_same_stream):
    busy, other, gate = users_stream(dev, False), users_stream(dev, False), dev.signal()
    gate.wait_on(busy, 1)
    ends = lease_on(dev, busy)
    time.sleep(MOMENT / 2)
    capture(dev, busy if the_same_stream else other, lambda: time.sleep(MOMENT))
    early = ends(0)
    gate.set(1)
    return early, ends(WAIT)


def test_following_a_stream_ruins_no_capture_and_ends_no_lease_early(process):
    for the_same_stream in (True, False):
        outcome = process.run(capture_while_a_stream_is_followed, process.dev, the_same_stream)
        assert outcome == (False, True)
    assert not process.output()


class Pauses:
    """Stops the background just before and just after it asks whether `stream` is capturing."""

    def __init__(self, stream):
        self.over, self._paused, self._go = False, queue.Queue(), threading.Semaphore(0)

        @ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_int)
        def pause(asked, answered):
            if asked == stream and not self.over:
                self._paused.put(answered)
                self._go.acquire(timeout=WAIT)

        HOOKS.append(pause)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_around_capture_query")
        hook.value = ctypes.cast(pause, ctypes.c_void_p).value

    def await_an_answer(self):
        while not self._paused.get(timeout=WAIT):
            self._go.release()

    def go_on(self, for_good):
        self.over = for_good
        self._go.release()


def capture_as_the_background_looks(dev, over_by_its_next_look):
    stream, gate = users_stream(dev, False), dev.signal()
    gate.wait_on(stream, 1)
    pauses = Pauses(stream)
    ends = lease_on(dev, stream)
    pauses.await_an_answer()
    capture(dev, stream, lambda: (pauses.go_on(not over_by_its_next_look), time.sleep(MOMENT)))
    pauses.go_on(True)
    early = ends(MOMENT)
    gate.set(1)
    return early, ends(WAIT)


def test_a_capture_that_begins_just_after_the_background_has_looked_is_spared(start):
    process = start(standins.standin_cuda)
    for short in (False, True):
        assert process.run(capture_as_the_background_looks, process.dev, short) == (False, True)
    assert not process.output()


@runs_in("standin")
def test_nothing_is_put_on_the_default_stream_behind_a_waiting_stream(dev):
    """Work on the default stream would come between the two, and so they would deadlock."""
    waiter, writer, signal = users_stream(dev, True), users_stream(dev, True), dev.signal()
    source, target = filled(dev, b"data", "pinned"), dev.alloc(4, "pinned")
    signal.wait_on(waiter, 1)
    ends = lease_on(dev, None)
    time.sleep(MOMENT)
    dev.copy(target, source, writer)  # or the host might store the value for an idle stream
    signal.set_on(writer, 1)
    try:
        signal.wait(1, WAIT)
    finally:
        signal.set(1)
    assert ends(WAIT)


@runs_in("standin")
def test_a_wait_does_not_slip_in_ahead_of_the_backgrounds_marker(dev):
    """The wait must not be enqueued before the background's call is over."""
    driver, entered, over = dev._context.driver, threading.Event(), threading.Event()
    real = driver.create_event

    def late(shared):  # its first event, which it makes when it has decided to record one
        if threading.current_thread().name == "xipc-retirer":
            entered.set()
            time.sleep(MOMENT)
            over.set()
        return real(shared)

    driver.create_event = late
    waiter, signal, gate = users_stream(dev, True), dev.signal(), dev.signal()
    gate.wait_on(None, 1)
    dev.alloc(8).close()
    assert entered.wait(WAIT)
    signal.wait_on(waiter, 1)
    overtook = not over.is_set()
    signal.set(1)
    gate.set(1)
    assert not overtook


@runs_in("standin")
def test_a_stream_that_waits_on_its_own_holds_up_no_lease_and_no_clean_up(dev):
    waiter, gate, spare = users_stream(dev, False), dev.signal(), dev.stream()
    gate.wait_on(waiter, 1)
    spare.close()
    time.sleep(MOMENT)
    dev._context.reaper.soon((gone_on := threading.Event()).set)
    outcome = gone_on.wait(WAIT), lease_on(dev, None)(WAIT)
    gate.set(1)
    assert outcome == (True, True)


@runs_in("process")
def test_a_copy_can_be_waited_for_while_its_stream_has_begun_to_capture(dev):
    filler, user = users_stream(dev, False), dev.stream()
    source, target = filled(dev, b"data"), dev.alloc(4, "pinned").view(4, "uint8")
    gate = dev.signal()
    gate.wait_on(filler, 1)
    dev.copy(target, source, filler)
    # From 7.15 the host has to wait, so there the gate must not depend on this thread.
    if dev._context.driver.versions().get("HIP") == "7.15":
        threading.Timer(MOMENT, gate.set, [1]).start()
    capture(dev, filler, lambda: dev.record_stream(target, user))
    gate.set(1)
    user.synchronize(WAIT)
    assert bytes(target.__array__()) == b"data"


def capture_until_a_reply_is_set_aside(dev):
    q, stream = dev.queue("q"), users_stream(dev, blocking=False)
    requests = ask(dev, q, 1), ask(dev, q, 2)
    capture(dev, stream, lambda: eventually(lambda: requests[0]._aside, "it is set aside"))
    return [result(dev, request) for request in requests]


def test_setting_a_reply_aside_spares_a_capture(start):
    client, worker = start(), start()
    q = worker.dev.queue("q", create=True, nbytes=4 * KIB, reply_nbytes=KIB)
    client.begin(capture_until_a_reply_is_set_aside, client.dev)
    assert [worker.run(answer, worker.dev, q) for _ in range(2)] == [1, 2]
    assert client.result() == [101, 102]
