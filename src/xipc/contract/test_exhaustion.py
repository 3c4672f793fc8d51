"""Running out of file descriptors, at every step, is a clear error and loses nothing."""

from collections.abc import Callable
from typing import Any

from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import eventually, filled, footprint, footprint_within, with_fewest_fds


def three_buffers(dev: Device, kind: str) -> list[Any]:
    return [filled(dev, bytes([n]) * 8, kind) for n in range(3)]


def warm_up(peer: Peer) -> Any:
    """Keep the result: it is freed in the background, and its fd could come back in a squeeze."""
    buffer = peer.dev.alloc(8)
    buffer.read()
    return buffer


def squeeze(peer: Peer, call: Callable[[], Any]) -> Any:
    result, refusals = with_fewest_fds(call, peer.run)
    assert refusals, "it needed no fd, so the limit was not tested"
    return result


def test_an_importer_runs_out(dev: Device, peer: Peer, third: Peer) -> None:
    kept = peer.dev.import_(third.dev.export([third.dev.alloc(8), third.dev.signal()]))
    kept[0].read()
    limit = peer.run(footprint)
    handle = dev.export([*three_buffers(dev, "auto"), dev.signal()], once=True)
    imported = squeeze(peer, lambda: peer.dev.import_(handle))
    assert [buffer.read() for buffer in imported[:3]] == [bytes([n]) * 8 for n in range(3)]
    del imported
    eventually(lambda: peer.run(footprint_within, limit), "the importer has leaked nothing")


def test_an_exporter_runs_out(dev: Device, peer: Peer) -> None:
    buffers = peer.run(three_buffers, peer.dev, "auto")
    handle = squeeze(peer, lambda: peer.dev.export(buffers, name="tight"))
    imported = squeeze(peer, lambda: dev.import_(handle))
    assert [buffer.read() for buffer in imported] == [bytes([n]) * 8 for n in range(3)]


def test_the_first_share_of_a_kind_survives_it(peer: Peer, third: Peer, shared_kind: str) -> None:
    """A driver sets up what a kind needs at its first use, and may not try that twice."""
    buffer = peer.run(filled, peer.dev, b"first", shared_kind)
    _kept = warm_up(third)
    handle = squeeze(peer, lambda: peer.dev.export(buffer, once=True))
    assert squeeze(third, lambda: third.dev.import_(handle)).read() == b"first"
    assert [(each.exit(), each.output()) for each in (third, peer)] == [(0, "")] * 2


def test_the_first_share_of_an_event_survives_it(peer: Peer, third: Peer) -> None:
    _kept = warm_up(peer), warm_up(third)
    event = squeeze(peer, peer.dev.event)
    event.record(None)
    handle = squeeze(peer, lambda: peer.dev.export(event))
    imported = squeeze(third, lambda: third.dev.import_(handle))
    imported.wait(DEADLINE / 2)
    assert imported.done
