"""Telling which allocator a pointer came from, and so how it can be shared."""

import ctypes
from collections.abc import Callable
from functools import cache

from cuda.bindings import driver as cu

from xipc.backend import Allocation
from xipc_cuda.calls import POSIX_FD, Gpu, address_of, gpu_at

MANAGED = "the driver has no way to share managed (unified) memory"

_ON_HOST = int(cu.CUmemorytype.CU_MEMORYTYPE_HOST)
_FABRIC = 8  # CU_MEM_HANDLE_TYPE_FABRIC, which older bindings lack
_Words = ctypes.c_uint64 * 5


@cache
def _named(attribute: str) -> cu.CUpointer_attribute:
    return getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{attribute}")


_FIRST = "BUFFER_ID DEVICE_ORDINAL IS_LEGACY_CUDA_IPC_CAPABLE RANGE_START_ADDR RANGE_SIZE"
_FIRST_QUESTIONS = (ctypes.c_int * 5)(*(int(_named(name)) for name in _FIRST.split()))


def _attribute(name: str, ptr: int) -> int:
    error, value = cu.cuPointerGetAttribute(_named(name), ptr)
    return 0 if error else int(value)


@cache
def _get_attributes() -> Callable[..., int]:
    """`cuPointerGetAttributes` by ctypes: the bindings are slow for thousands of allocations."""
    pointer = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, pointer, pointer, ctypes.c_uint64)
    return signature(address_of("cuPointerGetAttributes"))


def locate(ptr: int, nbytes: int) -> Allocation | None:
    first = ctypes.addressof(answers := _Words())
    places = _Words(first, first + 8, first + 16, first + 24, first + 32)
    error = _get_attributes()(len(answers), _FIRST_QUESTIONS, places, ptr)
    identity, device, legacy, base, size = answers[:]
    if error or not identity:
        return None
    kind, reason = ("device", None) if legacy else _classify(ptr)
    if not legacy:  # the range may be that of a whole reservation
        error, found, size = gpu_at(device).attempt(cu.cuMemGetAddressRange, ptr)
        if error:  # freed this moment
            return None
        base = int(found)
    if kind == "virtual":
        return _chunk_run(gpu_at(device), base, ptr + nbytes, reason)
    return Allocation(kind, base, size, device, identity, reason)


def _classify(ptr: int) -> tuple[str, str | None]:
    if _attribute("IS_MANAGED", ptr):
        return "managed", f"it is 'managed' memory: {MANAGED}"
    if _attribute("MEMORY_TYPE", ptr) == _ON_HOST:
        return "pinned", "it is pinned host memory from another allocator, with no file behind it"
    handle_types = _attribute("ALLOWED_HANDLE_TYPES", ptr)
    pooled = _attribute("MEMPOOL_HANDLE", ptr)
    shareable = handle_types & int(POSIX_FD)
    if handle_types & _FABRIC and not shareable:
        return "pool" if pooled else "virtual", (
            "its allocator asked only for fabric handles, which are for sharing between machines, "
            "and not for the file descriptors that xipc sends"
        )
    if pooled:
        return "pool", None if shareable else (
            "it is from a stream-ordered pool that was not made for sharing, such as the default "
            "pool of cudaMallocAsync (PyTorch's backend:cudaMallocAsync)"
        )
    return "virtual", None if shareable else (
        "it was imported by another library, or mapped by an allocator (cuMemCreate) that did "
        "not ask for shareable handles"
    )


def _chunk_run(gpu: Gpu, base: int, end: int, reason: str | None) -> Allocation:
    """The chunks from `base` to `end`. Any may be remapped, so the identity lists them all."""
    identities: list[int] = []
    reached = base
    while reached < end or not identities:
        error, _, size = gpu.attempt(cu.cuMemGetAddressRange, reached)
        if error:
            reason = "part of it is not mapped"
            break
        identities.append(_attribute("BUFFER_ID", reached))
        reached += size
    return Allocation("virtual", base, reached - base, gpu.index, tuple(identities), reason)
