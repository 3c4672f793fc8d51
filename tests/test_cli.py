import importlib.util
import json
import os
import select
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import standins


@pytest.mark.parametrize("backend", ["host", "cuda"])
def test_the_demo_runs_the_main_job(python, backend):
    result = python("-m", "xipc", "demo", "--backend", backend, **standins.cuda())
    assert result.returncode == 0, result.stderr
    assert "1,000 turns" in result.stdout
    assert "every value was right" in result.stdout


def test_the_demo_notices_wrong_values(python, install):
    env = install(outside="broken_backends:copies")
    result = python("-m", "xipc", "demo", "--backend", "outside", "--turns", "5", **env)
    assert result.returncode == 1
    assert "WRONG" in result.stdout


@pytest.mark.parametrize(("backend", "peer"), [("host", "pipe alone"), ("cuda", "IPC event")])
def test_the_benchmark_times_xipc_beside_its_peer(python, backend, peer):
    arguments = ["bench", "--backend", backend, "--only", "hop", "--quick", "--json"]
    result = python("-m", "xipc", *arguments, **standins.cuda())
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["results"]
    assert rows[0]["method"] == "xipc"
    assert peer in rows[-1]["method"]
    assert all(row["seconds"] > 0 for row in rows)


def test_every_benchmark_runs_and_checks_its_data_on_the_host(python, tmp_path):
    arguments = ["bench", "--backend", "host", "--quick", "--svg", "chart.svg"]
    result = python("-m", "xipc", *arguments, COLUMNS="200")
    assert result.returncode == 0, result.stderr
    for work in (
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
    assert "multiprocessing.Queue" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_errors_have_no_traceback(python):
    result = python("-m", "xipc", "demo", "--backend", "[bold]\x1b")
    assert result.returncode == 1
    assert result.stderr.startswith("xipc: the backend '[bold]\\x1b' is unavailable")


@pytest.mark.parametrize(("end", "status"), [("ctrl-c", 130), ("terminate", -15), ("head", 1)])
def test_a_demo_that_is_cut_short_ends_quietly(end, status):
    command = [sys.executable, "-um", "xipc", "demo", "--backend=host", "--turns=1000000"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        try:
            for _ in range(2 if end == "head" else 3):
                assert select.select([demo.stdout.raw], [], [], 120)[0]
                demo.stdout.raw.readline()
            if end == "head":
                demo.stdout.close()
            elif end == "terminate":
                demo.terminate()
            else:
                os.killpg(demo.pid, signal.SIGINT)
            assert (demo.wait(60), demo.stderr.read().strip()) == (status, b"")
        finally:
            demo.kill()
