"""Telling which allocator a pointer came from, and so how it can be shared."""

from typing import Any

from cuda.bindings import driver as cu

from xipc.backend import Allocation
from xipc_cuda.calls import POSIX_FD, Gpu, gpu_at

MANAGED = "the driver has no way to share managed (unified) memory"

_ID, _DEVICE, _LEGACY, _TYPE, _MANAGED, _POOL, _HANDLE_TYPES = (
    getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in (
        "BUFFER_ID",
        "DEVICE_ORDINAL",
        "IS_LEGACY_CUDA_IPC_CAPABLE",
        "MEMORY_TYPE",
        "IS_MANAGED",
        "MEMPOOL_HANDLE",
        "ALLOWED_HANDLE_TYPES",
    )
)
_ON_HOST = int(cu.CUmemorytype.CU_MEMORYTYPE_HOST)

_REMEMBERED = 1 << 14
_legacy: dict[int, Allocation] = {}
"""By buffer id, which is never used twice. Each question to the driver hands over the GIL."""


def _attribute(attribute: Any, ptr: int) -> int:
    error, value = cu.cuPointerGetAttribute(attribute, ptr)
    return 0 if error else int(value)


def locate(ptr: int, nbytes: int) -> Allocation | None:
    identity = _attribute(_ID, ptr)
    if not identity:
        return None
    if (known := _legacy.get(identity)) and ptr + nbytes <= known.base + known.nbytes:
        return known
    gpu = gpu_at(_attribute(_DEVICE, ptr))
    error, base, size = gpu.attempt(cu.cuMemGetAddressRange, ptr)
    if error:  # freed this moment
        return None
    base = int(base)
    kind, reason = ("device", None) if _attribute(_LEGACY, ptr) else _classify(ptr)
    if kind == "virtual":
        return _chunk_run(gpu, base, ptr + nbytes, reason)
    if ptr + nbytes > base + size:
        reason = "it reaches past the end of its allocation"
    allocation = Allocation(kind, base, size, gpu.index, identity, reason)
    if kind == "device" and not reason:
        if len(_legacy) >= _REMEMBERED:
            _legacy.clear()
        _legacy[identity] = allocation
    return allocation


def _classify(ptr: int) -> tuple[str, str | None]:
    if _attribute(_MANAGED, ptr):
        return "managed", f"it is 'managed' memory: {MANAGED}"
    if _attribute(_TYPE, ptr) == _ON_HOST:
        return "pinned", "it is pinned host memory from another allocator, with no file behind it"
    shareable = _attribute(_HANDLE_TYPES, ptr) & int(POSIX_FD)
    if _attribute(_POOL, ptr):
        return "pool", None if shareable else (
            "it is from a stream-ordered pool that was not made for sharing, such as the default "
            "pool of cudaMallocAsync (PyTorch's backend:cudaMallocAsync)"
        )
    return "virtual", None if shareable else (
        "it was imported by another library, or mapped by an allocator (cuMemCreate) that did "
        "not ask for shareable handles"
    )


def _chunk_run(gpu: Gpu, base: int, end: int, reason: str | None) -> Allocation:
    """An allocator maps and unmaps chunks in one reservation, so each chunk has an identity."""
    identities: list[int] = []
    reached = base
    while reached < end or not identities:
        error, _, size = gpu.attempt(cu.cuMemGetAddressRange, reached)
        if error:
            reason = "part of it is not mapped"
            break
        identities.append(_attribute(_ID, reached))
        reached += size
    return Allocation("virtual", base, reached - base, gpu.index, tuple(identities), reason)
