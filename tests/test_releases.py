"""Each release, built from git history, works with the present code.

Both sides are other processes, and use only the public API. An old peer may get a slower path, so
nothing here is timed.
"""

import json
import os
import pickle
import random
import re
import subprocess
import sys
import time
from collections import OrderedDict
from pathlib import Path

import pytest

import puppet
import releases
import standins
import xipc
from puppet import DEADLINE, Puppet, array_of, contents, filled, held_stream, receive, send_each

MOMENT = 0.1
"""How long something that must not happen is given to happen."""
WAIT = DEADLINE / 2
SLOT = 4096

on_both_backends = pytest.mark.parametrize("backend", ["host", "cuda"])
under_both_policies = pytest.mark.parametrize("policy", ["block", "latest"])
MIXES = ["new-new-old", "new-old-new", "old-new-new", "old-old-new", "old-new-old", "new-old-old"]
"""The owner, the forwarder and the third process."""


@pytest.fixture(scope="module", params=releases.COMMITS, ids=lambda commit: commit[:7])
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def release(commit):
    return releases.build(commit)


@pytest.fixture(scope="module")
def pythons(release):
    return {"old": release.python, "new": [sys.executable, "-P"]}


@pytest.fixture(scope="module")
def idle(release):
    """Processes that earlier tests have finished with."""
    pool = {"old": [], "new": []}
    yield pool
    for process in pool["old"] + pool["new"]:
        process.close()


@pytest.fixture
def backend():
    return "host"


@pytest.fixture
def start(pythons, idle, backend, folder):
    """Gives an "old" or a "new" process, with a Device of its own open as `dev`."""
    taken = []

    def take(age):
        process = idle[age].pop() if idle[age] else Puppet(pythons[age], standins.standin_cuda())
        taken.append((age, process))
        process.open(backend, folder)
        return process

    yield take
    try:
        for age, process in taken:
            if process.process.poll() is None and not process.busy:
                process.reset()
                idle[age].append(process)
    finally:
        for age, process in taken:
            if process not in idle[age]:
                process.close()


@pytest.fixture(params=["old-to-new", "new-to-old"])
def pair(request, start):
    """The exporter or sender, and the importer or receiver."""
    return [start(age) for age in request.param.split("-to-")]


def pattern(nbytes, seed=0):
    return random.Random(seed).randbytes(nbytes)


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def is_held(owner, handle):
    try:
        owner.dev.wait_released(handle, MOMENT)
    except xipc.WaitTimeoutError:
        return True
    return False


def is_released(owner, handle):
    return eventually(lambda: not is_held(owner, handle))


def share(owner, user, thing, **options):
    return user.dev.import_(owner.dev.export(thing, **options))


def warm_up(owner, user):
    """Imports that are still held, so that `user`'s next is a repeated one. Returns the buffer."""
    buffer = owner.run(filled, owner.dev, b"not yet")
    held = [share(owner, user, buffer) for _ in range(4)]
    assert [view.read() for view in held] == [b"not yet"] * 4
    return buffer


def write_later(process, target, data):
    """Enqueues a write behind a gate. Returns the stream and the gate."""
    source = process.run(filled, process.dev, data)
    stream, gate = process.run(held_stream, process.dev)
    process.dev.copy(target, source, stream)
    return stream, gate


# The two sides


@pytest.mark.parametrize("backend", ["cuda"])
def test_the_old_side_is_the_release_and_the_new_side_the_present_source(commit, release, start):
    old, new = start("old"), start("new")
    files = old.run(puppet.loaded_files)
    assert {"xipc", "xipc_cuda"} <= files.keys()
    assert any(file.endswith(".so") for file in files.values())
    for file in map(Path, files.values()):
        assert file.is_relative_to(release.venv)
        if file.suffix == ".py":
            inside = str(file).rpartition("site-packages/")[2]
            assert file.read_bytes() == releases.git("show", f"{commit}:src/{inside}")
    assert {status.name for status in old.module("xipc").backends()} == {"cuda", "host"}

    files = new.run(puppet.loaded_files)
    assert {"xipc", "xipc_cuda"} <= files.keys()
    for file in map(Path, filter(None, files.values())):
        compiled_here = file.suffix == ".so" and file.is_relative_to(sys.prefix)
        assert compiled_here or file.resolve().is_relative_to(releases.ROOT / "src")


def test_the_present_source_cannot_shadow_a_release(release):
    source = releases.ROOT / "src"
    where = subprocess.check_output(
        [*release.python, "-c", "import xipc; print(xipc.__file__)"],
        env={**os.environ, "PYTHONPATH": str(source)},
        cwd=source,
        text=True,
        timeout=DEADLINE,
    )
    assert Path(where).is_relative_to(release.venv)


