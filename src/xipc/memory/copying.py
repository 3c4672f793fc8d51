"""Asynchronous copies between arrays."""

import threading
from collections.abc import Sequence

from xipc.memory import dtypes, frameworks
from xipc.memory.buffer import Buffer
from xipc.memory.frameworks.jax import refuse_as_a_target
from xipc.memory.layout import Layout
from xipc.memory.locate import find_storage
from xipc.memory.storage import CPU, Storage
from xipc.memory.views import Reader, View, foreign_keepers, streams_of
from xipc.runtime import fork
from xipc.runtime.block import addresses
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamMarker, StreamRef, follow, keep_alive, lead, others_among


def copy(home: Context, dst: AnyArray, src: AnyArray, stream: object) -> None:
    many = isinstance(dst, list | tuple)
    if many != isinstance(src, list | tuple):
        raise TypeError("copy takes one destination and one source, or a list of each")
    targets, sources = (dst, src) if many else ([dst], [src])
    if len(targets) != len(sources):
        raise ValueError(f"there are {len(targets)} destinations for {len(sources)} sources")
    reader = Reader(home, stream)
    pairs = []
    for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
        refuse_as_a_target(target)
        pair = reader.read(target), reader.read(source, as_source=True)
        for view in pair:
            find_storage(view, addresses())
        typed = not isinstance(target, Buffer) and not isinstance(source, Buffer)
        if problem := _mismatch(*pair, typed):
            raise ValueError(f"cannot copy{f' pair {index}' if many else ''}: {problem}")
        pairs.append(pair)
    views = [view for pair in pairs for view in pair]
    ref = reader.given or _producers_stream(home, views)
    for pair in pairs:
        _check_reach(ref.context, pair)
    others = others_among(streams_of(views), ref)
    if others and ref.is_capturing():
        others = [other for other in others if other.handle]  # a default stream cannot join a graph
    follow(ref, others)
    frameworks.note_written(targets)
    _enqueue(ref, pairs)
    if reader.given is None:
        lead(ref, others)


def _mismatch(dst: View, src: View, typed: bool) -> str | None:
    to, of = dst.layout, src.layout
    if dst.readonly:
        return "the destination is read-only"
    if typed and to[:2] != of[:2]:
        ours, theirs = dtypes.spelled(*to[:2]), dtypes.spelled(*of[:2])
        return f"the destination is {ours} and the source is {theirs}"
    if to.nbytes != of.nbytes:
        return f"the destination has {to.nbytes} bytes and the source has {of.nbytes}"
    if not (to.contiguous and of.contiguous) and not (typed and _alike(to, of)):
        return "both sides must be contiguous, or have the same positive strides and no gaps"
    if dst.ptr != src.ptr and abs(dst.ptr - src.ptr) < to.nbytes:
        return "the two sides overlap"
    return None


def _alike(to: Layout, of: Layout) -> bool:
    steps = zip(to.shape, to.strides, of.strides, strict=True)
    return to.gapless and all(size == 1 or ours == theirs for size, ours, theirs in steps)


def _producers_stream(home: Context, views: Sequence[View]) -> StreamRef:
    on_gpu = [view for view in views if view.stream.context.dlpack_device != CPU]
    if not on_gpu:
        return StreamRef(home)
    return max(on_gpu, key=lambda view: (bool(view.stream.handle), not view.in_host_memory)).stream


def _elsewhere(context: Context, pair: tuple[View, View]) -> list[Context]:
    return [
        view.context for view in pair if view.context is not context and not view.in_host_memory
    ]


def _check_reach(context: Context, pair: tuple[View, View]) -> None:
    for view in pair:
        if view.context.dlpack_device != CPU and view.context.backend != context.backend:
            raise ValueError(f"a stream of {context} cannot copy memory of {view.context}")
    if (others := _elsewhere(context, pair)) and any(view.in_host_memory for view in pair):
        raise ValueError(
            f"a stream of {context} cannot copy between the host and {others[0]}; copy that "
            "GPU's arrays in a call of their own, on one of its streams"
        )


def _enqueue(stream: StreamRef, pairs: Sequence[tuple[View, View]]) -> None:
    driver = stream.context.driver
    foreign = foreign_keepers(view for pair in pairs for view in pair)
    try:
        for dst, src in pairs:
            for storage in (*dst.storages(), *src.storages()):
                storage.use(stream)
            nbytes = dst.layout.nbytes
            if not nbytes or dst.ptr == src.ptr:
                continue
            if _elsewhere(stream.context, (dst, src)):
                to, of = dst.context.info, src.context.info
                driver.copy_across(dst.ptr, to, src.ptr, of, nbytes, stream.handle)
            else:
                driver.copy(dst.ptr, src.ptr, nbytes, stream.handle)
    finally:
        keep_alive(stream, foreign)
    note_writes(stream, [dst.storage for dst, _ in pairs if dst.storage is not None])


def note_writes(stream: StreamRef, written: Sequence[Storage]) -> None:
    """Make later consumers of `written` wait for the work that is on `stream` now."""
    if written and not stream.inline and not stream.is_capturing():
        with _noting():  # or another thread's older marker could replace this one
            marker = StreamMarker(stream)
            for storage in written:
                storage.note_copy(marker)


_noting = fork.per_process(threading.RLock)
