"""Everything that a backend may import. `docs/backends.md` is the guide."""

from xipc.backend.errors import (
    BackendUnavailableError,
    DriverError,
    InvalidHandleError,
    NotExportableError,
    XipcError,
    check_fd_limit,
)
from xipc.backend.interface import (
    PINNED,
    SIGNAL,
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
    NativeCall,
    Piece,
    Strided,
)
from xipc.backend.plugins import hookimpl
from xipc.backend.virtual import VirtualCalls, VirtualMemory

__all__ = [
    "PINNED",
    "SIGNAL",
    "Allocation",
    "Backend",
    "BackendUnavailableError",
    "Batch",
    "Descriptor",
    "DeviceInfo",
    "Driver",
    "DriverError",
    "DriverEvent",
    "EntryPoints",
    "InvalidHandleError",
    "Kind",
    "Memory",
    "NativeCall",
    "NotExportableError",
    "Piece",
    "Strided",
    "VirtualCalls",
    "VirtualMemory",
    "XipcError",
    "check_fd_limit",
    "hookimpl",
]
