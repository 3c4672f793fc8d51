"""The `virtual` kind: the runtime's virtual memory management, shared as dma-buf fds."""

import ctypes
import os
from contextlib import suppress

from hip import hip

from xipc.backend import DriverError, InvalidHandleError, VirtualCalls, check_fd_limit
from xipc_hip.calls import PINNED_ALLOCATION, POSIX_FD, Gpu, runtime

_HANDLE_TYPE_OFFSET = 4
# The runtime takes an allocation that begins where a mapping ends for part of that mapping.
_GAP = 2 << 20


class HipVirtualCalls(VirtualCalls):
    free_stalls = True  # mapping and unmapping wait for the default stream
    step = 2 << 20  # with the 4 KiB that ROCm allows, growing by small steps would use up the fds
    allows_from_start = True  # 7.0 to 7.2 check the size against the range's first chunks

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._imported: set[int] = set()
        self._properties = properties = hip.hipMemAllocationProp()
        properties.type = PINNED_ALLOCATION
        gpu.place(properties.location)
        # hip-python has no attribute for requestedHandleType.
        ctypes.c_int.from_address(int(properties) + _HANDLE_TYPE_OFFSET).value = int(POSIX_FD)
        minimum = hip.hipMemAllocationGranularity_flags.hipMemAllocationGranularityMinimum
        self.granularity = gpu.call(
            "query the granularity", hip.hipMemGetAllocationGranularity, properties, minimum
        )

    def create(self, nbytes: int) -> int:
        action = f"allocate {nbytes} bytes"
        return int(self._gpu.call(action, hip.hipMemCreate, nbytes, self._properties, 0))

    def export_chunk(self, chunk: int) -> int:
        # Some builds of 7.14 return their own fd, and close it later. They return the same fd each
        # time, so a second export shows whether it must be duplicated.
        check_fd_limit("export virtual memory")
        fd = self._export(chunk)
        try:
            again = self._export(chunk)
        except DriverError:
            os.close(fd)
            raise
        if again == fd:
            return os.dup(fd)
        os.close(again)
        return fd

    def _export(self, chunk: int) -> int:
        fd, export = ctypes.c_int(-1), hip.hipMemExportToShareableHandle
        self._gpu.call("export virtual memory", export, ctypes.addressof(fd), chunk, POSIX_FD, 0)
        os.set_inheritable(fd.value, False)
        return fd.value

    def import_chunk(self, fd: int, nbytes: int) -> int:
        # The runtime does not know an imported chunk's size, but a dma-buf does.
        with suppress(OSError):
            if 0 < (size := os.lseek(fd, 0, os.SEEK_END)) < nbytes:
                raise InvalidHandleError(f"the exporter claims {nbytes} bytes of a chunk of {size}")
        cell = ctypes.c_int(fd)
        argument = fd if runtime().takes_fd_by_value else ctypes.addressof(cell)
        error, chunk = self._gpu.attempt(hip.hipMemImportFromShareableHandle, argument, POSIX_FD)
        if error:
            check_fd_limit(f"import virtual memory ({error.name})")
            raise InvalidHandleError(
                f"the runtime does not accept the exporter's fd ({error.name})"
            )
        self._imported.add(int(chunk))
        return int(chunk)

    def release(self, chunk: int) -> None:
        self._imported.discard(chunk)
        self._gpu.call("release virtual memory", hip.hipMemRelease, chunk)

    def reserve(self, nbytes: int) -> int:
        action = f"reserve {nbytes} bytes of address space"
        return int(self._gpu.call(action, hip.hipMemAddressReserve, nbytes + _GAP, 0, None, 0))

    def unreserve(self, ptr: int, nbytes: int) -> None:
        self._gpu.call("free address space", hip.hipMemAddressFree, ptr, nbytes + _GAP)

    def map(self, ptr: int, nbytes: int, chunk: int) -> None:
        # A map needs an fd. One that fails reports success, keeps the chunk for good, and on 7.0
        # to 7.2 spoils the range for later chunks.
        gpu, action = self._gpu, f"map {nbytes} bytes"
        check_fd_limit(action)
        gpu.call(action, hip.hipMemMap, ptr, nbytes, 0, chunk, 0)
        if not gpu.attempt(hip.hipMemGetAccess, gpu.place(hip.hipMemLocation()), ptr)[0]:
            return
        check_fd_limit(action)
        if chunk in self._imported:
            raise InvalidHandleError(f"a chunk said to have {nbytes} bytes does not map")
        raise DriverError(f"cannot {action}; with AMD_LOG_LEVEL=1 the runtime says why")

    def unmap(self, ptr: int, nbytes: int) -> None:
        self._gpu.call("unmap virtual memory", hip.hipMemUnmap, ptr, nbytes)

    def allow(self, ptr: int, nbytes: int, readonly: bool) -> None:
        action, access = "open virtual memory for access", self._gpu.access(readonly)
        self._gpu.call(action, hip.hipMemSetAccess, ptr, nbytes, access, 1)
