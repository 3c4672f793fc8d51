"""Asynchronous copies between arrays."""

import threading
from collections.abc import Sequence
from typing import Any

from xipc.memory import dtypes
from xipc.memory.buffer import Buffer
from xipc.memory.locate import find_storage
from xipc.memory.storage import CPU, Storage
from xipc.memory.views import Reader, View, foreign_keepers
from xipc.runtime import fork
from xipc.runtime.block import addresses
from xipc.runtime.context import Context
from xipc.runtime.lifetime import Lane, Mark, follow, keep_alive, lead, others_among


def copy(home: Context, dst: Any, src: Any, stream: object) -> None:
    many = isinstance(dst, list | tuple)
    if many != isinstance(src, list | tuple):
        raise TypeError("copy takes one destination and one source, or a list of each")
    targets, sources = (dst, src) if many else ([dst], [src])
    if len(targets) != len(sources):
        raise ValueError(f"there are {len(targets)} destinations for {len(sources)} sources")
    reader = Reader(home, stream)
    pairs = []
    for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
        pair = reader.read(target), reader.read(source)
        for view in pair:
            find_storage(view, addresses())
        typed = not isinstance(target, Buffer) and not isinstance(source, Buffer)
        if problem := _mismatch(*pair, typed):
            raise ValueError(f"cannot copy{f' pair {index}' if many else ''}: {problem}")
        pairs.append(pair)
    views = [view for pair in pairs for view in pair]
    lane = reader.given or _producers_lane(home, views)
    for view in views:
        if view.context.dlpack_device != CPU and view.context.backend != lane.context.backend:
            raise ValueError(f"a stream of {lane.context} cannot copy memory of {view.context}")
    others = [] if reader.given else others_among((v.lane for v in views if v.lane.handle), lane)
    follow(lane, others)
    _enqueue(lane, pairs)
    lead(lane, others)


def _mismatch(dst: View, src: View, typed: bool) -> str | None:
    to, of = dst.layout, src.layout
    if dst.readonly:
        return "the destination is read-only"
    if typed and to[:2] != of[:2]:
        ours, theirs = dtypes.spelled(*to[:2]), dtypes.spelled(*of[:2])
        return f"the destination is {ours} and the source is {theirs}"
    if to.nbytes != of.nbytes:
        return f"the destination has {to.nbytes} bytes and the source has {of.nbytes}"
    alike = to.strides == of.strides and to.high == to.nbytes and not to.low
    if not (to.contiguous and of.contiguous) and not (typed and alike):
        return "both sides must be contiguous, or have the same strides and no gaps"
    if dst.ptr != src.ptr and abs(dst.ptr - src.ptr) < to.nbytes:
        return "the two sides overlap"
    return None


def _producers_lane(home: Context, views: Sequence[View]) -> Lane:
    on_gpu = [view.lane for view in views if view.lane.context.dlpack_device != CPU]
    return max(on_gpu, key=lambda lane: bool(lane.handle), default=Lane(home))


def _enqueue(lane: Lane, pairs: Sequence[tuple[View, View]]) -> None:
    driver = lane.context.driver
    foreign = foreign_keepers(view for pair in pairs for view in pair)
    try:
        for dst, src in pairs:
            for storage in (*dst.storages(), *src.storages()):
                storage.use(lane)
            if dst.layout.nbytes and dst.ptr != src.ptr:
                driver.copy(dst.ptr, src.ptr, dst.layout.nbytes, lane.handle)
    finally:
        keep_alive(lane, foreign)
    note_writes(lane, [dst.storage for dst, _ in pairs if dst.storage is not None])


def note_writes(lane: Lane, written: Sequence[Storage]) -> None:
    """Later consumers of these are to wait for the work that is on `lane` now."""
    if written and not lane.inline and not lane.context.driver.stream_capturing(lane.handle):
        with _noting():  # or another thread's older mark could replace this one
            mark = Mark(lane)
            for storage in written:
                storage.copies = {**(storage.copies or {}), lane[:2]: mark}


_noting = fork.per_process(threading.RLock)
