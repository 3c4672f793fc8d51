"""An import returns only what the exporter's stream has finished."""

import time
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import MOMENT, filled, hold
from xipc.contract.waits import still_waiting


def export_unfinished(
    dev: Device, gate: xipc.Signal, kind: str = "auto", names_it: bool = True, **options: Any
) -> tuple[str, xipc.Stream]:
    """Of a buffer that its stream fills once `gate` has reached 1."""
    buffer, source, stream = filled(dev, b"not yet", kind), filled(dev, b"written"), dev.stream()
    hold(dev, stream, gate, 1)
    dev.copy(buffer, source, stream)
    return dev.export(buffer, stream=stream if names_it else None, **options), stream


@pytest.fixture
def gates(dev: Device, peer: Peer) -> tuple[xipc.Signal, Any]:
    """One signal, here and in the peer. It outlasts the peer's Device."""
    gate, other_device = dev.signal(), peer.run(xipc.open, peer.backend)
    return gate, other_device.import_(dev.export(gate, readonly=True))


@pytest.mark.parametrize("stream_is_named", [True, False])
def test_an_import_waits_for_what_was_enqueued_before_the_export(
    dev: Device, peer: Peer, shared_kind: str, stream_is_named: bool
) -> None:
    their_stream, gate = peer.dev.stream(), dev.signal()
    handle, _ = export_unfinished(dev, gate, shared_kind, stream_is_named)
    with still_waiting(peer.dev.import_, handle, stream=their_stream) as importing:
        gate.set(1)
        imported = importing.result(DEADLINE)
    assert imported.read(stream=peer.dev.stream()) == b"written"


@pytest.mark.parametrize("name", [None, "weights"])
def test_a_time_out_names_the_stream_and_uses_nothing_up(
    dev: Device, peer: Peer, name: str | None
) -> None:
    gate, their_stream = dev.signal(), peer.dev.stream()
    handle, stream = export_unfinished(dev, gate, name=name, once=True)
    for _ in range(3):
        with pytest.raises(xipc.WaitTimeoutError, match=r"exporter.*unfinished work"):
            peer.dev.import_(name or handle, stream=their_stream, timeout=0)
    assert their_stream.done
    gate.set(1)
    stream.synchronize(DEADLINE)
    assert peer.dev.import_(name or handle, timeout=0).read() == b"written"


def test_an_exporter_that_dies_first_fails_the_import(dev: Device, peer: Peer) -> None:
    handle, _stream = peer.run(export_unfinished, peer.dev, peer.dev.signal())
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_(handle, timeout=0)  # so that the next is waiting, and not mapping, at the kill
    with still_waiting(dev.import_, handle, timeout=WAIT) as importing:
        peer.kill()
        with pytest.raises(xipc.PeerLostError, match="before its stream had finished"):
            importing.result(DEADLINE)


def test_closing_the_importers_device_ends_the_wait(dev: Device, peer: Peer) -> None:
    handle, _stream = peer.run(export_unfinished, peer.dev, peer.dev.signal())
    with still_waiting(dev.import_, handle, timeout=WAIT) as importing:
        dev.close()
        with pytest.raises(xipc.ClosedError):
            importing.result(DEADLINE)


def test_an_exporter_that_closes_and_exits_finishes_what_an_import_waits_for(
    dev: Device, peer: Peer, gates: Any
) -> None:
    kind = dev._context.lasting_kind.name
    handle, _stream = peer.run(export_unfinished, peer.dev, gates[1], kind)
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_(handle, timeout=0)
    with still_waiting(dev.import_, handle, timeout=WAIT) as importing:
        peer.dev.close()
        with still_waiting(peer.exit) as exiting:
            time.sleep(1 + MOMENT)  # for this long, exit waits for any signal's write
            gates[0].set(1)
            assert (exiting.result(DEADLINE), peer.output()) == (0, "")
        assert importing.result(DEADLINE).read() == b"written"


def test_exit_waits_for_no_import_that_has_given_up(dev: Device, peer: Peer, gates: Any) -> None:
    handle, _stream = peer.run(export_unfinished, peer.dev, gates[1])
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_(handle, timeout=0)
    assert (peer.exit(), peer.output()) == (0, "")