def test_a_release_that_history_lacks_is_a_failure_with_a_remedy():
    with pytest.raises(releases.ReleaseError, match="git fetch --unshallow"):
        releases.build("0123456789" * 4)


# Exports


@on_both_backends
def test_handle_text_opens_the_same_memory_of_every_kind(pair, backend):
    owner, user = pair
    for kind in ["virtual", "device", "pinned", *(["pool"] if backend == "cuda" else [])]:
        buffer = owner.run(filled, owner.dev, pattern(1000), kind)
        text = owner.dev.export(buffer[100:900])
        assert user.module("xipc").Handle.parse(f" {text}\n") == text
        view = user.dev.import_(text)
        assert (view.kind, view.read()) == (kind, pattern(1000)[100:900])
        view.write(b"answer")
        assert buffer.read(100, 6) == b"answer"


@on_both_backends
def test_a_grown_buffer_imports_whole_beside_its_earlier_import(pair):
    owner, user = pair
    buffer = owner.dev.alloc(5, "virtual", max_nbytes=8 << 20)
    buffer.write(b"first")
    before = share(owner, user, buffer)
    buffer.grow(5 << 20)
    buffer.write(b"last", (5 << 20) - 4)
    after = share(owner, user, buffer)
    assert before.read() == after.read(0, 5) == b"first"
    assert after.read((5 << 20) - 4) == b"last"


@on_both_backends
def test_a_readonly_export_arrives_readonly(pair):
    owner, user = pair
    things = [owner.run(filled, owner.dev, b"look"), owner.dev.signal(3), owner.dev.event()]
    buffer, signal, event = share(owner, user, things, readonly=True)
    assert (buffer.readonly, signal.readonly, event.readonly) == (True, True, True)
    assert (buffer.read(), signal.value) == (b"look", 3)


@on_both_backends
def test_a_name_is_waited_for_held_and_replaced(pair):
    owner, user = pair
    user.begin(user.dev.import_, "modèle", timeout=WAIT)
    assert not user.answers_within(MOMENT)
    owner.dev.export(owner.run(filled, owner.dev, b"first"), name="modèle")
    first = user.result()
    with pytest.raises(xipc.NameInUseError):
        user.dev.export(user.dev.alloc(8), name="modèle")
    owner.dev.export(owner.run(filled, owner.dev, b"second"), name="modèle")
    assert (first.read(), user.dev.import_("modèle").read()) == (b"first", b"second")


@on_both_backends
def test_a_tree_keeps_its_structure_values_and_layouts(pair):
    owner, user = pair
    plain = {1: [None, True, -3, 1 << 80, 0.5, 2 - 1j], "text": ("é", b"\0\xff", [], {})}
    buffer = owner.run(filled, owner.dev, pattern(256))
    arrays = OrderedDict(
        whole=buffer.view((4, 8), "bfloat16", offset=64),
        strided=buffer.view((3, 2), "float32", offset=8, strides=(4, 32)),
        scalar=buffer.view((), "int64"),
        empty=owner.dev.empty((0, 3), "int8"),
    )
    tree = share(owner, user, {"plain": plain, "arrays": arrays, "buffer": buffer})
    assert repr(tree["plain"]) == repr(plain)
    assert user.run(puppet.class_name, tree["arrays"]) == "OrderedDict"
    assert user.run(list, tree["arrays"]) == list(arrays)
    for name, array in arrays.items():
        theirs = tree["arrays"][name]
        assert (theirs.shape, theirs.dtype) == (array.shape, array.dtype)
    strided = tree["arrays"]["strided"]
    assert (strided.strides, strided.ptr - tree["buffer"].ptr) == ((4, 32), 8)
    assert user.run(contents, user.dev, tree["arrays"]["whole"]) == pattern(256)[64:128]


def test_a_registered_class_reaches_an_old_peer_as_its_plain_base(start):
    owner, user = start("new"), start("old")
    handle = owner.run(puppet.export_a_named_tuple, owner.dev)
    assert user.dev.import_(handle) == {"pair": (1, 2)}


def test_a_tree_may_take_many_packets_and_batches_of_fds(pair):
    owner, user = pair
    buffers = [owner.run(filled, owner.dev, pattern(8, seed)) for seed in range(260)]
    theirs, text = share(owner, user, (buffers, pattern(100_000)))
    assert text == pattern(100_000)
    assert [buffer.read() for buffer in theirs] == [pattern(8, seed) for seed in range(260)]


