"""The importer's one connection to an exporter: its requests, its mappings and its loss."""

import ctypes
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from xipc._native import ext
from xipc.backend.errors import DriverError, PeerLostError, StaleHandleError, XipcError, os_error
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.daemons import start_daemon
from xipc.runtime.deadline import Deadline
from xipc.runtime.idle_cache import IdleCache
from xipc.runtime.interrupts import interruptible, uninterrupted
from xipc.runtime.reaper import IDLE, Job, the_reaper
from xipc.runtime.retirer import log
from xipc.sharing.exporting import listing
from xipc.sharing.exporting.server import server_in
from xipc.sharing.protocol import access, folders, messages, names, socket_dir
from xipc.sharing.protocol.handle import Address
from xipc.sharing.protocol.transport import Transport, close_all

_User = TypeVar("_User")
OnLost = Callable[[PeerLostError], object]

_syscall = ctypes.CDLL(None).syscall
_PIDFD_OPEN = 434


def exporter_gone() -> StaleHandleError:
    return StaleHandleError(
        "cannot import: the exporter has exited or closed its Device. Ask for a new handle. If "
        "it is running in another container, both must share XIPC_DIR."
    )


def _own_pidfd() -> int:
    """A pidfd of this process, or -1. A raw system call: conda's Python has no os.pidfd_open."""
    return int(_syscall(*map(ctypes.c_long, (_PIDFD_OPEN, os.getpid(), 0))))


def say_hello(transport: Transport) -> Transport:
    """Returns where the exporter's notices will come."""
    fds: list[int] = []
    try:
        with fork.lock:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            fork.private(ours)
        fds.append(theirs.detach())
    except OSError as error:
        raise os_error("connect to the exporter", error) from None
    if (pidfd := _own_pidfd()) >= 0:  # without it, the exporter waits out a grace period
        fds.append(pidfd)
    with suppress(OSError):  # if this fails, so does the first request
        transport.send(messages.encode(listing.introduce()), fds)
    close_all(fds)
    return Transport(ours)


def _report(callback: OnLost) -> None:
    try:
        with suppress(SystemExit):  # as in any thread, it ends that thread alone
            callback(PeerLostError("the process that exported this import has gone"))
    except Exception:
        log.exception("on_lost raised")


