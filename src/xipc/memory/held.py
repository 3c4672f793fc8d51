"""Arrays in memory that is lent out and used again. See _native/arrays/holding.h."""

from xipc._native import ext
from xipc.memory import inheritance
from xipc.memory.array import Array
from xipc.memory.frameworks import Framework
from xipc.memory.layout import Layout
from xipc.memory.storage import CPU, Storage
from xipc.runtime.deadline import FOREVER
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
        readonly=storage.readonly,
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

    @property
    def is_private(self) -> bool:
        return not self.readonly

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
        if stream.key != first.key and not first.inline and not stream.is_capturing():
            StreamMarker(first).wait_on(stream, FOREVER)

    def is_ready_for(self, stream: StreamRef) -> bool:
        first = self._holding.stream
        return (first.inline or first.key == stream.key) and super().is_ready_for(stream)

    def hand_to(self, stream: StreamRef | None) -> None:
        if stream is None:
            self._holding.stream.synchronize()
        super().hand_to(stream)


def _held_array(
    holding: ext.Holding, maker: Framework | None, offset: int, layout: Layout
) -> AnyArray:
    """See _native/arrays/making.h."""
    array = Array(Held(holding), holding.offset + offset, layout)
    if maker is None:
        return array
    if holding.reserved:
        maker.check_writable()
    return maker.convert(array)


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


ext.link(held_array=_held_array, follow=follow)
inheritance.register()
