"""Both sides of each crash: what the victim does until it is killed, and what its peer checks.

A peer's function returns the time at which it noticed, or `None` if it had nothing yet to lose.
"""

import itertools
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually, filled, pattern
from xipc.device import context_in
from xipc.runtime.hints import Policy
from xipc.stress.victim import Victim, holding_a_slot, streams_waiting

FRAME, KINDS_OF_FRAME = 1 << 16, 5
_FRAMES = [pattern(FRAME, seed) for seed in range(KINDS_OF_FRAME)]
_CHUNKS = 260  # so many fds that they need more than one packet
GLANCE = 0.01
_Kept = deque[tuple[xipc.Array, int]]


def new_frames(dev: Device) -> list[xipc.Buffer]:
    return [filled(dev, data) for data in _FRAMES]


def check_frame(found: bytes, number: int) -> None:
    assert found == _FRAMES[number % KINDS_OF_FRAME], f"frame {number} has wrong bytes, undetected"


def make_table(dev: Device, kind: str, many_fds: bool) -> dict[str, Any]:
    """One side puts frame n in the cell and raises `ready`. The other checks it, raises `seen`."""
    table: dict[str, Any] = {"cell": filled(dev, _FRAMES[0], kind)}
    if many_fds:
        table["ballast"] = [dev.alloc(8, "pinned") for _ in range(_CHUNKS)]
    return {**table, "ready": dev.signal(), "seen": dev.signal()}


def _fill_turns(dev: Device, table: dict[str, Any]) -> Iterator[None]:
    stream, frames = dev.stream(), new_frames(dev)
    for turn in itertools.count(1):
        table["seen"].wait_on(stream, turn - 1)
        dev.copy(table["cell"], frames[turn % KINDS_OF_FRAME], stream)
        table["ready"].set_on(stream, turn)
        streams_waiting()
        table["seen"].wait(turn - 1, DEADLINE)
        yield


def _check_turns(dev: Device, table: dict[str, Any], lasting: bool) -> Iterator[None]:
    """Ends by `PeerLostError`, with a wait pending on its stream, which must then drain."""
    stream, landed = dev.stream(), dev.alloc(FRAME)
    try:
        for turn in itertools.count(table["seen"].value + 1):
            table["ready"].wait_on(stream, turn)
            if lasting:  # other memory may not be touched once its owner has gone
                dev.copy(landed, table["cell"], stream)
            table["ready"].wait(turn, DEADLINE)
            if lasting:
                check_frame(landed.read(stream=stream), turn)
            table["seen"].set(turn)
            yield
    except xipc.PeerLostError:
        stream.synchronize(DEADLINE)
        raise


def exporter(dev: Device, table: dict[str, Any]) -> None:
    dev.export(table, name="victim")  # the name's last holder has only just been killed
    for _ in _fill_turns(dev, table):
        dev.revoke(dev.export(table["cell"], name="passing"))


