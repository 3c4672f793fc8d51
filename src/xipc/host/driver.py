"""The host's one device."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Mapping
from functools import cached_property, partial

from xipc._native import ext
from xipc.backend import (
    PINNED,
    SIGNAL,
    VIRTUAL,
    Descriptor,
    DeviceInfo,
    Driver,
    DriverEvent,
    EntryPoints,
    Kind,
    Memory,
    NativeCall,
    VirtualMemory,
)
from xipc.backend.memfd import MEMFD
from xipc.host.streams import HostStream

_DEVICE = Kind(name="device", exportable=True, enforces_readonly=True, outlives_exporter=True)


class HostDriver(Driver):
    dlpack_type = 1
    # NumPy and CPU PyTorch compute on the calling thread, so that thread is their stream.
    inline_default_stream = True

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._streams: dict[int, HostStream] = {}
        self._handles = itertools.count(4096)

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        return {kind.name: kind for kind in (VIRTUAL, _DEVICE, PINNED, SIGNAL)}

    def entry_points(self) -> EntryPoints:
        return EntryPoints(copy=NativeCall(ext.host_copy(), ("dst", "src", "nbytes", "stream")))

    def allocate(self, kind: str, nbytes: int, max_nbytes: int, stream: int) -> Memory:
        return VirtualMemory.allocate(MEMFD, nbytes, max_nbytes)

    def import_memory(
        self, kind: str, descriptor: Descriptor, owner: DeviceInfo, readonly: bool
    ) -> Memory:
        return VirtualMemory.from_descriptor(MEMFD, descriptor, readonly)

    def create_stream(self) -> int:
        handle = next(self._handles)
        self._streams[handle] = HostStream()
        return handle

    def destroy_stream(self, stream: int) -> None:
        self._streams.pop(stream).stop()

    def stream_done(self, stream: int) -> bool:
        return not stream or self._stream(stream).done()

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self.submit(stream, partial(ctypes.memmove, dst, src, nbytes))

    def write_value(self, stream: int, ptr: int, value: int) -> None:
        self.submit(stream, partial(ext.store_word, ptr, value))

    def wait_value(self, stream: int, ptr: int, value: int) -> None:
        self.submit(stream, partial(ext.await_word, ptr, value))

    def create_event(self, shared: bool) -> DriverEvent:
        return _HostEvent(self)

    def submit(self, stream: int, work: Callable[[], object]) -> None:
        if stream:
            self._stream(stream).submit(work)
        else:
            work()

    def _stream(self, handle: int) -> HostStream:
        try:
            return self._streams[handle]
        except KeyError:
            raise ValueError(f"{handle:#x} is not a stream of the host backend") from None


class _HostEvent(DriverEvent):
    def __init__(self, driver: HostDriver) -> None:
        self._driver = driver
        self._reached: threading.Event | None = None

    def record(self, stream: int) -> None:
        self._reached = reached = threading.Event()
        self._driver.submit(stream, reached.set)

    def done(self) -> bool:
        return self._reached is None or self._reached.is_set()

    def wait_on(self, stream: int) -> None:
        if self._reached is not None:
            self._driver.submit(stream, self._reached.wait)
