"""Moving runs of arrays' bytes into and out of a slot, whatever their strides."""

import ctypes
from collections.abc import Sequence

from xipc._native import ext
from xipc.backend import Piece, Strided
from xipc.memory.layout import Layout
from xipc.memory.locate import find_storage
from xipc.memory.storage import CPU
from xipc.memory.views import View, streams_of
from xipc.runtime.block import addresses
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.entry_points import row_of
from xipc.runtime.lifetime import StreamRef, follow, others_among

Run = tuple[View, int, int, int]
"""An array, where in its bytes the run starts, the run's size, and its offset in the slot."""


def check_packable(view: View, context: Context) -> None:
    if view.context is not context and view.context.dlpack_device != CPU:
        raise ValueError(f"it is on {view.context}, and the channel on {context}; move it first")
    if view.layout.bits % 8 and not view.layout.contiguous:
        raise ValueError("an array of elements narrower than a byte must be contiguous")


class Packer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._batches: bool | None = None
        context.driver.compile_batch_copy()
        self._load()

    @property
    def settled(self) -> bool:
        """Whether it knows yet if there is a kernel, so that its `Moves` are worth keeping."""
        return self._batches is not None

    def _load(self) -> None:
        def load() -> None:
            driver = self._context.driver
            self._batches = driver.load_batch_copy()
            self._context.trim_later()  # whatever it has left over
            if self._batches and (launch := driver.launch_few_copies()):
                self._context.calls.set_launch(row_of(launch))

        ext.unless_streams_wait(load)

    def order(
        self, stream: StreamRef, views: Sequence[View], stream_was_named: bool
    ) -> list[StreamRef]:
        """Put `stream` behind the arrays' own streams, and keep xipc's arrays alive on it.

        Returns those streams, which the caller is to `lead` once its copies are enqueued.
        """
        others = [] if stream_was_named else others_among(streams_of(views), stream)
        follow(stream, others)
        known = addresses()
        for view in views:
            if stream_was_named:
                find_storage(view, known)  # a framework's own stream is ordered already
            if view.storage is not None:
                for storage in view.storages():
                    storage.hand_to(stream)
        return others

    def holds_the_caller(self, views: Sequence[View]) -> bool:
        """Whether copying these makes the calling thread wait for the stream."""
        return any(_holds_the_caller(view, self._context, bool(self._batches)) for view in views)

    def prepare(self, runs: Sequence[Run], inward: bool) -> "Moves":
        """The copies into a slot if `inward`, else out of it."""
        if self._batches is None:
            self._load()
        return Moves(self._context, runs, inward, bool(self._batches))


class Moves:
    """Copies between some arrays and a slot, worked out once for any slot."""

    def __init__(self, context: Context, runs: Sequence[Run], inward: bool, batches: bool) -> None:
        self._inward, self._must_finish = inward, False
        self._singles: list[tuple[View, Piece]] = []
        pieces = []
        for view, start, nbytes, offset in runs:
            if view.layout.contiguous:
                array, strided = view.ptr + start, None
            else:
                array, strided = view.ptr, _strided(view.layout, start, inward)
            piece = (offset, array, nbytes, strided) if inward else (array, offset, nbytes, strided)
            if batches and view.context is context and (strided or len(runs) > 1):
                pieces.append(piece)
                continue
            self._singles.append((view, piece))
            self._must_finish |= _holds_the_caller(view, context, batches)
        self._batch = context.driver.batch_copy(pieces) if pieces else None

    def enqueue(self, stream: StreamRef, slot_ptr: int, deadline: Deadline) -> None:
        must_finish = self._must_finish and not stream.inline
        if must_finish:  # first, since these copies can be neither interrupted nor left running
            stream.synchronize(deadline)
        to, of = (slot_ptr, 0) if self._inward else (0, slot_ptr)
        for view, (dst, src, nbytes, strided) in self._singles:
            if strided is None:
                stream.context.driver.copy(dst + to, src + of, nbytes, stream.handle)
            else:
                _through_the_host(stream, view, (dst + to, src + of, nbytes, strided), strided)
        if self._batch is not None:
            self._batch(to, of, stream.handle)
        if must_finish:
            stream.synchronize()


def _holds_the_caller(view: View, context: Context, batches: bool) -> bool:
    if not view.layout.contiguous and not (batches and view.context is context):
        return True
    # A framework's CPU array has no stream, so its owner may touch it once we return.
    foreign = view.storage is None or view.keeper is not view.storage
    return foreign and view.context.dlpack_device == CPU


def _strided(layout: Layout, start: int, on_source: bool) -> Strided:
    itemsize = layout.bits // 8
    return Strided(on_source, itemsize, start // itemsize, layout.shape, layout.byte_strides)


def _through_the_host(stream: StreamRef, view: View, piece: Piece, strided: Strided) -> None:
    """With no kernel, the CPU gathers or scatters, and whatever is on a GPU is staged."""
    driver, layout, nbytes = stream.context.driver, view.layout, piece[2]
    ring = piece[0] if strided.on_source else piece[1]
    low, span = view.ptr + layout.low, layout.high - layout.low

    def copy_now(dst: int, src: int, size: int) -> None:
        driver.copy(dst, src, size, stream.handle)
        stream.synchronize()

    stream.synchronize()
    packed = (ctypes.c_char * nbytes)()
    staged = None if view.context.dlpack_device == CPU else (ctypes.c_char * span)()
    first = view.ptr
    if staged is not None:
        copy_now(ctypes.addressof(staged), low, span)
        first = ctypes.addressof(staged) - layout.low
    if not strided.on_source:
        copy_now(ctypes.addressof(packed), ring, nbytes)
    ext.copy_strided(ctypes.addressof(packed), first, nbytes, *strided)
    if strided.on_source:
        copy_now(ring, ctypes.addressof(packed), nbytes)
    elif staged is not None:
        copy_now(low, ctypes.addressof(staged), span)
