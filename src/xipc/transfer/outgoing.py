"""A message that C does not copy by itself: strides, other devices, or a named stream."""

from xipc.memory import casts
from xipc.memory.views import Reader, View, foreign_keepers, stream_for
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef, keep_alive, lead
from xipc.sharing.protocol import tree
from xipc.transfer import headers
from xipc.transfer.copies import Packer, Run, check_packable
from xipc.transfer.placement import place


class Outgoing:
    """A message whose arrays have been described, ready to be copied into an area."""

    def __init__(
        self,
        context: Context,
        packer: Packer,
        flat: tree.Flat,
        stream: object,
        doing: str,
    ) -> None:
        (skeleton, leaves), reader = flat, Reader(context, stream)
        views: list[View] = []
        try:
            for leaf in leaves:
                check_packable(view := reader.read(leaf, as_source=True), context)
                views.append(view)
        except (TypeError, ValueError) as error:
            raise tree.blame(error, doing, skeleton, len(views)) from error.__cause__
        offsets, self.nbytes = place([view.layout.nbytes for view in views])
        self.meta = b""
        self.body = headers.encode_body([view.layout for view in views], offsets, skeleton)
        self.stream = stream_for(context, stream, views)
        self._packer, self._views, self._offsets = packer, views, offsets
        self._stream_was_named = stream is not None

    @property
    def holds_the_caller(self) -> bool:
        """Whether the calling thread makes the copy, or waits for it."""
        return self.stream.inline or self._packer.holds_the_caller(self._views)

    def copy_to(self, ptr: int, deadline: Deadline) -> None:
        stream, views, others = self.stream, self._views, list[StreamRef]()
        runs = [
            Run(view, at, casts.packed(view.layout, None), 0, view.layout.nbytes)
            for view, at in zip(views, self._offsets, strict=True)
            if view.layout.nbytes
        ]
        try:
            others = self._packer.order(stream, views, self._stream_was_named)
            self._packer.prepare(runs, inward=True).enqueue(stream, ptr, deadline)
        finally:
            keep_alive(stream, foreign_keepers(views))
            lead(stream, others)