@on_both_backends
def test_repeated_imports_each_get_their_own_bytes_and_lease(pair):
    owner, user = pair
    buffer = owner.run(filled, owner.dev, pattern(256))
    first = owner.dev.export(buffer)
    held = user.dev.import_(first)
    for turn in range(40):
        fresh = owner.run(filled, owner.dev, pattern(8, turn)) if turn % 4 == 3 else None
        handle = owner.dev.export(fresh or buffer[turn : turn + 8], once=turn % 2 == 0)
        view = user.dev.import_(handle)
        assert view.read() == (pattern(8, turn) if fresh else pattern(256)[turn : turn + 8])
        if turn >= 38:
            assert is_held(owner, handle)
        view.close()
        assert is_released(owner, handle)
    again = [user.dev.import_(first) for _ in range(3)]
    for view in [held, *again[1:]]:
        view.close()
    assert is_held(owner, first)
    again[0].close()
    assert is_released(owner, first)


@on_both_backends
def test_a_once_export_is_held_until_its_one_import_has_come_and_gone(pair):
    owner, user = pair
    handle = owner.dev.export(warm_up(owner, user), once=True)
    assert is_held(owner, handle)
    view = user.dev.import_(handle)
    with pytest.raises(xipc.StaleHandleError):
        user.dev.import_(handle)
    view.close()
    assert is_released(owner, handle)


@on_both_backends
def test_revoking_refuses_new_imports_and_keeps_those_made(pair):
    owner, user = pair
    buffer = owner.run(filled, owner.dev, b"kept")
    handle = owner.dev.export(buffer)
    views = [user.dev.import_(handle) for _ in range(3)]
    owner.dev.revoke(handle)
    buffer.close()
    with pytest.raises(xipc.StaleHandleError):
        user.dev.import_(handle)
    assert is_held(owner, handle)
    for view in views:
        assert view.read() == b"kept"
        view.close()
    assert is_released(owner, handle)


@on_both_backends
def test_a_lease_lasts_until_the_importers_stream_has_finished(pair):
    owner, user = pair
    buffer = owner.run(filled, owner.dev, b"not yet")
    handle = owner.dev.export(buffer)
    view = user.dev.import_(handle)
    _stream, gate = write_later(user, view, b"written")
    view.close()
    assert is_held(owner, handle)
    gate.set(1)
    assert is_released(owner, handle)
    assert buffer.read() == b"written"


@on_both_backends
@pytest.mark.parametrize("repeated", [False, True], ids=["first", "repeated"])
def test_an_import_waits_for_the_exporters_busy_stream(pair, repeated):
    owner, user = pair
    buffer = warm_up(owner, user) if repeated else owner.run(filled, owner.dev, b"not yet")
    stream, gate = write_later(owner, buffer, b"written")
    theirs = user.dev.stream()
    view = user.dev.import_(owner.dev.export(buffer, stream=stream), stream=theirs)
    user.begin(view.read, stream=theirs)
    assert not user.answers_within(MOMENT)
    gate.set(1)
    assert user.result() == b"written"


# Forwarding


@on_both_backends
@pytest.mark.parametrize("mix", MIXES)
def test_a_forwarded_import_takes_its_own_lease_from_the_owner(start, mix):
    owner, middle, third = map(start, mix.split("-"))
    buffer, signal = warm_up(owner, middle), owner.dev.signal()
    for things in ([buffer], [buffer, signal]):
        handle = owner.dev.export(things)
        passing = middle.dev.import_(handle)
        owner.dev.revoke(handle)
        onward = middle.dev.export(passing)
        arrived = third.dev.import_(onward)
        middle.dev.revoke(onward)
        for thing in passing:
            thing.close()
        assert is_held(owner, handle)
        arrived[0].write(data := pattern(7, len(arrived)))
        assert buffer.read() == data
        for theirs in arrived[1:]:
            theirs.set(5)
            assert signal.value == 5
        for thing in arrived:
            thing.close()
        assert is_released(owner, handle)


@on_both_backends
@pytest.mark.parametrize("mix", MIXES)
def test_order_carries_through_a_forwarder(start, mix):
    owner, middle, third = map(start, mix.split("-"))
    buffer = warm_up(owner, middle)
    stream, gate = write_later(owner, buffer, b"written")
    handle = owner.dev.export(buffer, stream=stream)
    onward = middle.dev.export(middle.dev.import_(handle, stream=middle.dev.stream()))
    third.begin(third.dev.import_(onward, stream=third.dev.stream()).read)
    assert not third.answers_within(MOMENT)
    gate.set(1)
    assert third.result() == b"written"


