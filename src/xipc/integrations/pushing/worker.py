"""A push, as each of the engine's workers sees it."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from textwrap import shorten

import xipc
from xipc.backend.errors import EndOfStreamError, InvalidHandleError, PeerLostError, XipcError
from xipc.device import folder_of
from xipc.integrations.pushing.order import REPORT_BYTES, UNDER_WAY, Order, Source
from xipc.memory import copy_on_write
from xipc.runtime.daemons import start_daemon
from xipc.runtime.hints import AnyArray, Foreign
from xipc.sharing.protocol import names

_PATIENCE = 5.0
_REASON_CHARS = 300
_SMALL = 1 << 20
"""Some loaders keep norms and biases until the end, and each would keep a whole slot."""


def _world_rank() -> int:
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_rank()) if distributed.is_initialized() else 0


def choose(sources: list[Source], dev: xipc.Device, rank: int) -> Source:
    """One on the worker's own GPU, if there is one."""
    here = [each for each in sources if names.look_up(folder_of(dev), each.name)]
    beside = [each for each in here if each.device == dev.uuid]
    if not here:
        raise InvalidHandleError(
            f"nothing is offered as {' or '.join(repr(each.name) for each in sources)} in "
            f"{folder_of(dev)!r}. The trainer must run on the engine's machine, with the same "
            "XIPC_DIR, and as the same user or with the same XIPC_GROUP."
        )
    return beside[rank % len(beside)] if beside else here[0]


def _guarded(pair: tuple[str, AnyArray]) -> tuple[str, AnyArray]:
    """Workers read one slot, so a loader that writes to what it is given gets a copy then."""
    name, tensor = pair
    if sys.modules["torch"].is_tensor(tensor):
        if tensor.nbytes < _SMALL:
            return name, tensor.clone()
        copy_on_write.watch(tensor)
        copy_on_write.spare_the_exporter([tensor])
    return pair


def load_into(model: Foreign, weights: Iterable[tuple[str, AnyArray]]) -> Foreign:
    """Call its loader, whose own errors may be bare assertions, or list every parameter."""
    latest: list[str] = []

    def noted() -> Iterator[tuple[str, AnyArray]]:
        for name, tensor in weights:
            latest[:] = [f"{name!r}, of shape {tuple(getattr(tensor, 'shape', ()))}"]
            yield name, tensor
        latest.clear()

    try:
        return model.load_weights(noted())
    except Exception as error:
        if isinstance(error, XipcError) or not latest:
            raise
        why = shorten(repr(error), _REASON_CHARS)
        raise ValueError(f"xipc: the engine's loader failed at {latest[0]}: {why}") from error


class Report:
    """This worker's part of the trainer's report."""

    def __init__(self, dev: xipc.Device, name: str) -> None:
        start = _world_rank() * REPORT_BYTES
        self._ours = dev.import_(name, timeout=_PATIENCE)[start : start + REPORT_BYTES]

    def write(self, text: str) -> None:
        self._ours.write(text.encode()[:REPORT_BYTES].ljust(REPORT_BYTES, b"\0"))


class Inlet:
    """A worker's connection to the trainer. `device` is the model's `torch.device`."""

    def __init__(self, device: Foreign, order: Order) -> None:
        self.order, self._lost, self._in_use = order, False, threading.Lock()
        self._dev = dev = xipc.open(device)
        try:
            source = choose(order.sources, dev, _world_rank())
            if source.backend not in (None, dev.backend):
                dev.close()
                self._dev = dev = xipc.open(source.backend)
            join = partial(dev.receiver, copy=False) if order.lock_step else dev.subscriber
            self._end = join(source.name, _PATIENCE)
            if order.report is not None:
                under_way = dev.import_(f"{order.report}/{UNDER_WAY}", timeout=_PATIENCE)
                start_daemon("xipc-inlet", partial(self._close_after, under_way))
        except BaseException:
            dev.close()
            raise

    @contextmanager
    def weights(self, version: int | None) -> Iterator[Iterable[tuple[str, AnyArray]]]:
        """By version, the block begins only once all of the weights are safely here."""
        with self._in_use:
            if self._lost:
                raise PeerLostError("the trainer went before it had sent its weights")
            if isinstance(self._end, xipc.Subscriber):
                with ExitStack() as stack:
                    yield self._take(self._end, version, stack).weights.items()
            else:
                yield (pairs := map(_guarded, self._end.recv_all("torch", self.order.timeout)))
                for _ in pairs:  # a loader may stop early, and must not miss the trainer's death
                    pass

    def close(self) -> None:
        self._dev.close()

    def _take(self, end: xipc.Subscriber, version: int | None, stack: ExitStack) -> Foreign:
        latest = partial(end.latest, "torch", self.order.timeout, version=version)
        if self.order.report is None:  # the news of an earlier publisher's end comes first
            with suppress(PeerLostError, EndOfStreamError):
                return stack.enter_context(latest())
        return stack.enter_context(latest())

    def _close_after(self, under_way: xipc.Signal) -> None:
        """Otherwise the worker would keep an abandoned push's memory until the next."""
        with suppress(XipcError):
            under_way.wait(1)
        with self._in_use:
            self._lost = True
            self.close()
