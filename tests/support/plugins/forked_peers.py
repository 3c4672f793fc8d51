"""A pytest plugin that forks peers from an interpreter which has done their imports already.

Starting Python is most of what a test costs. The template has opened no device and loaded no
driver, and each peer is a child of the test's process, as it would be otherwise.
"""

import atexit
import ctypes
import importlib
import os
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import threading

import pytest

from xipc.contract import peer

SET_CHILD_SUBREAPER = 36
READ_AT_START = ("LD_", "OMP_", "PYTHON", "PYTORCH_")

fresh_launch, templates, uses_torch = peer.launch, {}, False
adopting = threading.Lock()


class Adopted(subprocess.Popen):
    def __init__(self, pid):
        self._adopted = pid
        super().__init__(["a forked peer"])

    def _execute_child(self, *args):
        self.pid, self._child_created = self._adopted, True


class Template:
    """It takes no fd of the test's process between forks, since some tests count those."""

    def __init__(self, env, modules):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # short enough for a socket
        self._path = os.path.join(self._folder.name, "template")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(self._path)
            listener.listen()
            arguments = listener.fileno(), modules, os.getpid()
            program = f"import runpy; runpy.run_path({__file__!r})['wait']{arguments}"
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                env=env,
                pass_fds=[listener.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        atexit.register(self._close)

    def fork(self, fd, output, env):
        prctl = ctypes.CDLL(None).prctl
        with adopting, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as asking:
            asking.settimeout(peer.DEADLINE)
            prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                asking.connect(self._path)
                socket.send_fds(asking, [pickle.dumps((env, os.getcwd()))], [fd, output])
                pid = int(asking.recv(32))
                asking.recv(32)  # the process in between has ended, so this one has the peer
            finally:
                prctl(SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        return Adopted(pid)

    def _close(self):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


def wait(fd, modules, parent):
    """The template's life. A peer leaves its loop, and then ends as any program does."""
    for name in modules:
        importlib.import_module(name)
    with socket.socket(fileno=fd) as listener:
        while True:
            if os.getppid() != parent:
                return
            if not select.select([listener], [], [], 1)[0]:
                continue
            with listener.accept()[0] as asker:
                request, fds, _, _ = socket.recv_fds(asker, 1 << 17, 2)
                if not (between := os.fork()):
                    if not (pid := os.fork()):
                        break
                    asker.send(str(pid).encode())
                    os._exit(0)
                os.waitpid(between, 0)
                asker.send(b"ended")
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
