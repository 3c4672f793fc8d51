"""`xipc doctor --report`. To be quick, it gets a few files of the contract and one benchmark."""

import getpass
import json
import signal
import socket
import time
from contextlib import closing

import pytest

import standins
from xipc.cli.doctor import suites
from xipc.cli.doctor.privacy import scrubbed
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually

SHORTER = """
import sys, xipc.cli
from xipc.cli import bench
from xipc.cli.doctor import suites
files, patience = sys.argv.pop(1).split(), sys.argv.pop(1)
chosen = [path for path in suites.contract_files() if path.stem in files]
suites.contract_files, suites.PATIENCE = lambda: chosen, float(patience)
bench.USUAL = ["hop"]
xipc.cli.main()
"""


def command(files, *options, patience=300):
    return "-c", SHORTER, files, str(patience), "doctor", "--report", "out.json", *options


def test_a_report_has_versions_and_results_and_nothing_personal(python, tmp_path):
    env = {**standins.hip("7.2"), "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "0"}
    private = {"USER": "someone-real", "HF_TOKEN": "hf_secret_value", "HOME": str(tmp_path)}
    leaky = {"HSA_XNACK": f"{tmp_path}/x someone-real hf_secret_value", "PYTEST_ADDOPTS": "-k no"}
    result = python(*command("test_dlpack_copies"), **env, **private, **leaky)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(text := (tmp_path / "out.json").read_text())
    assert (report["ok"], report["complete"], report["backend"]) == (True, True, "hip")
    [found] = [found for found in report["doctor"]["backends"] if found["name"] == "hip"]
    assert (found["versions"]["HIP"], found["devices"][0]["uuid"]) == ("7.2", "<uuid>")
    assert {"xipc", "xipc-hip", "hip-python"} <= set(report["packages"])
    tests = report["contract"]["files"]["test_dlpack_copies"]["tests"]
    assert report["contract"]["counts"] == {"passed": len(tests)}
    assert f"The contract on hip: {len(tests)} passed." in result.stdout
    assert report["bench"]["results"][0]["seconds"] > 0
    assert report["settings"]["HSA_XNACK"] == "~/x <user> <secret>"
    assert not [word for word in (*private.values(), "HF_TOKEN") if word in text]


def test_failures_and_crashes_are_in_it(python, install, tmp_path):
    env = install(outside="broken_backends:crashes_on_import")
    result = python(*command("test_wrong_exporters test_events", "--backend=outside"), **env)
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, report["ok"], report["complete"]) == (1, False, True)
    crashed, failed = map(report["contract"]["files"].get, ("test_events", "test_wrong_exporters"))
    assert crashed["trouble"].startswith("status ")
    assert {"unfinished", "not run"} <= {test["result"] for test in crashed["tests"].values()}
    assert "test_events broke off" in " ".join(result.stdout.split())
    assert any("PeerDiedError" in test.get("detail", "") for test in failed["tests"].values())


def test_what_does_not_end_is_stopped(python, tmp_path):
    result = python(*command("test_waking", "--backend=host", patience=0.1))
    report = json.loads((tmp_path / "out.json").read_text())
    assert (result.returncode, report["contract"]["ok"], report["bench"]["ok"]) == (1, False, False)
    assert report["contract"]["files"]["test_waking"]["trouble"].startswith("no end in 0.1 s")


def test_a_benchmark_that_is_stopped_still_gives_its_finished_cases(monkeypatch):
    def over(job):
        eventually(lambda: "Skipped upload" in job.read("err"), "a case has ended", DEADLINE)
        return True

    monkeypatch.setattr(suites._Process, "over", over)
    found = suites.run_bench("host", ["upload"] + ["hop"] * 10_000, False)
    assert found["trouble"].startswith("no end in")
    assert (found["ok"], found["complete"], list(found["skipped"])) == (False, False, ["upload"])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGHUP], ids=["ctrl-c", "hang-up"])
def test_an_interruption_leaves_what_is_known_and_nothing_else(start, tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    doctor = start(*command("test_waking", "--backend=host"), TMPDIR=str(scratch))
    eventually(lambda: list(scratch.glob("*/record")), "the contract runs", DEADLINE)
    doctor.send_signal(ending)
    assert doctor.wait(DEADLINE) == 130
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["complete"], report["ok"], report["doctor"]["ok"]) == (False, False, True)
    time.sleep(0.5)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("options", "why"),
    [(["--report=no/such/folder"], "No such file"), (["--report=x", "--device=1"], "device 0")],
)
def test_what_cannot_work_is_refused_before_the_work(python, options, why):
    result = python("-m", "xipc", "doctor", *options, timeout=DEADLINE / 2)
    assert result.returncode
    assert (why in result.stderr, "Traceback" in result.stderr) == (True, False)


def test_names_handles_and_passwords_are_taken_out_of_any_text(dev, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "test")
    handle, user, host = dev.export(dev.alloc(8)), getpass.getuser(), socket.gethostname()
    text = f"/tmp/pytest-of-{user}/a on {host} by test: {handle} https://me:pw@x/ /home/other/y"
    assert scrubbed("/scratch/Test MIG-0123456789ABCDEF") == "/scratch/<user> <uuid>"
    assert scrubbed({"name": "test", "detail": [text]}) == {
        "name": "test",
        "detail": [
            "/tmp/pytest-of-<user>/a on <host> by <user>: <handle> https://x/ /home/<user>/y"
        ],
    }


def test_where_faults_are_shared_a_suite_is_left_to_end_by_itself(tmp_path):
    script = (
        "import signal, sys, time; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]);"
        "print('ready', flush=True); signal.sigtimedwait([signal.SIGINT], 100); time.sleep(0.3);"
        "open(sys.argv[1], 'w')"
    )
    with closing(suites._Process(["-c", script, tmp_path / "ended"], spared=True)) as job:
        eventually(lambda: job.read("out"), "it is ready", DEADLINE)
    assert (tmp_path / "ended").exists()
