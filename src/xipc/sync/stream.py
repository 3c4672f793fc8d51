"""xipc's own streams, and accepting everyone else's."""

import sys
import weakref
from functools import partial
from typing import Any, Self

from xipc.backend.errors import ClosedError
from xipc.runtime import fork
from xipc.runtime.context import Context, context_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import PER_THREAD, StreamRef

_LEGACY = 1  # DLPack's number for the default stream
_LOWEST_HANDLE = 4096


class StreamOwner:
    """The driver's stream lives while a `Stream`, or any memory used on it, holds this."""

    def __init__(self, context: Context, stream: "Stream") -> None:
        self.handle = context.driver.create_stream()
        self._stream = weakref.ref(stream)
        # Only once it is idle, since HIP's call would wait for the work.
        ref, reaper = StreamRef(context, self.handle), context.reaper
        destroy = partial(context.driver.destroy_stream, self.handle)
        reaper.retirer.when_dropped(self, {ref.key: ref}, partial(reaper.soon, destroy))

    @property
    def xipc_stream_closed(self) -> bool:
        stream = self._stream()
        return stream is None or stream._ref is None


@fork.per_process
def _owners(backend: str) -> weakref.WeakValueDictionary[int, StreamOwner]:
    return weakref.WeakValueDictionary()


class Stream:
    """An ordered queue of device work. Make one with `Device.stream`."""

    def __init__(self, context: Context) -> None:
        owner = StreamOwner(context, self)
        _owners(context.backend)[owner.handle] = owner
        self._ref: StreamRef | None = StreamRef(context, owner.handle, owner, True)

    def __repr__(self) -> str:
        stream = self._ref
        return f"<xipc.Stream {f'{stream.handle:#x} on {stream.context}' if stream else 'closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __reduce__(self) -> Any:
        raise TypeError("a Stream belongs to one process and cannot be pickled")

    @property
    def handle(self) -> int:
        """The driver's handle, as `torch.cuda.ExternalStream` takes it."""
        return self._checked().handle

    @property
    def done(self) -> bool:
        """Whether all its work has finished."""
        stream = self._checked()
        return stream.context.driver.stream_done(stream.handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work that is on it now."""
        self._checked().synchronize(Deadline(timeout))

    def close(self) -> None:
        """Let go of it. Work already enqueued still runs."""
        self._ref = None

    def _checked(self) -> StreamRef:
        stream = self._ref
        if stream is None:
            raise ClosedError("this Stream is closed")
        fork.check(stream.context.reaper.born)
        return stream


def stream_of(context: Context, stream: Any) -> StreamRef:
    """Whatever a user passes as `stream=`, which must be a stream of `context`."""
    ref = any_stream(context, stream)
    if ref.context is not context:
        raise ValueError(f"the stream belongs to {stream.context}, but this is on {context}")
    return ref


def any_stream(context: Context, stream: Any) -> StreamRef:
    """A stream that does not name its device is taken for one of `context`."""
    if stream is None:
        return StreamRef(context)
    if type(stream) is Stream:
        return stream._checked()
    if type(stream) is int:
        handle, owner = stream, None
    else:
        index, handle = _device_and_handle(stream)
        owner = stream
        if index >= 0 and index != context.info.index:
            context = context_of(context.backend, index)
    if handle in (0, _LEGACY):
        return StreamRef(context)
    if handle == PER_THREAD and not context.driver.inline_default_stream:
        return StreamRef(context, handle)
    if not _LOWEST_HANDLE <= handle < 1 << 64:
        raise ValueError(f"{handle} is not a stream's handle")
    own = _owners(context.backend).get(handle)
    if own is None and context.driver.inline_default_stream:
        raise ValueError(f"{handle:#x} is not a stream of {context}")
    if own is not None:
        return StreamRef(context, handle, own, True)
    return StreamRef(context, handle, owner if owner is not None else _cupy_owner(handle))


def _device_and_handle(stream: Any) -> tuple[int, int]:
    if hasattr(stream, "cuda_stream"):  # PyTorch
        index, handle = getattr(stream, "device_index", -1), stream.cuda_stream
    elif hasattr(stream, "device_id") and hasattr(stream, "ptr"):  # CuPy
        index, handle = stream.device_id, stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        index, handle = -1, (protocol() if callable(protocol) else protocol)[1]
    elif type(stream).__module__ == "torch.cpu":
        return -1, 0
    else:
        raise TypeError(
            "stream must be an xipc.Stream, a framework's stream, an int or None, "
            f"not {type(stream).__name__}"
        )
    return index, int(handle)


def _cupy_owner(handle: int) -> object:
    """DLPack names a stream by number only, and CuPy destroys a stream when it is dropped."""
    cuda = sys.modules.get("cupy.cuda")
    current = cuda.get_current_stream() if cuda else None
    return current if current is not None and current.ptr == handle else None
