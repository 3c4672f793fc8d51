"""A push, as each of the engine's workers sees it."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import xipc
from xipc.backend.errors import InvalidHandleError, PeerLostError
from xipc.device import folder_of
from xipc.integrations.pushing.order import REPORT_BYTES, Order, Source
from xipc.runtime.hints import AnyArray, Foreign
from xipc.sharing.protocol import names
from xipc.sharing.protocol.socket_dir import default_folder

_PATIENCE = 5.0


def world_rank() -> int:
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_rank()) if distributed.is_initialized() else 0


def choose(sources: list[Source], dev: xipc.Device, rank: int) -> Source:
    """One on the worker's own GPU, if there is one."""
    here = [each for each in sources if names.look_up(folder_of(dev), each.name)]
    beside = [each for each in here if each.device == dev.uuid]
    if not here:
        raise InvalidHandleError(
            f"nothing is offered as {' or '.join(repr(each.name) for each in sources)} in "
            f"{default_folder()!r}. The trainer must run on the engine's machine, as the same user "
            "and with the same XIPC_DIR."
        )
    return beside[rank % len(beside)] if beside else here[0]


class Report:
    """This worker's part of the trainer's report. `on_lost` is called if the trainer dies."""

    def __init__(self, dev: xipc.Device, name: str, on_lost: Foreign) -> None:
        start = world_rank() * REPORT_BYTES
        self._whole = dev.import_(name, timeout=_PATIENCE, on_lost=on_lost)
        self._ours = self._whole[start : start + REPORT_BYTES]

    def write(self, text: str) -> None:
        self._ours.write(text.encode()[:REPORT_BYTES].ljust(REPORT_BYTES, b"\0"))


class Inlet:
    """A worker's connection to the trainer. `device` is the model's `torch.device`."""

    def __init__(self, device: Foreign, order: Order) -> None:
        self.order, self._lost, self._in_use = order, False, threading.Lock()
        self._dev = dev = xipc.open(device)
        try:
            source = choose(order.sources, dev, world_rank())
            if source.backend not in (None, dev.backend):
                dev.close()
                self._dev = dev = xipc.open(source.backend)
            join = dev.receiver if order.lock_step else dev.subscriber
            self._end = join(source.name, _PATIENCE)
            self._report = Report(dev, order.report, self._note_loss) if order.report else None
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
                with self._end.latest("torch", self.order.timeout, version=version) as snapshot:
                    yield snapshot.weights.items()
            else:
                yield (pairs := iter(self._end.recv_all("torch", self.order.timeout)))
                for _ in pairs:  # a loader may stop early, and must not miss the trainer's death
                    pass

    def close(self) -> None:
        self._report = None
        self._dev.close()

    def _note_loss(self, error: PeerLostError) -> None:
        """A subscriber would otherwise keep the dead trainer's snapshot until the next push."""
        with self._in_use:
            self._lost = True
            self.close()
