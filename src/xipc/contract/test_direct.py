"""Direct transfers: receivers copy straight from the sender's arrays."""

from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, eventually, filled, held_stream, pattern
from xipc.contract.reuse import reused_peer
from xipc.contract.waits import still_waiting
from xipc.sharing.importing.client import open_connections

SLOT = 256

peer = pytest.fixture(reused_peer)


def slots_used(tx: xipc.Sender) -> int:
    return tx._checked().published


def transfer(tx: xipc.Sender, source: Any, peer: Peer, rx: Any, target: Any) -> None:
    peer.begin(rx.recv_into, {"w": target}, timeout=WAIT)
    tx.send_all({"w": source}, direct=True, timeout=WAIT)
    peer.result()


def mappings_kept() -> list[int]:
    return [
        block.id for each in open_connections() for kept in each.kept.values() for block in kept
    ]


def test_what_can_be_exported_skips_the_ring_and_stays_mapped(
    dev: Device, peer: Peer, kind: str
) -> None:
    nbytes = min(100 * SLOT, dev.kinds[kind].max_nbytes or 100 * SLOT)
    tx, rx = dev.sender("weights", SLOT, slots=1), peer.dev.receiver("weights")
    source, gaps = dev.alloc(nbytes, kind), filled(dev, b"g.a.p.s.").view(4, "uint8", 0, [2])
    targets, kept = {"gaps": peer.dev.alloc(4), "w": peer.dev.alloc(nbytes)}, []
    for step in range(3):
        source.write(pattern(nbytes, step))
        before = slots_used(tx)
        peer.begin(rx.recv_into, targets, timeout=WAIT)
        tx.send_all({"gaps": gaps, "w": source}, step, direct=True, timeout=WAIT)
        assert peer.result() == step
        assert [target.read() for target in targets.values()] == [b"gaps", pattern(nbytes, step)]
        kept.append(peer.run(mappings_kept))
    assert kept[0] == kept[2]
    if dev.kinds[kind].exportable and kind not in ("pinned", "signal"):
        assert (slots_used(tx) - before, len(kept[0])) == (3, 1)


def test_release_mappings_lets_the_memory_go(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT), peer.dev.receiver("weights")
    target = peer.dev.alloc(4)
    for data, let_go in ((b"once", tx.release_mappings), (b"more", tx.close)):
        source = filled(dev, data)
        ptr = source.ptr
        transfer(tx, source, peer, rx, target)
        assert (target.read(), len(peer.run(mappings_kept))) == (data, 1)
        source.close()
        let_go()
        if data == b"once":
            assert (peer.run(mappings_kept), dev.inspect(ptr).kind) == ([], "pageable")
    eventually(lambda: not peer.run(mappings_kept), "a closed sender's arrays are unmapped")


def test_a_receiver_that_has_emptied_its_cache_maps_again(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT), peer.dev.receiver("weights")
    source, target = dev.alloc(3), peer.dev.alloc(3)
    for data in (b"one", b"two"):
        source.write(data)
        transfer(tx, source, peer, rx, target)
        peer.dev.empty_cache()
        assert (target.read(), peer.run(mappings_kept)) == (data, [])


def slowly(dev: Device, rx: xipc.Receiver, gate: Any) -> bytes:
    """Its stream reads the array only when the gate opens."""
    landed, stream = dev.alloc(3), dev.stream()
    for _, view in rx.recv_all(stream=stream, timeout=WAIT):
        gate.wait_on(stream, 1)
        dev.copy(landed, view, stream)
    return landed.read(stream=stream)


@pytest.mark.usefixtures("stream_waits")
def test_the_send_returns_only_when_receivers_have_finished(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT), peer.dev.receiver("weights")
    source = filled(dev, b"old")
    gate = dev.signal()
    peer.begin(slowly, peer.dev, rx, peer.dev.import_(dev.export(gate, readonly=False)))
    with still_waiting(tx.send_all, {"w": source}, direct=True, timeout=WAIT) as sending:
        gate.set(1)
        sending.result()
    source.write(b"new")
    assert peer.result() == b"old"


def test_receivers_read_only_after_the_senders_stream(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT, slots=8), peer.dev.receiver("weights")
    source, newer, target = filled(dev, b"old"), filled(dev, b"new"), peer.dev.alloc(3)
    transfer(tx, source, peer, rx, target)
    theirs, (stream, gate) = peer.dev.stream(), held_stream(dev)
    dev.copy(source, newer, stream)
    peer.begin(rx.recv_into, {"w": target}, stream=theirs, timeout=WAIT)
    with still_waiting(
        tx.send_all, {"w": source}, direct=True, stream=stream, timeout=WAIT
    ) as sending:
        gate.set(1)
        sending.result()
    peer.result()
    assert target.read(stream=theirs) == b"new"


