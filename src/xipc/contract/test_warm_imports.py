"""Memory that is mapped already is imported without its exporter, and under the same rules.

An import that succeeds while the exporter is stopped has taken its lease in the export table.
"""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import (
    MOMENT,
    eventually,
    filled,
    finish_work,
    held_stream,
    hold,
    pattern,
)
from xipc.contract.waits import assert_held
from xipc.sharing.importing.client import Connection
from xipc.sharing.protocol import tree

DATA = pattern(4096)
PATIENCE = 5.0
"""For an import that would wait in vain if it asked the exporter."""


@pytest.fixture
def theirs(dev: Device, peer: Peer) -> Iterator[Any]:
    """A buffer of the peer's, which another import keeps mapped here."""
    buffer = peer.run(filled, peer.dev, DATA)
    with dev.import_(peer.dev.export(buffer)):
        yield buffer


def import_unasked(dev: Device, exporter: Peer, handle: str, **options: Any) -> Any:
    exporter.run(finish_work, exporter.dev)
    with exporter.stopped():
        return dev.import_(handle, timeout=PATIENCE, **options)


def test_mapped_memory_is_imported_while_its_exporter_is_stopped(dev: Device, peer: Peer) -> None:
    for kind in (kind.name for kind in dev.kinds.values() if kind.exportable):
        buffer = peer.run(filled, peer.dev, DATA, kind)
        with dev.import_(peer.dev.export(buffer)) as first:
            handle = peer.dev.export({"part": buffer[8:16], "kind": kind}, name=kind)
            for target in (handle, kind):
                found = import_unasked(dev, peer, target)
                assert (found["kind"], found["part"].ptr) == (kind, first.ptr + 8)
                assert found["part"].read() == DATA[8:16]


@pytest.mark.asan
def test_a_name_gives_its_latest_export(dev: Device, peer: Peer, theirs: Any) -> None:
    held = []
    for start in range(3):
        peer.dev.export(theirs[start:], name="latest")
        held.append(import_unasked(dev, peer, "latest"))
    assert [imported.read() for imported in held] == [DATA, DATA[1:], DATA[2:]]
    peer.dev.revoke("latest")
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_("latest", timeout=0)


