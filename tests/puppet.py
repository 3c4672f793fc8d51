"""A process of any release, driven from a test as if its objects were local.

The contract's `Peer` will not do: its two ends must be one release, because it pickles xipc's
functions and errors under their internal names. Here only built-in values and this module's
functions cross, and both ends use nothing but the public API.
"""

import asyncio
import builtins
import collections
import gc
import importlib
import io
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from operator import getitem
from pathlib import Path

import xipc

DEADLINE = 30.0
"""For an answer. It bounds every wait in the other process."""


class Remote:
    """An object over there. It lives until it is closed, or until `Puppet.reset`."""

    def __init__(self, puppet, number):
        self._puppet, self._number = puppet, number

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self._puppet.run(getattr, self, name)

    def __getitem__(self, key):
        return self._puppet.run(getitem, self, key)

    def __call__(self, *args, **kwargs):
        return self._puppet.run(self, *args, **kwargs)


class Puppet:
    def __init__(self, python, env):
        self.python, self.dev, self.busy = python, None, False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        ours, theirs = socket.socketpair()
        with theirs:
            program = (
                f"import sys; sys.path.append({str(Path(__file__).parent)!r}); "
                f"import puppet; puppet.serve({theirs.fileno()})"
            )
            self.process = subprocess.Popen(
                [*python, "-c", program],
                env={**os.environ, **env},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )
        self.pid, self._pipe = self.process.pid, Connection(ours.detach())

    def open(self, backend, folder):
        self.dev = self.run(_open, backend, str(folder))

    def module(self, name):
        return self.run(importlib.import_module, name)

    def run(self, function, /, *args, **kwargs):
        self.begin(function, *args, **kwargs)
        return self.result()

    def begin(self, function, /, *args, **kwargs):
        """Start a call. `result` ends it."""
        assert not self.busy, "the last call has not ended"
        self.busy = True
        self._pipe.send_bytes(_dumps((function, args, kwargs)))

    def answers_within(self, seconds):
        return self._pipe.poll(seconds)

    def result(self):
        assert self.answers_within(DEADLINE), f"no answer in {DEADLINE} s:\n{self.output()}"
        try:
            answer = self._pipe.recv_bytes()
        except (EOFError, ConnectionError):
            status = self.process.wait(DEADLINE)
            raise AssertionError(f"it ended with status {status}:\n{self.output()}") from None
        self.busy = False
        error, value = _loads(answer, lambda number: Remote(self, number))
        if error:
            raise (getattr(xipc, error, None) or getattr(builtins, error))(value)
        return value

    def output(self):
        return os.pread(self._output.fileno(), 1 << 16, 0).decode(errors="replace")

    def reset(self):
        """Close the Device, and drop every object."""
        self.run(_reset, self.dev)

    def kill(self):
        self.process.kill()
        self.process.wait(DEADLINE)

    def close(self):
        self.kill()
        self._pipe.close()
        self._output.close()


def _dumps(value):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return value._number if isinstance(value, Remote) else None

    Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def _loads(data, resolve):
    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(resolve)

    return Unpickler(io.BytesIO(data)).load()


# The rest runs in the other process.

_objects = []


def serve(fd):
    pipe = Connection(fd)
    while True:
        try:
            pipe.send_bytes(_answer(pipe.recv_bytes()))
        except (EOFError, ConnectionError):
            return


def _answer(request):
    try:
        function, args, kwargs = _loads(request, _objects.__getitem__)
        return _dumps((None, _hold(function(*args, **kwargs))))
    except Exception as error:
        public = [*(getattr(xipc, name) for name in xipc.__all__), *vars(builtins).values()]
        cls = next(cls for cls in type(error).__mro__ if cls in public)
        where = "".join(traceback.format_tb(error.__traceback__))
        return _dumps((cls.__name__, f"{error}\n\nIn the other process:\n{where}"))


def _hold(value):
    if isinstance(value, xipc.Handle):
        return str(value)
    if type(value) in (type(None), bool, int, float, complex, str, bytes):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_hold, value))
    if type(value) is dict:
        return {key: _hold(item) for key, item in value.items()}
    _objects.append(value)
    return Remote(None, len(_objects) - 1)


def _open(backend, folder):
    os.environ["XIPC_DIR"] = folder
    return xipc.open(backend)


def _reset(dev):
    dev.close()
    _objects.clear()
    gc.collect()


def loaded_files():
    """Of every module of xipc and its backends."""
    ours = {name: module for name, module in sys.modules.items() if name.startswith("xipc")}
    return {name: module.__file__ for name, module in ours.items()}


def export_a_named_tuple(dev):
    return dev.export({"pair": xipc.register(collections.namedtuple("Pair", "a b"))(1, 2)})


def class_name(value):
    return type(value).__name__


def is_a(value, name):
    return isinstance(value, getattr(xipc, name))


def filled(dev, data, kind="auto"):
    buffer = dev.alloc(len(data), kind)
    buffer.write(data)
    return buffer


def array_of(dev, data):
    return filled(dev, data).view(len(data), "uint8")


def contents(dev, array):
    """Of a contiguous array, by way of the default stream."""
    with dev.alloc(array.nbytes) as landed:
        dev.copy(landed, array)
        return landed.read()


def held_stream(dev):
    """A stream that stands for a slow kernel: it runs on when the gate is set to 1."""
    stream, gate = dev.stream(), dev.signal()
    gate.wait_on(stream, 1)
    return stream, gate


def import_watched(dev, handle):
    """The import, and a function that names the errors that `on_lost` has been given."""
    errors = []
    return dev.import_(handle, on_lost=errors.append), lambda: list(map(class_name, errors))


def send_each(dev, tx, payloads):
    return [tx.send(array_of(dev, data), {"size": len(data)}) for data in payloads]


def opened(dev, message):
    with message:
        message.confirm()
        return message.seq, message.meta, contents(dev, message.data)


def receive(dev, rx, count=1):
    return [opened(dev, rx.recv()) for _ in range(count)]


def receive_to_the_end(dev, rx):
    return [(message.seq, message.meta, contents(dev, message.data)) for message in rx]


def receive_async(dev, rx):
    return opened(dev, asyncio.run(rx.recv_async()))


def send_async(dev, tx, data):
    return asyncio.run(tx.send_async(array_of(dev, data), {"size": len(data)}))


def send_lazily(tx, arrays, meta=None, then_fail=False):
    def pairs():
        yield from arrays.items()
        if then_fail:
            raise ZeroDivisionError

    tx.send_all(pairs(), meta)


def receive_all(dev, rx):
    transfer = rx.recv_all()
    return {name: contents(dev, view) for name, view in transfer}, transfer.meta


def pickled_handle(dev, source):
    return pickle.dumps(dev.export(source))


def import_pickled_handle(dev, data):
    handle = pickle.loads(data)
    assert isinstance(handle, xipc.Handle)
    return dev.import_(handle)


def pickled_for_a_child(value):
    return bytes(ForkingPickler.dumps(value))
