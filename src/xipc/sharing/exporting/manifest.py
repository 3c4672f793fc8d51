"""Turning a user's object into all that an importer will be sent.

Every driver call of an export happens here, on the user's thread. Serving needs none, so a driver
that is stalled behind a stream wait cannot keep out the importer that would release it.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self

from msgspec import Raw

from xipc._native import ext
from xipc.backend.errors import NotExportableError
from xipc.memory import frameworks
from xipc.memory.buffer import Buffer
from xipc.memory.layout import Layout
from xipc.memory.locate import find_storage, kind_refusal
from xipc.memory.storage import CPU
from xipc.memory.views import Reader, View
from xipc.runtime import fork
from xipc.runtime.block import Block, addresses, check_room_for
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import ImportLease, StreamRef, Streams
from xipc.runtime.owned_fds import OwnedFds
from xipc.sharing.exporting import ties
from xipc.sharing.exporting.adopted import Offered, adopted, offered
from xipc.sharing.exporting.resizing import unprotected
from xipc.sharing.exporting.sources import Sources
from xipc.sharing.exporting.spots import Spot, home_of, is_recycled, pack, spots_of
from xipc.sharing.protocol import messages, tree
from xipc.sharing.protocol.transport import MAX_FDS
from xipc.sync.counter import Counter, Shareable, counter_of
from xipc.sync.event import Event, export_refusal
from xipc.sync.fence import Fence, fence_after


class Offer:
    """A manifest, with the fds and references that back it. It keeps the exported memory alive."""

    __slots__ = (
        "counters",
        "described",
        "fds",
        "fences",
        "forwards",
        "kept",
        "lifeline",
        "manifest",
        "regions",
        "sources",
        "unmapped",
        "writable",
    )

    def __init__(self) -> None:
        self.manifest = b""
        self.regions: dict[int, Offered] = {}
        self.fds: list[int] = []
        self.described: list[Block] = []
        """The blocks whose descriptors were taken for this offer, for `withdraw` to undo."""
        self.counters: dict[tuple[int, int], Counter] = {}
        """This process's own signals and events, by region id and offset."""
        self.writable: list[tuple[int, int]] = []
        self.fences: list[tuple[Fence, Offered]] = []
        self.forwards = False
        """Some of its memory is to be borrowed from another process."""
        self.kept: list[object] = []
        """Its copies, signals and events."""
        self.sources = Sources()
        self.lifeline: OwnedFds | None = None
        """A standby's; see lineage.py."""
        self.unmapped: Sequence[messages.Holding] = ()
        """A standby's memory, as the first exporter listed it."""

    @classmethod
    def in_place(cls, allocations: list[Offered], keepers: list[ext.Anchor]) -> Self:
        offer = cls()
        offer.regions = {allocation.region.id: allocation for allocation in allocations}
        offer.fds = [fd for allocation in allocations for fd in allocation.fds]
        offer.sources = Sources(keepers)
        return offer

    @classmethod
    def of_record(
        cls,
        grant: bytes,
        allocations: list[Offered],
        keepers: list[ext.Anchor],
        fences: Iterable[tuple[Fence, Offered]],
    ) -> Self:
        """Rebuild the offer of an export that C entered in the table, from its bare record."""
        offer = cls.in_place(allocations, keepers)
        offer.manifest, offer.fences = bytes(messages.GRANT.decode(grant).manifest), list(fences)
        return offer

    def table_grant(self) -> bytes | None:
        """The grant for the export table; `None` if too large, or if imports need the exporter."""
        if self.writable or self.forwards or self.lifeline or len(self.manifest) > ext.GRANT_ROOM:
            return None
        fences = [fence_row(*pair) for pair in self.fences] if self.fences else []
        grant = messages.encode(messages.Grant(Raw(self.manifest), fences, [], None, False))
        return grant if len(grant) <= ext.GRANT_ROOM else None

    def withdraw(self) -> None:
        """Give back the blocks' descriptors, because the export has failed."""
        while self.described:
            self.described.pop().withdraw_descriptor()

    def seal(self, manifest: object, producers: Iterable[StreamRef]) -> None:
        """Encode the manifest, and add fences so that importers wait for `producers`' work."""
        self.manifest = messages.encode(manifest)
        if len(self.manifest) + 32 * len(self.writable) > ext.MAX_TEXT:
            raise tree.too_much_metadata()
        if len(self.fds) > MAX_FDS - 256:
            raise ValueError(
                f"the export needs {len(self.fds)} file descriptors, and the limit is "
                f"{MAX_FDS - 256}; use fewer, larger allocations, or copy=True"
            )
        self.fences = _fences_after(producers)


def _fences_after(streams: Iterable[StreamRef]) -> list[tuple[Fence, Offered]]:
    fences = filter(None, map(fence_after, streams))
    return [(fence, offered(fence.timeline.block, readonly=False)) for fence in fences]


def _fences_and_rows(stream: StreamRef) -> tuple[object, object]:
    fences = _fences_after([stream])
    return fences, [fence_row(*pair) for pair in fences]


