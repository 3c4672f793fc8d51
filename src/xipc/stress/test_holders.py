"""A kept export outlives any number of holders, and no importer notices the changes."""

import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import eventually, filled, pattern
from xipc.sharing.protocol import names, socket_dir
from xipc.stress import census

_DATA = pattern(1 << 16)
_NBYTES = 64 << 20  # enough to show in a GPU's free memory
_PROCESSES = 4


def offer(dev: Device) -> None:
    kind = dev._context.lasting_kind
    (whole := dev.alloc(_NBYTES, kind.name))[: len(_DATA)].write(_DATA)
    dev.export([whole[: len(_DATA)], filled(dev, b"2", kind.name)], "model", kind.enforces_readonly)


def read(dev: Device, keep: bool = False) -> None:
    first, second = dev.import_("model", timeout=WAIT, keep=keep)
    assert (first.read(), second.read()) == (_DATA, b"2")
    assert first.readonly == dev._context.lasting_kind.enforces_readonly


def _read_until(dev: Device, stop: threading.Event) -> int:
    count = 0
    while not stop.wait(0.002):
        read(dev)
        count += 1
    return count


def _holder(dev: Device, peers: list[Peer]) -> Peer:
    def find() -> list[Peer]:
        socket = names.look_up(dev._folder, "model")
        who = socket and socket_dir.who_listens(dev._folder, socket)
        return [peer for peer in peers if who == f"process {peer.process.pid}"]

    eventually(find, "a process to hold the name")
    return find()[0]


def test_holders_are_killed_at_random(
    dev: Device, long: bool, chance: random.Random, report: Callable[[str], None]
) -> None:
    if not dev._context.lasting_kind.outlives_exporter:
        pytest.skip("the backend declares no lasting kind")
    wanted = (1000 if dev.backend == "host" else 100) if long else 12
    before, stop, gaps, kills = census.at_rest(dev), threading.Event(), [], 0
    with ExitStack() as stack:

        def start() -> Peer:
            peer = stack.enter_context(closing(Peer(dev.backend)))
            peer.begin(xipc.open, dev.backend)
            return peer

        peers, coming = [start()], [start() for _ in range(_PROCESSES)]
        peers[0].run(offer, peers[0].result())
        reader = stack.enter_context(ThreadPoolExecutor(1)).submit(_read_until, dev, stop)
        stack.callback(stop.set)
        while kills < wanted and not reader.done():
            while len(peers) < _PROCESSES:
                peers.append(joiner := coming.pop(0))
                coming.append(start())
                joiner.run(read, joiner.result(), True)
            holder = _holder(dev, peers)
            # Others die while they race for the name, or just after one has won it.
            others = chance.sample(
                [p for p in peers if p is not holder], chance.choice([0, 0, 1, 2])
            )
            killed = time.monotonic()
            for victim in (holder, *others):
                victim.process.kill()
                time.sleep(chance.random() * 0.004)
            read(dev)
            gaps.append(time.monotonic() - killed)
            for victim in (holder, *others):
                peers.remove(victim)
                victim.close()
            kills += 1
        stop.set()
        imports = reader.result()
    census.returns_to(dev, before)
    report(
        f"{kills} holders killed, around {imports} other imports; the name was back in "
        f"{1e3 * statistics.median(gaps):.0f} ms (median) and {1e3 * max(gaps):.0f} ms (most)"
    )
