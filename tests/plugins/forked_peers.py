"""A pytest plugin that forks peers from an interpreter which has done their imports already.

Starting Python is most of what a test costs. The template has opened no device and loaded no
driver, and each peer is a child of the test's process, as it would be otherwise.
"""

import atexit
import ctypes
import importlib
import os
import pickle
import socket
import subprocess
import sys

import pytest

from xipc.contract import peer

SET_CHILD_SUBREAPER = 36
READ_AT_START = ("LD_", "PYTHON")

fresh_launch, templates, uses_torch = peer.launch, {}, False


class Adopted(subprocess.Popen):
    def __init__(self, pid):
        self._adopted = pid
        super().__init__(["a forked peer"])

    def _execute_child(self, *args):
        self.pid, self._child_created = self._adopted, True


class Template:
    def __init__(self, env, modules):
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        program = (
            f"import runpy; runpy.run_path({__file__!r})['wait']({theirs.fileno()}, {modules})"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        self._socket.settimeout(peer.DEADLINE)
        atexit.register(self._process.kill)

    def fork(self, fd, output, env):
        prctl = ctypes.CDLL(None).prctl
        prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(self._socket, [pickle.dumps((env, os.getcwd()))], [fd, output])
            pid = int(self._socket.recv(32))
            self._socket.recv(32)  # the process in between has ended, so this one has the peer
        finally:
            prctl(SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        return Adopted(pid)


def wait(fd, modules):
    """The template's life. It returns only in a peer, when that has finished."""
    for name in modules:
        importlib.import_module(name)
    with socket.socket(fileno=fd) as requests:
        while True:
            request, fds, _, _ = socket.recv_fds(requests, 1 << 17, 2)
            if not request:
                return
            if not (between := os.fork()):
                if not (pid := os.fork()):
                    break
                requests.send(str(pid).encode())
                os._exit(0)
            os.waitpid(between, 0)
            requests.send(b"ended")
            for passed in fds:
                os.close(passed)
    env, folder = pickle.loads(request)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    for standard in (1, 2):
        os.dup2(fds[1], standard)
    os.close(fds[1])
    peer.serve(fds[0])


def launch(fd, output, env, under):
    key = uses_torch, *sorted(item for item in env.items() if item[0].startswith(READ_AT_START))
    if under or key not in templates:  # a template pays only from its second use on
        templates.setdefault(key, None)
        return fresh_launch(fd, output, env, under)
    if templates[key] is None:
        bindings = ["cuda.bindings.driver", "hip"] if "LD_LIBRARY_PATH" in env else []
        templates[key] = Template(env, bindings + ["torch"] * uses_torch)
    return templates[key].fork(fd, output, env)


def pytest_configure():
    peer.launch = launch


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A peer imports the module of the functions that it runs, and so whatever that imports."""
    global uses_torch
    uses_torch = "torch" in vars(item.module)
