import os
import select
import signal
from subprocess import PIPE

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


def test_errors_have_no_traceback(python):
    result = python("-m", "xipc", "demo", "--backend", "[bold]\x1b")
    assert result.returncode == 1
    assert result.stderr.startswith("xipc: the backend '[bold]\\x1b' is unavailable")


@pytest.mark.parametrize(("end", "status"), [("ctrl-c", 130), ("terminate", -15), ("head", 1)])
def test_a_demo_that_is_cut_short_ends_quietly(start, end, status):
    command = "-um", "xipc", "demo", "--backend=host", "--turns=1000000"
    demo = start(*command, stdout=PIPE, stderr=PIPE)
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
