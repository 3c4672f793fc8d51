"""One NVIDIA GPU, as xipc's `Driver`."""

import os
from collections.abc import Mapping
from functools import cache, cached_property, partial

from cuda.bindings import driver as cu

from xipc.backend import (
    PINNED,
    SIGNAL,
    VIRTUAL,
    Allocation,
    BackendUnavailableError,
    Descriptor,
    DeviceInfo,
    DriverEvent,
    EntryPoints,
    Kind,
    Memory,
    PackingDriver,
    PackingKernel,
    VirtualMemory,
)
from xipc_cuda import kernel, legacy, pointers, pool
from xipc_cuda.calls import (
    POSIX_FD,
    check,
    gpu_at,
    is_done,
)
from xipc_cuda.endings import Endings
from xipc_cuda.entry_points import AT_LEAST, entry_points
from xipc_cuda.events import CudaEvent
from xipc_cuda.virtual import CudaVirtualCalls

_DEVICE = Kind(name="device", exportable=True)
_POOL = Kind(name="pool", exportable=True, max_nbytes=pool.MAX_NBYTES, reason=pool.TOO_LARGE)
_MANAGED = Kind(name="managed", exportable=False, reason=pointers.MANAGED)

_REQUIRED = {
    "registration of host memory": "HOST_REGISTER_SUPPORTED",
    "64-bit stream memory operations": "CAN_USE_64_BIT_STREAM_MEM_OPS",
}
_REGISTER_FLAGS = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP

_pools_of = cache(pool.Pools)


