"""Standing by to take over an export's name. exporting/lineage.py says how the news travels.

A standby offers the holder's descriptors as an export of its own, with no name at first. That needs
no mapping and no driver. Its own imports come from that export, and so do not depend on the holder.
"""

import select
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from xipc.backend.errors import NotExportableError, StaleHandleError, WaitTimeoutError, XipcError
from xipc.runtime.block import new_id
from xipc.runtime.daemons import start_daemon
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.owned_fds import OwnedFds
from xipc.runtime.reaper import IDLE
from xipc.runtime.retirer import log
from xipc.runtime.waking import Bell
from xipc.sharing.exporting.adopted import Offered
from xipc.sharing.exporting.lineage import Lineage
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.registry import Export
from xipc.sharing.exporting.server import Server, server_in
from xipc.sharing.importing.client import connect
from xipc.sharing.importing.discovery import holders_of
from xipc.sharing.importing.lease import Lease
from xipc.sharing.protocol import messages, names
from xipc.sharing.protocol.handle import Address, make_handle, meant_as_handle

_T = TypeVar("_T")


class _Inheritance(NamedTuple):
    bequest: messages.Bequest
    memory: OwnedFds
    tenure: OwnedFds
    lifeline: OwnedFds
    withdrawal: Bell


def stand_by(
    folder: str,
    owner: object,
    name: str,
    deadline: Deadline,
    check_open: Callable[[], object],
    use: Callable[[str], _T],
) -> _T:
    """Stand by until `owner` retires. `use` gets a handle to the memory; if it raises, stop."""
    if meant_as_handle(name):
        raise ValueError("keep=True takes over a name, so pass the export's name and not a handle")
    server, holders = server_in(folder), holders_of(folder, name, "export", deadline, check_open)
    with closing(holders):
        while True:
            begun: list[Export] = []
            try:
                inheritance = _ask(folder, next(holders), messages.StandBy(name, None), deadline)
                export = uninterrupted(_begin, server, owner, name, inheritance, begun)
                del inheritance
                result = use(make_handle(server.address, export.secret))
                check_open()
                return result
            except BaseException as error:
                for export in begun:
                    server.exports.revoke(export)
                if not isinstance(error, StaleHandleError):
                    raise


def _ask(
    folder: str, holder: Address, request: messages.StandBy, deadline: Deadline
) -> _Inheritance:
    lease = connect(folder, holder, deadline, Lease)
    try:
        bequest, numbers = lease.ask(request, messages.Bequest, deadline)
        fds = OwnedFds(numbers)
    finally:
        lease.end()
    if len(numbers) < 3:
        raise messages.malformed("too few fds to stand by")
    withdrawal, lifeline = Bell(fds.detach()), OwnedFds([fds.detach()])
    return _Inheritance(bequest, fds, OwnedFds([fds.detach()]), lifeline, withdrawal)


def _begin(
    server: Server, owner: object, name: str, inheritance: _Inheritance, begun: list[Export]
) -> Export:
    token = inheritance.bequest.lineage
    server.listen(owner)
    with server.exports.lock:
        for export in server.exports.named(name):
            kept = export.heir_to and export.owner is owner and not export.revoked
            if kept and export.lineage and export.lineage.token == token:
                return export
        export = Export(_offer_of(inheritance), owner, None, False, None, None, heir_to=name)
        export.lineage = lineage = Lineage(token, inheritance.withdrawal)
        server.exports.add(export, [])
        begun.append(export)
    start_daemon("xipc-standby", _Standby(server, export, name, lineage, inheritance.tenure).run)
    return export


def _offer_of(inheritance: _Inheritance) -> Offer:
    """The regions get ids of this process's, since importers know their mappings by those."""
    offer, fds, used = Offer(), inheritance.memory.numbers, 0
    manifest = messages.decode(messages.MANIFEST, inheritance.bequest.manifest)
    for index, row in enumerate(manifest.regions):
        if not isinstance(row, messages.Region):
            raise messages.malformed("a forwarded region to keep")
        region = manifest.regions[index] = replace(row, id=new_id())
        offer.regions[region.id] = Offered(None, region, fds[used : used + region.fds])
        used += region.fds
    if used != len(fds):
        raise messages.malformed("other fds than its regions need")
    offer.manifest, offer.fds, offer.kept = messages.encode(manifest), [*fds], [inheritance.memory]
    offer.lifeline, offer.unmapped = inheritance.lifeline, inheritance.bequest.memory
    return offer


class _Standby:
    def __init__(
        self, server: Server, export: Export, name: str, lineage: Lineage, tenure: OwnedFds
    ) -> None:
        self._folder, self._exports = server.address.folder, server.exports
        self._export, self._name, self._lineage = export, name, lineage
        self._tenure: OwnedFds | None = tenure
        """The present holder's, or `None` while that is not known."""

    def run(self) -> None:
        trouble = ""
        while self._await_a_vacancy():
            try:
                if self._exports.inherit(self._export, self._name):
                    log.info("this process now holds the name %r", self._name)
                    return
                self._find_the_holder()
            except NotExportableError:  # the name stands for other memory now
                break
            except XipcError as error:
                if trouble != (trouble := str(error)):
                    log.warning("this process will keep trying to keep %r: %s", self._name, error)
                time.sleep(IDLE / 4)
        self._exports.revoke(self._export)

    def _await_a_vacancy(self) -> bool:
        """Returns whether this process is still to offer the export."""
        poller, lineage = select.poll(), self._lineage
        for fd in (self._tenure, lineage.withdrawal, lineage.left):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        poller.poll(None if self._tenure else 2)
        self._tenure = None
        return not (self._export.revoked or lineage.is_withdrawn())

    def _find_the_holder(self) -> None:
        """The name may also be locked by a process that is dying, or by one that sweeps."""
        ask = partial(_ask, self._folder, request=messages.StandBy(self._name, self._lineage.token))
        if socket := names.look_up(self._folder, self._name):
            with suppress(StaleHandleError, WaitTimeoutError):
                self._tenure = ask(Address(socket, self._folder), deadline=Deadline(IDLE)).tenure
