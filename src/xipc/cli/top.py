"""`xipc top`: every channel, publisher and queue, live, with its rates."""

import itertools
import time

from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table

from xipc.cli import ls
from xipc.cli.terminal import plain, size
from xipc.sharing.protocol.stats import Stats

_Flows = dict[tuple[int, str, int], Stats]
"""Stats by pid, description, and a number that tells apart those that match in both."""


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


def _flows(report: ls.Survey) -> _Flows:
    flows: _Flows = {}
    for process in report.processes:
        for export in process.exports:
            keys = ((process.pid, ls.what(export), place) for place in itertools.count())
            if export.stats:
                flows[next(key for key in keys if key not in flows)] = export.stats
    return flows


def _table(report: ls.Survey, before: _Flows, seconds: float) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for heading in ("Process", "What"):
        table.add_column(heading, overflow="fold")
    for heading in ("Items/s", "Bytes/s", "Depth", "Full"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Peers (lag)", overflow="fold")
    flows = _flows(report)
    for process in report.processes:
        if process.problem:
            table.add_row(plain(ls.who(process)), plain(process.problem))
        for key in filter(lambda key: key[0] == process.pid, flows):
            stats, old = flows[key], before.get(key)
            count = max(0, stats.count - (old.count if old else 0)) / seconds
            nbytes = max(0, stats.nbytes - (old.nbytes if old else 0)) / seconds
            full = f"{stats.used_bytes / (stats.capacity or 1):.0%}"
            figures = f"{count:,.1f}", size(round(nbytes)), stats.depth, full
            peers = ", ".join(f"{ls.who(peer)} ({peer.lag})" for peer in stats.peers)
            table.add_row(*map(plain, (ls.who(process), key[1], *figures, peers)))
    nothing = f"No channel, publisher or queue is open in {report.folder!r}."
    return table if table.rows else plain(nothing)
