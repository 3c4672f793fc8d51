"""Turning a user's object into all that an importer will be sent.

Every driver call of an export happens here, on the user's thread. Serving needs none, so a driver
that is stalled behind a stream wait cannot keep out the importer that would release it.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from xipc.backend.errors import NotExportableError
from xipc.memory.buffer import Buffer
from xipc.memory.layout import Layout
from xipc.memory.locate import find_storage, kind_refusal
from xipc.memory.views import Reader, View
from xipc.runtime import collector
from xipc.runtime.block import Block, addresses
from xipc.runtime.context import Context
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.exporting import placement
from xipc.sharing.exporting.placement import Spot
from xipc.sharing.protocol import messages, tree
from xipc.sharing.protocol.transport import MAX_FDS
from xipc.sync.counter import Counter, Shareable
from xipc.sync.event import Event
from xipc.sync.fence import Fence, fence_after


class Offered(NamedTuple):
    block: Block
    region: messages.Region
    fds: Sequence[int]


def _offered(block: Block, readonly: bool) -> Offered:
    nbytes, (data, fds, extra) = block.descriptor()
    context = block.context
    region = messages.Region(
        block.id,
        context.backend,
        context.info.uuid,
        block.kind.name,
        nbytes,
        readonly,
        data,
        len(fds),
        extra,
    )
    return Offered(block, region, fds)


class Offer:
    """Holds the source alive for as long as it is held itself.

    `watched` is one signal to offer read-only. Unless `ordered`, importers wait for no stream.
    """

    def __init__(
        self,
        home: Context,
        root: object,
        readonly: bool = False,
        copy: bool | None = False,
        stream: object = None,
        watched: Shareable | None = None,
        ordered: bool = True,
    ) -> None:
        self._watched = watched
        self.regions: dict[int, Offered] = {}
        self.counters: dict[tuple[int, int], Counter] = {}
        """This process's own signals and events, by region id and offset."""
        self.writable: list[tuple[int, int]] = []
        self.fences: list[tuple[Fence, Offered]] = []
        self._kept: list[object] = []
        self._readonly = readonly
        self._rows: list[messages.Region | messages.Forwarded] = []
        self._row_of: dict[tuple[int, object], int] = {}
        self._lenders: dict[Any, int] = {}
        self._layouts: dict[Layout, int] = {}

        flat = tree.Flattened(root)
        with collector.paused_for(len(flat.leaves)):
            self._describe(flat, Reader(home, stream), copy, ordered)

    def _describe(
        self, flat: tree.Flattened, reader: Reader, copy: bool | None, ordered: bool
    ) -> None:
        views = _read(reader, flat)
        streams = _producers(reader, views) if ordered else {}
        spots = self._place(flat, views, copy, streams)
        leaves = [
            self._counter_leaf(leaf) if view is None else self._memory_leaf(leaf, view, spots)
            for leaf, view in zip(flat.leaves, views, strict=True)
        ]
        lenders = [
            messages.Lender(lease.address.socket, os.fsencode(lease.address.folder), lease.id)
            for lease in self._lenders
        ]
        layouts = [messages.Layout(*layout[:3]) for layout in self._layouts]
        self.manifest = messages.encode(
            messages.Manifest(self._rows, lenders, layouts, leaves, flat.skeleton)
        )
        self.fds = [fd for offered in self.regions.values() for fd in offered.fds]
        self._check_limits()
        for stream in streams.values():
            if fence := fence_after(stream):
                self.fences.append((fence, _offered(fence.timeline.block, readonly=False)))

    def _place(
        self,
        flat: tree.Flattened,
        views: Sequence[View | None],
        copy: bool | None,
        streams: dict[tuple[Context, int], StreamRef],
    ) -> dict[View, Any]:
        wanted = [
            view
            for leaf, view in zip(flat.leaves, views, strict=True)
            if view is not None and (view.layout.nbytes or isinstance(leaf, Buffer))
        ]
        spots = {} if copy else placement.place(wanted, self._readonly)
        stranded = [view for view in wanted if type(spots.get(view)) is not Spot]
        if stranded and copy is False:
            error = NotExportableError(
                f"{spots[stranded[0]]}. Pass copy=None to share a copy, or allocate it with "
                "dev.empty()."
            )
            raise tree.blame(error, "export", flat.skeleton, views.index(stranded[0]))
        if stranded:
            packed, copying = placement.pack(stranded, list(streams.values()), self._readonly)
            spots.update(packed)
            streams.update((stream[:2], stream) for stream in copying)
            for view in stranded:
                view.keeper = None
        return spots

    def _memory_leaf(self, leaf: object, view: View, spots: dict[View, Spot]) -> messages.Leaf:
        spot = spots.get(view)
        if spot is None:
            home = placement.home_of(view)
            return messages.EmptyLeaf(home.backend, home.info.uuid, self._layout(view))
        block, offset, storage = spot
        self._kept.append(view.keeper)
        if storage is None:
            row = self._row(block, None, self._readonly)
        else:
            self._kept.append(storage)
            row = self._row(block, storage.lease, self._readonly or storage.readonly)
        if isinstance(leaf, Buffer):
            return messages.BufferLeaf(row, offset, view.layout.nbytes)
        return messages.ArrayLeaf(row, offset, self._layout(view))

    def _counter_leaf(self, leaf: Shareable) -> messages.Leaf:
        counter = leaf._checked()
        timeline, readonly = (
            counter.timeline,
            self._readonly or counter.readonly or leaf is self._watched,
        )
        self._kept.append(counter)
        row = self._row(timeline.block, counter.lease, readonly=False)
        if counter.lease is None:
            self.counters[timeline.block.id, timeline.offset] = counter
            if not readonly:
                self.writable.append((timeline.block.id, timeline.offset))
        if isinstance(leaf, Event):
            return messages.EventLeaf(row, timeline.offset, readonly, counter.native_handle)
        return messages.SignalLeaf(row, timeline.offset, readonly)

    def _layout(self, view: View) -> int:
        return self._layouts.setdefault(view.layout, len(self._layouts))

    def _row(self, block: Block, lease: Any, readonly: bool) -> int:
        row = self._row_of.setdefault((block.id, lease), len(self._rows))
        if row < len(self._rows):
            return row
        if lease is None:
            offered = self.regions[block.id] = _offered(block, readonly)
            self._rows.append(offered.region)
        else:
            lender = self._lenders.setdefault(lease, len(self._lenders))
            self._rows.append(messages.Forwarded(block.origin or block.id, lender, readonly))
        return row

    def _check_limits(self) -> None:
        if len(self.manifest) + 32 * len(self.writable) > tree.MAX_METADATA_BYTES:
            raise tree.too_much_metadata()
        if len(self.fds) > MAX_FDS - 256:
            raise ValueError(
                f"the export needs {len(self.fds)} file descriptors, and the limit is "
                f"{MAX_FDS - 256}; use fewer, larger allocations, or copy=True"
            )


