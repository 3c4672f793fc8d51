"""`xipc-mps`, against a stand-in for NVIDIA's control program. No test here uses a GPU."""

import os
import pty
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import standins
from xipc.contract.needs import need_to_run
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually

XIPC_MPS = [sys.executable, "-c", "from xipc_cuda.launcher import main; main()"]
CLIENT = """
import os, pathlib, signal, sys
def note(text):
    with open(os.environ["STANDIN_MPS_LOG"], "a") as log:
        print(text, os.getpid(), file=log)
if "forks" in sys.argv and not os.fork():
    os.setsid()
wanted = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
pathlib.Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], f"client-{os.getpid()}").touch()
note("ready")
note(signal.Signals(signal.sigtimedwait(wanted, 100).si_signo).name)
"""
CLIENT_COMMAND = sys.executable, "-c", CLIENT
QUIT = "quit, with 0 clients"


class Machine:
    def __init__(self, folder):
        self.log, self.temporary, self.started = folder / "log", folder / "tmp", []
        self.log.touch(), self.temporary.mkdir()
        self.control = folder / "nvidia-cuda-mps-control"
        program = (standins.SUPPORT / "programs/mps_control.py").read_text()
        self.control.write_text(f"#!{sys.executable} -S\n{program}")
        self.control.chmod(0o755)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")}
        self.env |= {"PATH": f"{folder}:{os.environ['PATH']}", "TMPDIR": str(self.temporary)}
        self.env["STANDIN_MPS_LOG"] = str(self.log)

    def start(self, *command, under=XIPC_MPS, stdin=subprocess.DEVNULL, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        plain = ["env", "--default-signal"]  # a background job inherits "ignore" for Ctrl-C
        process = subprocess.Popen(
            [*plain, *under, *command], env=self.env | env, stdin=stdin, **pipes
        )
        self.started.append(process)
        return process

    def run(self, *command, **env):
        process = self.start(*command, **env)
        out, err = process.communicate(timeout=DEADLINE)
        return process.returncode, out, err

    def lines(self):
        return self.log.read_text().splitlines()

    def clients(self, count):
        def ready():
            return [int(line.split()[1]) for line in self.lines() if line.startswith("ready")]

        eventually(lambda: len(ready()) == count, "the clients are ready", DEADLINE)
        return ready()

    def is_clean(self):
        return self.lines()[-1] == QUIT and not any(self.temporary.iterdir())


@pytest.fixture
def machine():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # short enough for a socket
        yield (made := Machine(Path(name)))
        for process in made.started:
            process.terminate()
            process.communicate(timeout=DEADLINE)


def state_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_a_command_runs_under_its_own_server_which_then_stops(machine, ending, status):
    script = f'ls "$CUDA_MPS_PIPE_DIRECTORY"/*.pid >/dev/null && echo "$0" "$1"; {ending}'
    assert machine.run("sh", "-c", script, "--help", "a b") == (status, "--help a b\n", "")
    assert machine.lines() == ["start", QUIT]
    assert machine.is_clean()


def test_the_server_stays_for_a_child_that_outlives_the_command(machine):
    process = machine.start("--", "sh", "-c", '"$@" & exit 3', "sh", *CLIENT_COMMAND)
    (client,) = machine.clients(1)
    assert process.poll() is None
    os.kill(client, signal.SIGUSR1)
    assert process.wait(DEADLINE) == 3
    assert machine.is_clean()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_each_clients_work_is_ended_before_any_gets_the_signal(machine, name):
    process = machine.start(*CLIENT_COMMAND, "forks")
    clients = machine.clients(2)
    process.send_signal(signal.Signals[name])
    assert (process.communicate(timeout=DEADLINE), process.returncode) == (("", ""), 0)
    lines = machine.lines()[3:]
    assert set(lines[:2]) == {f"terminate_client {pid}" for pid in clients}
    assert set(lines[2:-1]) == {f"{name} {pid}" for pid in clients}
    assert machine.is_clean()


def test_ctrl_c_on_a_terminal_reaches_a_client_only_afterwards(machine):
    ours, theirs = pty.openpty()
    script = 'read line; echo "$line"; exec "$@"'
    on_it = ["setsid", "--ctty", *XIPC_MPS]
    process = machine.start("sh", "-c", script, "sh", *CLIENT_COMMAND, under=on_it, stdin=theirs)
    os.write(ours, b"typed\n")
    (client,) = machine.clients(1)
    os.write(ours, b"\x03")
    assert process.communicate(timeout=DEADLINE) == ("typed\n", "")
    assert machine.lines()[2:] == [f"terminate_client {client}", f"SIGINT {client}", QUIT]
    os.close(ours), os.close(theirs)


def test_a_signal_that_ends_nothing_leaves_the_work_alone(machine):
    process = machine.start(*CLIENT_COMMAND, under=["nohup", *XIPC_MPS])
    (client,) = machine.clients(1)
    process.send_signal(signal.SIGHUP), process.send_signal(signal.SIGTSTP)
    eventually(lambda: state_of(client) == state_of(process.pid) == "T", "both have stopped")
    process.send_signal(signal.SIGCONT), process.send_signal(signal.SIGUSR1)
    assert process.wait(DEADLINE) == 0
    assert machine.lines()[2:] == [f"SIGUSR1 {client}", QUIT]


def test_the_server_stops_after_its_clients_although_xipc_mps_is_killed(machine):
    process = machine.start(*CLIENT_COMMAND)
    (client,) = machine.clients(1)
    process.kill(), process.wait(DEADLINE)
    os.kill(client, signal.SIGUSR1)
    eventually(machine.is_clean, "the server has stopped", DEADLINE)
    assert machine.lines()[2:] == [f"SIGUSR1 {client}", QUIT]


def test_a_server_that_is_there_is_used_and_its_other_clients_are_spared(machine):
    machine.env["CUDA_MPS_PIPE_DIRECTORY"] = str(machine.temporary)
    assert machine.run("-d", under=[machine.control]) == (0, "", "")
    stranger, process = machine.start(under=CLIENT_COMMAND), machine.start(*CLIENT_COMMAND)
    (client,) = set(machine.clients(2)) - {stranger.pid}
    process.terminate()
    assert (process.wait(DEADLINE), stranger.poll()) == (0, None)
    assert machine.lines()[3:] == [f"terminate_client {client}", f"SIGTERM {client}"]


@pytest.mark.parametrize(
    ("fault", "why"), [("terminate", "did not end the work of process"), ("container", "container")]
)
def test_a_signal_arrives_with_a_warning_if_the_work_cannot_be_ended(machine, fault, why):
    process = machine.start(*CLIENT_COMMAND, STANDIN_MPS_FAULT=fault)
    (client,) = machine.clients(1)
    process.terminate()
    assert why in process.communicate(timeout=DEADLINE)[1]
    assert machine.lines()[-2:] == [f"SIGTERM {client}", QUIT]


@pytest.mark.parametrize(
    ("command", "env", "status", "why"),
    [
        ([], {}, 2, "name a command"),
        (["no\x1bsuch"], {}, 127, "cannot run 'no\\x1bsuch': No such file"),
        (["/"], {}, 126, "Permission denied"),
        (["echo"], {"STANDIN_MPS_FAULT": "start"}, 125, "did not start: An instance of this"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(machine, command, env, status, why):
    ended, out, err = machine.run(*command, **env)
    assert (ended, out, why in err, "Traceback" in err) == (status, "", True, False)
    assert not any(machine.temporary.iterdir())


def test_it_says_when_mps_is_not_installed_or_has_no_room_for_its_socket(machine):
    (long := machine.temporary / ("x" * 80)).mkdir()
    assert "set TMPDIR" in machine.run("echo", TMPDIR=str(long))[2]
    bare = ["env", "PATH=/nowhere", *XIPC_MPS]
    assert "comes with NVIDIA's driver" in machine.run("echo", under=bare)[2]
    assert machine.lines() == []


@pytest.mark.skipif(standins.HAS_GPU, reason="needs the stand-in's two GPUs")
@pytest.mark.parametrize("visible", ["0", "0,1", "1", "1,0"])
def test_the_server_and_the_command_mean_the_same_gpus(machine, python, visible):
    env = standins.cuda() | {"CUDA_VISIBLE_DEVICES": visible}
    listing = "import xipc_cuda as c; print(*(d.uuid for d in c.CudaBackend().devices()), sep=',')"
    meant = visible if visible[0] == "0" else python("-c", listing, **env).stdout.strip()
    assert machine.run("printenv", "CUDA_VISIBLE_DEVICES", **env) == (0, f"{meant}\n", "")
    assert machine.lines()[0] == f"start {meant}"


@pytest.mark.skipif(standins.HAS_GPU, reason="needs the stand-in, which can claim to be under MPS")
@pytest.mark.parametrize(
    ("module", "chosen", "outcome"),
    [
        ("contract.test_queue_endings", "dead_consumers or may_exit", "1 passed, 1 skipped"),
        ("contract.test_kinds", "enforced_or_refused and virtual", " 1 skipped"),
        ("stress.test_load", "threads", " 1 skipped"),
    ],
)
def test_the_suites_kill_nothing_under_mps(python, module, chosen, outcome):
    arguments = "--pyargs", f"xipc.{module}", "--xipc-backend=cuda", "-k", chosen, "-rs"
    result = python("-m", "pytest", *arguments, **standins.cuda(), STANDIN_MPS="1")
    assert outcome in result.stdout, result.stdout
    assert (result.returncode, "declares shares_faults" in result.stdout) == (0, True)


def test_a_spared_peer_ends_by_itself(peer):
    peer.spared = True
    with pytest.raises(AssertionError, match="may_kill"):
        peer.kill()
    peer.stop(), peer.close()
    assert peer.process.returncode == 0


def test_a_child_that_the_shell_has_left_it_is_no_part_of_the_job(machine):
    shell = ["bash", "-c", 'exec "$@" > >(cat)', "bash", *XIPC_MPS]
    assert machine.run("echo", "through", under=shell) == (0, "through\n", "")


def test_it_ends_as_a_containers_first_process(machine):
    need_to_run(*(container := ["unshare", "-Urpf", "--mount-proc"]), "true")
    assert machine.run("echo", "inside", under=[*container, *XIPC_MPS]) == (0, "inside\n", "")
    assert machine.is_clean()
