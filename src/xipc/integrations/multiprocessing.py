"""Queues pass through `multiprocessing`; so do buffers, arrays, signals and events, as exports.

Only its pickler learns this: a pickle that is stored, or leaves the machine, could never be loaded.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import NoReturn

from xipc.backend.errors import (
    ClosedError,
    PeerLostError,
    StaleHandleError,
    WaitTimeoutError,
    XipcError,
)
from xipc.device import Device, folder_of
from xipc.integrations.devices import context_with, device_for
from xipc.integrations.parcels import any_child_among, parcels, pickle_ttl
from xipc.integrations.torch.reducers import keep_storages_in_place
from xipc.memory import frameworks
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.window import Window, storage_of
from xipc.queue.board import Board
from xipc.queue.joining import join_queue
from xipc.queue.owner import wait_while_drained
from xipc.queue.pages import Control
from xipc.queue.queue import Queue, board_of
from xipc.queue.reconnecting import Owners, ReconnectingQueue
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.exiting import Stage, at_exit
from xipc.runtime.reaper import GRACE, IDLE, Job, the_reaper
from xipc.runtime.weak import note_weakly
from xipc.sharing.exporting import server
from xipc.sharing.exporting.registry import Export
from xipc.sharing.protocol.folders import default_folder
from xipc.sync.counter import Shareable, counter_of
from xipc.sync.event import Event
from xipc.sync.signal import Signal

_DROP_TIME = 0.5


class _Invitation:
    """A queue's pickle. Its owner keeps the queue until as many have been loaded as were made."""

    def __init__(self, control: Control) -> None:
        self._accepted, self._number = control.accepted, control.invited.ticket()
        control.invited.raise_to(self._number)

    @property
    def revoked(self) -> bool:
        return self._accepted.value() >= self._number


class _Courier:
    """Owns the exports, since the objects do not know which `Device` made them."""

    def __init__(self) -> None:
        self._used = False
        self._unclaimed: dict[Export | _Invitation, object] = {}
        """What nobody has unpickled yet; for a child's argument, with that child's `Popen`."""
        self._patience: Deadline | None = None

    def device(self, context: Context) -> Device:
        self._used = True
        return device_for("objects", context)

    def send(self, thing: Window | Shareable, context: Context) -> str:
        ttl, dev = pickle_ttl(), self.device(context)
        handle = dev.export(thing, once=True)
        counter = counter_of(thing) if isinstance(thing, Shareable) else None
        if counter is not None and counter.makers_exports is not None:
            note_weakly(counter.makers_exports, counter)
        for export in server.own_exports(folder_of(dev), handle)[1]:
            self._unclaimed[export] = get_spawning_popen()
            context.reaper.start(self._expire(dev, handle, export, weakref.ref(thing), ttl))
        return handle

    def invite(self, board: Board) -> None:
        self._unclaimed[invitation := _Invitation(board.control)] = get_spawning_popen()
        board.context.reaper.start(self._forget(invitation, Deadline(pickle_ttl())))

    def wait_for_claims(self) -> None:
        """Hold up exit until pickles are loaded: a worker may end just after sending its result."""
        while starters := [by for sent, by in self._unclaimed.copy().items() if not sent.revoked]:
            self._patience = self._patience or Deadline(GRACE)
            if not (self._patience.left() or any_child_among(starters)):
                return
            time.sleep(2e-3)

    def finish_dropping(self) -> None:
        """Hold up exit for clean-up: a signal that was dropped but not yet closed would fail."""
        if self._used:
            with suppress(WaitTimeoutError):
                Deadline(_DROP_TIME).poll(lambda: not the_reaper().busy(), "clean-up")

    def _forget(self, invitation: _Invitation, deadline: Deadline) -> Job:
        while not invitation.revoked and deadline.left():
            yield IDLE / 4
        del self._unclaimed[invitation]

    def _expire(
        self,
        dev: Device,
        handle: str,
        export: Export,
        ref: Callable[[], Window | Shareable | None],
        ttl: float,
    ) -> Job:
        """Revoke an export that nobody loads, `ttl` after the sender has let go of the object."""
        step, dropped_for = min(IDLE, ttl / 4 + 1e-3), 0.0
        while not export.revoked and dropped_for <= ttl + step:
            yield step
            dropped_for = 0.0 if _is_open(ref()) else dropped_for + step
        dev.revoke(handle)
        del self._unclaimed[export]


_courier = fork.per_process(_Courier)


