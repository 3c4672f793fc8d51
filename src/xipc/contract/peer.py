"""Another process, driven from a test as if its objects were local.

`peer.dev` is that process's Device. Plain results come back as values, and anything else as a
`Remote` that stands for the object over there. Every call has a deadline.
"""

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from operator import getitem
from typing import Any

import xipc

DEADLINE = 60.0
WAIT = DEADLINE / 4
"""For a call in a peer, which then times out by itself, and says why, before its deadline."""
_BY_VALUE = (type(None), int, float, complex, str, bytes, xipc.Inspection, xipc.Kind)


class PeerDiedError(Exception):
    """The other process ended in the middle of a call."""


class Remote:
    def __init__(self, peer: "Peer", number: int) -> None:
        self._peer, self._number = peer, number

    def __del__(self) -> None:
        self._peer.dropped.append(self._number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._peer.run(getattr, self, name)

    def __bool__(self) -> bool:
        """An empty dict or set of the peer's must fail an `assert` here too."""
        return bool(self._peer.run(bool, self))

    def __getitem__(self, key: object) -> Any:
        return self._peer.run(getitem, self, key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._peer.run(self, *args, **kwargs)


def launch(
    fd: int, output: int, env: Mapping[str, str], under: Sequence[str]
) -> "subprocess.Popen[bytes]":
    """A child process that serves on `fd`."""
    command = [*under, sys.executable, "-c", f"import {__name__} as p; p.serve({fd})"]
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    return subprocess.Popen(command, env=env, pass_fds=[fd], **streams)


class Peer:
    spared = False
    """Nothing may kill it, as that could harm the device's other processes."""

    def __init__(
        self, backend: str, env: Mapping[str, str] | None = None, under: Sequence[str] = ()
    ) -> None:
        """`under` is a command that runs the interpreter, such as `unshare`."""
        self.backend, self.patience = backend, DEADLINE
        self.dropped: list[int] = []
        self._dev: Any = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the peer
        ours, theirs = socket.socketpair()
        with theirs:
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(env or {})}
            self.process = launch(theirs.fileno(), self._output.fileno(), env, under)
        self._pipe = Connection(ours.detach())

    @property
    def dev(self) -> Any:
        if self._dev is None:
            self._dev = self.run(xipc.open, self.backend)
        return self._dev

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.begin(function, *args, **kwargs)
        return self.result()

    def begin(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Start a call. `result` ends it."""
        dropped, self.dropped = self.dropped, []
        self._pipe.send(dropped)
        self._pipe.send_bytes(_dumps((function, args, kwargs), _number_of))

    def result(self) -> Any:
        if not self._pipe.poll(self.patience):
            raise AssertionError(f"the peer gave no answer in {self.patience} s:\n{self.output()}")
        try:
            answer = self._pipe.recv_bytes()
        except (EOFError, ConnectionResetError):
            raise PeerDiedError(f"status {self.process.wait(DEADLINE)}:\n{self.output()}") from None
        failed, value = _loads(answer, lambda number: Remote(self, number))
        if failed:
            raise pickle.loads(value)
        return value

    def collect(self) -> None:
        """Drop, over there, every object whose `Remote` has been dropped here."""
        self.run(int)

    def output(self) -> str:
        return os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")

    def exit(self) -> int:
        """Let it end as a program does, with everything still open."""
        self._pipe.close()
        return self.process.wait(DEADLINE)

    def kill(self) -> None:
        assert not self.spared, "this test needs the fixture may_kill"
        self.process.kill()
        self.process.wait(DEADLINE)

    def stop(self) -> None:
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.resume()

    def close(self) -> None:
        with closing(self._output), closing(self._pipe):
            if self.spared:
                self._let_it_end()
            else:
                self.kill()

    def _let_it_end(self) -> None:
        self.resume()
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(WAIT)
        self.process.send_signal(signal.SIGINT)  # it is in a call that nobody waits for
        status = self.process.wait(DEADLINE)
        assert status >= 0 or status == -signal.SIGINT, f"signal {-status} ended a spared peer"


def _number_of(value: object) -> int | None:
    return value._number if isinstance(value, Remote) else None


def _dumps(value: object, identify: Callable[[Any], int | None]) -> bytes:
    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(identify)

    Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def _loads(data: bytes, resolve: Callable[[int], object]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.resolve = resolve
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[int], object]

    def persistent_load(self, pid: int) -> object:
        return self.resolve(pid)


_objects: dict[int, object] = {}


class _Held(int):
    """The number of an object that stays over there."""


def _hold(value: Any) -> Any:
    if isinstance(value, _BY_VALUE):
        return value
    if type(value) in (list, tuple):
        return type(value)(_hold(item) for item in value)
    if type(value) is dict:
        return {key: _hold(item) for key, item in value.items()}
    number = next(reversed(_objects), 0) + 1
    _objects[number] = value
    return _Held(number)


def _answer(request: bytes) -> bytes:
    try:
        function, args, kwargs = _loads(request, _objects.__getitem__)
        outcome = False, _hold(function(*args, **kwargs))
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, AssertionError):  # pytest explains only its own process's asserts
            error.add_note("In the peer:\n" + "".join(traceback.format_tb(error.__traceback__)))
        outcome = True, pickle.dumps(error)
    return _dumps(outcome, lambda value: int(value) if type(value) is _Held else None)


def serve(fd: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    pipe = Connection(fd)
    while True:
        try:
            for number in pipe.recv():
                del _objects[number]
            pipe.send_bytes(_answer(pipe.recv_bytes()))
        except (EOFError, ConnectionError):
            return
