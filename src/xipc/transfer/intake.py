"""What a trainer hands over: arrays that exist, a generator's, and DTensors to be gathered."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Protocol, Self

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.memory import casts, frameworks
from xipc.memory.dtypes import DType
from xipc.memory.frameworks.torch import Torch
from xipc.memory.layout import Layout
from xipc.memory.storage import CPU
from xipc.memory.views import Reader, View, foreign_keepers
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray, Tree, Weights
from xipc.runtime.lifetime import StreamRef, follow, keep_alive, others_among
from xipc.transfer.copies import Packer, check_packable
from xipc.transfer.plan import Reading, Recall, Sharded, read_one, sources_in


class Room(NamedTuple):
    """Where C may pack a generator's arrays."""

    base: int
    used: int
    capacity: int
    arrays: int = sys.maxsize
    """How many more can be announced."""
    header_bytes: int = sys.maxsize
    """What is left for their names and shapes."""


class Sink(Protocol):
    """Where a generator's arrays are copied to, on `stream`."""

    stream: StreamRef

    def switch_to(self, stream: StreamRef) -> None: ...

    def add(self, name: str, view: View, layout: Layout) -> None:
        """Enqueue the copy of `view` now, into an array of that layout."""

    def room(self) -> Room: ...

    def note(self, names: list[str], layouts: list[Layout], offsets: list[int]) -> None:
        """Record arrays that C has copied into the `room`."""


