"""Turning a handle or a name into the exporter's object, in this process."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from xipc._native import ext
from xipc.backend import DeviceInfo
from xipc.backend.errors import (
    InvalidHandleError,
    StaleHandleError,
)
from xipc.memory import frameworks
from xipc.memory.array import array_in
from xipc.memory.buffer import Buffer
from xipc.memory.layout import Layout, layout_of
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.runtime import collector
from xipc.runtime.block import Block
from xipc.runtime.context import Context, context_of, device_with, host
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import Lifetime, StreamRef
from xipc.runtime.pages import PAGE_KINDS
from xipc.runtime.reaper import IDLE
from xipc.runtime.waking import Bell
from xipc.sharing.importing import ties, warm
from xipc.sharing.importing.client import Connection, OnLost, connect, exporter_gone
from xipc.sharing.importing.lease import Lease, Unmapped
from xipc.sharing.protocol import messages, names, socket_dir, tree
from xipc.sharing.protocol.handle import Address, meant_as_handle, open_handle, stem_of, trimmed
from xipc.sharing.protocol.table import GRANT_ROOM
from xipc.sync.counter import Counter, NativeEvent, Shareable
from xipc.sync.event import Event
from xipc.sync.fence import Fence
from xipc.sync.signal import Signal
from xipc.sync.signal_pages import check_cell, value_at
from xipc.sync.timeline import Timeline


class _Mapped(NamedTuple):
    region: messages.Region
    block: Block
    lease: Lease
    readonly: bool


def _end_all(leases: list[Lease]) -> None:
    while leases:
        leases.pop().end()


def _borrowing(
    parent: bytes, regions: list[int], words: list[tuple[int, int]], lease: Lease
) -> messages.Borrow:
    return messages.Borrow(lease.id, parent, regions, words)


class Import:
    """One call of `Device.import_`."""

    def __init__(
        self,
        home: Context,
        folder: str,
        framework: str | None,
        device: int | None,
        stream: object,
        deadline: Deadline,
        joins: messages.What | None = None,
    ) -> None:
        """`joins` is what the name must be, if a "channel", "publisher", "queue" or "replies"."""
        self._joins = joins
        self.bell: Bell | None = None
        """After `run`: the bell that the exporter gave this receiver or subscriber, if any."""
        self.skeleton: object = None
        """After `run`: the skeleton of the imported tree."""
        self.closables: list[Buffer | Shareable] = []
        self._home, self._folder, self._deadline = home, folder, deadline
        self._framework = None if framework is None else frameworks.named(framework)
        self._peer = None if device is None else context_of(home.backend, device)
        self._reader = Reader(home, stream)
        self._leases: list[Lease] = []
        self._lifetime = Lifetime(home.reaper, release=partial(_end_all, self._leases))
        self._landings: dict[tuple[str, str], tuple[Context, DeviceInfo]] = {}
        self._mapped: list[_Mapped] = []
        self._pages: list[tuple[messages.Region, Block]] = []
        """The signal pages of the first lease's fences, which C needs for later imports."""
        self._stem = ""
        self._storages: dict[int, Storage] = {}
        self._ordered: set[tuple[Context, bool]] = set()
        self._writer_ids: dict[tuple[Lease, int, int], int] = {}
        self._writers: list[tuple[Timeline, int]] = []

    def run(
        self, target: str, check_open: Callable[[], object], on_lost: OnLost | None = None
    ) -> Any:
        try:
            lease = self._lease(target, check_open)
            with collector.paused_for(len(lease.manifest.leaves)):
                if lease.claimed is None:
                    self._map_all(lease)
                result = tree.rebuild(lease.manifest.tree, self._leaves(lease.manifest))
        except BaseException:
            self._let_go()
            raise
        for storage in self._storages.values():
            storage.publish()
        for timeline, writer_id in self._writers:
            timeline.writer_id = writer_id
            timeline.cell.set_writer(writer_id, True)
        if lease.grant.once:
            lease.commit()
        if on_lost is not None:
            self._watch(on_lost)
        exchange = self._framework and self._framework.exchange
        if self._stem and exchange and not self._peer and len(lease.grant.manifest) <= GRANT_ROOM:
            mapped = [(m.region, m.block) for m in self._mapped if m.lease is lease] + self._pages
            warm.remember(self._home, lease.connection, self._stem, exchange, mapped, _book)
        self.bell, lease.bell, self.skeleton = lease.bell, None, lease.manifest.tree
        for held in self._leases:
            del held.grant, held.manifest
        return result

    def wait_for_the_data(self) -> None:
        """After `run`, wait on the host for the exporter's work, so any stream may use the data."""
        self._lifetime.wait(self._deadline)

    def book(self, connection: Connection, claimed: ext.Claim, stream: StreamRef | None) -> object:
        """Make the lease and storages for an import that C made, and return the storages."""
        connection.use()
        self._leases.append(lease := Lease(connection))
        lease.adopt(claimed)
        self._map_regions(lease)
        manifest = lease.manifest
        layouts = [layout_of(row.dtype, row.shape, row.strides) for row in manifest.layouts]
        for leaf in manifest.leaves:
            assert isinstance(leaf, messages.ArrayLeaf)
            self._storage(leaf, layouts[leaf.layout].low, layouts[leaf.layout].high, ordered=False)
        self._ties(manifest)
        if stream is not None:
            self._lifetime.track(stream)
        for storage in self._storages.values():
            storage.publish()
        del lease.grant, lease.manifest
        return list(self._storages.values())

    def _let_go(self) -> None:
        """Release a failed import at once, since the exception's frames would keep it alive."""
        for closable in self.closables:
            closable.close()
        self._mapped.clear()
        self._pages.clear()
        self._storages.clear()
        self._writers.clear()
        self._lifetime.end()

    def _new_lease(self, address: Address) -> Lease:
        self._leases.append(lease := Lease(connect(self._folder, address, self._deadline)))
        return lease

    def _claim_or_take(self, address: Address, secret: bytes | None, name: str | None) -> Lease:
        """Claim the lease in the table if its memory is mapped already; else ask the exporter."""
        lease = self._new_lease(address)
        if not self._joins and lease.claim(secret, name):
            try:
                self._map_regions(lease)
                self._map_fences(lease)
                self._lifetime.retirement.claim = lease.claimed
                return lease
            except Unmapped:
                lease.unclaim()
                self._mapped.clear()
        return self._take(lease, lambda new: new.request(secret, name, self._joins or "export"))

    def _take(self, lease: Lease, request: Callable[[Lease], Any], again: bool = True) -> Lease:
        try:
            lease.take(request(lease), self._deadline)
        except StaleHandleError:
            self._leases.pop().end()  # there may be another try
            if again and lease.connection.lost:  # a live exporter hangs up after some refusals
                return self._take(self._new_lease(lease.address), request, again=False)
            raise
        if any(writer_id >= ext.MAX_WRITERS // 2 for _, _, writer_id in lease.grant.writer_ids):
            # Closed imports keep their writer ids until the background has ended their leases.
            self._home.reaper.retirer.catch_up(self._deadline.left(IDLE))
        for region, offset, writer_id in lease.grant.writer_ids:
            self._writer_ids[lease, region, offset] = writer_id
        return lease

    def _lease(self, target: str, check_open: Callable[[], object]) -> Lease:
        if meant_as_handle(target):
            address, secret = open_handle(target)
            self._stem = stem_of(trimmed(target))
            return self._claim_or_take(address, secret, None)
        names.check_name(target)
        while True:
            there = socket_dir.check_folder(self._folder, create=False)
            if there and (socket := names.look_up(self._folder, target)):
                try:
                    return self._claim_or_take(Address(socket, self._folder), None, target)
                except StaleHandleError:
                    pass  # its next holder may be starting
            check_open()
            if not self._deadline.left():
                what = f"a {self._joins}" if self._joins else "an export"
                raise self._deadline.error(f"{what} named {target!r} in {self._folder!r}")
            time.sleep(self._deadline.left(min(0.05, 1e-3 + self._deadline.elapsed() / 8)))

    def _landing(self, backend: str, uuid: str) -> tuple[Context, DeviceInfo]:
        """The device to map for, and the one that owns the memory."""
        landing = self._landings.get((backend, uuid))
        if landing is None:
            owner = device_with(backend, uuid)
            peer = self._peer if self._peer and self._peer.backend == backend else None
            landing = self._landings[backend, uuid] = (
                peer or context_of(backend, owner.index),
                owner,
            )
        return landing

    def _map(self, lease: Lease, region: messages.Region, readonly: bool) -> _Mapped:
        # Pages are host memory, so the importing device can map them. Those of a channel or a queue
        # are mapped for the same device as its GPU memory.
        if region.kind in PAGE_KINDS and self._joins not in ("channel", "queue"):
            context = self._peer or self._home
            owner = context.info
        else:
            context, owner = self._landing(region.backend, region.device)
        return _Mapped(region, lease.map(region, context, owner, readonly), lease, readonly)

    def _map_all(self, lease: Lease) -> None:
        try:
            self._map_regions(lease)
            for held in self._leases:
                self._map_fences(held)
        except InvalidHandleError as error:
            if _hung_up(self._leases):  # a dead exporter's driver handles do not open
                raise exporter_gone() from error
            raise
        finally:
            for held in self._leases:
                held.close_fds()

    def _map_regions(self, lease: Lease) -> None:
        rows = lease.manifest.regions
        borrowed = self._borrow(lease.manifest) if lease.manifest.origins else {}
        for index, row in enumerate(rows):
            if isinstance(row, messages.Region):
                self._mapped.append(self._map(lease, row, row.readonly))
            elif index in borrowed:
                self._mapped.append(borrowed[index])
            else:
                raise messages.malformed("a forwarded region with no origin")

    def _borrow(self, manifest: messages.Manifest) -> dict[int, _Mapped]:
        wanted: dict[int, dict[int, messages.Forwarded]] = {}
        words: dict[int, list[tuple[int, int]]] = {}
        for index, row in enumerate(manifest.regions):
            if isinstance(row, messages.Forwarded):
                wanted.setdefault(row.origin, {})[index] = row
        for leaf in manifest.leaves:
            if isinstance(leaf, messages.SignalLeaf) and not leaf.readonly:
                row = _pick(manifest.regions, leaf.region, "region")
                if isinstance(row, messages.Forwarded):
                    words.setdefault(row.origin, []).append((row.id, leaf.offset))
        borrowed = {}
        for number, rows in wanted.items():
            origin = _pick(manifest.origins, number, "origin")
            ids = [row.id for row in rows.values()]
            owner = Address(origin.socket, os.fsdecode(origin.folder))
            request = partial(_borrowing, origin.lease, ids, words.get(number, []))
            lease = self._take(self._new_lease(owner), request)
            regions = [row for row in lease.manifest.regions if isinstance(row, messages.Region)]
            if [region.id for region in regions] != ids:
                raise messages.malformed("other regions than were asked for")
            for (index, row), region in zip(rows.items(), regions, strict=True):
                borrowed[index] = self._map(lease, region, row.readonly or region.readonly)
        return borrowed

    def _map_fences(self, lease: Lease) -> None:
        for fence in lease.grant.fences:
            region = fence.region
            context, owner = self._landings.get((region.backend, region.device), (None, None))
            if context is None or owner is None:
                same = (region.backend, region.device) == (self._home.backend, self._home.info.uuid)
                context = self._home if same else host()
                owner = context.info
            block = lease.map(region, context, owner, readonly=False)
            check_cell(block, fence.offset)
            if lease is self._leases[0]:
                self._pages.append((region, block))
            if value_at(block, fence.offset) < fence.value:
                timeline = Timeline(block, fence.offset)
                lease.fence_timelines.append(timeline)
                timeline.fail_with(lease.connection.transport.socket.fileno(), until=fence.value)
                ordered = owner is context.info or context.driver.orders_across_devices
                self._lifetime.prerequisites.append(Fence(timeline, fence.value, ordered))

    def _leaves(self, manifest: messages.Manifest) -> list[Any]:
        try:
            layouts = [layout_of(row.dtype, row.shape, row.strides) for row in manifest.layouts]
        except ValueError as error:
            raise messages.malformed(str(error)) from None
        leaves: list[Any] = []
        try:
            for leaf in manifest.leaves:
                if type(leaf) is messages.ArrayLeaf:
                    layout = _pick(layouts, leaf.layout, "layout")
                    storage = self._storage(leaf, layout.low, layout.high)
                    leaves.append(array_in(storage, leaf.offset, layout, self._framework))
                else:
                    leaves.append(self._other_leaf(leaf, layouts))
        except ValueError as error:
            raise tree.blame(error, "import", manifest.tree, len(leaves)) from error.__cause__
        for tie in self._ties(manifest):
            if self._framework is not None and self._framework.has_storages:
                whole = array_in(self._storages[tie.region], tie.low, tie.whole, self._framework)
                self._framework.tie([(leaves[n], at) for n, at in tie.offsets.items()], whole)
        return leaves

    def _ties(self, manifest: messages.Manifest) -> list[ties.Tie]:
        found = list(ties.ties_of(manifest))
        for tie in found:
            self._storages[tie.region].extents.append((tie.low, tie.low + tie.whole.nbytes))
        return found

    def _other_leaf(self, leaf: messages.Leaf, layouts: list[Layout]) -> Any:
        if isinstance(leaf, messages.EmptyLeaf):
            layout = _pick(layouts, leaf.layout, "layout")
            if layout.nbytes:
                raise messages.malformed("an array with elements and no memory")
            storage = Storage(self._landing(leaf.backend, leaf.device)[0], None, self._lifetime)
            self._order(storage)
            return array_in(storage, 0, layout, self._framework)
        if isinstance(leaf, messages.SignalLeaf):
            self.closables.append(self._shareable(leaf))
        else:
            assert isinstance(leaf, messages.BufferLeaf)
            self.closables.append(
                Buffer(self._storage(leaf, 0, leaf.nbytes), leaf.offset, leaf.nbytes)
            )
        return self.closables[-1]

    def _storage(
        self,
        leaf: messages.ArrayLeaf | messages.BufferLeaf,
        low: int,
        high: int,
        ordered: bool = True,
    ) -> Storage:
        region, block, lease, readonly = _pick(self._mapped, leaf.region, "region")
        low, high = leaf.offset + low, leaf.offset + high
        if low < 0 or high > region.nbytes:
            raise InvalidHandleError(
                f"the exporter claims bytes {low} to {high} of memory that has {region.nbytes}"
            )
        storage = self._storages.get(leaf.region)
        if storage is None:
            context = block.context
            if self._peer is not None and self._peer.backend == context.backend:
                context = self._peer  # an import of our own export keeps the owner's block
            storage = Storage(context, block, self._lifetime, readonly, lease)
            self._storages[leaf.region] = storage
            if ordered and (context, storage.host_ptr is None) not in self._ordered:
                self._order(storage)
        storage.extents.append((low, high))
        return storage

    def _order(self, storage: Storage) -> None:
        """Make the consumer's streams wait for the exporter's work, and note them."""
        self._ordered.add((storage.context, storage.host_ptr is None))
        reader, lifetime, framework = self._reader, self._lifetime, self._framework
        if framework is not None and storage.host_ptr is not None and framework.name != "cupy":
            lifetime.wait(self._deadline)
            for current in frameworks.current_streams(storage.context):  # for copies to the GPU
                lifetime.track(current)
        elif not any(known.context is storage.context for known in storage.streams().values()):
            lifetime.use(reader.stream(storage.context, framework), self._deadline)
            if framework is not None and reader.given is not None:
                lifetime.track(framework.current_stream(storage.context))
        if reader.given is not None and reader.given.key not in lifetime.streams:
            lifetime.use(reader.given, self._deadline)

    def _shareable(self, leaf: messages.SignalLeaf) -> Shareable:
        region, block, lease, _ = _pick(self._mapped, leaf.region, "region")
        check_cell(block, leaf.offset)
        writer_id = self._writer_ids.get((lease, region.id, leaf.offset))
        if not leaf.readonly and (writer_id is None or writer_id >= ext.MAX_WRITERS):
            raise messages.malformed("a writable signal with no writer id")
        timeline = Timeline(block, leaf.offset)
        counter = Counter(timeline, leaf.readonly, lease, self._lifetime)
        timeline.fail_with(lease.connection.transport.socket.fileno())
        if isinstance(leaf, messages.EventLeaf):
            counter.spare_writer_id, counter.native_handle = writer_id, leaf.data
            context = block.context
            if leaf.data and (region.backend, region.device) == (
                context.backend,
                context.info.uuid,
            ):
                counter.native = NativeEvent.open(context, leaf.data)
            return Event(counter)
        if writer_id is not None and not leaf.readonly:
            self._writers.append((timeline, writer_id))
        return Signal(counter)

    def _watch(self, on_lost: OnLost) -> None:
        """Call `on_lost` once, if the memory's owner goes, or a forwarder with unfinished work."""
        first, lifetime = self._leases[0], weakref.ref(self._lifetime)
        self._lifetime.on_lost.append(on_lost)
        once = threading.Lock()
        owns = len(self._leases) == 1 or any(mapped.lease is first for mapped in self._mapped)

        def report(matters: bool, error: Any) -> None:
            if (alive := lifetime()) is None:
                return
            unfinished, callbacks = not all(w.done() for w in alive.prerequisites), alive.on_lost
            del alive
            if (matters or unfinished) and callbacks and once.acquire(blocking=False):
                callbacks.pop()(error)

        for lease in self._leases:
            lease.connection.on_lost[lease] = partial(report, owns or lease is not first)
            if lease.connection.lost:
                lease.connection.report_loss(lease)


def _book(
    home: Context, connection: Connection, claimed: ext.Claim, stream: StreamRef | None
) -> object:
    return Import(home, "", None, None, None, FOREVER).book(connection, claimed, stream)


def _pick(rows: list[Any], index: int, what: str) -> Any:
    if index >= len(rows):
        raise messages.malformed(f"there is no {what} {index}")
    return rows[index]


def _hung_up(leases: list[Lease]) -> bool:
    return any(lease.connection.transport.hung_up() for lease in leases)
