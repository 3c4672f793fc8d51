"""A process's one listener in a folder, and the operations on its exports."""

import errno
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from xipc.backend.errors import InvalidHandleError, fd_limit_error, os_error
from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.exiting import Stage, at_exit
from xipc.runtime.reaper import IDLE, Job, the_reaper
from xipc.sharing.exporting.manifest import Offer, tensor_exporter
from xipc.sharing.exporting.registry import Admit, Export, Registry
from xipc.sharing.exporting.session import Session
from xipc.sharing.protocol import messages, names, socket_dir
from xipc.sharing.protocol.handle import (
    Address,
    Handle,
    fields_of,
    machine,
    make_handle,
    meant_as_handle,
    open_handle,
)
from xipc.sharing.protocol.transport import Transport

Shortcut: TypeAlias = Callable[[object, list[Any], bool], Handle | None]
"""Takes a skeleton, its leaves and `once`. It gives `None` for what is not the usual export."""


class Server:
    """It listens while an owner (a `Device` that has exported) is open, or an export is held."""

    def __init__(self, folder: str) -> None:
        self.address = Address(os.urandom(8).hex(), folder)
        self.exports = Registry(folder, self.address.socket)
        self._born = fork.generation
        self._owners: set[object] = set()
        self._listener: socket.socket | None = None
        self._winding_down = False
        self._lock = threading.RLock()
        local_servers()[self.address.socket] = self
        at_exit(self._remove_files, Stage.STOP_SERVING)

    def export(
        self,
        owner: object,
        offer: Offer,
        name: str | None,
        once: bool = False,
        ttl: float | None = None,
        admit: Admit | None = None,
    ) -> Handle:
        if owner not in self._owners:
            self.listen(owner)
        expires = None if ttl is None else time.monotonic() + ttl
        self.exports.add(export := Export(offer, owner, name, once, expires, admit))
        if ttl is not None:
            the_reaper().soon(partial(self.exports.expire, export.secret), ttl)
        return make_handle(self.address, export.secret)

    def shortcut(self, home: Context, owner: object) -> Shortcut | None:
        """Enters the usual export of tensors straight into the table, for an owner that is open."""
        exporter, table = tensor_exporter(home), self.exports.table
        if exporter is None or table is None:
            return None
        return partial(exporter.export, table.pages, fields_of(self.address), owner)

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
            with suppress(OSError):
                os.unlink(socket_dir.socket_path(self.address.folder, self.address.socket))
            listener.shutdown(socket.SHUT_RDWR)
            self.exports.drop_table()

    def listen(self, owner: object) -> None:
        with self._lock:
            if self._listener is None:
                folder = self.address.folder
                socket_dir.check_folder(folder, create=True)
                names.sweep(folder)
                machine()  # before an export is entered, as it may fail
                try:
                    spare = os.eventfd(0)
                except OSError as error:
                    raise os_error(f"listen in {folder!r}", error) from None
                try:
                    self._listener = socket_dir.listen(folder, self.address.socket)
                except BaseException:
                    os.close(spare)
                    raise
                accept = partial(self._accept, self._listener, [spare])
                threading.Thread(target=accept, name="xipc-listener", daemon=True).start()
            self._owners.add(owner)

    def _accept(self, listener: socket.socket, spare: list[int]) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while poller.poll() and self._listener is listener:
            try:
                with fork.lock:
                    sock = fork.private(listener.accept()[0])
            except OSError as error:
                if error.errno == errno.EMFILE:
                    _turn_away(listener, spare)
                time.sleep(1e-3)
                continue
            serve = Session(sock, self.exports).serve
            try:
                threading.Thread(target=serve, name="xipc-session", daemon=True).start()
            except RuntimeError:  # no more threads
                sock.close()
            del serve
        with self._lock:
            listener.close()
        for fd in spare:
            os.close(fd)

    def _remove_files(self) -> None:
        if self._born == fork.generation:
            for owner in list(self._owners):
                self.retire(owner)
            with self._lock:
                self._stop_unless_owned()


def _turn_away(listener: socket.socket, spare: list[int]) -> None:
    """Spend the spare fd on telling an importer why it cannot be served."""
    refusal = messages.Refusal("limit", str(fd_limit_error("accept the connection")))
    with suppress(OSError):
        if spare:
            os.close(spare.pop())
            with listener.accept()[0] as sock:
                Transport(sock).send(messages.encode(refusal))
    with suppress(OSError):
        spare.append(os.eventfd(0))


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
        exports.revoke(export)


def wait_released(folder: str, target: str, deadline: Deadline) -> None:
    exports, found = own_exports(folder, target)
    for export in found:
        exports.wait_released(export, deadline)
