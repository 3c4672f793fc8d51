"""A copy is right, or an error, if the process that it is from is killed meanwhile."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import contents, filled, held_stream, pattern
from xipc.memory import private
from xipc.transfer.copies import Moves

DATA = pattern(1024)
Take = Callable[..., Any]


def message(dev: Device, peer: Peer) -> Take:
    tx, rx = peer.dev.sender("c", 4096), dev.receiver("c", copy=True)
    tx.send(peer.run(filled, peer.dev, DATA))
    return lambda stream=None, kept=tx: rx.recv(timeout=WAIT, stream=stream).data


def item(dev: Device, peer: Peer) -> Take:
    theirs, q = peer.dev.queue("q", create=True, nbytes=4096), dev.queue("q")
    theirs.put(peer.run(filled, peer.dev, DATA))
    return lambda stream=None, kept=theirs: q.get(timeout=WAIT, stream=stream).data


def sent(dev: Device, peer: Peer) -> tuple[Any, xipc.Receiver]:
    tx, rx = peer.dev.sender("c", 4096, 4), dev.receiver("c", copy=True)
    tx.send_all({"w": peer.run(filled, peer.dev, DATA)}, direct=False)
    return tx, rx


def recv_all(dev: Device, peer: Peer) -> Take:
    tx, rx = sent(dev, peer)
    return lambda kept=tx: next(rx.recv_all(timeout=WAIT))[1]


def recv_into(dev: Device, peer: Peer) -> Take:
    (tx, rx), target = sent(dev, peer), dev.alloc(len(DATA))
    return lambda kept=tx: rx.recv_into({"w": target}, timeout=WAIT) or target


def published(dev: Device, peer: Peer) -> tuple[Any, xipc.Subscriber]:
    pub, sub = peer.dev.publisher("p"), dev.subscriber("p")
    pub.publish({"w": peer.run(filled, peer.dev, DATA)})
    return pub, sub


def latest(dev: Device, peer: Peer) -> Take:
    pub, sub = published(dev, peer)

    def take(stream: object = None, kept: object = pub) -> object:
        with sub.latest(timeout=WAIT, stream=stream) as snapshot:
            return snapshot.weights["w"]

    return take


def update(dev: Device, peer: Peer) -> Take:
    (pub, sub), target = published(dev, peer), dev.alloc(len(DATA))
    return lambda stream=None, kept=pub: (
        sub.update({"w": target}, timeout=WAIT, stream=stream) and target
    )


def after_a_kill(peer: Peer, owner: type, name: str) -> AbstractContextManager[object]:
    method = getattr(owner, name)

    def kill_first(*arguments: object) -> object:
        peer.kill()
        return method(*arguments)

    return mock.patch.object(owner, name, kill_first)


@pytest.mark.parametrize("offer", [message, item, recv_all, recv_into, latest, update])
def test_a_kill_just_before_the_copy(dev: Device, spawn: Callable[..., Peer], offer: Any) -> None:
    take = offer(dev, peer := spawn())
    lasting = dev._context.lasting_kind.outlives_exporter
    with (
        nullcontext() if lasting else pytest.raises(xipc.PeerLostError, match="does not outlive"),
        after_a_kill(peer, private._Pools, "take"),
        after_a_kill(peer, Moves, "enqueue"),
    ):
        assert contents(dev, take()) == DATA


@pytest.mark.parametrize("offer", [message, item, latest, update])
def test_a_kill_while_the_readers_stream_is_held(
    dev: Device, spawn: Callable[..., Peer], offer: Any
) -> None:
    take = offer(dev, peer := spawn())
    stream, gate = held_stream(dev)
    array = take(stream)
    peer.kill()
    gate.set(1)
    stream.synchronize(WAIT)
    assert contents(dev, array) == DATA
