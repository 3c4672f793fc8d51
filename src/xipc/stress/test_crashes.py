"""A killed process costs its peer one clear error: no hang, no wrong bytes, and nothing lost."""

import random
import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import pytest

from xipc import Device
from xipc.contract.peer import Peer
from xipc.stress import census, export_roles, queue_roles, roles, weight_roles
from xipc.stress.victim import MOMENTS, Victim

NOTICE = 0.25
_SURVIVORS = {
    "exporter": (roles.outlive_exporter, "holding a slot"),
    "importer": (roles.outlive_importer, "holding a slot"),
    "slow exporter": (export_roles.outlive_slow_exporter, "between fd batches"),
    "waiting importer": (export_roles.outlive_waiting_importer, "between fd batches"),
    "sender": (roles.outlive_sender, "between fd batches"),
    "receiver": (roles.outlive_receiver, "between fd batches"),
    "publisher": (weight_roles.outlive_publisher, "between fd batches"),
    "subscriber": (weight_roles.outlive_subscriber, "between fd batches"),
    "producer": (queue_roles.outlive_producer, "between fd batches"),
    "consumer": (queue_roles.outlive_consumer, "between fd batches"),
    "keeper": (queue_roles.outlive_keeper, "between fd batches"),
    "owner": (queue_roles.outlive_owner, "between fd batches"),
}
"""For each victim: its survivor's function, and the one of `MOMENTS` that it never reaches."""


@pytest.mark.parametrize("role", _SURVIVORS)
def test_a_kill_is_survived(
    dev: Device,
    spawn: Callable[..., Peer],
    role: str,
    long: bool,
    chance: random.Random,
    report: Callable[[str], None],
    tmp_path: Path,
) -> None:
    outlive, never = _SURVIVORS[role]
    moments = [moment for moment in MOMENTS if moment != never]
    kills = (300 if dev.backend == "host" else 30) if long else 10
    kills += kills // 6 if long and role in ("producer", "consumer", "owner") else 0
    before, delays = census.at_rest(dev), []
    hits: Counter[str] = Counter()
    for number in range(kills):
        planned = moments[number % len(moments)]
        with closing(Victim(Peer(dev.backend), planned, chance, tmp_path / "note")) as victim:
            noticed = outlive(dev, victim, chance)
            killed, moment = victim.death()
        hits[moment] += 1
        if noticed is not None:
            delays.append(noticed - killed)
    # A victim that no peer had connected to leaves its files for the next exporter to remove.
    restarted = spawn()
    restarted.dev.export(None, name="victim")
    restarted.exit()
    restarted.close()
    assert min(delays) > 0, "a live peer was taken for dead"
    assert set(hits) == set(moments) or not long
    census.returns_to(dev, before)
    median, slowest = statistics.median(delays), max(delays)
    report(
        f"{kills} kills; noticed and drained in {1e3 * median:.0f} ms (median) and "
        f"{1e3 * slowest:.0f} ms (most), over {len(delays)}; {dict(hits)}"
    )
    assert slowest < NOTICE or not long  # the short run shares its machine
