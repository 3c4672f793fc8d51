"""An importer with `keep=True` takes an export's name over when its holder goes."""

import os
from collections.abc import Callable
from typing import Any

import pytest

import xipc
from xipc import Device, NotExportableError, WaitTimeoutError
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import (
    contents,
    eventually,
    filled,
    footprint,
    footprint_within,
    held_stream,
    is_allocated,
)
from xipc.sharing.exporting.server import server_in
from xipc.sharing.protocol import names


@pytest.fixture
def lasting(dev: Device, lasting_memory: None) -> str:
    return dev._context.lasting_kind.name


def offer(dev: Device, data: bytes, kind: str, readonly: bool = False) -> int:
    buffer = filled(dev, data, kind)
    dev.export({"w": buffer, "step": 7}, "model", readonly)
    return int(buffer.ptr)


def keep(dev: Device) -> None:
    dev.import_("model", timeout=WAIT, keep=True)


def read(dev: Device) -> bytes:
    return contents(dev, dev.import_("model", timeout=WAIT)["w"])


def part_in(dev: Device) -> list[str]:
    exports = server_in(dev._folder).exports.open_ones(dev)
    return ["holds" if export.name else "stands by" for export in exports if export.heir_to]


def check_nobody_offers_it(dev: Device) -> None:
    with pytest.raises(WaitTimeoutError, match="named 'model'"):
        dev.import_("model", timeout=0.3)


_ENDINGS: dict[str, Callable[[Peer], object]] = {
    "kill": Peer.kill,
    "exit": Peer.exit,
    "close": lambda peer: peer.dev.close(),
}


@pytest.mark.parametrize("ending", _ENDINGS)
def test_the_name_passes_on_with_the_same_memory(
    dev: Device, peer: Peer, third: Peer, lasting_kind: str, ending: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting_kind)
    kept = third.dev.import_("model", keep=True)
    _ENDINGS[ending](peer)
    later = dev.import_("model", timeout=WAIT)
    assert (later["w"].read()[:5], later["step"]) == (b"first", 7)
    later["w"].write(b"again")
    assert kept["w"].read() == b"again"


def test_it_stays_read_only(dev: Device, peer: Peer, third: Peer, lasting: str) -> None:
    if not dev.kinds[lasting].enforces_readonly:
        pytest.skip("the backend declares no lasting kind that enforces read-only")
    peer.run(offer, peer.dev, b"first", lasting, True)
    third.run(keep, third.dev)
    peer.kill()
    later = dev.import_("model", timeout=WAIT)["w"]
    with pytest.raises(ValueError, match="read-only"):
        later.write(b"again")
    assert later.read() == b"first"


def test_of_several_one_wins_and_the_rest_stand_by_for_it(
    dev: Device, spawn: Callable[..., Peer], lasting: str
) -> None:
    holder, *others = (spawn() for _ in range(4))
    holder.run(offer, holder.dev, b"first", lasting)
    for each in others:
        each.run(keep, each.dev)
    while others:
        holder.kill()
        assert read(dev) == b"first"
        parts = [each.run(part_in, each.dev) for each in others]
        assert sorted(parts) == [["holds"]] + [["stands by"]] * (len(others) - 1)
        holder = others.pop(parts.index(["holds"]))
    holder.kill()
    check_nobody_offers_it(dev)


