"""Handles, names, and the ways in which an export ends."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import MOMENT, eventually, filled, pattern
from xipc.contract.waits import on_a_fresh_thread, still_waiting


def test_a_handle_travels_as_text_json_or_pickle(dev: Device, peer: Peer) -> None:
    handle = dev.export(filled(dev, b"payload"))
    roads = [f" {handle}\r\n", json.loads(json.dumps(handle)), pickle.loads(pickle.dumps(handle))]
    assert [peer.dev.import_(text).read() for text in roads] == [b"payload"] * 3
    assert xipc.Handle.parse(roads[0]) == handle


def test_revoking_stops_new_imports_and_spares_old_ones(dev: Device, peer: Peer) -> None:
    handle = dev.export(filled(dev, b"payload"))
    imported = peer.dev.import_(handle)
    dev.revoke(handle)
    with pytest.raises(xipc.StaleHandleError, match="revoked"):
        peer.dev.import_(handle)
    assert imported.read() == b"payload"


def test_once_admits_exactly_one_of_many(dev: Device, peer: Peer, third: Peer) -> None:
    racers = {peer: peer.dev.import_, third: third.dev.import_}
    for _ in range(5):
        handle, winners = dev.export(filled(dev, b"prize"), once=True), []
        for racer, import_ in racers.items():
            racer.begin(import_, handle)
        for racer in racers:
            try:
                winners.append(racer.result())
            except xipc.StaleHandleError:
                continue
        assert [winner.read() for winner in winners] == [b"prize"]


def test_once_is_not_used_up_by_an_import_that_fails(dev: Device, peer: Peer) -> None:
    backwards = filled(dev, b"abcd").view(2, "int8_x2", offset=2, strides=(-2,))
    handle = dev.export(backwards, once=True)
    with pytest.raises((ValueError, ModuleNotFoundError)):
        peer.dev.import_(handle, framework="numpy")
    assert peer.dev.import_(handle).strides == (-2,)


def test_ttl_ends_an_export(dev: Device, peer: Peer) -> None:
    buffer = filled(dev, b"payload")
    assert peer.dev.import_(dev.export(buffer, ttl=3600)).read() == b"payload"
    handle = dev.export(buffer, ttl=0.05, once=True)
    dev.wait_released(handle, DEADLINE)
    with pytest.raises(xipc.StaleHandleError):
        peer.dev.import_(handle)


def test_an_import_by_name_waits_for_the_export(dev: Device, peer: Peer) -> None:
    with pytest.raises(xipc.WaitTimeoutError, match="'weights'"):
        peer.dev.import_("weights", timeout=0.05)
    peer.begin(peer.dev.import_, "weights")
    dev.export(filled(dev, b"late"), name="weights")
    assert peer.result().read() == b"late"


def test_a_name_is_replaced_atomically(dev: Device, peer: Peer) -> None:
    versions = filled(dev, bytes(range(200)))
    first = dev.export(versions[0:1], name="weights")
    kept = peer.dev.import_("weights")
    for version in range(1, 200):
        dev.export(versions[version : version + 1], name="weights")
        assert peer.dev.import_("weights").read() == bytes([version])
    assert kept.read() == b"\0"
    with pytest.raises(xipc.StaleHandleError):
        peer.dev.import_(first)


def test_two_live_processes_cannot_share_a_name(dev: Device, peer: Peer) -> None:
    peer.dev.export(1, name="model")
    with pytest.raises(xipc.NameInUseError, match="'model'"):
        dev.export(2, name="model")
    peer.kill()
    dev.export(3, name="model")
    assert dev.import_("model") == 3


def test_revoking_a_name_frees_it(dev: Device, peer: Peer) -> None:
    dev.export(1, name="model")
    dev.revoke("model")
    peer.dev.export(2, name="model")
    assert dev.import_("model") == 2


@pytest.mark.parametrize("end", [Peer.exit, Peer.kill, lambda peer: peer.dev.close()])
def test_an_exporter_that_has_gone_is_stale_at_once(
    dev: Device, peer: Peer, end: Callable[[Peer], object]
) -> None:
    handle = peer.dev.export(peer.dev.alloc(8))
    end(peer)
    with pytest.raises(xipc.StaleHandleError):
        dev.import_(handle, timeout=0)


def test_closing_a_device_leaves_no_files(dev: Device, folder: Path) -> None:
    dev.export(dev.alloc(8), name="model")
    assert len(list(folder.iterdir())) == 2
    dev.close()
    assert not list(folder.iterdir())


def test_a_killed_exporters_files_are_swept(dev: Device, peer: Peer, folder: Path) -> None:
    imported = dev.import_(peer.dev.export(peer.dev.alloc(8), name="model"))
    files = list(folder.iterdir())
    assert files
    peer.kill()
    eventually(lambda: not any(file.exists() for file in files), "its files have gone")
    imported.close()
    eventually(lambda: not list(folder.iterdir()), "the folder is empty")


def test_the_two_sides_may_have_different_folders(
    dev: Device, spawn: Callable[..., Peer], tmp_path: Path
) -> None:
    elsewhere = spawn(XIPC_DIR=str(tmp_path / "elsewhere"))
    assert elsewhere.dev.import_(dev.export(filled(dev, b"found"))).read() == b"found"


def test_any_device_imports_host_memory(dev: Device, peer: Peer) -> None:
    host = peer.run(xipc.open, "host")
    buffer, signal = peer.run(filled, host, b"from the host"), host.signal()
    imported, imported_signal = dev.import_(host.export((buffer, signal)))
    landed, stream = dev.alloc(13), dev.stream()
    dev.copy(landed, imported, stream)
    imported_signal.set_on(stream, 1)
    signal.wait(1, DEADLINE)
    assert landed.read() == b"from the host"


def test_every_call_works_on_a_fresh_thread(dev: Device, peer: Peer, shared_kind: str) -> None:
    buffer = on_a_fresh_thread(filled, dev, pattern(64), shared_kind)
    assert on_a_fresh_thread(dev.inspect, buffer) == dev.inspect(buffer)
    imported = peer.dev.import_(on_a_fresh_thread(dev.export, buffer))
    assert imported.read() == pattern(64)
    theirs = peer.dev.export(peer.run(filled, peer.dev, b"theirs", shared_kind))
    assert on_a_fresh_thread(lambda: dev.import_(theirs).read()) == b"theirs"


def test_a_stopped_exporter_times_out_and_then_recovers(dev: Device, peer: Peer) -> None:
    first, second = (peer.dev.export(peer.run(filled, peer.dev, data)) for data in (b"1", b"2"))
    peer.stop()
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_(first, timeout=0.1)
    peer.resume()
    assert dev.import_(second).read() == b"2"
    peer.dev.revoke(first)
    peer.dev.wait_released(first, DEADLINE / 2)


@pytest.mark.parametrize("name", [None, "weights"])
def test_wait_released_waits_for_the_first_import(dev: Device, peer: Peer, name: str) -> None:
    backwards = filled(dev, b"abcd").view(2, "int8_x2", offset=2, strides=(-2,))
    handle = dev.export(backwards, name)
    with pytest.raises((ValueError, ModuleNotFoundError)):
        peer.dev.import_(handle, framework="numpy")  # one that fails does not count
    with pytest.raises(xipc.WaitTimeoutError, match="first import"):
        dev.wait_released(name or handle, MOMENT)
    with still_waiting(dev.wait_released, name or handle, WAIT) as waiting:
        peer.dev.import_(handle).close()
        waiting.result(DEADLINE)


def test_wait_released_tells_a_misspelt_name_from_one_that_has_ended(dev: Device) -> None:
    dev.export(dev.alloc(8), "used up", once=True)
    dev.import_("used up").close()
    dev.revoke(dev.export(dev.alloc(8), "revoked"))
    for name in ("used up", "revoked") * 2:
        dev.wait_released(name, WAIT)
    with pytest.raises(xipc.InvalidHandleError, match=r"'rewoked'.*exported nothing"):
        dev.wait_released("rewoked", WAIT)