def _context_of(thing: Window | Shareable) -> Context:
    return (storage_of(thing) if isinstance(thing, Window) else counter_of(thing).timeline).context


def _is_open(thing: Window | Shareable | None) -> bool:
    with suppress(ClosedError):
        return thing is not None and _context_of(thing) is not None
    return False


class _Undelivered:
    """Arrives in place of an object, and raises at its first use.

    An error in pickling makes a queue lose the message, and one in unpickling hangs a pool.
    """

    def __init__(self, cls: type[Exception], why: str) -> None:
        self._cls, self._message = cls, f"this xipc object did not survive multiprocessing: {why}"

    def __repr__(self) -> str:
        return f"<{self._message}>"

    def __getattr__(self, name: object = None) -> NoReturn:
        raise self._cls(self._message)

    __enter__ = __exit__ = __getitem__ = __iter__ = __reduce__ = __getattr__


def _reduce(thing: Window | Shareable) -> tuple[Callable[..., object], tuple[object, ...]]:
    try:
        context = _context_of(thing)
        return _rebuild, (context.backend, context.info.uuid, _courier().send(thing, context))
    except ClosedError as error:
        return _Undelivered, (ClosedError, f"{error}. A queue pickles later, so keep it open.")
    except (XipcError, ValueError) as error:
        return _Undelivered, (type(error), str(error))


def _reduce_queue(queue: Queue) -> tuple[Callable[..., object], tuple[object, ...]]:
    try:
        _courier().invite(board := board_of(queue))
    except (XipcError, ValueError) as error:
        return _Undelivered, (type(error), str(error))
    context = board.context
    return _rebuild_queue, (context.backend, context.info.uuid, str(board.handle), board.copy)


def _rebuild_queue(backend: str, uuid: str, handle: str, copy: bool | None) -> object:
    try:
        board = join_queue(
            context_with(backend, uuid), default_folder(), handle, copy, FOREVER, lambda: None
        )
    except StaleHandleError:
        return _Undelivered(PeerLostError, "the queue's owner had gone before it arrived")
    except XipcError as error:
        return _Undelivered(type(error), str(error))
    board.control.accepted.raise_to(board.control.accepted.ticket())
    return Queue(board)


def _reduce_reconnecting(
    queue: ReconnectingQueue,
) -> tuple[Callable[..., object], tuple[object, ...]]:
    owners = queue.owners
    try:
        owners.check_open()
    except XipcError as error:
        return _Undelivered, (type(error), str(error))
    context = owners.context
    return _rebuild_reconnecting, (context.backend, context.info.uuid, owners.name, owners.copy)


def _rebuild_reconnecting(backend: str, uuid: str, name: str, copy: bool | None) -> object:
    """It may arrive between two owners."""
    try:
        owners = Owners(context_with(backend, uuid), default_folder(), name, copy)
        with suppress(WaitTimeoutError):
            owners.join_first(Deadline(IDLE), owners.check_open)
    except XipcError as error:
        return _Undelivered(type(error), str(error))
    return ReconnectingQueue(owners)


def _rebuild(backend: str, uuid: str, handle: str) -> object:
    try:
        return _courier().device(context_with(backend, uuid)).import_(handle, timeout=None)
    except StaleHandleError:
        return _Undelivered(
            StaleHandleError,
            "its sender or its owner has exited, it was unpickled before, or its sender let go of "
            "it more than XIPC_PICKLE_TTL seconds ago. Take it from the queue before you join "
            "its sender.",
        )
    except XipcError as error:
        return _Undelivered(type(error), str(error))


def _wait_for_claims() -> None:
    _courier().wait_for_claims()
    parcels().wait_at_exit()
    wait_while_drained()
    _courier().finish_dropping()


def _wait_at_exit(unused: object = None) -> None:
    at_exit(_wait_for_claims, Stage.DELIVER_PICKLES)


def register() -> None:
    for cls in (Buffer, Array, Signal, Event):
        ForkingPickler.register(cls, _reduce)
    ForkingPickler.register(Queue, _reduce_queue)
    ForkingPickler.register(ReconnectingQueue, _reduce_reconnecting)
    frameworks.when_torch_is_used.append(keep_storages_in_place)
    _wait_at_exit()
    util.register_after_fork(_wait_at_exit, _wait_at_exit)  # a new child forgets its finalisers
    # Wait before threads are joined too: after that, Python 3.12 starts none to serve an importer.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_wait_for_claims)  # type: ignore[attr-defined]