@pytest.mark.parametrize("mix", MIXES[:4])
def test_a_forwarded_import_outlives_the_forwarder(start, mix):
    owner, middle, third = map(start, mix.split("-"))
    buffer = warm_up(owner, middle)
    handle = owner.dev.export(buffer)
    onward = middle.dev.export(middle.dev.import_(handle))
    view, losses = third.run(puppet.import_watched, third.dev, onward)
    middle.kill()
    assert is_held(owner, handle)
    buffer.write(b"written")
    assert (view.read(), losses()) == (b"written", [])
    view.close()
    assert is_released(owner, handle)


# Signals and events


@on_both_backends
def test_a_signal_wakes_hosts_and_streams_on_either_side(pair):
    owner, user = pair
    ours = owner.dev.signal(1)
    ends = [(owner, ours), (user, share(owner, user, ours))]
    for value, (writer, written), (waiter, awaited) in [(2, *ends), (4, *reversed(ends))]:
        waiter.begin(awaited.wait, value, WAIT)
        assert not waiter.answers_within(MOMENT)
        written.set(value)
        waiter.result()
        awaited.wait_on(stream := waiter.dev.stream(), value + 1)
        assert not stream.done
        written.set_on(writer.dev.stream(), value + 1)
        stream.synchronize(WAIT)
        assert awaited.value == value + 1


@on_both_backends
def test_an_event_orders_streams_whichever_side_records_it(pair):
    owner, user = pair
    ours = [owner.dev.alloc(7), owner.dev.event()]
    ends = [(owner, *ours), (user, *share(owner, user, ours))]
    for data, (writer, target, recorded), (reader, source, awaited) in [
        (b"written", *ends),
        (b"replied", *reversed(ends)),
    ]:
        stream, gate = write_later(writer, target, data)
        recorded.record(stream)
        assert not awaited.done
        awaited.wait_on(theirs := reader.dev.stream())
        reader.begin(source.read, stream=theirs)
        assert not reader.answers_within(MOMENT)
        gate.set(1)
        assert (reader.result(), awaited.done) == (data, True)


def test_a_writer_that_closes_leaves_a_signal_sound_and_an_owner_that_closes_fails_it(pair):
    owner, user = pair
    signal = owner.dev.signal()
    handle = owner.dev.export(signal)
    user.dev.import_(handle).close()
    assert is_released(owner, handle)
    signal.set(2)
    theirs = user.dev.import_(handle)
    owner.dev.close()
    theirs.wait(2, WAIT)
    with pytest.raises(xipc.PeerLostError):
        theirs.wait(3, WAIT)


# Channels


def connect(sender, *receivers, **options):
    tx = sender.dev.sender("ring", SLOT, **options)
    ends = [receiver.dev.receiver("ring", timeout=WAIT) for receiver in receivers]
    tx.wait_for_receivers(len(ends), WAIT)
    return tx, *ends


def payloads(count):
    return [pattern(SLOT - 100 * seed, seed) for seed in range(count)]


def messages(sent, first=1):
    """What `receive` gives for what `send_each` sent."""
    return [(seq, {"size": len(data)}, data) for seq, data in enumerate(sent, first)]


@on_both_backends
def test_a_blocking_channel_delivers_everything_in_order_until_a_clean_close(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver)
    assert list(tx.receivers) == [rx.id]
    receiver.begin(puppet.receive_to_the_end, receiver.dev, rx)
    sender.run(send_each, sender.dev, tx, payloads(30))
    tx.close()
    assert receiver.result() == messages(payloads(30))
    with pytest.raises(xipc.EndOfStreamError):
        rx.recv(timeout=WAIT)


@on_both_backends
def test_a_message_may_be_a_tree_or_filled_in_place(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver)
    square = sender.run(filled, sender.dev, pattern(24)).view((2, 3), "float32")
    tx.send({"a": [square, 7], "b": sender.run(array_of, sender.dev, b"odd")}, (1 << 70, None))
    reservation = tx.reserve((3, 2), "int32", meta="in place")
    stack = sender.module("contextlib").ExitStack()
    sender.dev.copy(stack.enter_context(reservation), sender.run(filled, sender.dev, pattern(24)))
    stack.close()
    tree, placed = rx.recv(timeout=WAIT), rx.recv(timeout=WAIT)
    (array, seven), odd = tree.data["a"], tree.data["b"]
    assert (tree.meta, array.shape, array.dtype, seven) == ((1 << 70, None), (2, 3), "float32", 7)
    assert (placed.meta, placed.data.shape, placed.data.dtype) == ("in place", (3, 2), "int32")
    arrived = [receiver.run(contents, receiver.dev, each) for each in (array, odd, placed.data)]
    assert arrived == [pattern(24), b"odd", pattern(24)]


