"""What a long-lived process has finished with comes back: streams, rings, mappings and fds."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import (
    MOMENT,
    contents,
    eventually,
    filled,
    held_stream,
    hold,
    is_allocated,
    with_fewest_fds,
)
from xipc.memory.window import storage_of
from xipc.sync.stream import _spare, ref_of

MANY = 24


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_stream_goes_after_its_work_although_its_memory_stays(dev: Device, ending: str) -> None:
    source, signal = filled(dev, b"payload"), dev.signal()
    stream, gate = held_stream(dev)
    targets = [dev.alloc(7, kind.name, stream) for kind in dev.kinds.values() if kind.exportable]
    dev.copy(targets, [source] * len(targets), stream)
    signal.set_on(stream, 1)
    keeper = weakref.ref(ref_of(stream).owner)
    if ending == "closed":
        stream.close()
    del stream
    time.sleep(MOMENT)
    assert keeper() is not None
    gate.set(1)
    eventually(lambda: keeper() is None, "the stream is let go")
    assert [target.read() for target in targets] == [b"payload"] * len(targets)


def ring_of(tx: xipc.Sender) -> int:
    return tx._checked().ptr


def test_a_dropped_sender_keeps_its_ring_only_while_it_has_receivers(
    dev: Device, peer: Peer
) -> None:
    tx = dev.sender("frames", 4)
    ring, rx = ring_of(tx), peer.dev.receiver("frames")
    tx.send(filled(dev, b"last"))
    del tx
    time.sleep(2 * MOMENT)
    assert peer.run(contents, peer.dev, rx.recv(timeout=DEADLINE).data) == b"last"
    assert (rx.poll(), is_allocated(dev, ring)) == (None, True)
    rx.close()
    del rx
    peer.collect()
    eventually(lambda: not is_allocated(dev, ring), "the ring is freed")


def test_a_sender_whose_name_is_taken_over_ends_with_its_last_receiver(dev: Device) -> None:
    old = dev.sender("frames", 4)
    ring, rx = ring_of(old), dev.receiver("frames")
    new = dev.sender("frames", 4)
    time.sleep(2 * MOMENT)
    old.send(None, "still heard")
    assert rx.recv(timeout=DEADLINE).meta == "still heard"
    rx.close()
    eventually(lambda: not is_allocated(dev, ring), "the old ring is freed")
    with pytest.raises(xipc.ClosedError, match="its name was exported again"):
        old.send(None)
    with dev.receiver("frames") as rx:
        new.send(None, "new")
        assert rx.recv(timeout=DEADLINE).meta == "new"


@pytest.mark.parametrize("block", ["sender", "device"])
@pytest.mark.parametrize("status", [None, 0, 1, "a complaint"])
def test_only_a_successful_exit_ends_a_channel_cleanly(
    dev: Device, block: str, status: Any
) -> None:
    theirs = xipc.open(dev.backend)
    tx, rx = theirs.sender("frames", 4), dev.receiver("frames")
    with pytest.raises(SystemExit), tx if block == "sender" else theirs:
        sys.exit(status)
    with pytest.raises(xipc.PeerLostError if status else xipc.EndOfStreamError):
        rx.recv(timeout=DEADLINE)
    theirs.close()


@pytest.mark.parametrize("block", ["sender", "device"])
def test_a_generator_that_is_left_unfinished_breaks_its_channel(dev: Device, block: str) -> None:
    """It is closed in the same way whether its caller has had enough or has failed."""
    theirs = xipc.open(dev.backend)
    tx, rx = theirs.sender("frames", 4), dev.receiver("frames")

    def frames() -> Generator[None, None, None]:
        with tx if block == "sender" else theirs:
            yield

    next(unfinished := frames())
    unfinished.close()
    with pytest.raises(xipc.PeerLostError):
        rx.recv(timeout=DEADLINE)
    theirs.close()


def look_and_drop(dev: Device, handle: str) -> int:
    with dev.import_(handle) as buffer:
        assert buffer.read() == b"lent"
        return int(buffer.ptr)


def test_empty_cache_unmaps_and_frees_at_once_what_nobody_uses(
    dev: Device, peer: Peer, shared_kind: str
) -> None:
    idle, busy, own = (filled(dev, b"lent", shared_kind) for _ in range(3))
    held, ptr = peer.dev.import_(dev.export(busy)), own.ptr
    theirs = peer.run(look_and_drop, peer.dev, handle := dev.export(idle, once=True))
    dev.wait_released(handle, DEADLINE / 2)
    own.close()
    dev.empty_cache()
    assert not is_allocated(dev, ptr)
    assert not peer.run(is_allocated, peer.dev, theirs)
    assert held.read() == idle.read() == b"lent"
    ours = look_and_drop(dev, peer.dev.export(peer.run(filled, peer.dev, b"lent", shared_kind)))
    dev.empty_cache()
    assert not is_allocated(dev, ours)


def test_empty_cache_waits_for_the_stream_of_xipcs_own_copies(dev: Device) -> None:
    spare, gate, buffer = _spare(dev._context), dev.signal(), dev.alloc(8)
    ptr = buffer.ptr
    dev.record_stream(buffer, spare)
    hold(dev, spare, gate, 1)
    (opener := threading.Timer(MOMENT, gate.set, [1])).start()
    buffer.close()
    dev.empty_cache()
    freed = not is_allocated(dev, ptr)
    opener.join(DEADLINE)
    assert freed


def test_empty_cache_names_an_importer_that_does_not_answer(dev: Device, peer: Peer) -> None:
    _held = peer.dev.import_(dev.export(dev.alloc(8)))
    peer.stop()
    with pytest.raises(xipc.WaitTimeoutError, match=f"process {peer.process.pid}"):
        dev.empty_cache(MOMENT)
    peer.kill()
    dev.empty_cache()


def export_with_few_fds(dev: Device, kind: str) -> list[int]:
    dev.export(dev.alloc(8, kind))
    buffers, kept = [dev.alloc(8, kind) for _ in range(MANY)], []

    def export() -> None:
        before = fds_in_use()
        try:
            dev.export(buffers)
        except xipc.DriverError:
            kept.append(fds_in_use() - before)
            raise

    with_fewest_fds(export)
    return kept


def fds_in_use() -> int:
    """Listing them would need one more."""
    return sum(os.path.lexists(f"/proc/self/fd/{fd}") for fd in range(400))


def test_an_export_that_lacks_fds_keeps_none(peer: Peer, growable_kind: str) -> None:
    assert max(peer.run(export_with_few_fds, peer.dev, growable_kind), default=0) <= 0


def open_in_a_child(dev: Device, kind: str) -> tuple[int, int]:
    """How many fds of the exported memory this process has, and how many its child."""
    dev.export(buffer := filled(dev, b"forked", kind))
    block = storage_of(buffer).block
    assert block is not None
    fds = block.descriptor()[1].fds
    if not (child := os.fork()):
        os._exit(sum(Path(f"/proc/self/fd/{fd}").is_symlink() for fd in fds))
    return len(fds), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.asan
def test_a_forked_child_keeps_no_fd_of_exported_memory(peer: Peer, lasting_kind: str) -> None:
    assert peer.run(open_in_a_child, peer.dev, lasting_kind) == (1, 0)