def test_once_is_used_up_by_the_first_success(dev: Device, peer: Peer, theirs: Any) -> None:
    handle = peer.dev.export(theirs, once=True)
    interrupted = mock.patch.object(tree, "rebuild", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        import_unasked(dev, peer, handle)
    dev._context.reaper.retirer.catch_up(PATIENCE)
    assert_held(peer.dev, handle)  # its one import is still to come
    with import_unasked(dev, peer, handle) as imported:
        for importer in (dev, peer.dev):
            with pytest.raises(xipc.StaleHandleError):
                importer.import_(handle)
        assert imported.read() == DATA
    peer.dev.wait_released(handle, DEADLINE / 2)


def test_revoke_ends_new_imports_and_spares_the_old(dev: Device, peer: Peer, theirs: Any) -> None:
    handle = peer.dev.export(theirs)
    first, second = (import_unasked(dev, peer, handle) for _ in range(2))
    peer.dev.revoke(handle)
    with pytest.raises(xipc.StaleHandleError):
        dev.import_(handle)
    first.close()
    assert_held(peer.dev, handle)
    assert second.read() == DATA
    second.close()
    peer.dev.wait_released(handle, DEADLINE / 2)
    successor = peer.dev.export(theirs[1:])  # it takes the place of the first
    with pytest.raises(xipc.StaleHandleError):
        dev.import_(handle)
    assert import_unasked(dev, peer, successor).read() == DATA[1:]


def test_such_an_import_counts_as_the_first(dev: Device, peer: Peer, theirs: Any) -> None:
    for _ in range(2):  # the second takes the first one's place in the table
        handle = peer.dev.export(theirs)
        assert_held(peer.dev, handle, 0)
        import_unasked(dev, peer, handle).close()
        peer.dev.wait_released(handle, DEADLINE / 2)
        peer.dev.revoke(handle)


def test_a_ttl_runs_out_while_the_exporter_is_stopped(dev: Device, peer: Peer, theirs: Any) -> None:
    lasting, brief = peer.dev.export(theirs, ttl=DEADLINE), peer.dev.export(theirs, ttl=MOMENT)
    peer.run(finish_work, peer.dev)
    with peer.stopped():
        time.sleep(MOMENT)
        imported = dev.import_(lasting, timeout=PATIENCE)
        with pytest.raises((xipc.StaleHandleError, xipc.WaitTimeoutError)):
            dev.import_(brief, timeout=0)
    with pytest.raises(xipc.StaleHandleError):
        dev.import_(brief)
    assert imported.read() == DATA


def test_a_killed_importers_leases_end_and_no_others(
    dev: Device, peer: Peer, third: Peer, theirs: Any
) -> None:
    own, common = peer.dev.export(theirs, once=True), peer.dev.export(theirs)
    held = [third.dev.import_(peer.dev.export(theirs))]
    held += [import_unasked(third.dev, peer, handle) for handle in (own, common, common)]
    imported = import_unasked(dev, peer, common)
    assert_held(peer.dev, own)
    third.kill()
    peer.dev.wait_released(own, DEADLINE / 2)
    with pytest.raises(xipc.StaleHandleError):
        dev.import_(own)
    assert_held(peer.dev, common)
    imported.close()
    peer.dev.wait_released(common, DEADLINE / 2)


@contextmanager
def deaths_noticed_late() -> Iterator[None]:
    """The thread that watches a connection is held up, as it may be on a busy machine."""
    note_loss, over = Connection._note_loss, threading.Event()

    def late(connection: Connection) -> None:
        if threading.current_thread().name == "xipc-watcher":
            over.wait(DEADLINE)
        note_loss(connection)

    try:
        with mock.patch.object(Connection, "_note_loss", late):
            yield
    finally:
        over.set()


def test_a_killed_exporters_handles_are_stale_at_once(dev: Device, peer: Peer, theirs: Any) -> None:
    handle = peer.dev.export(theirs)
    import_unasked(dev, peer, handle).close()
    with deaths_noticed_late(), pytest.raises(xipc.StaleHandleError):
        peer.kill()
        dev.import_(handle)


def test_such_a_lease_can_be_passed_on(dev: Device, peer: Peer, third: Peer, theirs: Any) -> None:
    handle = peer.dev.export(theirs[2:], once=True)
    with import_unasked(dev, peer, handle) as imported:
        forwarded = third.dev.import_(dev.export(imported[3:], once=True))
    assert_held(peer.dev, handle)
    assert forwarded.read() == DATA[5:]
    forwarded.close()
    peer.dev.wait_released(handle, DEADLINE / 2)


def test_such_an_import_waits_for_a_busy_stream(dev: Device, peer: Peer) -> None:
    """The exporter's stream turns busy, idle and busy again."""
    slot, *frames = (peer.run(filled, peer.dev, bytes([n]) * 8) for n in range(4))
    stream, gate, held = peer.dev.stream(), peer.dev.signal(), list[Any]()
    for turn, frame in enumerate(frames, 1):
        peer.run(hold, peer.dev, stream, gate, turn)
        peer.dev.copy(slot, frame, stream)
        handle = peer.dev.export(slot, once=True, stream=stream)
        with peer.stopped() if held else nullcontext():
            for _ in range(2):
                with pytest.raises(xipc.WaitTimeoutError, match="unfinished work"):
                    dev.import_(handle, timeout=MOMENT / 10)
        gate.set(turn)
        held.append(dev.import_(handle))
        assert held[-1].read() == bytes([turn]) * 8


def test_such_a_lease_outlasts_its_streams_work(dev: Device, peer: Peer, theirs: Any) -> None:
    handle, landed = peer.dev.export(theirs, once=True), dev.alloc(len(DATA))
    stream, gate = held_stream(dev)
    with import_unasked(dev, peer, handle) as imported:
        dev.copy(landed, imported, stream)
    assert_held(peer.dev, handle)
    gate.set(1)
    peer.dev.wait_released(handle, DEADLINE / 2)
    assert landed.read() == DATA


ROUNDS = 40


def revoke_and_overwrite(dev: Device, buffer: Any, handles: list[str], go: Any, seed: int) -> None:
    chance = random.Random(seed)
    for turn, handle in enumerate(handles):
        go.wait(turn + 1, DEADLINE)
        until = time.monotonic() + chance.uniform(0, 5e-4)
        while time.monotonic() < until:
            pass
        dev.revoke(handle)
        dev.wait_released(handle, DEADLINE)
        buffer[8 * turn :][:8].write(bytes(8))


def import_until_stale(dev: Device, handles: list[str], go: Any, leads: bool) -> list[int]:
    """How many imports of each succeeded. A winner reads late, when a mistake would show."""
    wins, deadline = [], time.monotonic() + DEADLINE
    for turn, handle in enumerate(handles):
        if leads:
            go.set(turn + 1)
        go.wait(turn + 1, DEADLINE)
        count, latest = 0, None
        try:
            while time.monotonic() < deadline:
                imported = dev.import_(handle)
                if latest is not None:
                    latest.close()
                count, latest = count + 1, imported
        except xipc.StaleHandleError:
            wins.append(count)
        if latest is not None:
            time.sleep(3e-3)
            assert latest.read() == DATA[8 * turn :][:8], "the exporter overlooked a lease"
            latest.close()
    return wins


@pytest.mark.tsan
def test_a_revoke_that_races_with_claims_has_one_winner(
    dev: Device, peer: Peer, third: Peer, theirs: Any
) -> None:
    handles = [peer.dev.export(theirs[8 * n :][:8], once=n % 2 == 1) for n in range(ROUNDS)]
    go = peer.dev.signal()
    shared = peer.dev.export([go, theirs])
    ours, rivals = dev.import_(shared), third.dev.import_(shared)
    peer.begin(revoke_and_overwrite, peer.dev, theirs, handles, go, 0)
    third.begin(import_until_stale, third.dev, handles, rivals[0], False)
    here = import_until_stale(dev, handles, ours[0], True)
    wins = [a + b for a, b in zip(here, third.result(), strict=True)]
    peer.result()
    assert len(wins) == ROUNDS
    assert max(wins[1::2]) == 1, "a once=True export had two winners, or none ever had one"
    eventually(lambda: ours[1][: 8 * ROUNDS].read() == bytes(8 * ROUNDS), "each was released")
