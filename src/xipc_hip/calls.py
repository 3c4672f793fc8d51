"""Calling the runtime: errors, the per-thread device, and hip-python's gaps."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, SupportsInt, TypeAlias

from hip import hip

from xipc.backend import BackendUnavailableError, DeviceInfo, call_failed, no_peer_access
from xipc_hip import libraries
from xipc_hip.versions import Runtime

Result: TypeAlias = tuple[Any, ...]
"""What a function of the bindings, which are untyped, returns: a status, and then its outputs."""
Call: TypeAlias = Callable[..., Result]

Error = hip.hipError_t
POSIX_FD = hip.hipMemAllocationHandleType.hipMemHandleTypePosixFileDescriptor
PINNED_ALLOCATION = hip.hipMemAllocationType.hipMemAllocationTypePinned
ON_DEVICE = hip.hipMemLocationType.hipMemLocationTypeDevice
NON_BLOCKING = 1
_PORTABLE_AND_MAPPED = 3
_RELAXED = 2


def invoke(function: Call, *args: object) -> Result:
    result = function(*args)
    if result[0]:
        hip.hipGetLastError()  # or a framework would blame its next kernel launch
    return result


def check(result: Result, action: str) -> Any:
    """Raise if a call has failed; else return its one output, or a tuple of several."""
    if result[0]:
        raise call_failed(action, result[0].name, result[0] == Error.hipErrorOutOfMemory)
    return result[1] if len(result) == 2 else result[1:]


@cache
def runtime() -> Runtime:
    return Runtime.from_number(check(invoke(hip.hipRuntimeGetVersion), "ask HIP's version"))


def list_devices() -> list[DeviceInfo]:
    try:
        with libraries.loading(libraries.runtime_to_use()):
            error, count = invoke(hip.hipGetDeviceCount)
    except RuntimeError as failure:
        raise BackendUnavailableError(
            f"the HIP runtime cannot be loaded ({failure}); install ROCm, or set ROCM_PATH"
        ) from None
    if error and (conflict := libraries.conflict()):
        raise BackendUnavailableError(f"HIP finds no AMD GPU ({error.name}), and {conflict}")
    if error:
        raise BackendUnavailableError(
            f"the HIP runtime finds no AMD GPU ({error.name}); check rocminfo, HIP_VISIBLE_DEVICES "
            'and access to /dev/kfd, and start processes with "spawn", not by forking'
        )
    if not runtime().supported:
        raise BackendUnavailableError(f"the HIP runtime is {runtime()}; xipc needs 6.0 or later")
    return [_describe(index) for index in range(count)]


def _describe(index: int) -> DeviceInfo:
    name = check(invoke(hip.hipDeviceGetName, 128, index), "name the GPU")
    uuid = check(invoke(hip.hipDeviceGetUuid, index), "identify the GPU")
    bus = check(invoke(hip.hipDeviceGetPCIBusId, 32, index), "find the GPU's PCI address")
    # The UUID is ASCII, and the same placeholder on every device that has none.
    serial = ctypes.string_at(int(uuid), 16).partition(b"\0")[0].decode("ascii", "replace")
    return DeviceInfo(index=index, uuid=f"GPU-{serial}@{_text(bus)}", name=_text(name))


def _text(string: SupportsInt) -> str:
    return ctypes.string_at(int(string)).decode(errors="replace")


def swap_capture_mode(mode: int = _RELAXED) -> int:
    """Set the thread's capture mode, and return the one that it had."""
    cell = ctypes.c_int(mode)
    exchange = _raw("hipThreadExchangeStreamCaptureMode", ctypes.c_void_p)
    if error := exchange(ctypes.byref(cell)):  # the wrapper takes the mode for a pure output
        check((Error(error),), "change the capture mode")
    return cell.value


@contextmanager
def sparing_captures() -> Iterator[None]:
    """Relax the capture mode: otherwise a query or an allocation ruins any thread's capture."""
    before = swap_capture_mode()
    try:
        yield
    finally:
        swap_capture_mode(before)


@cache
def _raw(function: str, *arguments: type[ctypes.c_void_p]) -> Callable[..., int]:
    """The C function under hip-python's wrapper, for the calls that the wrapper gets wrong."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(address_of(function))


def is_capturing(stream: int) -> Result:
    """`hipStreamIsCapturing`, called raw: on an error the wrapper raises on the unset output."""
    ask, status = _raw("hipStreamIsCapturing", ctypes.c_void_p, ctypes.c_void_p), ctypes.c_int()
    return Error(ask(stream, ctypes.byref(status))), status.value


def address_of(function: str) -> int:
    """The address of hip-python's C function, which calls whichever runtime it has loaded."""
    from rocm.bindings import cyhip

    capsule = cyhip.__pyx_capi__[function]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return int(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


class Gpu:
    """Makes calls with a device current. A new thread starts on device 0."""

    def __init__(self, index: int) -> None:
        self.index = index

    @cached_property
    def own_stream(self) -> int:
        """For probes and frees, which must not queue behind the user's work."""
        return self.create_stream()

    def create_stream(self) -> int:
        return int(self.call("create a stream", hip.hipStreamCreateWithFlags, NON_BLOCKING))

    def attempt(self, function: Call, *args: object) -> Result:
        before = check(invoke(hip.hipGetDevice), "ask for the current device")
        if before == self.index:
            return invoke(function, *args)
        check(invoke(hip.hipSetDevice, self.index), f"switch to GPU {self.index}")
        try:
            return invoke(function, *args)
        finally:
            hip.hipSetDevice(before)

    def call(self, action: str, function: Call, *args: object) -> Any:
        return check(self.attempt(function, *args), action)

    def is_done(self, query: Call, target: object) -> bool:
        with sparing_captures():
            result = self.attempt(query, target)
        if result[0] != Error.hipErrorNotReady:
            check(result, "follow the GPU's work")
        return not result[0]

    def pin(self, address: int, nbytes: int) -> int:
        """Pin host memory, and return the address that streams use for it."""
        action = f"pin {nbytes} bytes"
        self.call(action, hip.hipHostRegister, address, nbytes, _PORTABLE_AND_MAPPED)
        return int(self.call("map pinned memory", hip.hipHostGetDevicePointer, address, 0))

    @cached_property
    def architecture(self) -> str:
        """The GPU's architecture with its features, as in "gfx942:sramecc+:xnack-"."""
        properties = self.call("describe the GPU", hip.hipGetDeviceProperties, self.index)
        return str(properties.gcnArchName)

    def supports(self, attribute: str) -> bool:
        name = getattr(hip.hipDeviceAttribute_t, f"hipDeviceAttribute{attribute}")
        error, value = invoke(hip.hipDeviceGetAttribute, name, self.index)
        return not error and bool(value)

    def check_peer(self, owner: DeviceInfo) -> None:
        query = hip.hipDeviceCanAccessPeer
        if owner.index != self.index and not self.call(
            "query peer access", query, self.index, owner.index
        ):
            raise no_peer_access(self.index, owner.index)

    def place(self, location: hip.hipMemLocation) -> hip.hipMemLocation:
        location.type, location.id = ON_DEVICE, self.index
        return location

    def access(self, readonly: bool = False) -> hip.hipMemAccessDesc:
        flags, access = hip.hipMemAccessFlags, hip.hipMemAccessDesc()
        self.place(access.location)
        access.flags = (
            flags.hipMemAccessFlagsProtRead if readonly else flags.hipMemAccessFlagsProtReadWrite
        )
        return access


gpu_at = cache(Gpu)
