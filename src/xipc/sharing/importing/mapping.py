"""Mapping the regions and the fences that an import's leases grant, each for the right device."""

import os
from functools import partial

from msgspec import Struct

from xipc._native import ext
from xipc.backend import DeviceInfo
from xipc.backend.errors import InvalidHandleError
from xipc.runtime.block import Block
from xipc.runtime.context import Context, context_of, device_with, host
from xipc.runtime.pages import PAGE_KINDS
from xipc.runtime.waking import Blocker
from xipc.sharing.importing.client import exporter_gone
from xipc.sharing.importing.lease import Lease
from xipc.sharing.importing.leasing import Leases
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.handle import Address
from xipc.sync.signal_pages import check_cell


class MappedRegion(Struct, gc=False):
    region: messages.Region
    block: Block
    lease: Lease
    readonly: bool


class Mappings:
    """`peer` is the device that the user asked for. By default, memory lands on its owner."""

    def __init__(
        self, leases: Leases, peer: Context | None, what: messages.What, only_to_read: bool = False
    ) -> None:
        self.leases, self.peer, self._what = leases, peer, what
        self._only_to_read = only_to_read
        self.regions: list[MappedRegion] = []
        """In the manifest's order."""
        self.fence_pages: list[tuple[messages.Region, Block]] = []
        """C needs them for later imports."""
        self.unfinished: list[Blocker] = []
        """The fences that the exporter's streams had yet to reach."""
        self._landings: dict[tuple[str, str], tuple[Context, DeviceInfo]] = {}

    def map_all(self, lease: Lease) -> None:
        """Map what the exporter's lease grants, and borrow what it forwards."""
        held = self.leases.held
        try:
            self.map_regions(lease)
            self.map_fences(lease)
        except InvalidHandleError as error:
            # A dead exporter's driver handles do not open.
            if any(each.connection.transport.hung_up() for each in held):
                raise exporter_gone() from error
            raise
        finally:
            for each in held:
                each.close_fds()

    def map_regions(self, lease: Lease) -> None:
        borrowed = self._borrow(lease.manifest) if lease.manifest.origins else {}
        for index, row in enumerate(lease.manifest.regions):
            if isinstance(row, messages.Region):
                self.regions.append(self._map(lease, row, row.readonly))
            elif index in borrowed:
                self.regions.append(borrowed[index])
            else:
                raise messages.malformed("a forwarded region with no origin")

    def map_fences(self, lease: Lease) -> None:
        """Only the host looks at a fence, so its page is not registered with any GPU."""
        for fence in lease.grant.fences:
            block = lease.map(fence.region, host(), host().info, readonly=False)
            check_cell(block, fence.offset)
            self.fence_pages.append((fence.region, block))
            cell = ext.Cell(block, (block.memory.host_ptr or 0) + fence.offset)
            if cell.value() < fence.value:
                self.unfinished.append((cell, fence.value, ext.STREAM_WORD))

    def landing(self, backend: str, uuid: str) -> tuple[Context, DeviceInfo]:
        """The device to map for, and the one that owns the memory."""
        landing = self._landings.get((backend, uuid))
        if landing is None:
            owner = device_with(backend, uuid)
            peer = self.peer if self.peer and self.peer.backend == backend else None
            landing = peer or context_of(backend, owner.index), owner
            self._landings[backend, uuid] = landing
        return landing

    def clear(self) -> None:
        self.regions.clear()
        self.fence_pages.clear()
        self.unfinished.clear()

    def _map(self, lease: Lease, region: messages.Region, readonly: bool) -> MappedRegion:
        if region.kind in PAGE_KINDS and not self._goes_with_gpu_memory(lease):
            context = self.peer or self.leases.home
            owner = context.info
        else:
            context, owner = self.landing(region.backend, region.device)
        if self._only_to_read and not self.regions:
            kind = context.driver.kinds.get(region.kind)
            readonly = readonly or bool(kind and kind.enforces_readonly)
        return MappedRegion(region, lease.map(region, context, owner, readonly), lease, readonly)

    def _goes_with_gpu_memory(self, lease: Lease) -> bool:
        """Any device can map pages, but a channel's or a queue's go where its messages do.

        Those are in its first region.
        """
        first = lease.manifest.regions[0]
        on_a_device = isinstance(first, messages.Region) and first.kind not in PAGE_KINDS
        return on_a_device and self._what in ("channel", "queue")

    def _borrow(self, manifest: messages.Manifest) -> dict[int, MappedRegion]:
        """Lease the forwarded regions from their owners. The keys are indexes in the manifest."""
        wanted: dict[int, dict[int, messages.Forwarded]] = {}
        words: dict[int, list[tuple[int, int]]] = {}
        for index, row in enumerate(manifest.regions):
            if isinstance(row, messages.Forwarded):
                wanted.setdefault(row.origin, {})[index] = row
        for leaf in manifest.leaves:
            if isinstance(leaf, messages.SignalLeaf) and not leaf.readonly:
                row = messages.pick(manifest.regions, leaf.region, "region")
                if isinstance(row, messages.Forwarded):
                    words.setdefault(row.origin, []).append((row.id, leaf.offset))
        borrowed = {}
        for number, rows in wanted.items():
            origin = messages.pick(manifest.origins, number, "origin")
            ids = [row.id for row in rows.values()]
            owner = Address(origin.socket, os.fsdecode(origin.folder))
            request = partial(_borrowing, origin.lease, ids, words.get(number, []))
            lease = self.leases.take(self.leases.new(owner), request)
            regions = [row for row in lease.manifest.regions if isinstance(row, messages.Region)]
            if [region.id for region in regions] != ids:
                raise messages.malformed("other regions than were asked for")
            for (index, row), region in zip(rows.items(), regions, strict=True):
                borrowed[index] = self._map(lease, region, row.readonly or region.readonly)
        return borrowed


def _borrowing(
    parent: bytes, regions: list[int], words: list[tuple[int, int]], lease: Lease
) -> messages.Borrow:
    return messages.Borrow(lease.id, parent, regions, words)
