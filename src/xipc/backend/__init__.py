"""Everything that a backend may import. `docs/backends.md` is the guide."""

from xipc.backend.conventions import Conventions
from xipc.backend.errors import (
    BackendUnavailableError,
    DriverError,
    InvalidHandleError,
    NotExportableError,
    XipcError,
    call_failed,
    check_fd_limit,
    no_peer_access,
)
from xipc.backend.interface import (
    PINNED,
    SIGNAL,
    VIRTUAL,
    Allocation,
    Backend,
    Batch,
    Descriptor,
    DeviceInfo,
    Driver,
    DriverEvent,
    EntryPoints,
    Kind,
    Memory,
    Move,
    NativeCall,
    Piece,
    Strided,
    Walk,
)
from xipc.backend.packing import PackingDriver, PackingKernel
from xipc.backend.plugins import hookimpl
from xipc.backend.virtual import VirtualCalls, VirtualMemory
from xipc.backend.whole import WholeMemory

__all__ = [
    "PINNED",
    "SIGNAL",
    "VIRTUAL",
    "Allocation",
    "Backend",
    "BackendUnavailableError",
    "Batch",
    "Conventions",
    "Descriptor",
    "DeviceInfo",
    "Driver",
    "DriverError",
    "DriverEvent",
    "EntryPoints",
    "InvalidHandleError",
    "Kind",
    "Memory",
    "Move",
    "NativeCall",
    "NotExportableError",
    "PackingDriver",
    "PackingKernel",
    "Piece",
    "Strided",
    "VirtualCalls",
    "VirtualMemory",
    "Walk",
    "WholeMemory",
    "XipcError",
    "call_failed",
    "check_fd_limit",
    "hookimpl",
    "no_peer_access",
]