@on_both_backends
def test_a_slot_is_reused_only_after_the_receivers_stream_has_finished(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, slots=2)
    sender.run(send_each, sender.dev, tx, [b"first", b"other"])
    landed = receiver.dev.alloc(5)
    stream, gate = receiver.run(held_stream, receiver.dev)
    message = rx.recv(stream=stream, timeout=WAIT)
    receiver.dev.copy(landed, message.data, stream)
    message.release()
    sender.begin(send_each, sender.dev, tx, [b"third"])
    time.sleep(MOMENT)
    gate.set(1)
    assert (sender.result(), landed.read(stream=stream)) == ([3], b"first")
    assert receiver.run(receive, receiver.dev, rx, 2) == messages([b"other", b"third"], 2)


@on_both_backends
@under_both_policies
def test_a_message_is_read_only_after_the_senders_stream_has_written_it(pair, policy):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, policy=policy)
    array = sender.run(array_of, sender.dev, b"not yet")
    stream, gate = write_later(sender, array, b"written")
    tx.send(array, {"size": 7}, stream=stream)
    receiver.begin(receive, receiver.dev, rx)
    assert not receiver.answers_within(MOMENT)
    gate.set(1)
    assert receiver.result() == messages([b"written"])


@on_both_backends
def test_a_latest_channel_gives_the_newest_and_spares_what_is_held(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, policy="latest", max_receivers=1)
    sender.run(send_each, sender.dev, tx, [b"held"])
    held = rx.recv(timeout=WAIT)
    sender.run(send_each, sender.dev, tx, payloads(10))
    assert receiver.run(puppet.opened, receiver.dev, held) == messages([b"held"])[0]
    assert receiver.run(receive, receiver.dev, rx) == messages(payloads(10), 2)[-1:]
    assert rx.dropped == 9
    tx.close()
    with pytest.raises(xipc.EndOfStreamError):
        rx.recv(timeout=WAIT)


@on_both_backends
@under_both_policies
def test_recv_async_is_woken_by_a_message_and_by_a_close(pair, policy):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, policy=policy)
    receiver.begin(puppet.receive_async, receiver.dev, rx)
    assert not receiver.answers_within(MOMENT)
    sender.run(send_each, sender.dev, tx, [b"awaited"])
    assert [receiver.result()] == messages([b"awaited"])
    receiver.begin(puppet.receive_async, receiver.dev, rx)
    assert not receiver.answers_within(MOMENT)
    tx.close()
    with pytest.raises(xipc.EndOfStreamError):
        receiver.result()


@on_both_backends
def test_send_async_is_woken_by_a_release(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, slots=2)
    *early, late = payloads(3)
    sender.run(send_each, sender.dev, tx, early)
    sender.begin(puppet.send_async, sender.dev, tx, late)
    assert not sender.answers_within(MOMENT)
    assert receiver.run(receive, receiver.dev, rx, 3) == messages(payloads(3))
    assert sender.result() == 3


@on_both_backends
@pytest.mark.parametrize("how", ["disconnected", "closed"])
def test_a_receiver_that_has_left_holds_up_no_sender(pair, how):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, slots=2)
    sender.run(send_each, sender.dev, tx, payloads(2))
    rx.recv(timeout=WAIT)
    if how == "closed":
        rx.close()
    else:
        tx.disconnect(rx.id)
    assert sender.run(send_each, sender.dev, tx, payloads(3)) == [3, 4, 5]
    assert eventually(lambda: not tx.receivers)
    with pytest.raises(xipc.ClosedError if how == "closed" else xipc.PeerLostError):
        rx.recv(timeout=WAIT)


@on_both_backends
@under_both_policies
@pytest.mark.parametrize("age", ["old", "new"])
def test_one_channel_serves_an_old_and_a_new_receiver(start, age, policy):
    sender, *receivers = map(start, [age, "old", "new"])
    tx, *ends = connect(sender, *receivers, policy=policy)
    for receiver, rx in zip(receivers, ends, strict=True):
        receiver.begin(puppet.receive_to_the_end, receiver.dev, rx)
    sender.run(send_each, sender.dev, tx, payloads(30))
    tx.close()
    sent = messages(payloads(30))
    for got in [receiver.result() for receiver in receivers]:
        due = {seq for seq, *_ in (sent if policy == "block" else [*got, sent[-1]])}
        assert got == [message for message in sent if message[0] in due]


def is_readable(process, rx, within):
    return bool(process.run(len, process.module("select").select([rx], [], [], within)[0]))


