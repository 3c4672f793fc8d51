"""`xipc top`: every channel, publisher and queue, live, with its rates."""

import itertools
import time
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table

from xipc.cli import ls
from xipc.cli.terminal import plain, size

_Flows = dict[tuple[int, str, int], dict[str, Any]]
"""Each one's figures, by its process, its description, and its place among those alike."""


def run(console: Console, interval: float, updates: int | None) -> None:
    before, then = _flows(ls.survey()), time.monotonic()
    with Live(console=console, auto_refresh=False, transient=updates is None) as live:
        for _ in itertools.count() if updates is None else range(updates):
            time.sleep(interval)
            report, now = ls.survey(), time.monotonic()
            shown = _table(report, before, now - then)
            if console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown)
            before, then = _flows(report), now


def _flows(report: dict[str, Any]) -> _Flows:
    flows: _Flows = {}
    for process in report["processes"]:
        for export in filter(lambda export: export["stats"], process["exports"]):
            keys = ((process["pid"], ls.what(export), place) for place in itertools.count())
            flows[next(key for key in keys if key not in flows)] = export["stats"]
    return flows


def _table(report: dict[str, Any], before: _Flows, seconds: float) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for heading in ("Process", "What"):
        table.add_column(heading, overflow="fold")
    for heading in ("Items/s", "Bytes/s", "Depth", "Full"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Peers (lag)", overflow="fold")
    flows = _flows(report)
    for process in report["processes"]:
        if process["problem"]:
            table.add_row(plain(ls.who(process)), plain(process["problem"]))
        for key in filter(lambda key: key[0] == process["pid"], flows):
            stats, old = flows[key], before.get(key, {})
            count, nbytes = (
                max(0, stats[k] - old.get(k, 0)) / seconds for k in ("count", "nbytes")
            )
            cells = (
                *(ls.who(process), key[1], f"{count:,.1f}", size(round(nbytes)), stats["depth"]),
                f"{stats['used_bytes'] / (stats['capacity'] or 1):.0%}",
                ", ".join(f"{ls.who(peer)} ({peer['lag']})" for peer in stats["peers"]),
            )
            table.add_row(*map(plain, cells))
    nothing = f"No channel, publisher or queue is open in {report['folder']!r}."
    return table if table.rows else plain(nothing)
