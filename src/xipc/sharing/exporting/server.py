"""A process's one listener in a folder, and the operations on its exports."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from xipc.backend.errors import InvalidHandleError, XipcError
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.exiting import Stage, at_exit, ends_by_an_exception
from xipc.runtime.hints import AnyArray
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.reaper import IDLE, Job, the_reaper
from xipc.runtime.retirer import log
from xipc.sharing.exporting.listener import ROUND_TIME, Listener
from xipc.sharing.exporting.manifest import Offer, tensor_exporter
from xipc.sharing.exporting.registry import Door, Export, Registry
from xipc.sharing.exporting.session import Session
from xipc.sharing.protocol import folders, names
from xipc.sharing.protocol.handle import (
    Address,
    Handle,
    machine,
    make_handle,
    meant_as_handle,
    open_handle,
    stem_for,
    with_secret,
)

Shortcut: TypeAlias = Callable[[object, list[AnyArray], bool, list[bytes]], Handle | None]
"""Exports in C, given a skeleton, leaves, `once` and `secrets`. `None` if Python must do it."""


class Server:
    """It listens while an owner (a `Device` that has exported) is open, or an export is held."""

    def __init__(self, folder: str) -> None:
        self.address = Address(os.urandom(8).hex(), folder)
        self.exports = Registry(folder, self.address.socket)
        self._born = fork.generation
        self._owners: set[object] = set()
        self._listener: Listener | None = None
        self._changes: deque[object] = deque(maxlen=2)
        """The folder's ctime, as seen in each of the listener's last two rounds."""
        self._trouble = ""
        self._winding_down = False
        self._lock = self.exports.lock  # one for both, as a source's finaliser runs under it
        local_servers()[self.address.socket] = self
        at_exit(self._finish_awaited_work, Stage.FINISH_EXPORTS)
        at_exit(self._remove_files, Stage.STOP_SERVING)

    def export(
        self,
        owner: object,
        offer: Offer,
        name: str | None,
        once: bool = False,
        ttl: float | None = None,
        door: Door | None = None,
        snapshot_of: str | None = None,
        secrets: list[bytes] | None = None,
    ) -> Handle:
        """A caller that is interrupted must revoke what it then finds in `secrets`."""
        expires = None if ttl is None else time.monotonic() + ttl
        what = "export" if door is None else door.what
        export = Export(offer, owner, name, once, expires, door, what=what, snapshot_of=snapshot_of)
        secrets = [] if secrets is None else secrets
        try:
            self.listen(owner)
            if name is None and ttl is None:
                self.exports.add(export, secrets)
            else:
                uninterrupted(self.exports.add, export, secrets)
        except XipcError:
            offer.withdraw()
            raise
        return make_handle(self.address, export.secret)

    def shortcut(self, home: Context, owner: object) -> Shortcut | None:
        """Enters the usual export of tensors straight into the table, for an owner that is open."""
        exporter, table = tensor_exporter(home), self.exports.table
        if exporter is None or table is None:
            return None
        make = partial(with_secret, stem_for(self.address))
        return partial(exporter.export, table.pages, make, owner)

    def retire(self, owner: object) -> None:
        for export in self.exports.owned_by(owner):
            self.exports.revoke(export)
        with self._lock:
            self._owners.discard(owner)
            if not self.exports:
                self._stop_unless_owned()
            elif not self._owners and not self._winding_down:
                self._winding_down = True
                the_reaper().start(self._wind_down())

    def _wind_down(self) -> Job:
        while True:
            yield IDLE / 10
            with self._lock:
                if self._owners or not self.exports:
                    self._winding_down = False
                    self._stop_unless_owned()
                    return

    def _stop_unless_owned(self) -> None:
        listener = self._listener
        if listener is not None and not self._owners:
            self._listener = None
            listener.close()
            self.exports.drop_table()

    def listen(self, owner: object) -> None:
        listener = self._listener
        if owner in self._owners and listener is not None and listener.reachable():
            return
        uninterrupted(self._listen_for, owner)

    def _listen_for(self, owner: object) -> None:
        with self._lock:
            self._be_reachable()
            self._owners.add(owner)

    def _be_reachable(self) -> None:
        old = self._listener
        if old is not None and old.reachable():
            return
        names.sweep(self.address.folder)
        machine()  # before an export is entered, as it may fail
        self._listener = Listener(self.address, self._serve, self._tend)
        if old is not None:
            old.close()
            self.exports.renew_names()

    def _serve(self, sock: socket.socket) -> None:
        Session(sock, self.exports, folders.group_of(self.address.folder)).serve()

    def _tend(self) -> None:
        """Put back the socket and the names, if a cleaner or a user has removed them."""
        try:
            changed: object = os.stat(self.address.folder).st_ctime_ns
        except OSError:
            changed = None
        # Skip only after two rounds with the same ctime: a second change can share the first's.
        if self._changes.count(changed) == 2 and not self._trouble:
            return
        self._changes.append(changed)
        listener = self._listener
        if listener is None or (listener.reachable() and self.exports.has_its_names()):
            self._trouble = ""
            return
        time.sleep(ROUND_TIME / 4)  # for an `rm -r` to finish, which a new file would make fail
        try:
            with self._lock:
                if self._listener is not None:
                    self._be_reachable()
            trouble = str(self.exports.renew_names() or "")
        except (XipcError, RuntimeError) as error:
            trouble = str(error)
        if trouble and trouble != self._trouble:
            log.warning("this exporter's files were removed, and it will keep trying: %s", trouble)
        self._trouble = trouble

    def _finish_awaited_work(self) -> None:
        """Exit kills the streams. Wait for them for as long as an import does."""
        if self._born == fork.generation and not ends_by_an_exception():
            with suppress(KeyboardInterrupt):  # the importer is told, as of any death
                FOREVER.poll(lambda: not self.exports.awaited_work(), "", longest=IDLE / 50)

    def _remove_files(self) -> None:
        if self._born == fork.generation:
            for owner in list(self._owners):
                self.retire(owner)
            with self._lock:
                self._stop_unless_owned()


@fork.per_process
def local_servers() -> dict[str, Server]:
    """This process's exporters, by socket name."""
    return {}


server_in = fork.per_process(Server)


def own_exports(folder: str, target: str) -> tuple[Registry, list[Export]]:
    if not isinstance(target, str):
        raise TypeError(f"expected a handle or a name, not {type(target).__name__}")
    if not meant_as_handle(target):
        names.check_name(target)
        exports = server_in(folder).exports
        return exports, exports.named(target)
    address, secret = open_handle(target)
    server = local_servers().get(address.socket)
    if server is None:
        raise InvalidHandleError("another process made this handle, and only it controls it")
    export = server.exports.find(secret)
    return server.exports, [export] if export else []


def revoke(folder: str, target: str) -> None:
    exports, found = own_exports(folder, target)
    for export in found:
        (exports.revoke if export.heir_to else exports.withdraw)(export)


def release_name(folder: str, handle: str) -> None:
    exports, found = own_exports(folder, handle)
    for export in found:
        exports.release_name(export)


def wait_released(folder: str, target: str, deadline: Deadline) -> None:
    exports, found = own_exports(folder, target)
    if not (found or meant_as_handle(target) or target in exports.past_names):
        raise InvalidHandleError(
            f"cannot wait for {target!r}: this process has exported nothing under that name"
        )
    for export in found:
        exports.wait_released(export, deadline)
