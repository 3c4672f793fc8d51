"""`for` and `async for` over a channel's messages or a queue's items."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

from xipc.backend.errors import EndOfStreamError
from xipc.runtime.hints import FrameworkName


class _Releasable(Protocol):
    def __enter__(self) -> Self: ...
    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: object, /
    ) -> None: ...
    def release(self) -> None: ...


_Held = TypeVar("_Held", bound=_Releasable)


class Messages(Generic[_Held]):
    """Each is released when the next is asked for, and a clean close ends the loop."""

    def __init__(
        self,
        receive: Callable[..., _Held],
        receive_async: Callable[..., Awaitable[_Held]],
        framework: FrameworkName | None,
        timeout: float | None,
        stream: object,
    ) -> None:
        self._receive = partial(receive, framework, timeout, stream=stream)
        self._receive_async = partial(receive_async, framework, timeout, stream=stream)

    def __iter__(self) -> Iterator[_Held]:
        with suppress(EndOfStreamError):
            while True:
                with self._receive() as message:
                    yield message

    def __aiter__(self) -> AsyncIterator[_Held]:
        return _AsyncMessages(self._receive_async)


class _AsyncMessages(AsyncIterator[_Held]):
    """Not an async generator: after `break`, that would hold its message until the loop ran."""

    def __init__(self, receive: Callable[[], Awaitable[_Held]]) -> None:
        self._receive = receive
        self._current: _Held | None = None

    async def __anext__(self) -> _Held:
        self._release()
        try:
            self._current = await self._receive()
        except EndOfStreamError:
            raise StopAsyncIteration from None
        return self._current

    def _release(self) -> None:
        if self._current is not None:
            self._current.release()

    __del__ = _release
