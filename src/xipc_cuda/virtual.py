"""The `virtual` kind: the driver's virtual memory management."""

import os
from collections.abc import Iterator

from cuda.bindings import driver as cu

from xipc.backend import InvalidHandleError, VirtualCalls
from xipc_cuda.calls import ON_DEVICE, PINNED_ALLOCATION, POSIX_FD, Gpu, check, check_import


class CudaVirtualCalls(VirtualCalls):
    exports_again = True

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._properties = properties = cu.CUmemAllocationProp()
        properties.type, properties.requestedHandleTypes = PINNED_ALLOCATION, POSIX_FD
        properties.location.type, properties.location.id = ON_DEVICE, gpu.index
        # RDMA libraries can register only memory that was created for it.
        properties.allocFlags.gpuDirectRDMACapable = gpu.supports(
            "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"
        )
        minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity = gpu.call(
            "query the granularity", cu.cuMemGetAllocationGranularity, properties, minimum
        )

    def create(self, nbytes: int) -> int:
        action = f"allocate {nbytes} bytes"
        return int(self._gpu.call(action, cu.cuMemCreate, nbytes, self._properties, 0))

    def export_chunk(self, chunk: int) -> int:
        export = cu.cuMemExportToShareableHandle
        fd = int(self._gpu.call("export virtual memory", export, chunk, POSIX_FD, 0))
        os.set_inheritable(fd, False)  # or a child process would keep the memory allocated
        return fd

    def import_chunk(self, fd: int, nbytes: int) -> int:
        result = self._gpu.attempt(cu.cuMemImportFromShareableHandle, fd, POSIX_FD)
        return int(check_import(result, "file descriptor"))

    def release(self, chunk: int) -> None:
        self._gpu.call("release virtual memory", cu.cuMemRelease, chunk)

    def reserve(self, nbytes: int) -> int:
        action = f"reserve {nbytes} bytes of address space"
        return int(self._gpu.call(action, cu.cuMemAddressReserve, nbytes, 0, 0, 0))

    def unreserve(self, ptr: int, nbytes: int) -> None:
        self._gpu.call("free address space", cu.cuMemAddressFree, ptr, nbytes)

    def map(self, ptr: int, nbytes: int, chunk: int) -> None:
        result = self._gpu.attempt(cu.cuMemMap, ptr, nbytes, 0, chunk, 0)
        if result[0].name in ("CUDA_ERROR_NOT_SUPPORTED", "CUDA_ERROR_INVALID_VALUE"):
            raise InvalidHandleError(
                f"the exporter claims {nbytes} bytes of a chunk of another size"
            )
        check(result, f"map {nbytes} bytes")

    def unmap(self, ptr: int, nbytes: int) -> None:
        self._gpu.call("unmap virtual memory", cu.cuMemUnmap, ptr, nbytes)

    def allow(self, ptr: int, nbytes: int, readonly: bool) -> None:
        access = self._gpu.access(readonly)
        self._gpu.call("open virtual memory for access", cu.cuMemSetAccess, ptr, nbytes, access, 1)

    def chunks_under(self, ptr: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """A new reference to each chunk that a framework has mapped in this range."""
        end = ptr + nbytes
        while ptr < end:
            size = self._gpu.call("find a mapping", cu.cuMemGetAddressRange, ptr)[1]
            yield int(self._gpu.call("hold a mapping", cu.cuMemRetainAllocationHandle, ptr)), size
            ptr += size
