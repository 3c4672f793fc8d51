"""Corners of the core's lifetimes, which do not depend on the backend."""

import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import xipc
from xipc.contract.probes import MOMENT, Inbox, eventually, filled, held_stream
from xipc.contract.waits import assert_held
from xipc.runtime.block import addresses
from xipc.runtime.reaper import the_reaper
from xipc.sync import timeline


def test_a_dropped_event_keeps_its_order_however_long_the_work(dev, monkeypatch):
    monkeypatch.setattr(timeline, "GRACE", 0.01)
    (slow, gate), waiting = held_stream(dev), dev.stream()
    with dev.event() as event:
        event.record(slow)
        event.wait_on(waiting)
    time.sleep(MOMENT)
    assert not waiting.done
    gate.set(1)
    waiting.synchronize(30)


def test_an_importer_that_raises_fails_a_signal_that_its_own_stream_waits_for(
    dev, peer, monkeypatch
):
    monkeypatch.setattr(timeline, "GRACE", 0.01)
    theirs, stream = peer.dev.signal(), dev.stream()
    with pytest.raises(ZeroDivisionError), dev.import_(peer.dev.export(theirs)) as signal:
        signal.wait_on(stream, 2)
        signal.set_on(stream, 3)
        signal.set(1 // 0)  # the exporter would have answered with 2
    with pytest.raises(xipc.PeerLostError, match="failed at 0"):
        theirs.wait(1, 10)
    stream.synchronize(30)


def test_a_record_that_failed_does_not_block_later_ones(dev, monkeypatch):
    event = dev.event()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(timeline.Timeline, "write_on", lambda *args: 1 / 0)
        event.record()
    event.record(dev.stream())
    event.wait(30)
    assert event.done


@pytest.mark.parametrize("end", ["revoke", "replace", "once"])
def test_waiting_by_name_covers_exports_that_have_lost_the_name(dev, peer, end):
    dev.export(dev.alloc(8), name="w", once=end == "once")
    imported = peer.dev.import_("w")
    if end == "revoke":
        dev.revoke("w")
    elif end == "replace":
        dev.import_(dev.export(dev.alloc(8), name="w")).close()
    assert_held(dev, "w")
    imported.close()
    dev.wait_released("w", 30)


def test_record_stream_holds_each_import_that_the_array_may_be(dev, peer):
    array = peer.dev.empty(8, "uint8")
    handles = [peer.dev.export(array) for _ in "12"]
    arrays = [dev.import_(handle, framework="numpy") for handle in handles]
    stream, gate = held_stream(dev)
    dev.record_stream(arrays, stream)
    del arrays
    for handle in handles:
        assert_held(peer.dev, handle)
    gate.set(1)
    peer.dev.wait_released(handles[0], 30)


def test_record_stream_refuses_memory_that_is_not_xipcs(dev):
    with pytest.raises(ValueError, match="neither allocated nor imported"):
        dev.record_stream(np.zeros(1), None)


def test_an_object_that_is_its_own_on_lost_handler_is_collected(dev, peer):
    class Holder:
        def lost(self, error):
            pass

    handle, holder = peer.dev.export(peer.dev.alloc(8), once=True), Holder()
    holder.buffer = dev.import_(handle, on_lost=holder.lost)
    del holder
    gc.collect()
    assert peer.dev.wait_released(handle, 30) is None


def test_closed_streams_are_not_kept_by_what_they_used(dev):
    signal, before = dev.signal(), threading.active_count()
    for value in range(100):
        with dev.stream() as stream:
            signal.set_on(stream, value)
            stream.synchronize(30)
    eventually(lambda: threading.active_count() < before + 12, "their threads have ended")


def test_an_interrupted_import_leaves_the_connection_usable(dev, peer, monkeypatch):
    from xipc.sharing.protocol.transport import Transport

    first, second = (peer.dev.export(peer.run(filled, peer.dev, data)) for data in (b"1", b"2"))
    receive = Transport.receive

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(Transport, "receive", receive)
        raise KeyboardInterrupt

    monkeypatch.setattr(Transport, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dev.import_(first)
    assert dev.import_(second).read() == b"2"
    peer.dev.revoke(first)
    peer.dev.wait_released(first, 30)


FORKED_WRITER = """
import multiprocessing, time, xipc

def child(handle):
    dev = xipc.open("host")
    stream, gate = dev.stream(), dev.signal()
    with dev.import_(handle) as signal:
        gate.wait_on(stream, 1)
        signal.set_on(stream, 1)
    time.sleep(0.2)
    gate.set(1)

dev = xipc.open("host")
signal = dev.signal()
handle = dev.export(signal, once=True)
process = multiprocessing.get_context("fork").Process(target=child, args=[handle])
process.start()
dev.wait_released(handle, 60)
signal.set(2)
print(signal.value)
"""


def test_a_worker_that_closes_with_a_write_pending_fails_nothing(python):
    assert python("-c", FORKED_WRITER).stdout == "2\n"


STUCK_WRITER = """
import xipc
from xipc.sync import timeline

class Counted(timeline.Deadline):
    def __init__(self, timeout):
        super().__init__(timeout)
        print(round(timeout, 1))

dev = xipc.open("host")
stream, gate, signal = dev.stream(), dev.signal(), dev.signal()
imported = dev.import_(dev.export(signal))
gate.wait_on(stream, 1)
signal.set_on(stream, 1)
timeline.Deadline = Counted
"""


def test_exit_gives_a_stuck_write_one_second_in_all(python):
    assert sum(map(float, python("-c", STUCK_WRITER).stdout.split())) == 1


def test_a_finaliser_in_a_cycle_cannot_use_memory_that_is_being_freed(dev, peer):
    errors = []

    class Holder:
        def __del__(self):
            for use in (self.buffer.read, lambda: self.signal.value):
                try:
                    use()
                except xipc.ClosedError as error:
                    errors.append(str(error))
            self.buffer.close()
            self.signal.close()

    holder = Holder()
    holder.cycle, holder.buffer = holder, dev.alloc(8)
    holder.signal = dev.import_(peer.dev.export(peer.dev.signal()))
    del holder
    gc.collect()
    assert ["reference cycle" in error for error in errors] == [True, True]


def test_a_loop_over_messages_that_is_collected_in_a_cycle_ends_quietly(dev, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (inbox := Inbox()))
    tx = dev.sender("frames", 8, slots=1)
    cycle = [iter(dev.receiver("frames"))]
    cycle.append(cycle)
    tx.send(None)
    next(cycle[0])
    del cycle
    gc.collect()
    assert (tx.send(None, timeout=30), inbox.errors) == (2, [])


def test_an_on_lost_that_blocks_or_exits_holds_up_no_other(dev, peer):
    handle, inbox, end = peer.dev.export(peer.dev.alloc(8)), Inbox(), threading.Event()
    callbacks = [lambda error: end.wait(60), sys.exit, inbox]
    imports = [dev.import_(handle, on_lost=callback) for callback in callbacks]
    peer.kill()
    try:
        eventually(lambda: inbox.errors, "the last callback has run")
    finally:
        end.set()
    assert len(imports[-1].read()) == 8


def test_imports_that_time_out_on_a_stopped_exporter_leave_one_thread(dev, peer):
    handle, before = peer.dev.export(1), set(threading.enumerate())
    peer.stop()
    for _ in range(4):
        with pytest.raises(xipc.WaitTimeoutError):
            dev.import_(handle, timeout=0)
    started = [thread.name for thread in set(threading.enumerate()) - before]
    assert started.count("xipc-discard") == 1
    peer.resume()
    assert dev.import_(handle) == 1


ENDINGS = {
    "finaliser": """
class Worker:
    def __del__(self):
        self.signal.set(1)
        self.signal.close()

worker = Worker()
worker.signal = xipc.open("host").import_("turn")
""",
    "sys.exit": """
with xipc.open("host") as dev:
    signal = dev.import_("turn")
    signal.set_on(dev.stream(), 1)
    sys.exit()
""",
    "break": """
def turns():
    with xipc.open("host").import_("turn") as signal:
        yield signal

for signal in turns():
    signal.set(1)
    break
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_ordinary_end_of_an_importer_fails_nothing(dev, python, ending):
    handle = dev.export(signal := dev.signal(), "turn", once=True)
    result = python("-c", f"import sys, xipc{ENDINGS[ending]}")
    dev.wait_released(handle, 30)
    assert (result.returncode, result.stderr, signal.value) == (0, "", 1)
    signal.set(2)


def test_writes_that_came_before_an_exception_still_count(dev):
    signal, (slow, gate) = dev.signal(), held_stream(dev)
    with pytest.raises(ZeroDivisionError), dev.import_(dev.export(signal)) as imported:
        imported.set_on(slow, 1)
        raise ZeroDivisionError
    gate.set(1)
    with pytest.raises(xipc.PeerLostError, match="failed at 1"):
        signal.wait(2, 30)


def test_a_clean_up_that_failed_does_not_hold_up_empty_cache(dev, caplog):
    class Failing:
        def evict(self, block_id):
            raise MemoryError

    buffer, importer = dev.alloc(8), Failing()
    (block,) = addresses().find(buffer.ptr)[1]
    block.sharers.append(weakref.ref(importer))
    del block
    buffer.close()
    eventually(lambda: "clean-up failed" in caplog.text, "the failure is logged")
    dev.empty_cache(timeout=10)


def test_clean_up_that_is_due_in_a_moment_is_not_slept_through():
    for step in range(20_000):
        done = threading.Event()
        the_reaper().soon(done.set, delay=step % 200 * 1e-7)
        assert done.wait(10)