@on_both_backends
@pytest.mark.parametrize("ending", ["close", "death", "disconnect"])
def test_an_old_sender_wakes_a_new_receivers_fd_and_poll(start, ending):
    sender, receiver = start("old"), start("new")
    tx, rx = connect(sender, receiver, slots=4)
    for seq in (1, 2):
        assert not is_readable(receiver, rx, MOMENT / 2)
        assert rx.poll() is None
        sender.run(send_each, sender.dev, tx, payloads(1))
        assert is_readable(receiver, rx, WAIT)
        assert rx.poll() == "message"
        assert receiver.run(receive, receiver.dev, rx) == messages(payloads(1), seq)
    array = sender.run(array_of, sender.dev, b"weights")
    receiver.begin(rx.poll, WAIT)
    assert not receiver.answers_within(MOMENT / 2)
    tx.send_all({"w": array}, timeout=WAIT)
    assert receiver.result() == "transfer"
    assert receiver.run(puppet.receive_all, receiver.dev, rx) == ({"w": b"weights"}, None)
    assert not is_readable(receiver, rx, MOMENT / 2)
    if ending == "disconnect":
        tx.disconnect(rx.id)
    else:
        (tx.close if ending == "close" else sender.kill)()
    assert is_readable(receiver, rx, WAIT)
    with pytest.raises(xipc.EndOfStreamError if ending == "close" else xipc.PeerLostError):
        rx.poll()


# Transfers

SIZES = {"small": 3, "larger than the ring": 5 * SLOT + 1, **{f"layer.{n}": 700 for n in range(9)}}


def weights(step=0):
    return {name: pattern(size, f"{name} {step}") for name, size in SIZES.items()}


def arrays_in(process, tree):
    return {name: process.run(array_of, process.dev, data) for name, data in tree.items()}


@on_both_backends
def test_transfers_land_in_the_receivers_arrays_again_and_again(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver)
    targets = arrays_in(receiver, weights())
    for step in (1, 2, 3):
        receiver.begin(rx.recv_into, targets, timeout=WAIT)
        tx.send_all(arrays_in(sender, weights(step)), {"step": step}, timeout=WAIT)
        assert receiver.result() == {"step": step}
        landed = {name: receiver.run(contents, receiver.dev, it) for name, it in targets.items()}
        assert landed == weights(step)


@on_both_backends
def test_an_abandoned_transfer_fails_and_the_next_arrives_as_views(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver)
    arrays = arrays_in(sender, weights())
    receiver.begin(puppet.receive_all, receiver.dev, rx)
    with pytest.raises(ZeroDivisionError):
        sender.run(puppet.send_lazily, tx, arrays, then_fail=True)
    with pytest.raises(xipc.PeerLostError):
        receiver.result()
    receiver.begin(puppet.receive_all, receiver.dev, rx)
    sender.run(puppet.send_lazily, tx, arrays, "again")
    assert receiver.result() == (weights(), "again")


def test_a_release_gets_a_direct_cast_and_tied_transfer_through_the_ring(start):
    new, old = start("new"), start("old")
    tx, receivers = (
        new.dev.sender("out", SLOT),
        {side: side.dev.receiver("out") for side in (old, start("new"))},
    )
    ones = new.dev.alloc(4000)
    ones.write(b"\0\0\x80\x3f" * 1000)
    tied = ones.view(1000, "float32")
    for side, rx in receivers.items():
        side.begin(puppet.receive_all, side.dev, rx)
    tx.send_all({"in": tied, "out": tied}, "meta", "bfloat16", True, timeout=WAIT)
    for side in receivers:
        assert side.result() == (dict.fromkeys(["in", "out"], b"\x80\x3f" * 1000), "meta")


def test_publishers_and_channels_are_told_apart_across_releases(start):
    new, old = start("new"), start("old")
    _held = new.dev.publisher("weights"), old.dev.sender("frames", SLOT)
    with pytest.raises(xipc.InvalidHandleError, match="a publisher; use subscriber"):
        old.dev.receiver("weights")
    with pytest.raises(xipc.InvalidHandleError, match="a channel; use receiver"):
        new.dev.subscriber("frames")


def test_queues_and_channels_are_told_apart_across_releases(start):
    new, old = start("new"), start("old")
    _held = new.dev.queue("jobs", create=True, nbytes=SLOT), old.dev.sender("frames", SLOT)
    with pytest.raises(xipc.InvalidHandleError, match="a queue; use queue"):
        old.dev.receiver("jobs")
    with pytest.raises(xipc.InvalidHandleError, match="a channel; use receiver"):
        new.dev.queue("frames")