class Intake:
    """One call's weights. `reading` has them all, unless they come from a generator.

    Use it in a `with`. Gathering is collective, so a call that fails still finishes its gathers.
    """

    def __init__(
        self,
        context: Context,
        weights: Weights,
        stream: object,
        dtype: casts.Choice,
        recall: Recall,
        meanwhile: Callable[[], object] = bool,
    ) -> None:
        self._context, self._stream, self._dtype = context, stream, dtype
        self.reading: Reading | None = None
        self._pairs: Iterator[Tree] = iter(())
        self._ungathered: deque[View] = deque()
        self._collective = False
        self._chosen: list[DType | None] | None = None
        if (state := sources_in(weights)) is None:
            self._pairs = iter(weights)
            return
        self.reading = recall.read(Reader(context, stream), state, meanwhile)
        if (named := self.reading.named).sharded:
            distinct = (view for name, view in named.views.items() if name not in named.ties)
            self._ungathered.extend(view for view in distinct if type(view) is Sharded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not (self._collective or self._ungathered):
            return
        ours = Exception if callable(self._dtype) else XipcError | ValueError | TypeError
        if isinstance(error, ours):
            self.gather_the_rest()

    @property
    def extras(self) -> Mapping[str, Tree]:
        return self.reading.extras if self.reading else {}

    @property
    def casting(self) -> DType | list[DType | None] | None:
        """The dtype for all of the `reading`'s arrays, or one for each. Plans depend on it."""
        if not callable(self._dtype):
            return self._dtype
        assert self.reading is not None
        if self._chosen is None:
            pairs = zip(self.reading.named.views.items(), self.reading.arrays, strict=True)
            self._chosen = [
                casts.chosen(self._dtype, n, array, v.layout) for (n, v), array in pairs
            ]
        return self._chosen

    def as_sent(self) -> tuple[dict[str, Layout], dict[str, str]]:
        """The `reading`'s layouts once they are cast, and those of its ties that the casts keep."""
        assert self.reading is not None
        views, ties, casting = self.reading.named.views, self.reading.named.ties, self.casting
        each = casting if isinstance(casting, list) else [casting] * len(views)
        pairs = zip(views.items(), each, strict=True)
        layouts = {name: casts.as_sent(view.layout, dtype) for (name, view), dtype in pairs}
        kept = {name: first for name, first in ties.items() if layouts[name] == layouts[first]}
        for name in ties.keys() - kept.keys():
            if type(views[name]) is Sharded:  # the other ranks gather it only once
                raise ValueError(
                    f"{name!r} and {ties[name]!r} are one DTensor, so dtype= must cast them alike"
                )
        return layouts, kept

    def gather_the_rest(self) -> None:
        """Take part in the other ranks' gathers, and keep nothing."""
        while self._ungathered:
            _torch().gather(self._ungathered.popleft().keeper)
        for _, array in self._pairs:
            if (torch := frameworks.torch()) and torch.is_sharded(array):
                torch.gather(array)

    @contextmanager
    def whole(self, sharded: View, stream: StreamRef) -> Iterator[View]:
        """The DTensor, gathered. Its copy must be enqueued within the block."""
        if self._ungathered:
            self._ungathered.popleft()
        tensor = _torch().gather(sharded.keeper)
        check_packable(view := Reader(self._context).read(tensor), self._context)
        follow(stream, others_among([view.stream], stream))
        try:
            yield view
        finally:
            self._keep(tensor, view, stream)

    def copy_into(self, sink: Sink, packer: Packer) -> None:
        """Run the generator. Each copy is enqueued before the next array is asked for."""
        seen: set[str] = set()
        for pair in self._pairs:
            waiting = [pair]
            del pair
            while waiting and self._add(*_named(waiting.pop(), seen), sink, packer):
                names, layouts, offsets, waiting = self._pack(sink)
                if len(set(names)) < len(names) or not seen.isdisjoint(names):
                    for name in names:
                        _check_new(name, seen)
                seen.update(names)
                sink.note(names, layouts, offsets)

    def _add(self, name: str, array: AnyArray, sink: Sink, packer: Packer) -> bool:
        """Copy one array. Returns whether it was a plain tensor, so that C can try the next."""
        context, named_stream = self._context, self._stream is not None
        view = read_one(Reader(context, self._stream), name, array, sending=True)
        if view.stream.context is context and view.stream.key != sink.stream.key:
            sink.switch_to(view.stream)
        if type(view) is Sharded:
            self._collective = True
            self._ungathered.append(view)  # in case choosing its dtype fails
        layout = casts.as_sent(view.layout, casts.chosen(self._dtype, name, array, view.layout))
        if type(view) is Sharded:
            with self.whole(view, sink.stream) as gathered:
                sink.add(name, gathered, layout)
            return False
        packer.order(sink.stream, [view], named_stream)
        try:
            sink.add(name, view, layout)
        finally:
            self._keep(array, view, sink.stream)
        torch = frameworks.torch()
        if named_stream or not torch or not torch.exchange or type(array) not in torch.plain:
            return False
        if callable(self._dtype):  # C casts all arrays alike
            return False
        if context.dlpack_device == CPU:  # a pinned tensor may have a download under way
            return sink.stream.inline and not torch.on_a_gpu(context)
        return context.conventions.cuda_protocols and view.context is context

    def _pack(self, sink: Sink) -> tuple[list[str], list[Layout], list[int], list[Tree]]:
        torch, context = _torch(), self._context
        assert torch.exchange is not None
        return ext.pack(
            self._pairs,
            torch.exchange,
            sink.stream,
            context.dlpack_device,
            sink.room(),
            context.reaper.retirer.queue,
            self._cast_for,
            torch.leave_to_its_allocator,
        )

    def _cast_for(self, layout: Layout) -> tuple[Layout, int]:
        assert not callable(self._dtype)
        sent = casts.as_sent(layout, self._dtype)
        return sent, casts.chain(layout.dtype, sent.dtype)

    def _keep(self, array: AnyArray, view: View, stream: StreamRef) -> None:
        """Keep the array's memory until its copy is done, by PyTorch's allocator if possible.

        The host runs ahead of the GPU, so holding every array here could hold the whole model.
        """
        torch = frameworks.torch()
        current = self._stream is None and view.stream.key == stream.key
        if not (current and torch and torch.leave_to_its_allocator(array, stream)):
            keep_alive(stream, foreign_keepers([view]))
        view.keeper = None


def _torch() -> Torch:
    torch = frameworks.torch()
    assert torch is not None
    return torch


def _named(pair: Tree, seen: set[str]) -> tuple[str, AnyArray]:
    items: Tree = () if hasattr(pair, "__dlpack__") else pair  # an array would give its rows
    try:
        name, array = items
    except (TypeError, ValueError):
        raise TypeError(
            f"a generator must yield (name, array) pairs, not a {type(pair).__name__}"
        ) from None
    if type(name) is str:
        _check_new(name, seen)
    return name, array


def _check_new(name: str, seen: set[str]) -> None:
    if name in seen:
        raise ValueError(f"two of the arrays are named {name!r}")
    seen.add(name)
