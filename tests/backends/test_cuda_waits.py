"""Stream waits are kept apart from the driver calls that they would stall."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import standins
import xipc
from in_peer import runs_in
from xipc._native import ext
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, held_stream


def delay_next(dev, method):
    """Events for when the driver's next such call is about to begin, and has returned."""
    driver = dev._context.driver
    real, entered, returned = getattr(driver, method), threading.Event(), threading.Event()

    def late(*args):
        delattr(driver, method)
        entered.set()
        time.sleep(MOMENT)
        try:
            return real(*args)
        finally:
            returned.set()

    setattr(driver, method, late)
    return entered, returned


@pytest.mark.parametrize("method", ["unregister_host", "load_batch_copy"])
@runs_in("cuda_peer")
def test_a_new_stream_wait_does_not_catch_a_call_that_it_would_stall(dev, method):
    """The call returns while the stream that began to wait just then is still waiting.

    A stalled call would hold the driver's lock against whoever was to end the wait.
    """
    stream, gate = dev.stream(), dev.signal()
    entered, returned = delay_next(dev, method)
    with ThreadPoolExecutor() as pool:
        if method == "unregister_host":
            dev.alloc(8, "pinned").close()
        else:
            pool.submit(dev.sender, "frames", 8)
        assert entered.wait(DEADLINE / 4)
        gate.wait_on(stream, 1)
        outcome = returned.wait(DEADLINE / 8), stream.done
        gate.set(1)
    assert outcome == (True, False)


def a_free_begins(dev, within):
    entered, _ = delay_next(dev, "unregister_host")
    dev.alloc(8, "pinned").close()
    return entered.wait(within)


@runs_in("cuda_peer")
def test_frees_are_put_off_for_the_highest_of_two_threads_waits(dev):
    dev._context.driver.entry_points = lambda: None  # so that its Python methods are called
    gate, streams = dev.signal(), [dev.stream(), dev.stream()]
    entered, _ = delay_next(dev, "stream_capturing")
    with ThreadPoolExecutor() as pool:
        pool.submit(gate.wait_on, streams[0], 1)
        assert entered.wait(DEADLINE / 4)
        gate.wait_on(streams[1], 2)
    gate.set(1)
    begun = a_free_begins(dev, MOMENT)
    gate.set(2)
    assert not begun


@runs_in("cuda_peer")
def test_a_wait_that_was_never_enqueued_puts_off_no_free(dev):
    gate, stream = dev.signal(), dev.stream()

    def interrupt_the_wait():
        begun.set()
        time.sleep(MOMENT)
        os.kill(os.getpid(), signal.SIGINT)
        assert over.wait(DEADLINE / 4)

    begun, over = threading.Event(), threading.Event()
    threading.Thread(target=ext.unless_streams_wait, args=[interrupt_the_wait]).start()
    assert begun.wait(DEADLINE / 4)
    with pytest.raises(KeyboardInterrupt):
        gate.wait_on(stream, 1)
    over.set()
    assert a_free_begins(dev, DEADLINE / 8)


@runs_in("cuda_peer")
def test_a_call_that_was_interrupted_holds_up_no_wait(dev):
    """Ctrl-C lands inside this thread's call, and another then waits."""
    gate, stream = dev.signal(), dev.stream()

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ext.unless_streams_wait(interrupt)
    (waiter := threading.Thread(target=gate.wait_on, args=[stream, 1])).start()
    waiter.join(DEADLINE / 8)
    enqueued = not stream.done
    gate.set(1)
    assert enqueued


WAIT_AT_EXIT = """
import threading, xipc
from xipc._native import ext

class Last:
    def __init__(self, dev):
        self.gate, self.stream = dev.signal(), dev.stream()

    def __del__(self):
        self.gate.wait_on(self.stream, 1)
        self.gate.set(1)
        print("enqueued")

last = Last(xipc.open("cuda"))
never = threading.Event()
threading.Thread(target=ext.unless_streams_wait, args=[never.wait], daemon=True).start()
while not ext.driver_may_stall():
    pass
"""


def test_a_wait_at_exit_does_not_wait_for_a_thread_that_will_never_return(python):
    result = python("-c", WAIT_AT_EXIT, timeout=DEADLINE, **standins.cuda())
    assert (result.returncode, result.stdout, result.stderr) == (0, "enqueued\n", "")


@pytest.mark.parametrize("a_stream_waits", [False, True])
@runs_in("cuda_peer")
def test_running_out_of_memory_trims_the_pools_unless_a_stream_waits(dev, a_stream_waits):
    stream, gate = held_stream(dev)
    if not a_stream_waits:
        gate.set(1)
    trims = []
    dev._context.driver.trim = lambda: trims.append(threading.current_thread())
    with pytest.raises(xipc.DriverError, match="out of memory"):
        dev.alloc(1 << 44, "device")
    gate.set(1)
    stream.synchronize(DEADLINE)
    assert (threading.current_thread() in trims) != a_stream_waits
