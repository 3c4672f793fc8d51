"""`xipc top`: every channel, publisher and queue, and each of their peers, live, with rates."""

import itertools
import time
from dataclasses import replace

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table

from xipc.cli import ls
from xipc.cli.survey import Survey, survey
from xipc.cli.terminal import duration, plain, size
from xipc.sharing.protocol.stats import PeerStats, Stats

_UNKNOWN = "-"


def run(console: Console, interval: float, updates: int | None) -> None:
    # The clock is read first: most processes answer at once, and then a survey waits for the rest.
    then, before = time.monotonic(), survey()
    with Live(console=console, auto_refresh=False, transient=updates is None) as live:
        for _ in itertools.count() if updates is None else range(updates):
            time.sleep(interval)
            now, report = time.monotonic(), survey()
            shown = show(before, report, now - then)
            if console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown)
            then, before = now, report


def show(before: Survey, report: Survey, seconds: float) -> RenderableType:
    owners = _table(["Process", "What"], ["Items/s", "Bytes/s", "Depth", "Full"])
    peers = _table(["Peer"], ["Got/s", "Drops/s", "Dropped", "Age", "Waited", "Lag"])
    # An owner that is new has no rates. Zeros would not do: it may only have failed to answer.
    earlier = {stats.epoch: stats for _, _, stats in _flows(before)}
    for owner, what, stats in _flows(report):
        old = earlier.get(stats.epoch)
        owners.add_row(*map(plain, (owner, what, *_figures(old, stats, seconds))))
        if stats.peers:
            peers.add_row(plain(f"{what} of {owner}", "bold"))
        for peer in stats.peers:
            name = Padding.indent(plain(f"{ls.who(peer)} (id {peer.id})"), 2)
            peers.add_row(name, *map(plain, _peer_figures(_as_it_was(old, peer), peer, seconds)))
    for process in report.processes:
        if process.problem:
            owners.add_row(plain(ls.who(process)), plain(process.problem))
    if not owners.rows:
        return plain(f"No channel, publisher or queue is open in {report.folder!r}.")
    return Group(owners, "", peers) if peers.rows else owners


def _table(texts: list[str], figures: list[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in texts:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _flows(report: Survey) -> list[tuple[str, str, Stats]]:
    return [
        (ls.who(process), ls.what(export), export.stats)
        for process in report.processes
        for export in process.exports
        if export.stats
    ]


def _as_it_was(old: Stats | None, peer: PeerStats) -> PeerStats | None:
    if old is None:
        return None
    newcomer = replace(peer, got=0, dropped=0, waited=0.0)
    return next((was for was in old.peers if was.id == peer.id), newcomer)


def _figures(old: Stats | None, stats: Stats, seconds: float) -> tuple[object, ...]:
    items = nbytes = _UNKNOWN
    if old:
        items = f"{(stats.count - old.count) / seconds:,.1f}"
        nbytes = size(round((stats.nbytes - old.nbytes) / seconds))
    return items, nbytes, stats.depth, f"{stats.used_bytes / (stats.capacity or 1):.0%}"


def _peer_figures(old: PeerStats | None, peer: PeerStats, seconds: float) -> tuple[object, ...]:
    got = drops = waited = _UNKNOWN
    if old:
        got = f"{(peer.got - old.got) / seconds:,.1f}"
        drops = f"{(peer.dropped - old.dropped) / seconds:,.1f}"
        # A wait that began in an earlier interval may be counted in this one.
        waited = f"{min(1, max(0, peer.waited - old.waited) / seconds):.0%}"
    age = duration(peer.age) if peer.age else _UNKNOWN
    return got, drops, f"{peer.dropped:,}", age, waited, peer.lag
