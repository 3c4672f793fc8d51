"""Memory lives as long as someone uses it, and no longer."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import (
    MOMENT,
    Inbox,
    eventually,
    filled,
    footprint,
    footprint_within,
    held_stream,
    hold,
    is_allocated,
    pattern,
)
from xipc.contract.waits import assert_held


def test_an_export_keeps_its_source_until_the_last_lease_ends(
    dev: Device, peer: Peer, shared_kind: str
) -> None:
    with filled(dev, pattern(4096), shared_kind) as buffer:
        handle, ptr = dev.export(buffer), buffer.ptr
    imported = peer.dev.import_(handle)
    dev.revoke(handle)
    assert_held(dev, handle)
    assert is_allocated(dev, ptr)
    assert imported.read() == pattern(4096)
    their_ptr = imported.ptr
    imported.close()
    dev.wait_released(handle, DEADLINE)
    eventually(lambda: not is_allocated(dev, ptr), "the exporter has freed it")
    eventually(lambda: not peer.run(is_allocated, peer.dev, their_ptr), "the importer unmaps it")


def test_an_idle_mapping_is_dropped(dev: Device, peer: Peer) -> None:
    imported = dev.import_(peer.dev.export(peer.dev.alloc(8)))
    ptr = imported.ptr
    assert is_allocated(dev, ptr)
    imported.close()
    eventually(lambda: not is_allocated(dev, ptr), "the mapping is dropped")


def test_closing_never_unmaps_under_a_view(dev: Device, peer: Peer) -> None:
    own = filled(dev, b"own memory")
    imported = dev.import_(peer.dev.export(peer.run(filled, peer.dev, b"their memory")))
    views = own[4:], imported[6:]
    dev.close()
    time.sleep(MOMENT)
    assert [view.read() for view in views] == [b"memory"] * 2
    with pytest.raises(xipc.ClosedError):
        own.read()
    with pytest.raises(xipc.ClosedError):
        dev.alloc(8)


def test_one_import_ending_spares_the_others(
    dev: Device, peer: Peer, third: Peer, shared_kind: str
) -> None:
    handle = dev.export(filled(dev, b"payload", shared_kind))
    leaving, staying = peer.dev.import_(handle), peer.dev.import_(handle)
    other = third.dev.import_(handle)
    assert leaving.ptr == staying.ptr
    dev.revoke(handle)
    leaving.close()
    other.close()
    third.exit()
    with pytest.raises(xipc.WaitTimeoutError, match="import"):
        dev.wait_released(handle, MOMENT)
    assert staying.read() == b"payload"


def test_a_reused_address_shares_the_new_bytes(dev: Device, peer: Peer, shared_kind: str) -> None:
    def share(data: bytes) -> None:
        with filled(dev, data, shared_kind) as buffer:
            ptr, imported = buffer.ptr, peer.dev.import_(dev.export(buffer, once=True))
        assert imported.read() == data
        imported.close()
        eventually(lambda: not is_allocated(dev, ptr), "it is freed")

    for seed in range(4):
        share(pattern(4096, seed))


def test_a_killed_importers_lease_ends(dev: Device, peer: Peer, shared_kind: str) -> None:
    with dev.alloc(4096, shared_kind) as buffer:
        handle, ptr = dev.export(buffer, once=True), buffer.ptr
    imported = peer.dev.import_(handle)
    assert imported.nbytes == 4096
    peer.kill()
    dev.wait_released(handle, DEADLINE)
    eventually(lambda: not is_allocated(dev, ptr), "the memory has come back")


def test_a_killed_exporter_is_reported_once(dev: Device, peer: Peer, shared_kind: str) -> None:
    inbox = Inbox()
    imported = dev.import_(peer.dev.export(peer.dev.alloc(8, shared_kind)), on_lost=inbox)
    ptr = imported.ptr
    assert not inbox.errors
    peer.kill()
    eventually(lambda: inbox.errors, "on_lost has run")
    imported.close()
    eventually(lambda: not is_allocated(dev, ptr), "the import is unmapped")
    assert [type(error) for error in inbox.errors] == [xipc.PeerLostError]


@pytest.mark.parametrize("named_by", ["import_", "record_stream", "copy"])
def test_a_lease_outlasts_the_work_on_its_streams(dev: Device, peer: Peer, named_by: str) -> None:
    handle = peer.dev.export(peer.run(filled, peer.dev, b"read late"), once=True)
    landed = dev.alloc(9)
    stream, gate = held_stream(dev)
    with dev.import_(handle, stream=stream if named_by == "import_" else None) as imported:
        if named_by == "record_stream":
            dev.record_stream(imported, stream)
        if named_by == "copy":
            dev.copy(landed, imported, stream)
        else:
            dev._context.driver.copy(landed.ptr, imported.ptr, 9, stream.handle)  # as a kernel does
    assert_held(peer.dev, handle)
    gate.set(1)
    peer.dev.wait_released(handle, DEADLINE / 2)
    assert landed.read() == b"read late"


def test_release_waits_for_the_slowest_reader(dev: Device, peer: Peer, third: Peer) -> None:
    slot = filled(dev, b"frame 1")
    handle = dev.export(slot)
    assert third.dev.import_(handle).read() == b"frame 1"
    third.collect()
    landed, (stream, gate) = peer.dev.alloc(7), peer.run(held_stream, peer.dev)
    peer.dev.copy(landed, peer.dev.import_(handle, stream=stream), stream)
    peer.collect()
    assert_held(dev, handle)
    gate.set(1)
    dev.wait_released(handle, DEADLINE)
    slot.write(b"frame 2")
    assert landed.read() == b"frame 1"


def test_a_forwarded_import_has_its_own_lease(
    dev: Device, peer: Peer, third: Peer, shared_kind: str
) -> None:
    buffer = filled(dev, b"0123456789", shared_kind)
    handle = dev.export(buffer[2:], once=True)
    forwarded = third.dev.import_(peer.dev.export(peer.dev.import_(handle)[3:]))
    peer.kill()
    assert_held(dev, handle, 2 * MOMENT)
    forwarded.write(b"xy")
    assert buffer.read() == b"01234xy789"
    forwarded.close()
    dev.wait_released(handle, DEADLINE)


def test_a_forwarded_import_can_come_home(dev: Device, peer: Peer, shared_kind: str) -> None:
    buffer = dev.alloc(64, shared_kind)
    assert dev.import_(peer.dev.export(peer.dev.import_(dev.export(buffer)))).ptr == buffer.ptr


def test_sharing_leaks_nothing(spawn: Callable[..., Peer], shared_kind: str) -> None:
    owner, user = spawn(), spawn()

    def share() -> Any:
        tree = [owner.dev.alloc(4096, shared_kind), owner.dev.signal(), owner.dev.event()]
        return user.dev.import_(owner.dev.export(tree, once=True))

    first = share()
    limits = owner.run(footprint), user.run(footprint)
    del first
    for _ in range(20):
        share()
    eventually(lambda: user.run(footprint_within, limits[1]), "the importer has leaked nothing")
    eventually(lambda: owner.run(footprint_within, limits[0]), "the exporter has leaked nothing")


class _Cycle:
    """Garbage whose finaliser calls back into xipc."""

    def __init__(self, dev: Device, imported: Any) -> None:
        self.me, self.dev, self.imported = self, dev, imported
        self.handle = dev.export([imported, dev.signal()])

    def __del__(self) -> None:
        self.dev.revoke(self.handle)
        self.imported[1].close()


def churn_under_the_collector(dev: Device, handle: str) -> None:
    for threshold in range(1, 100):
        gc.set_threshold(threshold, 1, 1000)
        _Cycle(dev, dev.import_(handle))
    gc.collect()


def test_the_collector_may_run_inside_any_call(dev: Device, peer: Peer) -> None:
    handle = dev.export([dev.alloc(8), dev.signal()])
    peer.run(churn_under_the_collector, peer.dev, handle)
    dev.wait_released(handle, DEADLINE)
    assert not peer.output()


def fork_and_touch(dev: Device, things: list[Any]) -> str:
    read, write = os.pipe()
    if not (pid := os.fork()):
        errors = []
        for touch in (things[0].read, lambda: things[1].set(9), lambda: dev.alloc(8)):
            try:
                touch()
            except xipc.ClosedError as error:
                errors.append(str(error))
        for thing in (*things, dev):
            thing.close()
        time.sleep(MOMENT)
        os.write(write, "\n".join(errors).encode())
        os._exit(0)
    os.close(write)
    os.waitpid(pid, 0)
    with open(read) as answers:
        return answers.read()


@pytest.mark.asan
def test_a_forked_child_gets_errors_and_harms_nothing(dev: Device, peer: Peer) -> None:
    signal = dev.signal()
    things = peer.dev.import_(dev.export([filled(dev, b"payload"), signal]))
    theirs = peer.dev.export(peer.run(filled, peer.dev, b"theirs"))
    assert peer.run(fork_and_touch, peer.dev, things).count("forked") == 3
    things[1].set(1)
    assert (things[0].read(), signal.value) == (b"payload", 1)
    assert dev.import_(theirs).read() == b"theirs"


def test_exit_is_silent_with_everything_open(dev: Device, peer: Peer) -> None:
    buffer, signal = peer.dev.import_(dev.export([dev.alloc(8), dev.signal()]))
    peer.dev.export([buffer, peer.dev.alloc(8), peer.dev.event()], name="open")
    peer.run(hold, peer.dev, stream := peer.dev.stream(), signal, 1)
    assert not stream.done
    assert (peer.exit(), peer.output()) == (0, "")
