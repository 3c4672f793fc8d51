"""xipc's objects pass through multiprocessing as they are."""

import multiprocessing
import pickle
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest

import standins
import xipc
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, Inbox, contents, eventually, filled, held_stream

METHODS = ["spawn", "forkserver"]


def work(backend, buffer, array, signal, event):
    dev = xipc.open(backend)
    with signal, event:
        event.wait(DEADLINE)
        buffer.write(contents(dev, array))
        signal.set(signal.value + 1)
    return buffer[2:], filled(dev, b"made there")


def serve_queue(inbox, outbox):
    outbox.put(work(*inbox.get(timeout=DEADLINE)))  # and exit at once


def through_a_queue(context, arguments):
    inbox, outbox = context.Queue(), context.Queue()
    process = context.Process(target=serve_queue, args=(inbox, outbox))
    process.start()
    inbox.put(arguments)
    arguments[3].wait(1, DEADLINE)
    time.sleep(MOMENT)  # by now the worker is exiting
    try:
        return outbox.get(timeout=DEADLINE)
    finally:
        process.join(DEADLINE)


def through_a_pool(context, arguments):
    with context.Pool(1, maxtasksperchild=1) as pool:
        return pool.apply_async(work, arguments).get(DEADLINE)


def through_an_executor(context, arguments):
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result(DEADLINE)


def round_trip(dev, method, road):
    buffer, signal, event = filled(dev, b"...."), dev.signal(), dev.event()
    array = filled(dev, b"__sent").view((2, 2), "uint8", 2)
    event.record(dev.stream())
    arguments = dev.backend, buffer, array, signal, event
    back, theirs = road(multiprocessing.get_context(method), arguments)
    signal.set(signal.value + 1)  # it has not failed
    return buffer.read(), back.ptr - buffer.ptr, theirs.read(), signal.value


@pytest.mark.parametrize("road", [through_a_queue, through_a_pool, through_an_executor])
@pytest.mark.parametrize(
    ("backend", "method"), [("host", "spawn"), ("host", "forkserver"), ("cuda", "spawn")]
)
def test_objects_go_there_and_back(spawn, folder, backend, method, road):
    parent = spawn(backend, **standins.cuda())
    assert parent.run(round_trip, parent.dev, method, road) == (b"sent", 2, b"made there", 2)
    assert (parent.exit(), parent.output()) == (0, "")


ARGUMENT = """
import multiprocessing, sys, time, xipc

def child(buffer):
    print(buffer.read())

if __name__ == "__main__":
    buffer = xipc.open("host").alloc(4)
    buffer.write(b"left")
    multiprocessing.get_context(sys.argv[1]).Process(target=child, args=[buffer]).start()
"""


@pytest.mark.parametrize("method", METHODS)
def test_a_parent_that_ends_at_once_waits_for_its_child_to_unpickle(python, tmp_path, method):
    (tmp_path / "parent.py").write_text(ARGUMENT)
    result = python("parent.py", method)
    assert (result.stdout, result.stderr) == ("b'left'\n", "")


def test_order_and_read_only_travel_with_the_pickle(dev, peer):
    buffer, source = filled(dev, b"not yet"), filled(dev, b"written")
    guarded = dev.import_(dev.export(buffer, readonly=True))
    stream, gate = held_stream(dev)
    dev.copy(buffer, source, stream)
    dev.record_stream(guarded, stream)
    peer.begin(pickle.loads, bytes(ForkingPickler.dumps(guarded)))
    time.sleep(MOMENT)
    gate.set(1)
    arrived = peer.result()
    assert (arrived.read(), arrived.readonly) == (b"written", True)


def test_a_pickle_that_is_never_loaded_pins_memory_only_for_a_while(dev, monkeypatch):
    monkeypatch.setenv("XIPC_PICKLE_TTL", "0.05")
    buffer = filled(dev, b"kept")
    block = weakref.ref(buffer._storage.block)
    pickles = [ForkingPickler.dumps(buffer) for _ in "12"]
    time.sleep(4 * MOMENT)
    assert pickle.loads(pickles[0]).read() == b"kept"  # its sender still has it
    buffer.close()
    eventually(lambda: block() is None, "the memory has come back")
    for used_or_expired in pickles:
        with pytest.raises(xipc.StaleHandleError, match="XIPC_PICKLE_TTL"):
            pickle.loads(used_or_expired).read()


@pytest.mark.parametrize("use", ["x.read()", "x[1:]", "dev.copy(x, x)", "pickle.dumps(x)"])
def test_what_cannot_travel_arrives_all_the_same_and_says_why(dev, peer, monkeypatch, use):
    def refused(thing, error, cause):
        arrived, beside = pickle.loads(ForkingPickler.dumps([thing, "beside it"]))
        assert (beside, cause in repr(arrived)) == ("beside it", True)
        with pytest.raises(error, match=cause):
            eval(use, {"x": arrived, "dev": dev, "pickle": pickle})

    (closed := dev.alloc(8)).close()
    refused(closed, xipc.ClosedError, "keep it open")
    inbox = Inbox()
    orphan = dev.import_(peer.dev.export(peer.run(filled, peer.dev, b"left")), on_lost=inbox)
    peer.kill()
    eventually(lambda: inbox.errors, "on_lost has run")
    refused(orphan, xipc.NotExportableError, "owner has gone")
    assert dev.import_(dev.export(orphan, copy=None)).read() == b"left"
    monkeypatch.setenv("XIPC_PICKLE_TTL", "soon")
    refused(dev.alloc(8), ValueError, "XIPC_PICKLE_TTL must be 0 or more seconds, not 'soon'")


UNCLAIMED = """
import multiprocessing, xipc

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    manager, (ours, theirs) = context.Manager(), context.Pipe()
    ours.send(buffer := xipc.open("host").alloc(4))
"""


def test_a_pickle_that_nobody_loads_does_not_keep_a_process_from_exiting(python, tmp_path, folder):
    (tmp_path / "sender.py").write_text(UNCLAIMED)
    result = python("sender.py", timeout=DEADLINE)
    assert (result.returncode, result.stderr, list(folder.iterdir())) == (0, "", [])


def bump(signal):
    signal.set(signal.value + 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_pools_tasks_may_simply_drop_their_signals(dev, method):
    signal = dev.signal()
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.map_async(bump, [signal] * 8, chunksize=4).get(DEADLINE)
        pool.close()
        pool.join()
    time.sleep(MOMENT)
    bump(signal)
    assert signal.value == 9


def wait_for_more(signal, outbox):
    outbox.put("waiting")
    try:
        signal.wait(1, DEADLINE / 4)
    except xipc.XipcError as error:
        outbox.put(type(error))


def test_a_passed_signal_fails_when_the_device_that_made_it_closes(dev):
    context = multiprocessing.get_context("spawn")
    outbox = context.Queue()
    process = context.Process(target=wait_for_more, args=(signal := dev.signal(), outbox))
    process.start()
    assert outbox.get(timeout=DEADLINE) == "waiting"
    signal.close()
    dev.close()
    assert outbox.get(timeout=DEADLINE) is xipc.PeerLostError
    process.join(DEADLINE)
