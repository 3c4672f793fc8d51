"""Both sides of a publisher's crash and a subscriber's, as in roles.py. Version n is frame n."""

import itertools
import random
import time
from collections import deque
from contextlib import suppress

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import contents, eventually
from xipc.runtime.block import Block
from xipc.runtime.weak import still_alive
from xipc.stress.roles import FRAME, GLANCE, KINDS_OF_FRAME, check_frame, filling, new_frames
from xipc.stress.victim import Victim, holding_a_slot, streams_waiting


def _model(dev: Device) -> dict[str, xipc.Buffer]:
    return {name: dev.alloc(FRAME) for name in "abcd"}


def _check_model(own: dict[str, xipc.Buffer], stream: xipc.Stream, version: int) -> None:
    for array in own.values():
        check_frame(array.read(stream=stream), version)


class _Keeper:
    """Keeps an array of each of the last few versions, where xipc cannot move it."""

    def __init__(self, dev: Device) -> None:
        self._dev, self._kept = dev, deque[tuple[int, xipc.Array]](maxlen=3)

    def keep(self, snapshot: xipc.Snapshot[xipc.Array]) -> None:
        self._kept.append((snapshot.version, next(iter(snapshot.weights.values()))))

    def check(self) -> None:
        for version, array in self._kept:
            check_frame(contents(self._dev, array), version)


def publisher(dev: Device, snapshots: int) -> None:
    pub, stream, frames = dev.publisher("victim", snapshots), dev.stream(), new_frames(dev)
    eventually(lambda: pub.subscribers, "somebody has subscribed")
    for version in itertools.count(1):
        whole = dict.fromkeys("abcd", frames[version % KINDS_OF_FRAME])
        pub.publish(filling(frames, version) if version % 2 else whole, version, stream=stream)
        time.sleep(GLANCE / 4)  # or a single snapshot would hardly ever be on offer


def outlive_publisher(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    stream, own, version, keeper = dev.stream(), _model(dev), 0, _Keeper(dev)
    victim.play(publisher, chance.randint(1, 3))
    if (sub := victim.meet(lambda: dev.subscriber("victim", GLANCE))) is None:
        return None
    with sub:
        with suppress(xipc.PeerLostError):
            while True:
                new = sub.update(own, timeout=DEADLINE, stream=stream)
                assert new and new.meta == new.version > version
                _check_model(own, stream, version := new.version)
                if version % 4 == 1:
                    with sub.latest(timeout=DEADLINE) as snapshot:
                        keeper.keep(snapshot)
        noticed = time.monotonic()
        keeper.check()
        if version:
            _check_model(own, stream, version)
        assert sub.update(own) is None, "a death costs one error"
    return noticed


def subscriber(dev: Device) -> None:
    sub, stream, own = dev.subscriber("survivor"), dev.stream(), _model(dev)
    keeper = _Keeper(dev)
    for turn in itertools.count():
        with sub.latest(stream=stream) as snapshot:
            dev.copy(list(own.values()), list(snapshot.weights.values()), stream)
            moved = snapshot.weights["d"]
            if turn % 2:
                keeper.keep(snapshot)
            holding_a_slot()
        _check_model(own, stream, snapshot.version)
        check_frame(contents(dev, moved), snapshot.version)
        keeper.check()
        new = sub.update(own, timeout=DEADLINE, stream=stream)
        streams_waiting()
        assert new
        _check_model(own, stream, new.version)


def outlive_subscriber(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    """With one or two snapshots, a reader that never let go would stop the publisher for good."""
    stream, frames, own, snapshots = (
        dev.stream(),
        new_frames(dev),
        _model(dev),
        chance.randint(1, 3),
    )
    with dev.publisher("survivor", snapshots) as pub, dev.subscriber("survivor") as sub:

        def relay() -> None:
            weights = dict.fromkeys(own, frames[(pub.version + 1) % KINDS_OF_FRAME])
            untied = iter(weights.items())  # so that one array is small enough to be moved
            given = untied if pub.version % 2 else weights
            version = pub.publish(given, stream=stream, timeout=DEADLINE)
            new = sub.update(own, timeout=DEADLINE, stream=stream)
            assert new and new.version == version
            _check_model(own, stream, version)

        victim.play(subscriber)
        met = False
        while not victim.dead and (not met or len(pub.subscribers) > 1):
            met = met or len(pub.subscribers) > 1
            relay()
        for _ in range(4):
            relay()
        eventually(lambda: pub.subscribers == [sub.id], "the publisher has noticed")
        noticed = time.monotonic()
        eventually(lambda: not _given_up(pub), "what the subscriber kept has been freed")
        return noticed


def _given_up(pub: xipc.Publisher) -> list[Block]:
    assert pub._versions
    return still_alive(pub._versions._given_up)