def fence_row(fence: Fence, page: Offered) -> messages.Fence:
    return messages.Fence(page.region, fence.timeline.offset, fence.value)


def offer_of(
    home: Context,
    flat: tree.Flat,
    readonly: bool = False,
    copy: bool | None = False,
    stream: object = None,
    watched: Shareable | None = None,
    ordered: bool = True,
) -> Offer:
    """Build the offer for a flattened tree.

    `watched` is one signal to offer read-only. Unless `ordered`, it is a service's own memory:
    importers wait for no stream, and it is shared in place although it is recycled.
    """
    skeleton, leaves = flat
    exporter = None if stream is not None or readonly or copy else tensor_exporter(home)
    if exporter and (described := exporter.describe(skeleton, leaves)):
        manifest, allocations, keepers, producer = described
        offer = Offer.in_place(allocations, keepers)
        offer.seal(manifest, [producer])
        return offer
    builder = _Builder(readonly, watched)
    try:
        return builder.build(skeleton, leaves, Reader(home, stream), copy, ordered)
    except BaseException:
        builder.offer.withdraw()
        raise


def offer_of_blocks(blocks: list[Block], beside: bytes) -> Offer:
    """An offer of `[buffers, beside]`, with a Buffer for each whole block.

    It keeps the blocks alive, but not the arrays that lie in them.
    """
    described = Offer()
    try:
        allocations = []
        for block in blocks:
            allocations.append(offered(block, readonly=False))
            described.described.append(block)
        offer = Offer.in_place(allocations, [])
        offer.described, regions = described.described, [each.region for each in allocations]
        leaves = [messages.BufferLeaf(n, 0, region.nbytes) for n, region in enumerate(regions)]
        skeleton, _ = tree.flatten([blocks, beside])
        offer.seal(messages.Manifest([*regions], [], [], [*leaves], skeleton, []), [])
    except BaseException:
        described.withdraw()
        raise
    return offer


def tensor_exporter(home: Context) -> ext.Exporter | None:
    """For the usual export: tensors that each lie in one of PyTorch's own allocations."""
    exchange = frameworks.torch_exchange() if home.dlpack_device != CPU else None
    return None if exchange is None or unprotected else _tensor_exporter(home, exchange)


@fork.per_process
def _tensor_exporter(home: Context, exchange: ext.Exchange) -> ext.Exporter:
    known = adopted().known.setdefault(home, {})
    locate = partial(adopted().locate, home, known)
    return ext.Exporter(home, home.dlpack_device, exchange, known, locate, _fences_and_rows)


