"""`xipc doctor`: what works on this machine, what does not, and how to mend that."""

import platform
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Console, RenderableType
from rich.table import Table

import xipc
from xipc.backend import plugins
from xipc.cli.doctor import settings, trials
from xipc.cli.doctor.trials import Json
from xipc.cli.terminal import plain

_ABILITIES = {
    "exportable": "Exports",
    "growable": "Grows",
    "enforces_readonly": "Read-only",
    "outlives_exporter": "Outlives",
}


def examine(backend: str | None, device: int, progress: Console) -> Json:
    backends = []
    for name in [backend] if backend else plugins.installed():
        with progress.status(plain(f"Trying {name}")):
            backends.append(trials.examine(name, 0 if name == "host" else device))
    findings = list(map(asdict, settings.findings(backends, bool(backend), device)))
    tests = [test for found in backends for test in found["tests"]]
    failed = any(test["result"] == trials.FAILED for test in tests)
    return {
        "xipc": xipc.__version__,
        "python": platform.python_version(),
        "backends": backends,
        "findings": findings,
        "ok": not failed and not any(finding["fatal"] for finding in findings),
    }


def show(report: Json) -> Iterator[RenderableType]:
    yield plain(f"xipc {report['xipc']} on Python {report['python']}")
    for backend in report["backends"]:
        yield ""
        if not backend["available"]:
            yield plain(f"{backend['name']} is not usable: {backend['reason']}", "dim")
            continue
        yield plain(f"{backend['name']} is usable", "bold")
        for device in backend["devices"]:
            tried = ", tried below" if device["index"] == backend["tried"] else ""
            yield plain(f"Device {device['index']}: {device['name']} ({device['uuid']}){tried}")
        for name, version in backend["versions"].items():
            yield plain(f"{name}: {version}", "dim")
        yield _table(backend)
        for test in backend["tests"]:
            if test["detail"]:
                yield plain(f"{test['name']}: {test['detail']}", _style(test) or "dim")
    for finding in report["findings"]:
        yield ""
        yield plain(
            f"{finding['setting']}: {finding['problem']}", "red" if finding["fatal"] else "yellow"
        )
        yield plain(f"Fix: {finding['fix']}")
    yield ""
    yield plain("Sharing works.", "green") if report["ok"] else plain("Something is broken.", "red")


def _table(backend: Json) -> Table:
    table = Table("Kind", *_ABILITIES.values(), "Live test", box=None, pad_edge=False)
    kinds = {kind["name"]: kind for kind in backend["kinds"]}
    for test in backend["tests"]:
        kind = kinds.get(test["name"])
        abilities = ["" if kind is None else "yes" if kind[key] else "no" for key in _ABILITIES]
        table.add_row(plain(test["name"]), *abilities, plain(test["result"], _style(test)))
    return table


def _style(test: Json) -> str:
    notable = dict.fromkeys((trials.EXPORTS_NOW, trials.PLAIN_COPIES), "yellow")
    return {trials.FAILED: "red", **notable}.get(test["result"], "")