class CudaDriver(PackingDriver):
    dlpack_type = 2
    has_contexts = True

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._gpu = gpu_at(info.index)
        self._pools, self._endings = _pools_of(self._gpu), Endings(self._gpu)
        for ability, attribute in _REQUIRED.items():
            if not self._gpu.supports(attribute, unknown=1):
                raise BackendUnavailableError(
                    f"GPU {info.index} ({info.name}) has no {ability} ({attribute} is 0), and "
                    'xipc orders every hand-off with that. Use another GPU, or backend="host".'
                )
        self.ipc_events = bool(self._gpu.supports("IPC_EVENT_SUPPORTED", unknown=1))
        told_to = "CUDA_MPS_PIPE_DIRECTORY" in os.environ  # an older driver does not say
        self.shares_faults = bool(self._gpu.supports("MPS_ENABLED", unknown=told_to))

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        supports = self._gpu.supports
        offered = {
            VIRTUAL: supports("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")
            and supports("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"),
            _DEVICE: True,
            _POOL: supports("MEMPOOL_SUPPORTED_HANDLE_TYPES") & int(POSIX_FD),
            PINNED: True,
            SIGNAL: True,
            _MANAGED: supports("MANAGED_MEMORY"),
        }
        return {kind.name: kind for kind, supported in offered.items() if supported}

    @cached_property
    def _virtual(self) -> CudaVirtualCalls:
        return CudaVirtualCalls(self._gpu)

    def versions(self) -> Mapping[str, str]:
        number = check(cu.cuDriverGetVersion(), "ask the driver's version")
        mps = "on" if self.shares_faults else "off"
        return {"CUDA driver": f"{number // 1000}.{number % 1000 // 10}", "MPS": mps}

    def entry_points(self) -> EntryPoints:
        return entry_points(self._gpu)

    def allocate(self, kind: str, nbytes: int, max_nbytes: int, stream: int) -> Memory:
        if kind == "virtual":
            return VirtualMemory.allocate(self._virtual, nbytes, max_nbytes)
        if kind == "pool":
            return self._pools.allocate(nbytes, stream)
        if kind == "managed":
            return legacy.allocate_managed(self._gpu, nbytes)
        return legacy.allocate(self._gpu, nbytes)

    def import_memory(
        self, kind: str, descriptor: Descriptor, owner: DeviceInfo, readonly: bool
    ) -> Memory:
        self._gpu.check_peer(owner)
        if kind == "virtual":
            return VirtualMemory.from_descriptor(self._virtual, descriptor, readonly)
        if kind == "pool":
            return self._pools.open(descriptor)
        return legacy.open_handle(self._gpu, descriptor.data)

    def enable_peer(self, kind: str, owner: DeviceInfo) -> None:
        self._gpu.check_peer(owner)
        if kind == "pool":
            _pools_of(gpu_at(owner.index)).allow(self._gpu)
            return
        result = self._gpu.attempt(cu.cuCtxEnablePeerAccess, gpu_at(owner.index).context, 0)
        if result[0] != cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
            check(result, "enable peer access")

    def locate(self, ptr: int, nbytes: int) -> Allocation | None:
        return pointers.locate(ptr, nbytes)

    def adopt(self, allocation: Allocation) -> Memory:
        kind, base, nbytes = allocation[:3]
        if kind == "virtual":
            chunks = self._virtual.chunks_under(base, nbytes)
            return VirtualMemory.from_chunks(self._virtual, base, chunks)
        if kind == "pool":
            return self._pools.adopt(base, nbytes)
        return legacy.memory(self._gpu, base, nbytes)

    def register_host(self, address: int, nbytes: int) -> int:
        call = self._gpu.call
        call(f"pin {nbytes} bytes", cu.cuMemHostRegister, address, nbytes, _REGISTER_FLAGS)
        return int(call("map pinned memory", cu.cuMemHostGetDevicePointer, address, 0))

    def unregister_host(self, address: int) -> None:
        self._gpu.call("unpin memory", cu.cuMemHostUnregister, address)

    def free_bytes(self) -> int:
        return int(self._gpu.call("measure the free memory", cu.cuMemGetInfo)[0])

    def trim(self) -> None:
        self._pools.trim()

    def create_stream(self) -> int:
        return self._gpu.create_stream()

    def destroy_stream(self, stream: int) -> None:
        self._gpu.call("destroy a stream", cu.cuStreamDestroy, stream)

    def stream_done(self, stream: int) -> bool:
        return is_done(self._gpu.attempt_on(stream, cu.cuStreamQuery))

    def has_stopped(self, stream: int, again: bool) -> bool:
        return self._endings.has_stopped(stream, again)

    def fault(self) -> str | None:
        return self._endings.fault()

    def other_context(self) -> int:
        return self._gpu.other_context()

    def stream_capturing(self, stream: int) -> bool:
        result = self._gpu.attempt_on(stream, cu.cuStreamIsCapturing)
        if not result[0]:
            return bool(result[1])
        # The default stream gives this error while a stream that is ordered with it captures.
        if result[0] != cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            check(result, "query a stream")
        return True

    def enter_background(self) -> None:
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cu.cuThreadExchangeStreamCaptureMode(relaxed), "relax the capture mode")

    def copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self._gpu.call_on(stream, "copy", partial(cu.cuMemcpyAsync, dst, src, nbytes))

    def copy_across(
        self, dst: int, to: DeviceInfo, src: int, of: DeviceInfo, nbytes: int, stream: int
    ) -> None:
        # Without peer access, a plain copy reaches only what cuMemAlloc made.
        target, source = gpu_at(to.index).context, gpu_at(of.index).context
        copy = partial(cu.cuMemcpyPeerAsync, dst, target, src, source, nbytes)
        self._gpu.call_on(stream, "copy", copy)

    def load_kernel(self) -> PackingKernel:
        return kernel.load(self._gpu)

    def write_value(self, stream: int, ptr: int, value: int) -> None:
        self._gpu.call_on(
            stream, "enqueue a write", lambda s: cu.cuStreamWriteValue64(s, ptr, value, 0)
        )

    def wait_value(self, stream: int, ptr: int, value: int) -> None:
        self._gpu.call_on(
            stream, "enqueue a wait", lambda s: cu.cuStreamWaitValue64(s, ptr, value, AT_LEAST)
        )

    def create_event(self, shared: bool) -> DriverEvent:
        return CudaEvent.create(self._gpu, shared)

    def import_event(self, data: bytes) -> DriverEvent:
        return CudaEvent.open(self._gpu, data)