def test_a_remembered_cut_of_torch_tensors_still_suits_a_release(start):
    new, old = start("new"), start("old")
    torch, numpy = new.module("torch"), old.module("numpy")
    values = [[float(100 * row + column) for column in range(70)] for row in range(50)]
    ours = {"plain": torch.tensor(values), "strided": torch.zeros(70, 50).T}
    theirs = {"plain": numpy.zeros((70, 50), "float32").T, "strided": numpy.array(values, "f4")}
    out, back = new.dev.sender("out", SLOT), old.dev.sender("back", SLOT)
    from_new, from_old = old.dev.receiver("out"), new.dev.receiver("back")
    ours["strided"].copy_(ours["plain"])
    for step in (1, 2, 3):
        for tensor in ours.values():
            tensor.add_(1)
        expected = [[[value + step for value in row] for row in values]] * 2
        old.begin(from_new.recv_into, theirs, timeout=WAIT)
        out.send_all(ours, timeout=WAIT)
        old.result()
        assert [array.tolist() for array in theirs.values()] == expected
        for tensor in ours.values():
            tensor.zero_()
        new.begin(from_old.recv_into, ours, timeout=WAIT)
        back.send_all(theirs, timeout=WAIT)
        new.result()
        assert [tensor.tolist() for tensor in ours.values()] == expected


# Deaths


@on_both_backends
def test_an_exporters_death_is_an_error_and_frees_its_name(pair):
    owner, user = pair
    buffer = warm_up(owner, user)
    handle = owner.dev.export(buffer, name="model")
    view, losses = user.run(puppet.import_watched, user.dev, handle)
    signal, stream = share(owner, user, owner.dev.signal(4)), user.dev.stream()
    busy, _gate = owner.run(held_stream, owner.dev)
    unfinished = user.dev.import_(owner.dev.export(owner.dev.alloc(8), stream=busy), stream=stream)
    signal.wait_on(stream, 5)
    owner.kill()
    stream.synchronize(WAIT)
    assert eventually(losses) == ["PeerLostError"]
    assert view.read() == b"not yet"
    signal.wait(4, WAIT)
    with pytest.raises(xipc.PeerLostError):
        signal.wait(5, WAIT)
    with pytest.raises(xipc.PeerLostError):
        unfinished.read()
    with pytest.raises(xipc.StaleHandleError):
        user.dev.import_(handle)
    user.dev.export("taken over", name="model")
    assert user.dev.import_("model") == "taken over"


@on_both_backends
def test_an_importers_death_ends_its_leases_and_fails_only_what_it_could_write(pair):
    owner, user = pair
    buffer, written, watched = warm_up(owner, user), owner.dev.signal(), owner.dev.signal()
    handle = owner.dev.export(buffer)
    user.dev.import_(handle)
    share(owner, user, written).set(1)
    share(owner, user, watched, readonly=True)
    assert is_held(owner, handle)
    user.kill()
    assert is_released(owner, handle)
    written.wait(1, WAIT)
    with pytest.raises(xipc.PeerLostError):
        written.wait(2, WAIT)
    with pytest.raises(xipc.WaitTimeoutError):
        watched.wait(1, MOMENT)


@on_both_backends
@under_both_policies
def test_a_senders_death_comes_after_what_it_had_finished(pair, policy):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, policy=policy)
    stream = sender.dev.stream()
    tx.send(sender.run(array_of, sender.dev, b"last words"), {"size": 10}, stream=stream)
    stream.synchronize(WAIT)
    sender.kill()
    assert receiver.run(receive, receiver.dev, rx) == messages([b"last words"])
    with pytest.raises(xipc.PeerLostError):
        rx.recv(timeout=WAIT)


@on_both_backends
def test_a_receivers_death_frees_its_slots(pair):
    sender, receiver = pair
    tx, rx = connect(sender, receiver, slots=2)
    sender.run(send_each, sender.dev, tx, payloads(2))
    rx.recv(timeout=WAIT)
    sender.begin(send_each, sender.dev, tx, payloads(3))
    assert not sender.answers_within(MOMENT)
    receiver.kill()
    assert sender.result() == [3, 4, 5]
    assert eventually(lambda: not tx.receivers)


# Listings


