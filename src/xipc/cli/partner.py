"""The second process of the demo and the benchmarks."""

import importlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from xipc.contract.probes import torch_device
from xipc.device import Device, context_in
from xipc.memory.storage import CPU
from xipc.runtime.hints import Foreign

PATIENCE = 120.0


class PartnerError(Exception):
    """The other process died, stalled, or found wrong data."""


def _be_partner(work: Callable[..., None], *args: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process ends this one
    try:
        work(*args)
    except Exception:
        first = multiprocessing.parent_process()
        assert first is not None
        first.join(0.5)
        if first.is_alive():  # if it has died, that caused this error, and nobody is left to tell
            raise


@contextmanager
def partner(work: Callable[..., None], *args: object) -> Iterator[Connection]:
    """Run `work(pipe, *args)` in a fresh interpreter, which inherits no GPU state."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_be_partner, args=(work, theirs, *args), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
        process.join(PATIENCE)
    except (EOFError, ConnectionError):
        process.join(2)
        if process.exitcode is None:  # some other pipe, such as stdout
            raise
        raise PartnerError(f"the other process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        ours.close()


def receive(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE):
        raise PartnerError(f"the other process said nothing for {PATIENCE:g} s")
    return pipe.recv()


def torch_on(dev: Device) -> Foreign:
    """PyTorch, if it is installed and can compute on this device's memory; else `None`."""
    like_cuda = context_in(dev).conventions.cuda_protocols  # the callers go on to use `torch.cuda`
    return importlib.import_module("torch") if like_cuda and torch_device(dev) else None


def on_cpu(dev: Device) -> bool:
    return context_in(dev).dlpack_device == CPU