def _read(reader: Reader, flat: tree.Flattened) -> list[View | None]:
    """A view for each leaf that is not a signal or an event."""
    views: list[View | None] = []
    known = addresses()
    try:
        for leaf in flat.leaves:
            if isinstance(leaf, Shareable):
                if reason := leaf._refusal() or kind_refusal(leaf._checked().timeline.kind, 0):
                    raise NotExportableError(reason)
                views.append(None)
                continue
            view = reader.read(leaf)
            find_storage(view, known)
            views.append(view)
    except (TypeError, ValueError, NotExportableError) as error:
        raise tree.blame(error, "export", flat.skeleton, len(views)) from error.__cause__
    return views


def _producers(
    reader: Reader, views: Sequence[View | None]
) -> dict[tuple[Context, int], StreamRef]:
    """The streams whose work so far the importer must see."""
    streams: dict[tuple[Context, int], StreamRef] = {}
    latest, seen = None, set()
    for view in views:
        if view is None:
            continue
        if view.stream is not latest:
            latest = streams[view.stream[:2]] = view.stream
        for storage in view.storages():
            if (storage, view.stream[:2]) in seen:
                continue
            seen.add((storage, view.stream[:2]))
            if reader.given is None:  # any stream that was handed the memory may have written it
                streams.update(storage.lifetime.streams)
            else:
                storage.hand_to(reader.given)
    if streams and reader.given is not None:
        streams[reader.given[:2]] = reader.given
    return streams
