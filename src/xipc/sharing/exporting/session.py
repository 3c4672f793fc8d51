"""The exporter's end of one connection. Each has a thread, so a stalled one holds up no other."""

import select
import socket
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw

from xipc._native import ext
from xipc.backend.errors import DriverError, XipcError
from xipc.runtime import fork
from xipc.runtime.block import Sharer, new_id
from xipc.runtime.deadline import Deadline
from xipc.runtime.reaper import GRACE
from xipc.runtime.weak import note_weakly, still_alive
from xipc.sharing.exporting import bequests, listing
from xipc.sharing.exporting.adopted import Offered
from xipc.sharing.exporting.manifest import Offer, fence_row
from xipc.sharing.exporting.registry import Admission, Column, Export, Refused, Registry
from xipc.sharing.protocol import access, messages
from xipc.sharing.protocol.transport import MAX_REQUEST_BYTES, Transport, close_all
from xipc.sync.counter import Counter

_HELLO_TIMEOUT = 30.0


class _Writer(NamedTuple):
    counter: Counter
    number: int
    guard: ext.Guard


class Session:
    def __init__(self, sock: socket.socket, exports: Registry, group: int | None) -> None:
        self._transport = Transport(sock, MAX_REQUEST_BYTES)
        self._exports, self._group = exports, group
        self._distrust: str | None = None
        """Why the peer may not import. Only root gets past its hello with that, to list."""
        self._notices: Transport | None = None
        self._who = messages.Hello(0, "", "")
        self._pidfd: list[int] = []
        self._leases: dict[bytes, list[_Writer]] = {}
        self._admissions: dict[bytes, Admission] = {}
        self._column: Column | None = None
        self._evicting: set[int] = set()
        self._gone = False
        note_weakly(_sessions(), self)

    @property
    def program(self) -> str:
        return f"process {self._who.pid} ({self._who.program})"

    @property
    def evicting(self) -> bool:
        return bool(self._evicting) and not self._gone

    def serve(self) -> None:
        try:
            self._greet()
            while True:
                self._handle(
                    messages.decode(messages.REQUEST, self._transport.receive(max_fds=0)[0])
                )
        except (EOFError, OSError):
            pass
        except Refused as refusal:
            self.refuse(*refusal.args)
        except XipcError as error:
            self.refuse("limit" if isinstance(error, DriverError) else "invalid", str(error))
        finally:
            self._finish()

    def refuse(self, code: str, message: str) -> None:
        with suppress(OSError):
            self._transport.send(messages.encode(messages.Refusal(code, message)))

    def evict(self, block_id: int, everything: bool = False) -> Callable[[], bool]:
        if self._notices is not None:
            self._evicting.add(block_id)
            self._notices.post(messages.encode(messages.Evict(block_id, everything)))
        return lambda: self._gone or block_id not in self._evicting

    def nudge(self) -> None:
        if self._notices is not None:
            self._notices.post(messages.encode(messages.Nudge()))

    def evict_all(self) -> Callable[[], bool]:
        return self.evict(new_id(), everything=True)

    def _greet(self) -> None:
        sock = self._transport.socket
        self._distrust = access.why_distrusted(sock, self._group, "the exporter", "the importer")
        if self._distrust and not access.is_root(sock):
            raise Refused("access", self._distrust)
        payload, fds = self._transport.receive(Deadline(_HELLO_TIMEOUT), max_fds=2)
        try:
            hello = messages.decode(messages.REQUEST, payload)
            if not isinstance(hello, messages.Hello) or not fds:
                raise messages.malformed("a connection must start with hello")
            self._who = messages.Hello(hello.pid, listing.program_of(hello), hello.container)
            self._notices = Transport(fork.private(socket.socket(fileno=fds[0])))
            self._pidfd, fds = fds[1:], []
        finally:
            close_all(fds)

    def _handle(self, request: messages.Request) -> None:
        if self._distrust and not isinstance(request, messages.List):
            raise Refused("access", self._distrust)
        if isinstance(request, messages.Import | messages.Borrow):
            try:
                self._grant(request)
            except Refused as refusal:
                self._release(request.lease)
                self.refuse(*refusal.args)
        elif isinstance(request, messages.StandBy):
            self._bequeath(request)
        elif isinstance(request, messages.Release):
            self._release(request.lease)
        elif isinstance(request, messages.Commit):
            self._exports.commit(request.lease)
        elif isinstance(request, messages.Evict):
            self._evicting.discard(request.region)
        elif isinstance(request, messages.List):
            self._transport.send(messages.encode(listing.describe(self._exports)))
        else:
            self._transport.send(messages.encode(request))

    def _bequeath(self, request: messages.StandBy) -> None:
        try:
            answer = bequests.answer(self._exports, request, self._who)
        except Refused as refusal:
            self.refuse(*refusal.args)
        except DriverError as error:
            self.refuse("limit", str(error))
        else:
            self._transport.send(messages.encode(answer.bequest), answer.fds)

    def _grant(self, request: messages.Import | messages.Borrow) -> None:
        seat, bell, extra_fds = None, None, []
        if isinstance(request, messages.Import):
            export = self._exports.lease(
                request.lease, self._who, request.secret, request.name, request.what
            )
            offer = self._start_lease(request.lease, export)
            if export.door is not None:
                admitted = export.door.admit(self._who, request.terms)
                self._admissions[request.lease] = admitted
                offer, bell = admitted.offer, admitted.bell
                extra_fds = [bell.fileno()] if bell else [*admitted.fds]
            elif (column := self._place_in_table(request)) and column.table.id != request.table_id:
                seat = messages.Seat(column.table.id, column.number, column.epoch)
                extra_fds = [column.table.fd]
            self._note_sharer(offer.regions.values())
            manifest, words, fds = offer.manifest, offer.writable, offer.fds
            awaited = offer.fences
        else:
            offer = self._start_lease(
                request.lease, self._exports.sublease(request.lease, self._who, request.parent)
            )
            regions = [offer.regions.get(region) for region in request.regions]
            lent = [offered for offered in regions if offered is not None]
            if len(lent) < len(regions) or not set(request.words) <= set(offer.writable):
                raise Refused("invalid", "it asks for more than was exported")
            self._note_sharer(lent)
            borrowed = messages.Manifest([offered.region for offered in lent], [], [], [], None, [])
            manifest = messages.encode(borrowed)
            words, fds = request.words, [fd for offered in lent for fd in offered.fds]
            awaited = []  # the process that passed it on has waited for them
        fences = []
        for fence, offered in awaited:
            # An importer with a column is sent finished fences too: to claim later exports by
            # itself, it needs the fence's page mapped.
            if fence.done() and self._column is None:
                continue
            self._note_sharer([offered])
            fences.append(fence_row(fence, offered))
            fds = [*fds, *offered.fds]
        writer_ids = [
            (*timeline, self._add_writer(request.lease, offer.counters[timeline]))
            for timeline in words
        ]
        if offer.lifeline is not None:
            fds = [*fds, offer.lifeline.fileno()]
        grant = messages.Grant(Raw(manifest), fences, writer_ids, seat, bell is not None)
        self._transport.send(messages.encode(grant), [*fds, *extra_fds])

    def _place_in_table(self, request: messages.Import) -> Column | None:
        if request.table_id is None:
            return None
        if self._column is None or self._column.table is not self._exports.table:
            self._column = self._exports.open_column(self._who)
        return self._column

    def _start_lease(self, lease: bytes, export: Export) -> Offer:
        self._leases[lease] = []
        assert export.offer is not None
        return export.offer

    def _note_sharer(self, regions: Iterable[Offered]) -> None:
        me: weakref.ref[Sharer] = weakref.ref(self)
        for block, _, _ in regions:
            if block is not None and not block.adopted and me not in block.sharers:
                with self._exports.lock:
                    block.sharers[:] = [me, *(other for other in block.sharers if other())]

    def _add_writer(self, lease: bytes, counter: Counter) -> int:
        with self._exports.lock:
            number = next(
                (n for n in range(ext.MAX_WRITERS) if n not in counter.lent_writer_ids), None
            )
            if number is None:
                raise Refused(
                    "full",
                    f"a signal or event has at most {ext.MAX_WRITERS} writable imports at once; "
                    "close some, or export it with readonly=True",
                )
            try:
                fd = self._transport.socket.fileno()
                guard = counter.timeline.guard(cause=ext.Cause.WRITER_LOST, fd=fd, writer_id=number)
            except DriverError as error:
                raise Refused("limit", str(error)) from None
            counter.lent_writer_ids.add(number)
        self._leases[lease].append(_Writer(counter, number, guard))
        return number

    def _release(self, lease: bytes) -> None:
        if lease in self._leases:
            self._free_writers(self._leases.pop(lease))
            if lease in self._admissions:
                self._admissions.pop(lease).on_leave()
            self._exports.release(lease)

    def _free_writers(self, writer_ids: list[_Writer]) -> None:
        while writer_ids:
            counter, number = writer_ids[-1][:2]
            if counter.timeline.cell.set_writer(number, False):
                counter.timeline.fail(ext.Cause.WRITER_LOST)
            writer_ids.pop()  # the guard goes before the number is lent again
            counter.lent_writer_ids.discard(number)

    def _finish(self) -> None:
        self._transport.shut_down()
        for writer_ids in self._leases.values():
            self._free_writers(writer_ids)
        self._transport.close()
        if self._notices is not None:
            self._notices.close()
        column = self._column
        if self._leases or (column and column.table.pages.has_leases(column.number)):
            # The socket closes before the driver has stopped a dying process's kernels.
            exit_watch = select.poll()
            for pidfd in self._pidfd:
                exit_watch.register(pidfd, select.POLLIN)
            exit_watch.poll(1e3 * GRACE)
        close_all(self._pidfd)
        self._gone = True
        if column is not None:
            self._exports.close_column(column)
        for lease in list(self._leases):
            self._release(lease)


@fork.per_process
def _sessions() -> set[weakref.ref[Session]]:
    return set()


def open_sessions() -> list[Session]:
    return still_alive(_sessions())