class _Builder:
    """Builds the exports that C cannot: xipc's memory, imports, signals, copies, non-PyTorch."""

    def __init__(self, readonly: bool, watched: Shareable | None) -> None:
        self.offer, self._readonly, self._watched = Offer(), readonly, watched
        self._rows: list[messages.Region | messages.Forwarded] = []
        self._row_of: dict[tuple[int, object], int] = {}
        self._origins: dict[ImportLease, int] = {}
        self._layouts: dict[Layout, int] = {}
        self._latest: tuple[Layout | None, int] = None, 0

    def build(
        self,
        skeleton: object,
        objects: list[AnyArray],
        reader: Reader,
        copy: bool | None,
        ordered: bool,
    ) -> Offer:
        views, references = _read(reader, skeleton, objects)
        streams = _producers(reader, views) if ordered else {}
        wanted = {
            index: view
            for index, view in enumerate(views)
            if view is not None and (view.layout.nbytes or isinstance(objects[index], Buffer))
        }
        arrays = {
            index: view for index, view in wanted.items() if type(objects[index]) is not Buffer
        }
        tied = ties.among(arrays) if len(arrays) > 1 else []
        spots = self._spots(skeleton, list(wanted.values()), views, copy, ordered)
        self._hold_or_copy(objects, wanted, references, spots, streams)
        if not wanted:
            for leaf in objects:
                self.offer.sources.watch(leaf)
        check_room_for({spot.block for spot in spots.values()})
        leaves = [
            self._counter_leaf(leaf) if view is None else self._memory_leaf(leaf, view, spots)
            for leaf, view in zip(objects, views, strict=True)
        ]
        origins = [
            messages.Origin(lease.address[0], os.fsencode(lease.address[1]), lease.id)
            for lease in self._origins
        ]
        layouts = [messages.Layout(*layout[:3]) for layout in self._layouts]
        self.offer.forwards = bool(origins)
        manifest = messages.Manifest(self._rows, origins, layouts, leaves, skeleton, tied)
        self.offer.seal(manifest, streams.values())
        return self.offer

    def _hold_or_copy(
        self,
        objects: list[AnyArray],
        wanted: dict[int, View],
        references: dict[int, int],
        spots: dict[View, Spot],
        streams: Streams,
    ) -> None:
        """Adds the copies to `spots`, and the streams that make them to `streams`."""
        sources, stranded = self.offer.sources, []
        for index, view in wanted.items():
            if view in spots:
                sources.hold(objects[index], view, references[index])
            else:
                sources.watch_original(objects[index], view)
                stranded.append(view)
        if stranded:
            packed, copying = pack(stranded, list(streams.values()), self._readonly)
            spots.update(packed)
            streams.update((stream.key, stream) for stream in copying)
            self.offer.kept += {spot.storage for spot in packed.values()}

    def _spots(
        self,
        skeleton: object,
        wanted: list[View],
        views: Sequence[View | None],
        copy: bool | None,
        ordered: bool,
    ) -> dict[View, Spot]:
        """Of the views that are shared where they lie. The others are to be copied."""
        if copy:
            return {}
        if ordered and any(map(is_recycled, wanted)):  # no lease keeps its bytes from being reused
            wanted = [view for view in wanted if not is_recycled(view)]
        found = spots_of(wanted, self._readonly)
        spots = {view: spot for view, spot in found.items() if isinstance(spot, Spot)}
        if len(spots) < len(wanted) and copy is False:
            stranded = next(view for view in wanted if view not in spots)
            error = NotExportableError(
                f"{found[stranded]}. Pass copy=None to share a copy, or allocate it with "
                "dev.empty()."
            )
            raise tree.blame(error, "export", skeleton, views.index(stranded))
        return spots

    def _memory_leaf(self, leaf: object, view: View, spots: dict[View, Spot]) -> messages.Leaf:
        spot = spots.get(view)
        if spot is None:
            home = home_of(view)
            return messages.EmptyLeaf(home.backend, home.info.uuid, self._layout(view))
        block, offset, storage = spot.block, spot.offset, spot.storage
        if storage is None:
            row = self._row(block, None, self._readonly)
        else:
            row = self._row(block, storage.lease, self._readonly or storage.readonly)
        if isinstance(leaf, Buffer):
            return messages.BufferLeaf(row, offset, view.layout.nbytes)
        return messages.ArrayLeaf(row, offset, self._layout(view))

    def _counter_leaf(self, leaf: Shareable) -> messages.Leaf:
        counter = counter_of(leaf)
        timeline, readonly = (
            counter.timeline,
            self._readonly or counter.readonly or leaf is self._watched,
        )
        self.offer.kept.append(counter)
        row = self._row(timeline.block, counter.lease, readonly=False)
        if counter.lease is None:
            self.offer.counters[timeline.block.id, timeline.offset] = counter
            if not readonly:
                self.offer.writable.append((timeline.block.id, timeline.offset))
        if isinstance(leaf, Event):
            return messages.EventLeaf(row, timeline.offset, readonly, counter.native_handle)
        return messages.SignalLeaf(row, timeline.offset, readonly)

    def _layout(self, view: View) -> int:
        if view.layout is not self._latest[0]:  # neighbours are mostly alike, and hashing is slow
            self._latest = view.layout, self._layouts.setdefault(view.layout, len(self._layouts))
        return self._latest[1]

    def _row(self, block: Block, lease: ImportLease | None, readonly: bool) -> int:
        row = self._row_of.setdefault((block.id, lease), len(self._rows))
        if row < len(self._rows):
            return row
        if lease is None:
            allocation = self.offer.regions[block.id] = offered(block, readonly)
            self.offer.described.append(block)
            self.offer.fds += allocation.fds
            self._rows.append(allocation.region)
        else:
            origin = self._origins.setdefault(lease, len(self._origins))
            self._rows.append(messages.Forwarded(block.origin or block.id, origin, readonly))
        return row


def _read(
    reader: Reader, skeleton: object, objects: list[AnyArray]
) -> tuple[list[View | None], dict[int, int]]:
    """A view for each leaf that is not a signal or an event, and its references to that leaf."""
    views: list[View | None] = []
    references = {}
    known = addresses()
    try:
        for leaf in objects:
            if isinstance(leaf, Shareable):
                if reason := export_refusal(leaf) or kind_refusal(
                    counter_of(leaf).timeline.kind, 0
                ):
                    raise NotExportableError(reason)
                views.append(None)
                continue
            before = sys.getrefcount(leaf)
            view = reader.read(leaf, as_source=True)
            references[len(views)] = sys.getrefcount(leaf) - before
            find_storage(view, known)
            views.append(view)
    except (TypeError, ValueError, NotExportableError) as error:
        raise tree.blame(error, "export", skeleton, len(views)) from error.__cause__
    return views, references


def _producers(reader: Reader, views: Sequence[View | None]) -> Streams:
    """The streams whose work so far the importer must see."""
    streams: Streams = {}
    latest, seen = None, set()
    for view in views:
        if view is None:
            continue
        if view.stream is not latest:
            latest = streams[view.stream.key] = view.stream
        if view.pinned_for:
            streams.update((stream.key, stream) for stream in view.pinned_for)
        if view.storage is None or (not view.twins and (view.storage, view.stream.key) in seen):
            continue
        for storage in view.storages():
            if (storage, view.stream.key) in seen:
                continue
            seen.add((storage, view.stream.key))
            if reader.given is None:  # any stream that was handed the memory may have written it
                streams.update(storage.streams())
            else:
                storage.hand_to(reader.given)
    if streams and reader.given is not None:
        streams[reader.given.key] = reader.given
    return streams
