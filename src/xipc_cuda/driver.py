"""One NVIDIA GPU, as xipc's `Driver`."""

from collections.abc import Mapping
from functools import cache, cached_property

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
from xipc_cuda.calls import POSIX_FD, Gpu, check, check_import, from_bytes, gpu_at, to_bytes
from xipc_cuda.entry_points import AT_LEAST, entry_points
from xipc_cuda.virtual import CudaVirtualCalls

_DEVICE = Kind(name="device", exportable=True)
_POOL = Kind(name="pool", exportable=True, max_nbytes=pool.MAX_NBYTES, reason=pool.TOO_LARGE)
_MANAGED = Kind(name="managed", exportable=False, reason=pointers.MANAGED)

_REQUIRED = {
    "registration of host memory": "HOST_REGISTER_SUPPORTED",
    "64-bit stream memory operations": "CAN_USE_64_BIT_STREAM_MEM_OPS",
}
_REGISTER_FLAGS = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_SHAREABLE = int(cu.CUevent_flags.CU_EVENT_INTERPROCESS)

_pools_of = cache(pool.Pools)


class CudaDriver(PackingDriver):
    dlpack_type = 2

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._gpu = gpu_at(info.index)
        self._pools = _pools_of(self._gpu)
        for ability, attribute in _REQUIRED.items():
            if not self._gpu.supports(attribute, unknown=1):
                raise BackendUnavailableError(
                    f"GPU {info.index} ({info.name}) has no {ability} ({attribute} is 0), and "
                    'xipc orders every hand-off with that. Use another GPU, or backend="host".'
                )
        self.ipc_events = bool(self._gpu.supports("IPC_EVENT_SUPPORTED", unknown=1))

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
        return {"CUDA driver": f"{number // 1000}.{number % 1000 // 10}"}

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
        return self._gpu.is_done(cu.cuStreamQuery, stream)

    def stream_capturing(self, stream: int) -> bool:
        result = self._gpu.attempt(cu.cuStreamIsCapturing, stream)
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
        self._gpu.call("copy", cu.cuMemcpyAsync, dst, src, nbytes, stream)

    def copy_across(
        self, dst: int, to: DeviceInfo, src: int, of: DeviceInfo, nbytes: int, stream: int
    ) -> None:
        # Without peer access, a plain copy reaches only what cuMemAlloc made.
        target, source = gpu_at(to.index).context, gpu_at(of.index).context
        self._gpu.call("copy", cu.cuMemcpyPeerAsync, dst, target, src, source, nbytes, stream)

    def load_kernel(self) -> PackingKernel:
        return kernel.load(self._gpu)

    def write_value(self, stream: int, ptr: int, value: int) -> None:
        self._gpu.call("enqueue a write", cu.cuStreamWriteValue64, stream, ptr, value, 0)

    def wait_value(self, stream: int, ptr: int, value: int) -> None:
        self._gpu.call("enqueue a wait", cu.cuStreamWaitValue64, stream, ptr, value, AT_LEAST)

    def create_event(self, shared: bool) -> DriverEvent:
        flags = _UNTIMED | _SHAREABLE if shared else _UNTIMED
        return _CudaEvent(self._gpu, self._gpu.call("create an event", cu.cuEventCreate, flags))

    def import_event(self, data: bytes) -> DriverEvent:
        handle = from_bytes(cu.CUipcEventHandle, data)
        result = self._gpu.attempt(cu.cuIpcOpenEventHandle, handle)
        return _CudaEvent(self._gpu, check_import(result, "event"))


class _CudaEvent(DriverEvent):
    def __init__(self, gpu: Gpu, event: cu.CUevent) -> None:
        self._gpu, self._event, self.handle = gpu, event, int(event)

    def record(self, stream: int) -> None:
        self._gpu.call("record an event", cu.cuEventRecord, self._event, stream)

    def done(self) -> bool:
        return self._gpu.is_done(cu.cuEventQuery, self._event)

    def wait_on(self, stream: int) -> None:
        self._gpu.call("enqueue a wait for an event", cu.cuStreamWaitEvent, stream, self._event, 0)

    def export(self) -> bytes:
        return to_bytes(self._gpu.call("export an event", cu.cuIpcGetEventHandle, self._event))

    def close(self) -> None:
        self._gpu.call("destroy an event", cu.cuEventDestroy, self._event)
