"""A whole backend. Its "device" is shared host memory, and its streams are threads."""

import ctypes
import mmap
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from xipc.backend import (
    PINNED,
    SIGNAL,
    Backend,
    Descriptor,
    DeviceInfo,
    Driver,
    DriverError,
    DriverEvent,
    InvalidHandleError,
    Kind,
    Memory,
    check_fd_limit,
    hookimpl,
)

CAPACITY = 1 << 30
DEVICE = Kind(name="device", exportable=True, outlives_exporter=True)


def new_file() -> int:
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"toy", 1)  # 1: close on exec
    if fd < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    return fd


class ToyMemory(Memory):
    free_stalls = False

    def __init__(self, open_file: Callable[[], int], nbytes: int | None = None) -> None:
        self._fd = -1
        try:
            self._fd = open_file()
            if nbytes:
                os.ftruncate(self._fd, nbytes)
            self._map = mmap.mmap(self._fd, 0)
        except OSError as error:
            if self._fd >= 0:
                try:
                    check_fd_limit("map toy memory")
                finally:
                    os.close(self._fd)
            check_fd_limit("open toy memory")
            raise DriverError(f"cannot map toy memory: {error}") from None
        self.ptr = self.host_ptr = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.nbytes = len(self._map)

    def export(self) -> Descriptor:
        return Descriptor(fds=[self._fd])

    def free(self) -> None:
        self._map.close()
        os.close(self._fd)


class ToyDriver(Driver):
    dlpack_type = 1
    inline_default_stream = True

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._streams: dict[int, queue.Queue[Any]] = {}

    @property
    def kinds(self) -> Mapping[str, Kind]:
        return {kind.name: kind for kind in (DEVICE, PINNED, SIGNAL)}

    def allocate(self, kind: str, nbytes: int, max_nbytes: int, stream: int) -> Memory:
        if nbytes > CAPACITY:
            raise DriverError(f"cannot allocate {nbytes} bytes: out of memory")
        return ToyMemory(new_file, nbytes)

    def import_memory(
        self, kind: str, descriptor: Descriptor, owner: DeviceInfo, readonly: bool
    ) -> Memory:
        if len(descriptor.fds) != 1:
            raise InvalidHandleError("toy memory is one file")
        return ToyMemory(lambda: os.dup(descriptor.fds[0]))

    def create_stream(self) -> int:
        work: queue.Queue[Any] = queue.Queue()

        def run() -> None:
            for step in iter(work.get, None):
                step()
                work.task_done()

        threading.Thread(target=run, daemon=True).start()
        self._streams[id(work)] = work
        return id(work)

    def destroy_stream(self, stream: int) -> None:
        self._streams.pop(stream).put(None)

    def stream_done(self, stream: int) -> bool:
        return not stream or not self._streams[stream].unfinished_tasks

    def enqueue(self, stream: int, step: Callable[[], object]) -> None:
        if stream:
            self._streams[stream].put(step)
        else:
            step()

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self.enqueue(stream, lambda: ctypes.memmove(dst, src, nbytes))

    def write_value(self, stream: int, ptr: int, value: int) -> None:
        self.enqueue(stream, lambda: setattr(ctypes.c_uint64.from_address(ptr), "value", value))

    def wait_value(self, stream: int, ptr: int, value: int) -> None:
        def wait() -> None:
            while ctypes.c_uint64.from_address(ptr).value < value:
                time.sleep(1e-4)

        self.enqueue(stream, wait)

    def create_event(self, shared: bool) -> DriverEvent:
        return ToyEvent(self)


class ToyEvent(DriverEvent):
    def __init__(self, driver: ToyDriver) -> None:
        self._driver, self._reached = driver, threading.Event()
        self._reached.set()

    def record(self, stream: int) -> None:
        self._reached = threading.Event()
        self._driver.enqueue(stream, self._reached.set)

    def done(self) -> bool:
        return self._reached.is_set()

    def wait_on(self, stream: int) -> None:
        self._driver.enqueue(stream, self._reached.wait)


class ToyBackend(Backend):
    gpu = False

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(index=0, uuid="toy-0", name="a toy")]

    def open(self, device: DeviceInfo) -> Driver:
        return ToyDriver(device)


@hookimpl
def xipc_backend() -> Backend:
    return ToyBackend()
