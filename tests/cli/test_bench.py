"""`xipc bench`: every case runs, and a run that is cut short keeps the cases that it finished."""

import importlib.util
import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest

import standins
from xipc.cli.bench import jobs
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually


@pytest.mark.parametrize(("backend", "peer"), [("host", "pipe alone"), ("cuda", "IPC event")])
def test_the_benchmark_times_xipc_beside_its_peer(python, backend, peer):
    arguments = ["bench", "--backend", backend, "--only", "hop", "--quick", "--json"]
    result = python("-m", "xipc", *arguments, **standins.cuda())
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["complete"]
    rows = report["results"]
    assert rows[0]["method"] == "xipc"
    assert peer in rows[-1]["method"]
    assert all(row["seconds"] > 0 for row in rows)


def test_every_benchmark_runs_and_checks_its_data_on_the_host(python, tmp_path):
    arguments = ["bench", "--backend", "host", "--quick", "--svg", "chart.svg"]
    result = python("-m", "xipc", *arguments, COLUMNS="200")
    assert result.returncode == 0, result.stderr
    for work in (
        "for a ResNet-50",
        "for a small transformer",
        "with NumPy",
        "JAX's own from_dlpack",
        "hop",
        "24 MiB tensor",
        "1,000 leaves",
        "2 receiver",
        "Queue",
        "Copy 291 tensors",
        "Give a",
        "while the exporter runs Python",
        "new tensors, through a channel",
        "new tensors, by export",
        "new tensors, through a queue",
        "A request and its reply",
        "a kernel on each item",
        "30 Hz, recv ",
        "30 Hz, recv_async",
        "there, and one back",
    ):
        assert work in result.stdout
    assert ("iceoryx2" in result.stdout) == bool(importlib.util.find_spec("iceoryx2"))
    assert "Skipped slot-busy: it needs a GPU" in result.stdout
    assert "Skipped upload: it needs a GPU" in result.stdout
    assert "multiprocessing.Queue" in words_in_chart(tmp_path)


def words_in_chart(folder):
    return list(ElementTree.parse(folder / "chart.svg").getroot().itertext())


def alive_in(session):
    """The command lines of a session's processes."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, theirs = (process / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(theirs) == session and state != "Z":
                found.append((int(process.name), (process / "cmdline").read_text()))
    return found


WITH_AN_ENDLESS_CASE = """
import pathlib, xipc.cli
from xipc.cli import bench, partner

def endless(dev, quick):
    with partner.partner(dev, bench.sharing._importer) as pipe:
        pathlib.Path("waiting").touch()
        yield partner.receive(pipe)

bench.CASES["endless"] = endless
xipc.cli.main()
"""


def as_timeout_does(bench):
    bench.terminate()
    os.killpg(bench.pid, signal.SIGTERM)


def kill_the_partner(bench):
    def partners():
        return [pid for pid, command in alive_in(bench.pid) if "spawn_main" in command]

    eventually(partners, "the partner runs")
    os.kill(*partners(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("end", "status", "as_json"),
    [
        pytest.param(lambda bench: os.killpg(bench.pid, signal.SIGINT), 130, False, id="ctrl-c"),
        pytest.param(subprocess.Popen.terminate, 143, True, id="terminate"),
        pytest.param(as_timeout_does, 143, True, id="timeout"),
        pytest.param(kill_the_partner, 1, True, id="failure"),
    ],
)
def test_a_run_that_is_cut_short_keeps_its_results_and_leaves_no_process(
    start, tmp_path, end, status, as_json
):
    options = ["--backend=host", "--quick", "--only=hop", "--only=endless", "--svg=chart.svg"]
    options += ["--json"] * as_json
    with open(tmp_path / "out", "w") as out, open(tmp_path / "err", "w") as err:
        bench = start("-c", WITH_AN_ENDLESS_CASE, "bench", *options, stdout=out, stderr=err)
    eventually((tmp_path / "waiting").exists, "the second case runs", DEADLINE)
    assert "pipe alone" in (tmp_path / ("err" if as_json else "out")).read_text()
    drawn = words_in_chart(tmp_path)
    assert any("pipe alone" in words for words in drawn)
    end(bench)
    late = end is as_timeout_does  # its second signal may find the interpreter finalising
    assert bench.wait(DEADLINE) in ((status, -signal.SIGTERM) if late else (status,))
    eventually(lambda: not alive_in(bench.pid), "all its processes have ended")
    assert words_in_chart(tmp_path) == drawn
    if as_json:
        report = json.loads((tmp_path / "out").read_text())
        assert (report["complete"], {row["case"] for row in report["results"]}) == (False, {"hop"})


def test_the_unchanged_programs_consumers_end_with_it(start):
    program = start("-m", "xipc.cli.bench.queue_program", "torch", "cpu", "1000000", "0")

    def consuming():  # a consumer is a fork of the fork server
        return sum("forkserver" in command for _, command in alive_in(program.pid)) == 2

    eventually(consuming, "the consumer runs", DEADLINE)
    program.kill()
    eventually(lambda: not alive_in(program.pid), "all its processes have ended")


def test_a_jobs_check_refuses_outputs_that_are_swapped_changed_or_not_numbers():
    import torch

    expected = list(torch.eye(4))
    assert jobs.are_right(torch, [each + 0.01 for each in expected * 2], expected)
    for last in (expected[0], expected[3] * 0, expected[3] * torch.nan):
        assert not jobs.are_right(torch, [*expected, *expected[:3], last], expected)