def outlive_exporter(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    kind = dev.kinds[chance.choice([kind.name for kind in dev.kinds.values() if kind.exportable])]
    many_fds, stream = victim.moment == "between fd batches", dev.stream()
    victim.play(exporter, victim.peer.run(make_table, victim.peer.dev, kind.name, many_fds))
    if (table := victim.meet(lambda: dev.import_("victim", timeout=GLANCE, stream=stream))) is None:
        return None
    with suppress(xipc.PeerLostError):
        for _ in _check_turns(dev, table, kind.outlives_exporter):
            with suppress(xipc.WaitTimeoutError):  # by name, it waits for the next holder
                dev.import_("victim", timeout=GLANCE, stream=stream)
    return time.monotonic()


def importer(dev: Device, handle: str) -> None:
    for _ in _fill_turns(dev, dev.import_(handle)):
        dev.import_(handle)


def outlive_importer(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    kind = chance.choice([kind.name for kind in dev.kinds.values() if kind.exportable])
    table = make_table(dev, kind, victim.moment == "between fd batches")
    handle = dev.export(table)
    victim.play(importer, handle)
    with suppress(xipc.PeerLostError):
        while not victim.dead:
            with suppress(xipc.WaitTimeoutError):  # nothing fails unless its import succeeded
                table["ready"].wait(1, GLANCE)
                break
        if table["ready"].value:
            for _ in _check_turns(dev, table, lasting=True):
                pass
    dev.revoke(handle)
    dev.wait_released(handle, DEADLINE)
    return time.monotonic()


def sender(dev: Device, policy: Policy, transfers: bool, direct: bool) -> None:
    tx, stream, frames = dev.sender("victim", FRAME, policy=policy), dev.stream(), new_frames(dev)
    own = {name: dev.alloc(FRAME) for name in "abcd" if direct}
    tx.wait_for_receivers(1, DEADLINE)
    for number in itertools.count(1):
        if direct:  # it refills its arrays as soon as the call returns
            dev.copy(list(own.values()), [frames[number % KINDS_OF_FRAME]] * len(own), stream)
            tx.send_all(own, number, direct=True, stream=stream)
            streams_waiting()
            holding_a_slot()
            continue
        if transfers:
            tx.send_all(filling(frames, number), number, stream=stream)
            continue
        with tx.reserve(FRAME, "uint8", number, stream=stream) as out:
            dev.copy(out, frames[number % KINDS_OF_FRAME], stream)
            holding_a_slot()
        streams_waiting()


def filling(frames: list[xipc.Buffer], number: int) -> Iterator[tuple[str, xipc.Buffer]]:
    for name in "abcd":
        yield name, frames[number % KINDS_OF_FRAME]
        holding_a_slot()
        streams_waiting()


def _receive_one(
    dev: Device, rx: xipc.Receiver, stream: xipc.Stream, landed: xipc.Buffer, kept: _Kept
) -> int:
    """It keeps the last few frames, so that the sender has to add slots."""
    with rx.recv(stream=stream, timeout=DEADLINE) as message:
        dev.copy(landed, message.data, stream)
        streams_waiting()
        holding_a_slot()
        kept.append((message.data, message.meta))
    check_frame(landed.read(stream=stream), message.meta)
    _check_kept(dev, kept, stream, landed)
    return message.seq


def _check_kept(dev: Device, kept: _Kept, stream: xipc.Stream, landed: xipc.Buffer) -> None:
    for array, number in kept:
        dev.copy(landed, array, stream)
        check_frame(landed.read(stream=stream), number)


def outlive_sender(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    policy, transfers = chance.choice([("block", False), ("block", True), ("latest", False)])
    stream, own = dev.stream(), {name: dev.alloc(FRAME) for name in "abcd"}
    victim.play(sender, policy, transfers, transfers and chance.random() < 0.5)
    if (rx := victim.meet(lambda: dev.receiver("victim", GLANCE))) is None:
        return None
    number, kept = 0, _Kept(maxlen=chance.choice([0, 1, 4]))
    try:
        with rx:
            for number in itertools.count(1):
                if transfers:
                    assert rx.recv_into(own, stream=stream, timeout=DEADLINE) == number
                    check_frame(own["d"].read(stream=stream), number)
                else:
                    seq = _receive_one(dev, rx, stream, own["a"], kept)
                    assert policy == "latest" or seq == number, "a message was lost"
    except xipc.PeerLostError as error:
        stream.synchronize(DEADLINE)
        for name in getattr(error, "written", ()):
            check_frame(own[name].read(), number)
    noticed = time.monotonic()
    if context_in(dev).lasting_kind.outlives_exporter:
        _check_kept(dev, kept, stream, own["a"])
    return noticed


def receiver(dev: Device, copy: bool | None, keeps: int) -> None:
    rx, stream, landed = dev.receiver("survivor", copy=copy), dev.stream(), dev.alloc(FRAME)
    kept = _Kept(maxlen=keeps)
    while True:
        _receive_one(dev, rx, stream, landed, kept)


def outlive_receiver(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    """A second receiver must get every frame, whole, throughout."""
    stream, frames, landed = dev.stream(), new_frames(dev), dev.alloc(FRAME)
    policy: Policy = chance.choice(["block", "latest"])
    numbers = itertools.count(1)
    with dev.sender("survivor", FRAME, policy=policy) as tx, dev.receiver("survivor") as rx:

        def relay() -> None:
            number = next(numbers)
            tx.send(frames[number % KINDS_OF_FRAME], number, stream=stream, timeout=DEADLINE)
            assert _receive_one(dev, rx, stream, landed, _Kept(maxlen=0)) == number

        victim.play(receiver, chance.choice([None, False, False]), chance.choice([0, 1, 6]))
        met = False
        while not victim.dead and (not met or len(tx.receivers) > 1):
            met = met or len(tx.receivers) > 1
            relay()
        for _ in range(tx.slots + 1):
            relay()
        eventually(lambda: tx.receivers == [rx.id], "the sender has noticed")
        noticed, newest = time.monotonic(), (policy == "latest") * FRAME
        eventually(lambda: tx.stats().used_bytes == newest, "all that it kept has come back")
        return noticed