def test_a_receiver_that_comes_after_a_time_out_writes_nothing(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT, slots=8), peer.dev.receiver("weights")
    source, target = filled(dev, b"one"), peer.dev.alloc(3)
    transfer(tx, source, peer, rx, target)
    with pytest.raises(xipc.WaitTimeoutError, match=f"receiver {rx.id} to release"):
        tx.send_all({"w": source}, direct=True, timeout=MOMENT)
    source.write(b"bad")
    with pytest.raises(xipc.PeerLostError, match="gave up") as caught:
        rx.recv_into({"w": target}, timeout=WAIT)
    assert (vars(caught.value), target.read()) == ({"written": [], "damaged": []}, b"one")


def refuse_imports(dev: Device, refuse: bool) -> None:
    def refused(*args: object) -> None:
        raise xipc.InvalidHandleError("as in another container")

    vars(dev._context.driver).pop("import_memory", None)
    if refuse:
        vars(dev._context.driver)["import_memory"] = refused


def test_a_receiver_that_cannot_map_gets_it_through_the_ring(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT), peer.dev.receiver("weights")
    source, target = dev.alloc(10 * SLOT), peer.dev.alloc(10 * SLOT)
    peer.run(refuse_imports, peer.dev, True)
    try:
        for step in range(2):
            source.write(pattern(10 * SLOT, step))
            transfer(tx, source, peer, rx, target)
            assert target.read() == pattern(10 * SLOT, step)
    finally:
        peer.run(refuse_imports, peer.dev, False)
    assert peer.output().count("go through the ring: as in another container") == 1


def test_the_last_receivers_death_fails_the_transfer(dev: Device, third: Peer) -> None:
    tx, _rx = dev.sender("weights", SLOT), third.dev.receiver("weights")
    with still_waiting(tx.send_all, {"w": dev.alloc(8)}, direct=True, timeout=WAIT) as sending:
        third.kill()
        with pytest.raises(xipc.PeerLostError, match="in the middle of the transfer"):
            sending.result()


@pytest.mark.parametrize("mapped_before", [False, True])
def test_the_senders_death_before_its_arrays_are_read_is_a_lost_peer(
    dev: Device, third: Peer, mapped_before: bool, caplog: pytest.LogCaptureFixture
) -> None:
    tx, rx = third.dev.sender("weights", SLOT, slots=8), dev.receiver("weights")
    source, target = {"w": third.dev.alloc(8)}, {"w": dev.alloc(8)}
    if mapped_before:
        third.begin(tx.send_all, source, direct=True, timeout=WAIT)
        rx.recv_into(target, timeout=WAIT)
        third.result()
    filled = rx._checked().filled.cell
    lent_in = filled.promised() + 2
    third.begin(tx.send_all, source, direct=True, timeout=WAIT)
    eventually(lambda: filled.value() == lent_in, "the sender waits for this receiver")
    third.kill()
    eventually(lambda: not mappings_kept(), "this process has noticed")
    with pytest.raises(xipc.PeerLostError) as caught:
        rx.recv_into(target, timeout=WAIT)
    assert vars(caught.value) == {"written": [], "damaged": []}
    assert "through the ring" not in caplog.text


def load(dev: Device, rx: xipc.Receiver) -> list[tuple[str, str, bytes]]:
    return [(name, a.dtype, contents(dev, a)) for name, a in rx.recv_all(timeout=WAIT)]


@pytest.mark.parametrize("direct", [False, True])
def test_a_loader_gets_every_name_and_tied_bytes_go_once(
    dev: Device, peer: Peer, direct: bool
) -> None:
    tx, rx = dev.sender("weights", SLOT), peer.dev.receiver("weights")
    large, small = filled(dev, data := pattern(10 * SLOT)), filled(dev, b"small")
    one = filled(dev, b"\0\0\x80\x3f").view(1, "float32")
    weights = {"a": large, "b": small, "one": one, "a2": large, "b2": small, "a3": large}
    peer.begin(load, peer.dev, rx)
    tx.send_all(weights, dtype="bfloat16", direct=direct, timeout=WAIT)
    whole = {"a": ("uint8", data), "b": ("uint8", b"small"), "o": ("bfloat16", b"\x80\x3f")}
    assert peer.result() == [(name, *whole[name[0]]) for name in weights]
    assert slots_used(tx) == (4 if direct else 14)
