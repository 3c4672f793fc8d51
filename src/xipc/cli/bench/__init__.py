"""`xipc bench`: each kind of work, done by xipc and by its peers in one run."""

import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

import xipc
from xipc.cli.bench import (
    appearing,
    busy_exporter,
    busy_streams,
    channels,
    echo,
    frames_job,
    fresh,
    host_queue,
    paced,
    queues,
    ray_actors,
    requests_job,
    resident,
    sharing,
    signals,
    unchanged,
    weight_sync,
    weights,
)
from xipc.cli.bench.chart import chart
from xipc.cli.bench.timing import Skipped, Timing, spelled
from xipc.cli.partner import shares_faults
from xipc.cli.terminal import plain

CASES: dict[str, Callable[[xipc.Device, bool], Iterable[Timing]]] = {
    "frames-job": frames_job.frames,
    "requests-job": requests_job.requests,
    "hop": signals.hop,
    "tensor": sharing.tensor,
    "model": sharing.model,
    "many": sharing.many,
    "leaves": sharing.leaves,
    "busy": busy_exporter.busy,
    "fresh": fresh.fresh,
    "appear": appearing.appear,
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


def run(
    dev: xipc.Device, cases: Sequence[str], quick: bool, as_json: bool, svg: Path | None
) -> None:
    """Show each case as it finishes. However the run ends, the outputs hold the finished cases."""
    progress = Console(stderr=True)
    shown = progress if as_json else Console()
    report: dict[str, Any] = {"xipc": xipc.__version__, "backend": dev.backend, "device": dev.name}
    report |= {"mps": shares_faults(dev), "complete": False, "results": [], "skipped": {}}

    def draw() -> None:
        if svg is not None:
            svg.write_text(chart(report), encoding="utf-8")

    _exit_on_signals()
    try:
        shown.print(plain(f"{dev.name} ({dev.backend}){' under MPS' * report['mps']}", "bold"))
        for number, case in enumerate(cases, 1):
            try:
                with progress.status(f"Timing {case} ({number} of {len(cases)})"):
                    timings = list(CASES[case](dev, quick))
            except Skipped as why:
                report["skipped"][case] = str(why)
                shown.print(plain(f"Skipped {case}: {why}."))
            else:
                report["results"] += [{"case": case, **asdict(timing)} for timing in timings]
                shown.print(_table(case, timings))
                draw()  # now, as SIGKILL would give no chance later
            sharing.give_memory_back()
        report["complete"] = True
    finally:
        if as_json:
            print(json.dumps(report, indent=2), flush=True)
        draw()


def _exit_on_signals() -> None:
    """Exit by an exception, so that each case ends its processes and the report is written."""
    latest = -math.inf

    def leave(number: int, frame: object) -> None:
        nonlocal latest
        # `timeout` signals its command and then the whole group. That must not cut the exit short.
        if time.monotonic() > latest + 1:
            latest = time.monotonic()
            sys.exit(128 + number)

    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, leave)


def _table(case: str, timings: Sequence[Timing]) -> Table:
    result = Table(title=case, title_justify="left")
    result.add_column("Work")
    result.add_column("Method")
    for heading in ("Median", "p99", "Ratio to xipc", "Extra GPU memory"):
        result.add_column(heading, justify="right")
    ours = {row.work: row.seconds for row in timings if row.method == "xipc"}
    for row in timings:
        extra = row.extra_gpu_bytes
        result.add_row(
            row.work if row.method == "xipc" else "",
            row.method,
            spelled(row.seconds),
            spelled(row.p99_seconds),
            f"{row.seconds / ours[row.work]:.2f}",
            "" if extra is None else f"{extra / (1 << 20):,.0f} MiB",
        )
    return result
