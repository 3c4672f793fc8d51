"""Many processes, many threads and many cycles, with flat memory."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import contents, filled, pattern
from xipc.runtime.reaper import IDLE
from xipc.stress import census

_LONG_DEADLINE = 3600.0
Report = Callable[[str], None]


def import_at_the_signal(backend: str, start: str, handle: str) -> Any:
    dev = xipc.open(backend)
    dev.import_(start).wait(1, _LONG_DEADLINE)
    return dev.import_(handle)


def test_many_importers_share_one_export(
    dev: Device, spawn: Callable[..., Peer], long: bool, report: Report
) -> None:
    before, count = census.at_rest(dev), 64 if long else 12
    with filled(dev, pattern(1 << 20)) as buffer, dev.signal() as start, dev.signal() as turn:
        handles = dev.export(start, readonly=True), dev.export([buffer, turn])
        peers = [spawn() for _ in range(count)]
        for peer in peers:
            peer.dev.alloc(8)
            peer.begin(import_at_the_signal, dev.backend, *handles)
        start.set(1)
        imports = [peer.result() for peer in peers]
        for number, (imported, their_turn) in enumerate(imports):
            assert imported.read() == pattern(1 << 20)
            their_turn.wait(number, DEADLINE / 2)
            their_turn.set(number + 1)
        assert turn.value == count
    for peer in peers:
        peer.close()
    for handle in handles:
        dev.revoke(handle)
        dev.wait_released(handle, DEADLINE)
    census.returns_to(dev, before)
    report(f"{count} importers")


def _churn(dev: Device, theirs: list[str], ours: list[str], seed: int, steps: int) -> int:
    """Handle n is of the byte n. Other threads revoke and replace ours, and close our imports."""
    chance, imported = random.Random(seed), 0
    for _ in range(steps):
        number = chance.randrange(len(ours))
        with suppress(xipc.StaleHandleError, xipc.ClosedError):
            buffer, signal = dev.import_(chance.choice([theirs, ours])[number])
            victim, _shared[number] = _shared.get(number), buffer
            imported += 1
            signal.close()
            if victim is not None:
                victim.close()
            assert buffer.read() == bytes([number])
        if chance.random() < 0.25:
            with _swapping:
                old, ours[number] = ours[number], _export_byte(dev, number)
            dev.revoke(old)
    return imported


_shared: dict[int, xipc.Buffer] = {}
_swapping = threading.Lock()


def _export_byte(dev: Device, number: int) -> str:
    return dev.export([filled(dev, bytes([number])), dev.signal()])


def test_threads_import_close_and_revoke_at_once(
    dev: Device, peer: Peer, long: bool, chance: random.Random, report: Report
) -> None:
    theirs = [peer.run(_export_byte, peer.dev, number) for number in range(4)]
    before, steps = census.at_rest(dev), 2000 if long else 100
    ours = [_export_byte(dev, number) for number in range(4)]
    with ThreadPoolExecutor(16) as pool:
        seeds = [chance.getrandbits(32) for _ in range(16)]
        threads = [pool.submit(_churn, dev, theirs, ours, seed, steps) for seed in seeds]
        imported = sum(thread.result(_LONG_DEADLINE if long else DEADLINE) for thread in threads)
    _shared.clear()
    for handle in ours:
        dev.revoke(handle)
    for handle in theirs:
        peer.dev.wait_released(handle, DEADLINE / 2)
    assert imported > 8 * steps
    census.returns_to(dev, before)
    report(f"16 threads made {imported:,} imports")


def _stays_flat(dev: Device, peer: Peer, run: Callable[[int], None], count: int) -> str:
    """A tenth of the cycles warms up. After that, caches may grow, but not with each cycle."""

    def measure() -> list[tuple[int, int]]:
        time.sleep(2 * IDLE)
        return [census.heap(), peer.run(census.heap)]

    run(count // 10)
    before = measure()
    run(count)
    grown = [
        (now[0] - then[0], now[1] - then[1]) for now, then in zip(measure(), before, strict=True)
    ]
    blocks, nbytes = (max(column) for column in zip(*grown, strict=True))
    assert blocks < min(count // 10, 2000)
    assert nbytes < 8 << 20
    return f"the larger growth was {blocks} Python blocks and {nbytes >> 10} KiB"


def import_each(dev: Device, rx: xipc.Receiver, count: int) -> None:
    for number in range(count):
        with rx.recv(timeout=DEADLINE) as message:
            buffer, signal = dev.import_(message.meta)
            with signal:
                assert buffer.read() == bytes([number % 256])
                signal.set(1)


def test_export_and_import_cycles_keep_memory_flat(
    dev: Device, peer: Peer, long: bool, report: Report
) -> None:
    tx, rx = dev.sender("handles", 1), peer.dev.receiver("handles")
    source = filled(dev, bytes(range(256)))

    def run(count: int) -> None:
        peer.begin(import_each, peer.dev, rx, count)
        for number in range(count):
            signal, at = dev.signal(), number % 256
            copy = number % 16 == 0  # now and then a new allocation
            tx.send(None, dev.export([source[at : at + 1], signal], once=True, copy=copy))
            signal.wait(1, DEADLINE)
        peer.result()

    count = 100_000 if long else 3000
    report(f"{count:,} cycles; {_stays_flat(dev, peer, run, count)}")


def receive_each(dev: Device, rx: xipc.Receiver, count: int) -> None:
    for number in range(count):
        with rx.recv(timeout=DEADLINE) as message:
            assert message.meta == number
            if number % 101 == 0:
                assert contents(dev, message.data) == bytes([number % 256])


def test_channel_messages_keep_memory_flat(
    dev: Device, peer: Peer, long: bool, report: Report
) -> None:
    tx, rx = dev.sender("frames", 1, slots=8), peer.dev.receiver("frames")
    source = filled(dev, bytes(range(256)))
    frames = [source[at : at + 1] for at in range(256)]

    def run(count: int) -> None:
        peer.begin(receive_each, peer.dev, rx, count)
        for number in range(count):
            tx.send(frames[number % 256], number, timeout=DEADLINE)
        peer.result()

    count = 1_000_000 if long else 10_000
    report(f"{count:,} messages; {_stays_flat(dev, peer, run, count)}")
