"""Telling what a pointer is, before it reaches a call that crashes on the wrong kind."""

import ctypes

from hip import hip

from xipc.backend import Allocation
from xipc_hip.calls import Gpu, gpu_at, invoke, runtime
from xipc_hip.ipc import MALLOC_FLAGS, SIGNAL_FLAG

MANAGED = "the runtime has no way to share managed (unified) memory"
SIGNAL_MEMORY = (
    "hipMallocSignalMemory gives 8 bytes inside an HSA signal, and ROCm exports only whole "
    "allocations. Use dev.signal(), on which stream waits and writes work from every process"
)
_FOREIGN_VIRTUAL = (
    "it is virtual memory from another allocator (such as PyTorch's expandable_segments), whose "
    "chunks the HIP runtime cannot hand out safely"
)
_KIND_OF_FLAGS = {flags: kind for kind, flags in MALLOC_FLAGS.items()}

_Type = hip.hipMemoryType
_Attribute = hip.hipPointer_attribute


def _attribute(attribute: hip.hipPointer_attribute, ptr: int) -> int:
    value = ctypes.c_uint64(0)
    (error,) = invoke(hip.hipPointerGetAttribute, ctypes.addressof(value), attribute, ptr)
    return 0 if error else value.value


def locate(ptr: int) -> Allocation | None:
    error, found = invoke(hip.hipPointerGetAttributes, ptr)
    if error or found.type == _Type.hipMemoryTypeUnregistered:
        return None
    gpu = gpu_at(found.device)
    error, base, size = gpu.attempt(hip.hipMemGetAddressRange, ptr)
    if error:  # freed this moment
        return None
    base = ptr if base is None else int(base)  # registered memory has none
    kind, reason = _classify(gpu, found, base, size)
    identity = base, _attribute(_Attribute.HIP_POINTER_ATTRIBUTE_BUFFER_ID, ptr)
    return Allocation(kind, base, size, gpu.index, identity, reason)


def _classify(
    gpu: Gpu, found: hip.hipPointerAttribute_t, base: int, size: int
) -> tuple[str, str | None]:
    if found.isManaged:
        return "managed", f"it is 'managed' memory: {MANAGED}"
    if found.type == _Type.hipMemoryTypeHost:
        if found.allocationFlags == SIGNAL_FLAG and size == 8:
            return "hip-signal", f"it is 'hip-signal' memory: {SIGNAL_MEMORY}"
        return "pinned", "it is pinned host memory from another allocator, with no file behind it"
    if _is_virtual(gpu, base):
        return "virtual", _FOREIGN_VIRTUAL
    return _KIND_OF_FLAGS.get(found.allocationFlags, "device"), None


def _is_virtual(gpu: Gpu, base: int) -> bool:
    """`hipIpcGetMemHandle` on such memory can crash the kernel's driver."""
    if runtime().tells_ipc_capability:
        return not _attribute(_Attribute.HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE, base)
    # What begins just where a mapping ends passes for virtual too, which errs on the safe side.
    return not gpu.attempt(hip.hipMemGetAccess, gpu.place(hip.hipMemLocation()), base)[0]
