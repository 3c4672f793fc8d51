"""`xipc metrics`: the figures of `xipc top`, for Prometheus."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from xipc.backend.errors import XipcError
from xipc.cli import ls
from xipc.cli.survey import Process, survey
from xipc.sharing.protocol.messages import printable
from xipc.sharing.protocol.stats import PeerStats, Stats

_Labels = tuple[str, ...]
_Table = dict[str, tuple[str, str]]
"""For each field, its metric's name and help. A name that ends in `_total` is a counter's."""

_PROCESS_LABELS = "pid", "program", "duplicate"
_FLOW_LABELS = "pid", "program", "kind", "name", "duplicate"
_PEER_LABELS = *_FLOW_LABELS, "peer_id", "peer_pid", "peer_program"

_OF_FLOWS: _Table = {
    "count": ("items_total", "Messages sent, versions published or items put."),
    "nbytes": ("item_bytes_total", "The bytes of their arrays."),
    "depth": ("depth", "The slowest peer's lag, or the items that wait in a queue."),
    "used_bytes": ("used_bytes", "The memory that is in use, replies aside."),
    "capacity": ("capacity_bytes", "The memory that it has or may take, replies aside."),
}
_OF_QUEUES: _Table = {
    "reply_bytes": ("queue_reply_bytes", "The memory that replies take."),
    "held": ("queue_held", "Items that consumers have in hand."),
    "done": ("queue_done_total", "Items that consumers have finished with."),
    "failed": ("queue_failed_total", "Requests that their worker ended with no reply."),
    "cancelled": ("queue_cancelled_total", "Items that were cancelled."),
    "redelivered": ("queue_redelivered_total", "Second and later deliveries."),
    "lost": ("queue_lost_total", "Items that were given up after their redeliveries."),
    "unfinished": ("queue_unfinished_total", "Items whose producer died before writing them."),
}
_OF_PEERS: _Table = {
    "put": ("peer_put_total", "Items that it has put in a queue."),
    "got": ("peer_got_total", "Messages, versions or items that it has got."),
    "dropped": ("peer_dropped_total", "Messages or versions that it has skipped."),
    "age": ("peer_age_seconds", "How old the last thing that it got was, when it got it."),
    "waited": ("peer_waited_seconds_total", "How long the sender or publisher has waited for it."),
    "lag": ("peer_lag", "Its slots to release, versions to go or items in hand."),
}


class Surveyor(Collector):
    def collect(self) -> Iterator[Metric]:
        try:
            processes, up = survey().processes, True
        except (XipcError, OSError) as error:
            print(f"xipc: {printable(str(error))}", file=sys.stderr, flush=True)
            processes, up = [], False
        yield GaugeMetricFamily("xipc_up", "Whether the processes could be surveyed.", up)
        yield _answers(processes)
        yield from _figures(processes)


def _answers(processes: list[Process]) -> Metric:
    family = GaugeMetricFamily("xipc_process_up", "Whether it answered.", labels=_PROCESS_LABELS)
    seen = Counter[_Labels]()
    for process in processes:
        family.add_metric(_numbered(_who(process), seen), process.problem is None)
    return family


def _figures(processes: list[Process]) -> Iterator[Metric]:
    flows: dict[_Labels, Stats] = {}
    queues: dict[_Labels, Stats] = {}
    peers: dict[_Labels, PeerStats] = {}
    seen = Counter[_Labels]()
    for process in processes:
        # Newest first, so that a channel keeps its series when the one that it replaced ends.
        for export in reversed(process.exports):
            if stats := export.stats:
                # With backslashes doubled, two names never have one spelling.
                name = printable((export.name or "").replace("\\", "\\\\"), sys.maxsize)
                labels = _numbered((*_who(process), ls.kind(export), name), seen)
                flows[labels] = stats
                if export.queue:
                    queues[labels] = stats
                peers |= {(*labels, str(peer.id), *_who(peer)): peer for peer in stats.peers}
    yield from _families(_OF_FLOWS, _FLOW_LABELS, flows)
    yield from _families(_OF_QUEUES, _FLOW_LABELS, queues)
    yield from _families(_OF_PEERS, _PEER_LABELS, peers)


def _who(process: Process | PeerStats) -> _Labels:
    return str(process.pid), printable(process.program)


def _numbered(labels: _Labels, seen: Counter[_Labels]) -> _Labels:
    """Prometheus takes only one of two samples whose labels are the same."""
    seen[labels] += 1
    return *labels, str(seen[labels] - 1)


def _families(
    table: _Table, names: _Labels, rows: dict[_Labels, Stats] | dict[_Labels, PeerStats]
) -> Iterator[Metric]:
    for field, (name, meaning) in table.items():
        sort = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = sort(f"xipc_{name}", meaning, labels=names)
        for labels, row in rows.items():
            family.add_metric(labels, getattr(row, field))
        yield family


def run(host: str, port: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        survey()  # so that a folder which cannot be used is an error now
        registry = CollectorRegistry()
        registry.register(Surveyor())
        try:
            server, thread = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:  # the second is for a malformed host name
            why = error.strerror if isinstance(error, OSError) else "it is not a valid address"
            raise XipcError(
                f"cannot listen on port {port} of {host!r}: {why}. Choose another --port or --host."
            ) from None
        address = str(server.server_address[0])
        address = f"[{address}]" if ":" in address else address
        print(f"Ready: serving http://{address}:{server.server_port}/metrics", flush=True)
        thread.join()