def test_a_new_importer_waits_through_the_change(
    dev: Device, peer: Peer, third: Peer, spawn: Callable[..., Peer], lasting: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    third.run(keep, third.dev)
    late = spawn()
    with third.stopped():
        peer.kill()
        late.begin(read, late.dev)
        check_nobody_offers_it(dev)
    assert late.result() == b"first"


def test_a_successors_mappings_are_not_taken_for_those_of_its_own_exports(
    dev: Device, peer: Peer, third: Peer, lasting: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    own = third.dev.export([third.run(filled, third.dev, b"other", lasting) for _ in range(12)])
    third.run(keep, third.dev)
    peer.kill()
    held = dev.import_(own)
    assert (read(dev), held[0].read()) == (b"first", b"other")


@pytest.mark.parametrize("how", ["revoked", "replaced"])
@pytest.mark.parametrize("by", ["its exporter", "a successor"])
def test_what_was_withdrawn_never_comes_back_though_a_standby_slept_through_it(
    dev: Device,
    peer: Peer,
    third: Peer,
    spawn: Callable[..., Peer],
    lasting: str,
    how: str,
    by: str,
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    kept, holder = third.dev.import_("model", keep=True), peer
    with third.stopped():
        if by == "a successor":
            holder = spawn()
            holder.run(keep, holder.dev)
            peer.kill()
            assert read(dev) == b"first"
        if how == "replaced" or by == "a successor":
            holder.run(offer, holder.dev, b"newer", lasting)
        if how == "revoked":
            holder.dev.revoke("model")
        holder.kill()
    eventually(lambda: not third.run(part_in, third.dev), "the standby to stop")
    check_nobody_offers_it(dev)
    assert kept["w"].read() == b"first"


def test_a_new_exporter_that_comes_first_ends_the_old_export(
    dev: Device, peer: Peer, third: Peer, lasting: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    third.run(keep, third.dev)
    with third.stopped():
        peer.kill()
        offer(dev, b"newer", lasting)
    eventually(lambda: not third.run(part_in, third.dev), "the standby to stop")
    assert third.run(read, third.dev) == b"newer"


@pytest.mark.parametrize("leave", ["revoke", "close"])
def test_a_successor_that_lets_go_leaves_it_to_the_others(
    dev: Device, peer: Peer, third: Peer, lasting: str, leave: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    with xipc.open(dev.backend) as ours:
        kept = ours.import_("model", keep=True)["w"].view(5, "uint8")
        peer.kill()
        third.run(keep, third.dev)
        assert part_in(ours) == ["holds"]
        ours.revoke("model") if leave == "revoke" else ours.close()
        eventually(lambda: third.run(part_in, third.dev) == ["holds"], "the name to pass on")
    assert read(dev) == contents(dev, kept) == b"first"


def test_the_first_exporter_holds_its_memory_until_the_last_import_of_it_has_gone(
    dev: Device, peer: Peer, third: Peer, lasting: str
) -> None:
    with xipc.open(dev.backend) as first:
        ptr = offer(first, b"first", lasting)
        peer.run(keep, peer.dev)
    eventually(lambda: peer.run(part_in, peer.dev) == ["holds"], "the name to pass on")
    last = third.dev.import_("model")
    peer.kill()
    with pytest.raises(WaitTimeoutError, match="1 import"):
        dev.wait_released("model", timeout=1)
    del last
    third.collect()
    dev.wait_released("model", timeout=WAIT)
    eventually(lambda: not is_allocated(dev, ptr), "the memory to be freed")


def keep_often_and_close(backend: str) -> list[str]:
    with xipc.open(backend) as dev:
        for _ in range(20):
            keep(dev)
        return part_in(dev)


def test_keeping_again_adds_nothing_and_closing_leaves_nothing(
    peer: Peer, third: Peer, lasting: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    assert third.run(keep_often_and_close, third.backend) == ["stands by"]
    third.dev.empty_cache()
    before = third.run(footprint)
    for _ in range(5):
        third.run(keep_often_and_close, third.backend)
    peer.dev.wait_released("model", timeout=WAIT)
    eventually(lambda: third.run(footprint_within, before), "the standbys' fds to close")


def fork_a_sleeper() -> int:
    if not (pid := os.fork()):
        os.read(os.pipe()[0], 1)
    return pid


def test_a_holders_forked_child_does_not_hide_its_death(
    dev: Device, peer: Peer, third: Peer, lasting: str
) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    third.run(keep, third.dev)
    child = peer.run(fork_a_sleeper)
    try:
        peer.kill()
        assert read(dev) == b"first"
    finally:
        os.kill(child, 9)


def test_memory_that_was_never_filled_is_not_kept(dev: Device, peer: Peer, lasting: str) -> None:
    stream, _gate = peer.run(held_stream, peer.dev)
    peer.dev.export(peer.dev.alloc(8, lasting), "model", stream=stream)
    with pytest.raises(WaitTimeoutError, match="has yet to fill"):
        dev.import_("model", timeout=0.3, keep=True)
    peer.kill()
    check_nobody_offers_it(dev)
    assert not part_in(dev)


def test_a_kind_that_does_not_outlive_its_exporter_is_refused_with_the_remedy(
    dev: Device, peer: Peer, shared_kind: str
) -> None:
    peer.run(offer, peer.dev, b"first", shared_kind)
    if dev.kinds[shared_kind].outlives_exporter:
        keep(dev)
    else:
        with pytest.raises(NotExportableError, match=f"'{shared_kind}' memory.*readonly=True"):
            keep(dev)
    assert len(part_in(dev)) == dev.kinds[shared_kind].outlives_exporter


def offer_unfit(dev: Device, what: str, kind: str) -> Any:
    if what == "channel":
        return dev.sender("model", 8)
    tree = dev.signal() if what == "signal" else dev.alloc(8, kind)
    tree = dev.import_("other") if what == "imported" else tree
    return dev.export(tree, "model", once=what == "once", ttl=WAIT if what == "ttl" else None)


@pytest.mark.parametrize("what", ["channel", "signal", "once", "ttl", "imported"])
def test_what_ends_with_its_owner_is_refused_and_is_not_used_up(
    dev: Device, peer: Peer, lasting: str, what: str
) -> None:
    dev.export(dev.alloc(8, lasting), "other")
    _made = peer.run(offer_unfit, peer.dev, what, lasting)
    with pytest.raises(NotExportableError, match=f"cannot keep 'model'.*{what}"):
        keep(dev)
    assert names.look_up(dev._folder, "model") and not part_in(dev)


def test_an_import_that_fails_keeps_nothing(dev: Device, peer: Peer, lasting: str) -> None:
    peer.run(offer, peer.dev, b"first", lasting)
    with pytest.raises(ValueError, match="framework"):
        dev.import_("model", "nothing", keep=True)  # type: ignore[call-overload]
    with pytest.raises(ValueError, match="not a handle"):
        dev.import_(dev.export(1), keep=True)
    with pytest.raises(ValueError, match="no on_lost"):
        dev.import_("model", keep=True, on_lost=print)
    assert not part_in(dev)
    peer.dev.wait_released("model", timeout=WAIT)
