"""xipc's own streams, and accepting everyone else's."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Self

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.runtime import fork
from xipc.runtime.context import Context, context_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Foreign
from xipc.runtime.lifetime import StreamKeeper, StreamRef, Streams

_LOWEST_HANDLE = 4096


class _OwnKeeper(StreamKeeper):
    def __init__(self, context: Context) -> None:
        super().__init__(context, context.driver.create_stream())
        ref, reaper = StreamRef(context, self.handle), context.reaper
        destroy = partial(context.driver.destroy_stream, self.handle)
        later = reaper.when_no_stream_waits if context.driver.destroy_stalls else reaper.soon
        reaper.retirer.when_dropped(self, {ref.key: ref}, partial(later, destroy))


class _CuPyKeeper(StreamKeeper):
    """CuPy destroys a stream when it is dropped, and has no other way to close one."""

    def __init__(self, context: Context, stream: Foreign) -> None:
        super().__init__(context, stream.ptr)
        self._stream = stream

    def close_if_dropped(self) -> None:
        if not self.closed and sys.getrefcount(self._stream) <= 2:  # `_stream`, and the argument
            self.close()


@fork.per_process
def _owners(backend: str) -> weakref.WeakValueDictionary[int, _OwnKeeper]:
    return weakref.WeakValueDictionary()


@fork.per_process
def _cupy_keepers() -> weakref.WeakValueDictionary[int, _CuPyKeeper]:
    return weakref.WeakValueDictionary()


class Stream:
    """An ordered queue of device work. Make one with `Device.stream`."""

    def __init__(self, context: Context) -> None:
        keeper = _OwnKeeper(context)
        _owners(context.backend)[keeper.handle] = keeper
        self._ref: StreamRef | None = StreamRef(context, keeper.handle, keeper, True)
        self._closing = context.reaper.retirer.when_dropped(self, {}, keeper.close)

    def __repr__(self) -> str:
        stream = self._ref
        return f"<xipc.Stream {f'{stream.handle:#x} on {stream.context}' if stream else 'closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if self._ref is not None and not self._ref.context.conventions.cuda_protocols:
            raise AttributeError(f"{self!r} is no CUDA stream")
        return lambda: (0, self.handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream belongs to one process and cannot be pickled")

    @property
    def handle(self) -> int:
        """The driver's handle, as `torch.cuda.ExternalStream` takes it."""
        return ref_of(self).handle

    @property
    def done(self) -> bool:
        """Whether all its work has finished."""
        stream = ref_of(self)
        return stream.context.driver.stream_done(stream.handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work that is on it now.

        Args:
            timeout: Seconds to wait. `None` waits for ever.

        Raises:
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> dev.stream().synchronize(timeout=10)
        """
        ref_of(self).synchronize(Deadline(timeout))

    def close(self) -> None:
        """Let go of it. Work already enqueued still runs.

        Examples:
            >>> dev.stream().close()
        """
        stream, self._ref = self._ref, None
        if stream is not None:
            stream.context.reaper.retirer.start(self._closing)


def ref_of(stream: Stream) -> StreamRef:
    """Raises `ClosedError` if the stream is closed, or is inherited from a forked parent."""
    ref = stream._ref  # noqa: SLF001
    if ref is None:
        raise ClosedError("this Stream is closed")
    fork.check(ref.context.reaper.born)
    return ref


def ref_if_open(stream: Stream) -> StreamRef | None:
    return stream._ref  # noqa: SLF001


def stream_of(context: Context, stream: object) -> StreamRef:
    """Whatever a user passes as `stream=`, which must be a stream of `context`."""
    ref = any_stream(context, stream)
    if ref.context is not context:
        raise ValueError(f"the stream belongs to {ref.context}, but this is on {context}")
    return ref


def any_stream(context: Context, stream: object) -> StreamRef:
    """As `stream_of`, for any device. A bare handle is taken to be a stream of `context`."""
    if stream is None:
        return StreamRef(context)
    if type(stream) is Stream:
        return ref_of(stream)
    if type(stream) is int:
        handle, owner = stream, None
    else:
        index, handle = _device_and_handle(context, stream)
        owner = stream
        if index >= 0 and index != context.info.index:
            context = context_of(context.backend, index)
    if not handle or (alias := context.conventions.aliases.get(handle)) == 0:
        return StreamRef(context)
    if alias == ext.PER_THREAD and not context.driver.inline_default_stream:
        return StreamRef(context, alias)
    if not _LOWEST_HANDLE <= handle < ext.IN_CONTEXT:
        raise ValueError(f"{handle} is not a stream's handle")
    own = _owners(context.backend).get(handle)
    if own is None and context.driver.inline_default_stream:
        raise ValueError(f"{handle:#x} is not a stream of {context}")
    if own is not None:
        return StreamRef(context, handle, own, True)
    return StreamRef(context, handle, _foreign_owner(context, handle, owner))


def _device_and_handle(context: Context, stream: object) -> tuple[int, int]:
    if found := context.conventions.find_stream(stream):
        context.admit(type(stream).__module__)
        return found[0], int(found[1])
    if type(stream).__module__ == "torch.cpu":
        return -1, 0
    raise TypeError(
        f"stream must be an xipc.Stream, a framework's stream of the backend {context.backend!r}, "
        f"an int or None, not {type(stream).__name__}"
    )


def _foreign_owner(context: Context, handle: int, given: object) -> object:
    """What keeps another library's stream alive. `given` is the user's object, if there was one."""
    if (cuda := sys.modules.get("cupy.cuda")) is None or not context.conventions.cuda_protocols:
        return given
    if given is None and (current := cuda.get_current_stream()).ptr == handle:
        given = current  # DLPack names a stream by number only
    if type(given) is not cuda.Stream:
        return given
    keepers = _cupy_keepers()
    if (keeper := keepers.get(handle)) is None:
        for ref in keepers.valuerefs():
            if older := ref():
                older.close_if_dropped()
        keeper = keepers[handle] = _CuPyKeeper(context, given)
    return keeper


def spare_stream(context: Context) -> StreamRef:
    """One with none of the user's work, so that waiting for it takes only its own copies' time."""
    return StreamRef(context) if context.driver.inline_default_stream else ref_of(_spare(context))


@fork.per_process
def spare_streams() -> Streams:
    """Those that have been made."""
    return {}


@fork.per_process
def _spare(context: Context) -> Stream:
    ref = ref_of(spare := Stream(context))
    spare_streams()[ref.key] = ref
    return spare
