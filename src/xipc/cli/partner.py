"""The second process of the demo and the benchmarks."""

import importlib
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection

import xipc
from xipc.contract.probes import torch_device
from xipc.device import Device, context_in
from xipc.memory.storage import CPU
from xipc.runtime.hints import Foreign, Tree

PATIENCE = 120.0


class PartnerError(Exception):
    """The other process died, stalled, or found wrong data."""


def _be_partner(backend: str, work: Callable[..., None], pipe: Connection, *args: object) -> None:
    for ending in (signal.SIGINT, signal.SIGHUP):  # the first process ends this one
        signal.signal(ending, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with xipc.open(backend) as dev:
            work(pipe, dev, *args)
    except Exception:
        first = multiprocessing.parent_process()
        assert first is not None
        first.join(0.5)
        if first.is_alive():  # if it has died, that caused this error, and nobody is left to tell
            raise


@contextmanager
def partner(dev: Device, work: Callable[..., None], *args: object) -> Iterator[Connection]:
    """Run `work(pipe, its_device, *args)` in a fresh interpreter, which inherits no GPU state."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = dev.backend, work, theirs, *args
    process = context.Process(target=_be_partner, args=arguments, daemon=True)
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
        if shares_faults(dev):
            process.terminate()
            process.join(PATIENCE)
        process.kill()
        process.join()
        ours.close()


def apart(dev: Device, work: Callable[..., Tree], *args: object) -> Tree:
    """What `work(its_device, *args)` gives in a fresh interpreter, which may have partners too."""
    with partner(dev, _answer, work, *args) as pipe:
        return pipe.recv()


def _answer(pipe: Connection, dev: Device, work: Callable[..., Tree], *args: object) -> None:
    multiprocessing.current_process().daemon = False
    pipe.send(work(dev, *args))


def receive(pipe: Connection) -> Tree:
    if not pipe.poll(PATIENCE):
        raise PartnerError(f"the other process said nothing for {PATIENCE:g} s")
    return pipe.recv()


def orders(pipe: Connection) -> Iterator[Tree]:
    """What the first process sends, until it sends `None`."""
    return iter(lambda: receive(pipe), None)


def check(right: bool, method: str) -> None:
    if not right:
        raise PartnerError(f"{method} delivered wrong values")


@contextmanager
def checked_order(pipes: Sequence[Connection], method: str, *details: object) -> Iterator[None]:
    """Enter once the partners are ready for `method`. Afterwards, they check what it gave them."""
    for pipe in pipes:
        pipe.send((method, *details))
        receive(pipe)
    yield
    for pipe in pipes:
        pipe.send_bytes(b"check")
        check(receive(pipe), method)


def torch_on(dev: Device) -> Foreign:
    """PyTorch, if it is installed and can compute on this device's memory; else `None`."""
    like_cuda = context_in(dev).conventions.cuda_protocols  # the callers go on to use `torch.cuda`
    return importlib.import_module("torch") if like_cuda and torch_device(dev) else None


def on_cpu(dev: Device) -> bool:
    return context_in(dev).dlpack_device == CPU


def shares_faults(dev: Device) -> bool:
    return context_in(dev).driver.shares_faults
