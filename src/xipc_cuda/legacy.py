"""The `device` and `managed` kinds: `cuMemAlloc` and its IPC handles."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from xipc.backend import Descriptor, Memory
from xipc_cuda.calls import Gpu, check_import, from_bytes, to_bytes

_LAZY_PEER_ACCESS = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)


class LegacyMemory(Memory):
    """`release` is the driver call that frees it. A framework's memory has none."""

    def __init__(
        self, gpu: Gpu, ptr: int, nbytes: int, release: Callable[[int], Any] | None = None
    ) -> None:
        self._gpu, self.ptr, self.nbytes, self._release = gpu, ptr, nbytes, release
        self.free_stalls = release is not None

    def export(self) -> Descriptor:
        return Descriptor(to_bytes(self._gpu.call("export memory", cu.cuIpcGetMemHandle, self.ptr)))

    def free(self) -> None:
        if self._release is not None:
            self._gpu.call("free memory", self._release, self.ptr)


def allocate(gpu: Gpu, nbytes: int) -> Memory:
    ptr = gpu.call(f"allocate {nbytes} bytes", cu.cuMemAlloc, nbytes)
    return LegacyMemory(gpu, int(ptr), nbytes, cu.cuMemFree)


def allocate_managed(gpu: Gpu, nbytes: int) -> Memory:
    flags = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
    ptr = gpu.call(f"allocate {nbytes} managed bytes", cu.cuMemAllocManaged, nbytes, flags)
    return LegacyMemory(gpu, int(ptr), nbytes, cu.cuMemFree)


def open_handle(gpu: Gpu, data: bytes) -> Memory:
    handle = from_bytes(cu.CUipcMemHandle, data)
    ptr = int(check_import(gpu.attempt(cu.cuIpcOpenMemHandle, handle, _LAZY_PEER_ACCESS), "handle"))
    return LegacyMemory(gpu, ptr, mapped_bytes(gpu, ptr), cu.cuIpcCloseMemHandle)


def mapped_bytes(gpu: Gpu, ptr: int) -> int:
    error, base, nbytes = gpu.attempt(cu.cuMemGetAddressRange, ptr)
    return 0 if error else int(base) + int(nbytes) - ptr
