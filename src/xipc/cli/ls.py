"""`xipc ls`: what each process shares, as a table or as JSON."""

from collections import Counter
from dataclasses import asdict

import msgspec
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from xipc.cli.survey import Process, Survey
from xipc.cli.terminal import duration, plain, size
from xipc.runtime.pages import PAGE_KINDS
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.stats import PeerStats, Stats


def as_json(node: object) -> object:
    if isinstance(node, msgspec.Struct):
        return {name: as_json(value) for name, value in msgspec.structs.asdict(node).items()}
    if isinstance(node, Stats):
        return asdict(node)
    return [as_json(child) for child in node] if isinstance(node, list) else node


def show(report: Survey) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for heading in ("Process", "What", "Memory", "Held by"):
        table.add_column(heading, overflow="fold")
    for process in report.processes:
        for thing, held, holders in _rows(process):
            lines = Text("\n").join(map(plain, holders))
            table.add_row(plain(who(process)), plain(thing), plain(held), lines)
    return table if table.rows else plain(f"Nothing is shared in {report.folder!r}.")


def _rows(process: Process) -> list[tuple[str, str, tuple[str, ...]]]:
    rows = [
        (what(export) + _figures(export), memory(export.memory), _holders(export))
        for export in process.exports
    ]
    rows = [
        (thing if count == 1 else f"{count} x {thing}", held, holders or ("nobody",))
        for (thing, held, holders), count in Counter(rows).items()
    ]
    if len(process.exports) > 1:
        rows.append(("in all", memory(process.memory), ()))
    if process.orphans:
        rows.append(("imports whose exporter has gone", memory(process.orphans), ("itself",)))
    if process.problem:
        rows.append((process.problem, "", ()))
    return rows


def what(export: messages.Listed) -> str:
    name = "" if export.name is None else f" {export.name!r}"
    state = ", revoked" if export.revoked else ""
    return f"{'stands by for' if export.standby else kind(export)}{name}{state}"


def kind(export: messages.Listed) -> str:
    kinds = {"channel": export.channel, "publisher": export.publisher, "queue": export.queue}
    return next(filter(kinds.get, kinds), "export")


def _figures(export: messages.Listed) -> str:
    if (stats := export.stats) is None:
        return ""
    verb = "put" if export.queue else "published" if export.publisher else "sent"
    rare = "held", "failed", "cancelled", "redelivered", "lost", "unfinished"
    more = "".join(f", {getattr(stats, key):,} {key}" for key in rare if getattr(stats, key))
    return f": {stats.count:,} {verb} ({size(stats.nbytes)}), depth {stats.depth:,}{more}"


def _holders(export: messages.Listed) -> tuple[str, ...]:
    """Its peers, and then the processes that have left but still have arrays of it."""
    peers = export.stats.peers if export.stats else []
    present = set(map(_identity, peers))
    others = (holder for holder in export.holders if _identity(holder) not in present)
    return *map(_peer, peers), *map(_holder, others)


def _identity(process: PeerStats | messages.Holder) -> tuple[int, bytes]:
    """A queue keeps only the start of a member's `program`, which has its container's number."""
    return process.pid, process.program.encode()[:64]


def _peer(peer: PeerStats) -> str:
    figures = {
        f"lag {peer.lag:,}": peer.lag,
        f"dropped {peer.dropped:,} of {peer.got + peer.dropped:,}": peer.dropped,
        f"age {duration(peer.age)}": peer.age,
        f"waited for {duration(peer.waited)}": peer.waited,
    }
    return f"{who(peer)} ({', '.join([f'id {peer.id}', *filter(figures.get, figures)])})"


def memory(holdings: list[messages.Holding]) -> str:
    sizes: Counter[str] = Counter()
    for holding in holdings:
        pages = holding.backend == "host" or holding.kind in PAGE_KINDS
        sizes["host" if pages else f"{holding.backend}:{holding.index}"] += holding.nbytes
    return ", ".join(f"{size(nbytes)} on {place}" for place, nbytes in sizes.most_common())


def who(process: Process | PeerStats | messages.Holder) -> str:
    """A pid alone would not do: each container has its own pid 1."""
    return f"{process.pid} {process.program}".strip()


def _holder(holder: messages.Holder) -> str:
    return who(holder) + (f" ({holder.leases} times)" if holder.leases > 1 else "")