@pytest.mark.parametrize("age", ["old", "new"])
def test_ls_shows_the_exports_and_holders_of_both_releases(start, pythons, age):
    old, new, other = start("old"), start("new"), start("new")
    for owner, users in [(old, [new]), (new, [old, other])]:
        owner.dev.export(owner.dev.alloc(1 << 16), name=f"model {owner.pid}")
        owner.dev.sender(f"ring {owner.pid}", SLOT)
        for user in users * 3:
            user.dev.import_(f"model {owner.pid}")
    command = [*pythons[age], "-m", "xipc", "ls", "--json"]
    report = json.loads(subprocess.check_output(command, timeout=DEADLINE))
    listed = {process["pid"]: process for process in report["processes"]}
    for owner, users in [(old, [new]), (new, [old, other])]:
        assert listed[owner.pid]["problem"] is None
        exports = {export["name"]: export for export in listed[owner.pid]["exports"]}
        model, ring = exports[f"model {owner.pid}"], exports[f"ring {owner.pid}"]
        assert (model["channel"], model["revoked"], ring["channel"]) == (False, False, True)
        assert [(it["backend"], it["nbytes"]) for it in model["memory"]] == [("host", 1 << 16)]
        holders = {holder["pid"]: holder["leases"] for holder in model["holders"]}
        assert holders == {user.pid: 3 for user in users}


# Pickles


def test_a_pickled_handle_loads(pair):
    owner, user = pair
    data = owner.run(puppet.pickled_handle, owner.dev, owner.run(filled, owner.dev, b"pickled"))
    assert user.run(puppet.import_pickled_handle, user.dev, data).read() == b"pickled"


@pytest.mark.parametrize("backend", ["cuda"])
def test_a_pickled_native_handle_loads_and_opens(pair):
    owner, user = pair
    native = owner.dev.export_native(owner.run(filled, owner.dev, b"native", "device"))
    bare = owner.module("xipc").NativeHandle(native.kind, native.data)
    loaded = user.run(pickle.loads, owner.module("pickle").dumps(bare))
    assert user.run(puppet.is_a, loaded, "NativeHandle")
    fields = loaded.kind, loaded.data, loaded.fds, loaded.offset, loaded.nbytes, loaded.device
    assert fields == ("device", native.data, (), 0, None, None)
    assert user.dev.import_native(loaded).read(native.offset, 6) == b"native"


@on_both_backends
def test_objects_pickled_for_multiprocessing_load(pair):
    owner, user = pair
    buffer, signal = owner.run(filled, owner.dev, b"pickled"), owner.dev.signal(1)
    things = [buffer, signal, buffer.view(7, "uint8"), owner.dev.event()]
    loaded = user.run(pickle.loads, owner.run(puppet.pickled_for_a_child, things))
    for thing, cls in zip(loaded, ["Buffer", "Signal", "Array", "Event"], strict=True):
        assert user.run(puppet.is_a, thing, cls), user.run(repr, thing)
    assert (loaded[0].read(), loaded[1].value) == (b"pickled", 1)
    loaded[0].write(b"replied")
    loaded[1].set(2)
    assert (buffer.read(), signal.value) == (b"replied", 2)
    for thing in loaded:
        thing.close()


# Programs that were written against the release


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("weight_sync", "".join(f"step {step}: the engine agrees\n" for step in range(3))),
        ("frame_pipeline", r"[1-9]\d* frames seen, \d+ dropped, 0 torn\n"),
        ("kv_cache_sidecar", "8 blocks offloaded, all right\n"),
    ],
    ids=["weight_sync", "frame_pipeline", "kv_cache_sidecar"],
)
def test_a_released_example_runs_on_the_present_code(release, python, example, printed):
    result = python(release.source / "examples" / f"{example}.py", timeout=180)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.fullmatch(printed, result.stdout)


TOY_RULES = [
    "test_kinds",
    "enqueued_before_the_export",
    "imported_event_follows",
    "any_writer_releases",
    "death_releases_streams",
    "lease_outlasts",
    "sharing_leaks_nothing",
    "block_delivers_everything",
    "latest_never_waits",
    "every_receiver_gets_every_array",
]
"""Every kind of memory, and a rule or two of each other part. The whole contract is slow."""


def test_the_released_toy_backend_keeps_the_present_contract(release, python, install, monkeypatch):
    toy = release.source / "examples" / "toy_backend"
    monkeypatch.setenv("PYTHONPATH", str(toy), prepend=os.pathsep)
    env = install(toy="xipc_toy")
    where = python("-c", "import xipc_toy; print(xipc_toy.__file__)", timeout=DEADLINE, **env)
    assert Path(where.stdout).parent == toy
    rules = " or ".join(TOY_RULES)
    arguments = ["-q", "-p", "no:cacheprovider", "--pyargs", "xipc.contract", "-k", rules]
    result = python("-m", "pytest", *arguments, "--xipc-backend=toy", timeout=300, **env)
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 40
