"""`for` and `async for` over a channel's messages or a queue's items."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Generic, Protocol, TypeVar

from xipc._native import ext
from xipc.backend.errors import EndOfStreamError
from xipc.runtime.hints import FrameworkName


class _Releasable(Protocol):
    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: object, /
    ) -> None: ...


_Held = TypeVar("_Held", bound=_Releasable)


class Messages(Generic[_Held]):
    """Each is ended as by a `with` around the loop's body, and a clean close ends the loop."""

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
        return _Loop(self._receive, EndOfStreamError)

    def __aiter__(self) -> AsyncIterator[_Held]:
        return _AsyncLoop(self._receive_async)


class _Loop(ext.Loop, Generic[_Held]):
    __slots__ = ()
    __next__ = ext.Loop.advance

    def __iter__(self) -> Iterator[_Held]:
        return self


class _AsyncLoop(ext.Loop, Generic[_Held]):
    """Not an async generator: after `break`, that would hold its message until the loop ran."""

    __slots__ = ("_receive",)

    def __init__(self, receive: Callable[[], Awaitable[_Held]]) -> None:
        self._receive = receive

    def __aiter__(self) -> AsyncIterator[_Held]:
        return self

    async def __anext__(self) -> _Held:
        self.end_held()
        try:
            self.held = held = await self._receive()
        except EndOfStreamError:
            raise StopAsyncIteration from None
        return held
