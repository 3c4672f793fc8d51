"""A kill between any two steps in the export table leaves no lease behind and no entry torn.

These victims skip the Python around each step, so that a timer's kill often lands inside C.
"""

import itertools
import mmap
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import eventually, filled, pattern
from xipc.sharing.exporting.manifest import offer_of
from xipc.sharing.exporting.registry import Export
from xipc.sharing.exporting.server import server_in
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.handle import open_handle
from xipc.stress import census

DATA = pattern(256)
_ONCE, _LAPS = 200, 150


def _kills(dev: Device, long: bool) -> int:
    return (200 if dev.backend == "host" else 20) if long else 4


def _kill(victim: Peer) -> None:
    victim.kill()
    assert victim.process.returncode == -signal.SIGKILL, victim.output()


def claim_until_killed(dev: Device, plain: str, handles: list[str], note: Path) -> None:
    """It claims and gives back each of `handles` many times, and then commits it.

    `note` counts those that it has begun, and those that it has set about committing.
    """
    anchor = dev.import_(plain)
    claim, common = anchor._storage.lease.connection.table.claim, open_handle(plain)[1]
    with note.open("r+b") as file:
        counts = mmap.mmap(file.fileno(), 2)
    for number, secret in enumerate([open_handle(handle)[1] for handle in handles], 1):
        counts[0] = number
        for _ in range(_LAPS):
            claim(common).end()
            claim(secret).end()
        counts[1] = number
        claim(secret).commit()
    while True:
        claim(common).end()


def _is_left(dev: Device, handle: str) -> bool:
    """Whether `handle` can still be imported. A dead process's claim would make this time out."""
    try:
        with dev.import_(handle, timeout=DEADLINE / 4) as imported:
            assert imported.read() == DATA
    except xipc.StaleHandleError:
        return False
    return True


def test_an_importer_is_killed_among_its_claims(
    dev: Device, long: bool, chance: random.Random, report: Callable[[str], None], tmp_path: Path
) -> None:
    before, note = census.at_rest(dev), tmp_path / "note"
    outcomes: Counter[str] = Counter()
    for _ in range(_kills(dev, long)):
        with filled(dev, DATA) as buffer:
            plain = dev.export(buffer)
            handles = [dev.export(buffer, once=True) for _ in range(_ONCE)]
        note.write_bytes(bytes(2))
        with closing(Peer(dev.backend)) as victim:
            victim.begin(claim_until_killed, victim.dev, plain, handles, note)
            eventually(lambda: note.read_bytes()[0], "it has begun", DEADLINE)
            time.sleep(chance.uniform(0, 0.01))
            _kill(victim)
        dev.wait_released(plain, DEADLINE / 4)
        (begun, committed), left = note.read_bytes(), [_is_left(dev, handle) for handle in handles]
        assert not any(left[: begun - 1]), "a commit was undone"
        assert all(left[committed:]), "an export was used up by nobody"
        outcomes["given back" if left[begun - 1] else "committed"] += 1
        dev.revoke(plain)
        for handle in handles:
            dev.wait_released(handle, DEADLINE / 4)
    census.returns_to(dev, before)
    report(f"the export that was being claimed: {dict(outcomes)}")


def replace_until_killed(dev: Device, buffer: xipc.Buffer) -> None:
    """The grants differ in length, so an entry that was torn would not pass for either."""
    trees = [[start, buffer[start:], "x" * 12 * start] for start in range(len(DATA))]
    offers = [offer_of(dev._context, tree.flatten(each)) for each in trees]
    add = server_in(dev._folder).exports.add
    for number, offer in enumerate(itertools.cycle(offers)):
        add(Export(offer, dev, "replaced", number % 3 == 0, None, None), [])


def _outlive_exporter(dev: Device, victim: Peer, kind: xipc.Kind, delay: float) -> int:
    """Returns how many imports it made in the table."""
    buffer = victim.run(filled, victim.dev, DATA, kind.name)
    handle = victim.dev.export(buffer)
    timer, claims = threading.Timer(delay, victim.process.kill), 0
    deadline = time.monotonic() + DEADLINE
    with dev.import_(handle) as anchor:
        victim.begin(replace_until_killed, victim.dev, buffer)
        held = dev.import_("replaced")
        timer.start()
        while victim.process.poll() is None:
            assert time.monotonic() < deadline
            try:
                start, part, text = dev.import_("replaced", timeout=0)
            except xipc.WaitTimeoutError:
                continue
            with part:
                assert (part.ptr, len(text)) == (anchor.ptr + start, 12 * start)
                claims += part._storage.lease.claimed is not None
        timer.join()
        _kill(victim)
        with pytest.raises(xipc.StaleHandleError):
            dev.import_(handle)
        with pytest.raises(xipc.WaitTimeoutError):
            dev.import_("replaced", timeout=0)
        with held[1]:
            assert not kind.outlives_exporter or held[1].read() == DATA[held[0] :]
    return claims


def test_an_exporter_is_killed_among_its_entries(
    dev: Device, long: bool, chance: random.Random, report: Callable[[str], None]
) -> None:
    before, claims = census.at_rest(dev), 0
    kinds = [kind for kind in dev.kinds.values() if kind.exportable]
    for _ in range(_kills(dev, long)):
        with closing(Peer(dev.backend)) as victim:
            kind, delay = chance.choice(kinds), chance.uniform(0.02, 0.1)
            claims += _outlive_exporter(dev, victim, kind, delay)
    assert claims, "no import was made in the table"
    census.returns_to(dev, before)
    report(f"{_kills(dev, long)} kills, after {claims} imports in the table")
