"""`xipc doctor --report`: one file of versions and results, to attach to a bug report."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType

from xipc.backend.errors import XipcError
from xipc.cli import bench
from xipc.cli.doctor import examine, suites
from xipc.cli.doctor.privacy import scrubbed
from xipc.cli.doctor.trials import Json
from xipc.cli.terminal import plain
from xipc.runtime.context import backend_from_environment

_REPORT_FORMAT = 1
_PACKAGES = re.compile(
    r"(xipc|cuda|hip|rocm|cupy|jax)([-_].*)?|torch|jaxlib|numpy|msgspec|pluggy|pytest"
)
_SETTINGS = re.compile(
    r"XIPC_(BACKEND|HIP_KERNEL)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|ROCM_(PATH|HOME)"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)|PYTORCH_\w*ALLOC_CONF"
    r"|HSA_(ENABLE_IPC_MODE_LEGACY|ENABLE_SDMA|OVERRIDE_GFX_VERSION|XNACK)"
    r"|GPU_(MAX_HW_QUEUES|STREAMOPS_CP_WAIT)|AMD_(DIRECT_DISPATCH|OPT_FLUSH)"
)


def write(path: Path, backend: str | None, progress: Console) -> Json:
    """The file is written whatever happens, and says whether it is `complete`."""
    if importlib.util.find_spec("pytest") is None:
        raise XipcError("a report runs the contract, which needs pytest; run `pip install pytest`")
    path.open("a").close()  # so as to fail now, and not after all the work
    report: Json = {"format": _REPORT_FORMAT, "complete": False, "ok": False}
    report |= {**_versions(), "backend": None, "doctor": None, "contract": {}, "bench": None}
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup ignores the second
            signal.signal(ending, signal.default_int_handler)
    try:
        report["doctor"] = doctor = examine(backend, 0, progress)
        report["backend"] = chosen = _chosen(doctor["backends"])
        if chosen is not None:
            spared = any(each["shares_faults"] for each in doctor["backends"])
            with progress.status("") as status:
                suites.run_contract(chosen, report["contract"], status.update, spared)
                status.update("Running the quick benchmark")
                report["bench"] = suites.run_bench(chosen, bench.USUAL, spared)
            report["ok"] = all(report[part]["ok"] for part in ("doctor", "contract", "bench"))
        report["complete"] = True
    finally:
        path.write_text(json.dumps(scrubbed(report), indent=1) + "\n", encoding="utf-8")
    return report


def show(report: Json, path: Path) -> Iterator[RenderableType]:
    if report["backend"] is not None:
        contract, timed = report["contract"], report["bench"]["ok"]
        parts = [f"{count} {result}" for result, count in contract["counts"].most_common()]
        parts += [
            f"{name} broke off" for name, file in contract["files"].items() if file["trouble"]
        ]
        summary = f"The contract on {report['backend']}: {', '.join(parts)}."
        yield plain(summary, "green" if contract["ok"] else "red")
        yield plain(f"The benchmark {'ran' if timed else 'failed'}.", "green" if timed else "red")
    yield plain(f"Wrote {path}. It is plain JSON, so you can read it before you attach it.")


def _chosen(backends: list[Json]) -> str | None:
    """What "auto" would give, without loading a driver into this process."""
    usable = {found["name"]: found for found in backends if found["available"]}
    if len(backends) == 1:
        return next(iter(usable), None)
    if named := backend_from_environment():
        return named if named in usable else None
    return next((name for name, found in usable.items() if found["gpu"]), "host")


def _versions() -> Json:
    installed = {(dist.name or "").lower(): dist for dist in importlib.metadata.distributions()}
    system = {
        "python": platform.python_version(),
        "kernel": platform.release(),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "cpus": os.cpu_count(),
    }
    packages = {
        name: installed[name].version for name in sorted(filter(_PACKAGES.fullmatch, installed))
    }
    settings = {name: os.environ[name] for name in sorted(filter(_SETTINGS.fullmatch, os.environ))}
    return {"system": system, "packages": packages, "settings": settings}
