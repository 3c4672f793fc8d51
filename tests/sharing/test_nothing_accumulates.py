"""Nothing grows, or slows down, with what a process has done before or holds besides."""

import ctypes
import gc
import os
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from in_peer import runs_in
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, eventually, filled, held_stream, open_files
from xipc.contract.waits import assert_held
from xipc.memory.window import storage_of


def steps_of(call):
    """The lines of Python that it runs, which no load on the machine changes."""
    steps = 0

    def trace(frame, event, argument):
        nonlocal steps
        steps += 1
        return trace

    gc.disable()  # finalisers would count
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
        gc.enable()
    return steps


CALLS = {
    "copy": lambda dev, array, stream: dev.copy(array, np.zeros(4, "int8"), stream),
    "export": lambda dev, array, stream: dev.revoke(dev.export(array)),
    "record_stream": lambda dev, array, stream: dev.record_stream(array, stream),
}


@pytest.mark.parametrize("step", [0, 4], ids=["the same bytes", "their own bytes"])
def test_a_call_takes_no_longer_beside_many_imports_of_its_allocation(dev, step):
    buffer, stream, held = dev.alloc(4096), dev.stream(), []

    def import_another():
        handle = dev.export(buffer.view(4, "int8", step * len(held)))
        held.append(dev.import_(handle, framework="numpy"))

    def costs():
        for _ in range(3):  # each finds one import that it has not seen
            stream.synchronize()
            import_another()
            found = {k: steps_of(lambda c=c: c(dev, held[-1], stream)) for k, c in CALLS.items()}
        return found

    few = costs()
    while len(held) < 400:
        import_another()
    assert {name: many for name, many in costs().items() if many > 1.5 * few[name]} == {}


def test_record_stream_holds_every_import_that_an_array_could_be_from(dev, peer):
    buffer, (stream, gate) = peer.dev.alloc(16), held_stream(dev)
    handles = [peer.dev.export(buffer.view(8, "int8", at)) for at in (0, 0, 0, 8)]
    arrays = []
    for handle in handles:  # the later ones come after the stream is known for the earlier
        arrays.append(dev.import_(handle, framework="numpy"))
        dev.record_stream(arrays[-1 if handle is not handles[3] else 0], stream)
    arrays.clear()
    peer.dev.wait_released(handles[3], DEADLINE / 2)
    for handle in handles[:3]:
        assert_held(peer.dev, handle, MOMENT / 3)
    gate.set(1)
    for handle in handles:
        peer.dev.wait_released(handle, DEADLINE / 2)


def test_a_revoked_export_leaves_no_timer_and_a_live_one_still_expires(dev):
    def churn():
        for _ in range(500):
            dev.revoke(dev.export(None, ttl=3600))
        time.sleep(MOMENT)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    lasting = dev.export(None, once=True, ttl=1.2)
    tracemalloc.start()
    try:
        before = churn()
        assert churn() - before < 500 * 40
    finally:
        tracemalloc.stop()
    dev.wait_released(lasting, DEADLINE / 2)


def test_an_allocation_or_a_page_of_signals_takes_one_fd_although_it_is_exported(dev):
    dev.export(dev.signal())
    before = open_files()
    dev.export([dev.empty(4, "int8") for _ in range(50)])
    dev.export([[dev.signal() for _ in range(127)][-1] for _ in range(10)])
    eventually(lambda: open_files() <= before + 61, "each has one fd", within=3)


def memfds_of(pid):
    """By inode, whether they are open or mapped."""
    opened = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "memfd" in os.path.realpath(fd)]
    maps = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return {fd.stat().st_ino for fd in opened} | {int(m[4]) for m in maps if "memfd" in m[-2]}


def inode_of(thing):
    return os.fstat(storage_of(thing).block.descriptor()[1].fds[0]).st_ino


@runs_in("peer")
def test_a_forked_worker_keeps_only_the_host_memory_that_it_can_reach(dev):
    names = "exported", "once lent", "pinned", "lent", "by address", "native"
    kinds = {"pinned": "pinned"}
    buffers = {name: filled(dev, b"8 bytes!", kinds.get(name, "auto")) for name in names}
    dev.export(buffers)
    np.from_dlpack(buffers["once lent"].view(8, "int8"))
    array, ptr = np.from_dlpack(buffers["lent"].view(8, "int8")), buffers["by address"].ptr
    native = dev.export_native(buffers["native"])
    inodes = {name: inode_of(buffer) for name, buffer in buffers.items()}
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        seen = array.tobytes(), ctypes.string_at(ptr, 8), os.pread(native.fds[0], 8, 0)
        os.write(theirs, b"".join(seen))
        time.sleep(DEADLINE)
        os._exit(0)
    os.close(theirs)
    try:
        assert os.read(ours, 24) == b"8 bytes!" * 3
        kept = [name for name, inode in inodes.items() if inode in memfds_of(child)]
        assert kept == ["lent", "by address", "native"]
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)
