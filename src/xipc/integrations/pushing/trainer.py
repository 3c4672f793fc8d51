"""A push, as the trainer sees it. Nothing of it is left afterwards, on either side."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import xipc
from xipc.backend.errors import ClosedError, PeerLostError, XipcError
from xipc.integrations.pushing.order import MOST_WORKERS, REPORT_BYTES, UNDER_WAY, Order, Source
from xipc.integrations.pushing.ranks import Team
from xipc.memory import casts, modules
from xipc.runtime.arguments import integer, seconds
from xipc.runtime.hints import AnyArray, Foreign
from xipc.weights.pages import NUMBER_LIMIT

SLOT_BYTES, SLOTS = 64 << 20, 2
"""A third slot comes in while a loader still refers to its last tensor."""
UNFINISHED = "xipc: a push has not finished"
"""An engine's weight version from its pause until it resumes, for the next trainer to find."""


class Engine(ABC):
    """The calls to one inference engine, for one push."""

    key: str
    """The same on the ranks that mean the same engine."""

    @abstractmethod
    def join(self, order: Order, report: xipc.Buffer) -> None:
        """Have every worker connect to a source."""

    @abstractmethod
    def load(self, version: int | None) -> None:
        """Have them load the weights. If that fails, the engine must not go on generating."""

    def abandon(self) -> None:
        """In place of `load`."""


def push(
    weights: Any,
    engine: Engine | None,
    lock_step: bool,
    version: int | None,
    dtype: Any,
    timeout: float,
) -> None:
    import torch  # noqa: F401 - the other modules find it loaded

    if type(lock_step) is not bool:
        raise TypeError("lock_step must be True or False")
    version = None if version is None else integer("version", version, NUMBER_LIMIT)
    timeout, name = seconds("timeout", timeout), f"push/{os.urandom(8).hex()}"
    casts.parse_choice(dtype)
    if modules.is_module(weights) and not isinstance(weights, Mapping):
        weights = _as_in_a_checkpoint(weights)
    with xipc.open(_device_of(weights)) as dev, xipc.open("host") as host, ExitStack() as stack:
        end: xipc.Sender | xipc.Publisher
        end = dev.sender(name, SLOT_BYTES, SLOTS) if lock_step else dev.publisher(name, 1, dtype)
        source = Source(name, dev.backend, dev.uuid)
        team = stack.enter_context(Team(engine.key if engine else None, source, timeout))
        only_gather = partial(dev.publisher(None).publish, weights)
        report = host.alloc(MOST_WORKERS * REPORT_BYTES)
        stack.callback(host.revoke, host.export(report, report_name := f"{name}/report"))
        host.export(host.signal(), f"{report_name}/{UNDER_WAY}", readonly=True)
        order = Order(team.sources, lock_step, timeout, report_name)
        try:
            team.lead(lambda: engine and engine.join(order, report))
        except Exception:
            only_gather()  # the ranks that serve other engines are about to
            raise
        load = partial(team.lead, lambda: engine and engine.load(version))
        if isinstance(end, xipc.Sender):
            send = partial(end.send_all, weights, None, dtype, timeout=timeout)
            _in_lock_step(end, send if end.receivers else only_gather, load)
            return
        publish = partial(end.publish, weights, version=version, timeout=timeout)
        try:
            team.together(publish if end.subscribers else only_gather)
        except BaseException:
            if engine is not None and team.leads:
                engine.abandon()
            raise
        load()
        end.release(timeout)


def _in_lock_step(sender: xipc.Sender, send: Foreign, load: Foreign) -> None:
    def stop_after(failure: BaseException | None) -> None:
        if failure is not None:
            with suppress(XipcError):
                sender.__exit__(type(failure), failure, None)

    with ThreadPoolExecutor(1, "xipc-push") as thread:
        loading: Future[None] = thread.submit(load)
        loading.add_done_callback(lambda done: stop_after(done.exception()))
        try:
            send()
        except BaseException as error:
            stop_after(error)
            if isinstance(error, ClosedError | PeerLostError):
                loading.result()  # the engine's error is the cause
            raise
        loading.result()


def _as_in_a_checkpoint(module: Foreign) -> dict[str, AnyArray]:
    """A tied tensor goes under its first name alone, so the engine need not hold it for another."""
    first: dict[int, tuple[str, AnyArray]] = {}
    for name, value in modules.state_dict(module, keep_vars=True).items():
        if sys.modules["torch"].is_tensor(value):
            first.setdefault(id(value), (name, value))
    return {name: tensor.detach() for name, tensor in first.values()}


def _device_of(weights: Any) -> Foreign:
    """That of the first tensor on a GPU. A generator's is taken to be the current one."""
    torch = sys.modules["torch"]
    if isinstance(weights, Mapping):
        on_gpus = (each.device for each in weights.values() if getattr(each, "is_cuda", False))
        return next(on_gpus, "cpu")
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu"
