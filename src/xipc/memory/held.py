"""Arrays in memory that is lent out and used again. See _native/arrays/holding.h."""

from collections.abc import Sequence

from xipc._native import ext
from xipc.memory import inheritance
from xipc.memory.array import Array
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout
from xipc.memory.storage import CPU, Storage
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamMarker, StreamRef, Streams, follow


def lendable(storage: Storage, nbytes: int) -> ext.Lendable:
    """The first `nbytes` of a storage, to make holdings of."""
    if storage.block is not None:
        storage.block.recycled = True
    on_host = storage.host_ptr is not None
    return ext.Lendable(
        storage=storage,
        ptr=storage.ptr,
        tensor_ptr=storage.host_ptr or storage.ptr,
        nbytes=nbytes,
        device=CPU if on_host else storage.context.dlpack_device,
        on_host=on_host,
    )


class Held(Storage):
    """Lendable memory, as one holding's arrays see it. Consumers wait for the holding's stream."""

    __slots__ = ("_holding", "_token")

    def __init__(self, holding: ext.Holding) -> None:
        whole = holding.memory.storage
        super().__init__(whole.context, None, whole.lifetime, whole.readonly, whole.lease)
        self.block = whole.block  # set late, to stay out of `block.users`
        self._holding, self._token = holding, holding.token()

    @property
    def reserved(self) -> bool:
        return self._holding.reserved

    def token(self) -> object:
        return self

    def streams(self) -> Streams:
        return {stream.key: stream for stream in (self._holding.stream, *self._holding.others)}

    def track(self, stream: StreamRef) -> None:
        self.lifetime.track(stream)
        self._holding.add_stream(stream)

    def use(self, stream: StreamRef) -> None:
        self.track(stream)
        first = self._holding.stream
        if stream.key != first.key and not first.inline and stream.state() != ext.IS_CAPTURING:
            StreamMarker(first).wait_on(stream, FOREVER)

    def hand_to(self, stream: StreamRef | None) -> None:
        if stream is None:
            self._holding.stream.synchronize()
        super().hand_to(stream)


def _held_arrays(
    holding: ext.Holding,
    maker: Framework | None,
    layouts: Sequence[Layout],
    offsets: Sequence[int],
    deadline: Deadline,
) -> list[AnyArray]:
    """What `Holding.arrays` calls for the arrays that C cannot make."""
    if holding.reserved and maker is not None:
        maker.check_writable()
    held = Held(holding)
    if maker is not None and held.host_ptr is not None and not holding.stream.inline:
        holding.stream.synchronize(deadline)  # the framework would wait too, but with no time-out
    places = zip(offsets, layouts, strict=True)
    arrays = [Array(held, holding.offset + offset, layout) for offset, layout in places]
    return arrays if maker is None else list(map(maker.convert, arrays))


def take_back(array: AnyArray, maker: Framework | None) -> bool | None:
    """End a reservation's array. If its holding still has tokens, the user has kept an alias.

    Aliases are found by counting references, so the caller must hold exactly one: pass a field.
    """
    if maker is None:
        array.close()
        return False
    passed = [array]
    del array  # this frame's reference would look like an alias
    return maker.take_back(passed.pop())


ext.link(held_arrays=_held_arrays, follow=follow)
inheritance.register()