class Connection:
    """Get one from `connect`. It stays open until each of its users has called `done`."""

    def __init__(self, sock: socket.socket, address: Address) -> None:
        self.address = address
        self.transport = Transport(sock)
        self.exporter = access.peer_name(sock)
        self.mapped: weakref.WeakValueDictionary[Hashable, Block] = weakref.WeakValueDictionary()
        self.mapping = threading.RLock()
        """Held to add to `mapped`, or to `warm_mappings` and what is in it."""
        self.idle = IdleCache[Block]()
        self.warm_mappings: dict[int, dict[int, ext.MappedRegion]] = {}
        """The mappings that C may use, by the `id` of their `WarmImports` and then by region id."""
        self.kept: dict[int, list[Block]] = {}
        """Loans' mappings, by loan number. They have no lease, and last until they are evicted."""
        self.lost = False
        self.users: set[object] = set()
        self.table: ext.Table | None = None
        """The exporter's table, in which this process takes leases without asking."""
        self.table_id = 0
        self.on_lost: dict[object, OnLost] = {}
        """Callbacks by lease. Whoever pops one calls it, so each runs at most once."""
        self.nudged: set[weakref.WeakMethod[Callable[[], object]]] = set()
        """What is called, each on a thread of its own, when the exporter sends a `Nudge`."""
        self._asking = threading.RLock()  # knows its owner, so release is safe after Ctrl-C
        self._in_step, self._discarding = True, False
        self._last_used = 0.0
        self._retiring = False
        self._retired = threading.Event()
        self._all = _connections()
        self._notices = say_hello(self.transport)
        start_daemon("xipc-watcher", self._watch)

    def ask(
        self,
        request: messages.Import | messages.Borrow | messages.StandBy | messages.List,
        deadline: Deadline,
    ) -> tuple[messages.Reply, list[int]]:
        had_a_turn = False
        try:
            while not interruptible(self._asking.acquire, True, deadline.left(0.25)):
                if not deadline.left():
                    raise deadline.error(f"{self.exporter} to answer an earlier import")
            had_a_turn = True
            self._catch_up(deadline)
            self._in_step = False
            self.transport.post(messages.encode(request))
            payload, fds = self.transport.receive(deadline)
            self._in_step = True
        except EOFError:
            self._note_loss()
            raise exporter_gone() from None
        except BaseException:
            if had_a_turn and not self._discarding:
                self._discarding = True
                start_daemon("xipc-discard", self._discard_reply)
            raise
        finally:
            try:  # noqa: SIM105 - `suppress` would give Ctrl-C a moment to skip the release
                self._asking.release()
            except RuntimeError:
                pass
        try:
            return messages.decode(messages.REPLY, payload), fds
        except BaseException:
            close_all(fds)
            raise

    def has_ended(self) -> bool:
        """Unlike `lost`, this is true as soon as the kernel knows."""
        return self.lost or self.transport.hung_up()

    def use(self, user: object) -> None:
        """Count one more user. The caller must be one already."""
        with self._all.lock:
            self.users.add(user)

    def done(self, user: object) -> None:
        with self._all.lock:
            self.users.discard(user)
            self._last_used = time.monotonic()
            if not self.users and not self._retiring:
                self._retiring = True
                the_reaper().start(self._retire_when_idle())

    def drop_idle_mappings(self) -> None:
        self.kept.clear()
        self.idle.clear()
        for mappings in list(self.warm_mappings.values()):
            mappings.clear()

    def report_loss(self, lease: object) -> None:
        """Run the lease's callback on its own thread, as it may wait for the next exporter."""
        if callback := self.on_lost.pop(lease, None):
            try:
                start_daemon("xipc-on-lost", partial(_report, callback))
            except RuntimeError:  # no more threads
                _report(callback)

    def _catch_up(self, deadline: Deadline | None) -> None:
        """Throw away the reply to a request that was given up."""
        if self._in_step:
            return
        self.transport.post(ping := messages.encode(messages.Ping(os.urandom(16))))
        while not self._in_step:
            with suppress(DriverError):  # no room for fds that are not wanted anyway
                payload, fds = self.transport.receive(deadline)
                close_all(fds)
                self._in_step = payload == ping

    def _discard_reply(self) -> None:
        """Read and drop an abandoned reply, which would pin memory and could block the exporter."""
        with self._asking, suppress(EOFError, OSError, XipcError):
            self._discarding = False
            self._catch_up(None)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self.transport.socket, select.POLLRDHUP)
        poller.register(self._notices.socket, select.POLLIN)
        while self.transport.socket.fileno() not in dict(poller.poll()):
            try:
                notice = messages.decode(messages.REPLY, self._notices.receive(max_fds=0)[0])
            except (EOFError, OSError, XipcError):
                poller.unregister(self._notices.socket)
                continue
            if isinstance(notice, messages.Evict):
                # Go through the retirer: a table lease has ended, but may still hold its mappings.
                the_reaper().retirer.after({}, partial(self._evict, notice))
            elif isinstance(notice, messages.Nudge):
                for ref in self.nudged.copy():
                    if (call := ref()) is None:
                        self.nudged.discard(ref)
                    else:
                        start_daemon("xipc-nudged", call)  # it may import, and so wait
                    del call
        self._note_loss()
        self.drop_idle_mappings()
        if not self._retired.is_set():
            the_reaper().soon(partial(names.sweep, self.address.folder), 0.25)
        for lease in list(self.on_lost):
            self.report_loss(lease)
        if not self._retired.wait(IDLE):  # guards watch the fd for as long as there are leases
            self._stay_visible()
        self.table = None
        with self._asking:
            self.transport.close()
        self._notices.close()

    def _stay_visible(self) -> None:
        """Listen while mappings outlive their exporter, so that `xipc ls` still shows them."""
        listing.orphaned()[id(self)] = self.mapped
        server = server_in(self.address.folder)
        with suppress(XipcError, RuntimeError):
            server.listen(self)
        self._retired.wait()
        server.retire(self)

    def _evict(self, notice: messages.Evict) -> None:
        if notice.everything:
            self.drop_idle_mappings()
        self.kept.pop(notice.region, None)
        self.idle.drop(notice.region)
        for mappings in list(self.warm_mappings.values()):
            mappings.pop(notice.region, None)
        self._after_unmapping(partial(self.transport.post, messages.encode(notice)))

    def _after_unmapping(self, call: Callable[[], object]) -> None:
        """Run `call` once the mappings dropped so far have been unmapped.

        They pass through the reaper's queue and then the freer's, so `call` takes the same route.
        """
        reaper = the_reaper()
        reaper.soon(partial(reaper.when_no_stream_waits, call))

    def _retire_when_idle(self) -> Job:
        while True:
            if not self.lost:
                yield IDLE / 4
            with self._all.lock:
                if self.users:
                    self._retiring = False
                    return
                if self.lost or (not self.idle and time.monotonic() - self._last_used > IDLE):
                    self._forget()
                    break
        self.idle.clear()
        self._after_unmapping(self._hang_up)

    def _hang_up(self) -> None:
        self._retired.set()
        self.transport.shut_down()

    def _note_loss(self) -> None:
        with self._all.lock:
            self.lost = True
            self._forget()

    def _forget(self) -> None:
        if self._all.connections.get(self.address.socket) is self:
            del self._all.connections[self.address.socket]


class _Connections:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.connections: dict[str, Connection] = {}


_connections = fork.per_process(_Connections)


def open_connections() -> list[Connection]:
    return list(_connections().connections.values())


def connect(
    own_folder: str, address: Address, deadline: Deadline, enrol: Callable[[Connection], _User]
) -> _User:
    """`enrol` makes the connection's new user, and sees to it that `done` will be called.

    It looks in this process's folder first: a container may have the exporter's elsewhere.
    """
    known = _connections()

    def use(connection: Connection) -> _User:
        connection.users.add(user := enrol(connection))
        return user

    def dial_and_use() -> _User:
        connection = known.connections[address.socket] = _dial(own_folder, address)
        return use(connection)

    while True:
        with known.lock:
            if (connection := known.connections.get(address.socket)) is not None:
                return use(connection)
            with suppress(BlockingIOError):
                return uninterrupted(dial_and_use)
        if not deadline.left():
            raise deadline.error("the exporter to accept a connection")
        interruptible(time.sleep, 2e-3)


def _dial(own_folder: str, address: Address) -> Connection:
    closed = None
    moved = folders.as_mounted_here(address.folder, own_folder)
    for folder in filter(None, dict.fromkeys((own_folder, moved, address.folder))):
        try:
            os.lstat(socket_dir.socket_path(folder, address.socket))
        except (OSError, ValueError) as error:
            if isinstance(error, PermissionError) and folder in (moved, address.folder):
                closed = folder
            continue
        if sock := socket_dir.dial(folder, address.socket):
            try:
                group = folders.group_of(own_folder)
                if why := access.why_distrusted(sock, group, them="the exporter"):
                    raise XipcError(f"cannot import: {why}")
                return Connection(sock, Address(address.socket, folder))
            except BaseException:
                sock.close()
                raise
        the_reaper().soon(partial(names.sweep, folder))
    raise socket_dir.closed_to_us(closed) if closed else exporter_gone()
