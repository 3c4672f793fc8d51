"""`xipc bench`: each kind of work, done by xipc and by its peers in one run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import xipc
from xipc.cli.bench import (
    busy_exporter,
    busy_streams,
    channels,
    echo,
    fresh,
    host_queue,
    paced,
    queues,
    ray_actors,
    resident,
    sharing,
    signals,
    unchanged,
    weight_sync,
    weights,
)
from xipc.cli.bench.timing import Skipped, Timing, spelled

CASES: dict[str, Callable[[xipc.Device, bool], Iterable[Timing]]] = {
    "hop": signals.hop,
    "tensor": sharing.tensor,
    "model": sharing.model,
    "many": sharing.many,
    "leaves": sharing.leaves,
    "busy": busy_exporter.busy,
    "fresh": fresh.fresh,
    "request": queues.request,
    "pool": queues.pool,
    "slot": channels.slot,
    "slot-busy": busy_streams.slot_busy,
    "upload": channels.upload,
    "kernels": channels.kernels,
    "fan-out": channels.fan_out,
    "paced": paced.paced,
    "queue": host_queue.queue,
    "echo": echo.echo,
    "copy-many": weights.many,
    "copy-model": weights.model,
    "direct": weight_sync.direct,
    "generator": weight_sync.generator,
    "publish": weight_sync.publish,
    "attach": resident.attach,
    "unchanged": unchanged.unchanged,
    "ray": ray_actors.actors,
}
USUAL = [case for case in CASES if case != "ray"]
"""Ray starts servers that listen on the network, so it runs only when it is asked for."""


def run(dev: xipc.Device, cases: Sequence[str], quick: bool, progress: Console) -> dict[str, Any]:
    results, skipped = [], {}
    for number, case in enumerate(cases, 1):
        with progress.status(f"Timing {case} ({number} of {len(cases)})"):
            try:
                results += [{"case": case, **asdict(timing)} for timing in CASES[case](dev, quick)]
            except Skipped as why:
                skipped[case] = str(why)
            sharing.give_memory_back()
    about = {"xipc": xipc.__version__, "backend": dev.backend, "device": dev.name}
    return {**about, "results": results, "skipped": skipped}


def table(report: dict[str, Any]) -> Table:
    notes = "\n".join(f"Skipped {case}: {why}." for case, why in report["skipped"].items())
    result = Table(title=Text(f"{report['device']} ({report['backend']})"), caption=Text(notes))
    result.add_column("Work")
    result.add_column("Method")
    for heading in ("Median", "p99", "Ratio to xipc", "Extra GPU memory"):
        result.add_column(heading, justify="right")
    ours = {row["work"]: row["seconds"] for row in report["results"] if row["method"] == "xipc"}
    for row in report["results"]:
        extra = row["extra_gpu_bytes"]
        result.add_row(
            row["work"] if row["method"] == "xipc" else "",
            row["method"],
            spelled(row["seconds"]),
            spelled(row["p99_seconds"]),
            f"{row['seconds'] / ours[row['work']]:.2f}",
            "" if extra is None else f"{extra / (1 << 20):,.0f} MiB",
        )
    return result
