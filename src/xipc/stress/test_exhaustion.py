"""Any call that runs out of memory or of fds says so, loses nothing, and works the next time."""

from collections.abc import Callable
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import Peer
from xipc.contract.probes import contents, filled, with_fewest_fds
from xipc.stress import census

MIB = 1 << 20


def use_everything(backend: str, theirs: str, step: Callable[[Callable[[], Any]], Any]) -> None:
    """Use each part of the API, making every call through `step`, which may starve it."""
    with step(lambda: xipc.open(backend)) as dev:
        tree = [step(dev.signal), step(dev.event)]
        for kind in dev.kinds.values():
            if kind.exportable:
                tree.append(step(lambda kind=kind: filled(dev, b"ours", kind.name)))  # type: ignore[misc]
            if kind.exportable and kind.growable:
                step(lambda: tree[-1].grow(4 * MIB))
        step(lambda: dev.export(tree, name="ours"))
        step(lambda: dev.export(tree, copy=True))
        assert step(lambda: dev.import_("ours"))[-1].read(0, 4) == b"ours"
        imported = step(lambda: dev.import_(theirs))
        onward = step(lambda: dev.export(imported))
        assert step(lambda: dev.import_(onward))[-1].read() == b"theirs"
        rx, tx = step(lambda: dev.receiver("theirs")), step(lambda: dev.sender("frames", 8))
        own = step(lambda: dev.receiver("frames"))
        step(lambda: tx.send(imported[-1]))
        assert (contents(dev, step(own.recv).data), rx.dropped) == (b"theirs", 0)


def short_of_fds(backend: str, theirs: str) -> int:
    refusals = 0

    def step(call: Callable[[], Any]) -> Any:
        nonlocal refusals
        result, refused = with_fewest_fds(call)
        refusals += refused
        return result

    use_everything(backend, theirs, step)
    return refusals


def test_every_call_survives_running_out_of_fds_at_each_step(
    dev: Device, peer: Peer, report: Callable[[str], None]
) -> None:
    kinds = [kind.name for kind in dev.kinds.values() if kind.exportable]
    tree: list[Any] = [dev.signal(), dev.event(), *(filled(dev, b"theirs", kind) for kind in kinds)]
    handle, tx = dev.export(tree), dev.sender("theirs", 8)
    before = peer.run(census.at_rest, peer.dev)
    refusals = peer.run(short_of_fds, dev.backend, handle)
    peer.run(census.returns_to, peer.dev, before)
    assert (refusals > 10, tx.receivers, peer.output()) == (True, [], "")
    tree[0].set(1)
    report(f"{refusals} refusals")


def _fill(dev: Device) -> list[xipc.Buffer]:
    taken, nbytes = [], 1 << 40
    while nbytes >= 64 * MIB:
        if nbytes > (dev._context.driver.free_bytes() or 0):
            nbytes //= 2
            continue
        try:
            taken.append(dev.alloc(nbytes))
        except xipc.DriverError:
            nbytes //= 2
    return taken


def test_every_call_survives_running_out_of_memory(dev: Device) -> None:
    """A GPU is filled. Host memory is sparse, so there each call asks for more than there is."""
    before, fills = census.at_rest(dev), dev._context.driver.free_bytes() is not None
    nbytes = 256 * MIB if fills else 1 << 45
    growing = [dev.alloc(8, kind.name) for kind in dev.kinds.values() if kind.growable]
    source = dev.alloc(256 * MIB if fills else 8)
    calls: list[Callable[[int], object]] = [
        dev.alloc,
        lambda nbytes: dev.empty(nbytes, "uint8"),
        lambda nbytes: dev.sender("frames", nbytes).close(),
        *(buffer.grow for buffer in growing),
        *[lambda nbytes: dev.revoke(dev.export(source, copy=True))] * fills,
    ]
    ballast = _fill(dev)
    for call in calls:
        with pytest.raises(xipc.DriverError, match="out of memory"):
            call(nbytes)
    ballast.clear()
    for call in calls:
        call(256 * MIB)
    for buffer in (*growing, source):
        buffer.close()
    census.returns_to(dev, before)
