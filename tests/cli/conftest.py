import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from xipc.contract.needs import need_to_run
from xipc.contract.peer import Peer


def heed_signals():
    """A test run in the background, or under nohup, ignores these, and so would its children."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def start(tmp_path):
    """Starts Python in a session of its own, which ends with the test."""

    def run(*arguments, stdout=None, stderr=None, **env):
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "COLUMNS": "200", **env},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=heed_signals,
        )
        started.enter_context(process)
        started.callback(kill_group, process)
        return process

    with ExitStack() as started:
        yield run


@pytest.fixture
def contained():
    """Starts a peer that is pid 1 of a container, whose host name is as long as a pod's can be."""
    unshare = "unshare", "--map-root-user", "--uts", "--pid", "--kill-child", "--mount-proc"
    need_to_run(*unshare, "true")

    def start():
        peer = Peer("host", under=unshare)
        peers.callback(peer.close)
        peer.run(socket.sethostname, "pod-".ljust(63, "x"))
        return peer

    with ExitStack() as peers:
        yield start
