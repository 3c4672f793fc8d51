"""Running the contract and the benchmark, in processes that may crash or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from xipc import contract
from xipc.cli.doctor.privacy import ending
from xipc.cli.doctor.trials import Json

PATIENCE = 900.0
"""Seconds for one file of the contract, or for the benchmark."""
_SIDE_BY_SIDE = 4
_GLANCE = 0.05
_TIME_TO_END, _TIME_IF_SPARED = 10.0, 300.0


class _Process:
    """A Python process and all that it starts, with a folder of its own."""

    def __init__(self, arguments: Sequence[str], spared: bool) -> None:
        """One that is `spared` gets minutes to end by itself, as a kill could harm others."""
        self._spared = spared
        self._folder = tempfile.TemporaryDirectory(prefix="xipc-", ignore_cleanup_errors=True)
        self.folder, self._deadline = Path(self._folder.name), time.monotonic() + PATIENCE
        ours = {"XIPC_RECORD": "record", "XIPC_DIR": "xipc", "PYTEST_DEBUG_TEMPROOT": ""}
        env = {**os.environ, **{name: str(self.folder / path) for name, path in ours.items()}}
        env |= {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env.pop("XIPC_GROUP", None)
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        with open(self.folder / "out", "wb") as out, open(self.folder / "err", "wb") as err:
            self._popen = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=self.folder,
                env=env,
                start_new_session=True,
            )

    def over(self) -> bool:
        return self._popen.poll() is not None or time.monotonic() > self._deadline

    def read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_text("utf-8", "replace")
        return ""

    def trouble(self, *good: int) -> str | None:
        if (status := self._popen.returncode) in good:
            return None
        end = f"no end in {PATIENCE:g} s" if status is None else f"status {status}"
        return f"{end}: {ending(self.read('out') + self.read('err'))}"

    def interrupt(self) -> None:
        self._popen.send_signal(signal.SIGINT if self._spared else signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_TIME_IF_SPARED if self._spared else _TIME_TO_END)

    def close(self) -> None:
        if self._spared:
            self.interrupt()
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()
        self._folder.cleanup()


def contract_files() -> list[Path]:
    return sorted(Path(contract.__file__).parent.glob("test_*.py"))


def run_contract(backend: str, into: Json, say: Callable[[str], object], spared: bool) -> None:
    """It fills `into` as it goes, so that Ctrl-C leaves what is known by then."""
    files, counts = contract_files(), Counter[str]()
    into |= {"ok": False, "counts": counts, "files": {}}
    say("Running the contract")
    commands = [(path.stem, _pytest(path, backend)) for path in files]
    with closing(_side_by_side(commands, spared)) as jobs:
        for name, job in jobs:
            tests = {}
            for event in map(json.loads, job.read("record").splitlines()):
                tests[event.pop("test")] = event
            counts.update(test["result"] for test in tests.values())
            # pytest exits with 1 if tests failed, and those are listed already.
            trouble = job.trouble(0, 1) if tests else job.trouble()
            into["files"][name] = {"trouble": trouble, "tests": tests}
            say(f"Running the contract ({len(into['files'])} of {len(files)} files done)")
    whole = not any(file["trouble"] for file in into["files"].values())
    into["ok"] = whole and set(counts) <= {"passed", "skipped"}


def run_bench(backend: str, cases: Sequence[str], spared: bool) -> Json:
    options = "--quick", "--json", f"--backend={backend}", *(f"--only={case}" for case in cases)
    with closing(_Process(["-m", "xipc", "bench", *options], spared)) as job:
        while not job.over():
            time.sleep(_GLANCE)
        trouble = job.trouble(0)
        job.interrupt()  # if it has not ended, it then prints the cases that it has finished
        printed = job.read("out")
    try:
        return {"ok": not trouble, "trouble": trouble, **json.loads(printed)}
    except ValueError:  # it has crashed, or a driver has printed something too
        return {"ok": not trouble, "trouble": trouble, "text": printed}


def _pytest(path: Path, backend: str) -> list[str]:
    options = f"-m pytest -q --tb=short -c {os.devnull} -p no:cacheprovider --pyargs".split()
    plugins = ["-p", "pytest_xipc", "-p", f"{__package__}.recorder"]
    return [*options, f"{contract.__name__}.{path.stem}", *plugins, f"--xipc-backend={backend}"]


def _side_by_side(
    commands: list[tuple[str, list[str]]], spared: bool
) -> Generator[tuple[str, _Process], None, None]:
    """Run the commands a few at a time, and yield each one's name and process as it ends."""
    waiting, running = deque(commands), dict[str, _Process]()
    try:
        while waiting or running:
            if waiting and len(running) < _SIDE_BY_SIDE:
                name, command = waiting.popleft()
                running[name] = _Process(command, spared)
            for name in [name for name, job in running.items() if job.over()]:
                yield name, running[name]
                running.pop(name).close()
            time.sleep(_GLANCE)
    finally:
        for job in running.values():
            job.close()
