"""A push, as the trainer sees it. Nothing of it is left afterwards, on either side."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import xipc
from xipc.backend.errors import ClosedError, PeerLostError, RequestFailedError, XipcError
from xipc.integrations.pushing import checkpoints
from xipc.integrations.pushing.order import MOST_WORKERS, REPORT_BYTES, UNDER_WAY, Order, Source
from xipc.integrations.pushing.ranks import Team
from xipc.memory import casts, modules
from xipc.runtime.arguments import integer, seconds
from xipc.runtime.hints import Foreign
from xipc.weights.pages import NUMBER_LIMIT

SLOT_BYTES = 64 << 20
"""One slot is in rotation. A second comes in, as a loader still refers to its last tensor."""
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


@contextmanager
def barred_on_failure(engine: Foreign, *methods: str) -> Iterator[None]:
    """If the block fails, the engine's methods for generating raise until such a block succeeds.

    An engine in this process cannot be left paused, since its caller would then wait for ever.
    """
    own: dict[str, Foreign] = engine.__dict__
    try:
        yield
    except BaseException:
        for method in methods:
            if not isinstance(own.get(method), _Bar):
                own[method] = _Bar(own.get(method))
        raise
    for method in methods:
        if isinstance(own.get(method), _Bar) and (hidden := own.pop(method).hidden):
            own[method] = hidden


class _Bar(NamedTuple):
    hidden: Foreign
    """What someone else had put in the method's place, if anything."""

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RequestFailedError(f"{UNFINISHED}, so the weights may be mixed; push again")


def push(
    weights: Any,
    engine: Engine | None,
    version: int | None,
    lock_step: bool,
    strict: bool,
    dtype: Any,
    timeout: float,
    tensors: Iterable[Foreign] = (),
) -> None:
    """`tensors` have the `shape` and `dtype` of what a generator will give, if those are known."""
    import torch  # noqa: F401 - the other modules find it loaded

    if type(lock_step) is not bool or type(strict) is not bool:
        raise TypeError("lock_step and strict must be True or False")
    version = None if version is None else integer("version", version, NUMBER_LIMIT)
    timeout, name = seconds("timeout", timeout), f"push/{os.urandom(8).hex()}"
    cast = casts.parse_choice(dtype)
    if modules.is_module(weights) and not isinstance(weights, Mapping):
        device = _device_of(state := checkpoints.state_of(weights))
        weights, tensors = checkpoints.as_saved(weights, state)
    else:
        device = _device_of(weights := checkpoints.unwrapped(weights))
    with xipc.open(device) as dev, xipc.open("host") as host, ExitStack() as stack:
        end: xipc.Sender | xipc.Publisher
        if lock_step:
            tensors = weights.values() if isinstance(weights, Mapping) else tensors
            end = dev.sender(name, _slot_for([_sent_bytes(each, cast) for each in tensors]), 1)
        else:
            end = dev.publisher(name, 1, dtype)
        source = Source(name, dev.backend, dev.uuid)
        team = stack.enter_context(Team(engine.key if engine else None, source, timeout))
        only_gather = partial(dev.publisher(None).publish, weights)
        report = host.alloc(MOST_WORKERS * REPORT_BYTES)
        stack.callback(host.revoke, host.export(report, report_name := f"{name}/report"))
        host.export(host.signal(), f"{report_name}/{UNDER_WAY}", readonly=True)
        order = Order(team.sources, lock_step, timeout, report_name, strict)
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


def _sent_bytes(tensor: Foreign, cast: casts.Choice) -> int:
    if not hasattr(getattr(tensor, "dtype", None), "is_floating_point"):
        return 0
    if isinstance(cast, tuple) and tensor.dtype.is_floating_point:
        return int(math.prod(tensor.shape) * cast[1] // 8)
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def _slot_for(sizes: list[int]) -> int:
    """Room for the largest tensor, unless it takes less to have workers piece those together.

    A loader needs whole tensors, and refers to one until it has the next.
    """
    large = [0, *(size if size > SLOT_BYTES else 0 for size in sizes), 0]
    in_pieces = 2 * SLOT_BYTES + max(map(sum, pairwise(large)))
    return max(SLOT_BYTES, *large) if 2 * max(large) <= in_pieces else SLOT_BYTES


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


def _device_of(weights: Any) -> Foreign:
    """That of the first tensor on a GPU. A generator's is taken to be the current one."""
    torch = sys.modules["torch"]
    if isinstance(weights, Mapping):
        on_gpus = (each.device for each in weights.values() if getattr(each, "is_cuda", False))
        return next(on_gpus, "cpu")
    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu"
