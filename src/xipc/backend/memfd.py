"""Host memory that can be shared: sealed memfds, mapped through libc."""

import ctypes
import fcntl
import mmap
import os

from xipc.backend import fds
from xipc.backend.errors import DriverError, InvalidHandleError, os_error
from xipc.backend.virtual import VirtualCalls

# Python's mmap cannot map at a fixed address, and keeps an fd open for every mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_PROT_NONE = 0
_MAP_FIXED = 0x10
# Conda's Python is built for an old glibc, and so has neither os.memfd_create nor these.
_CLOEXEC_AND_SEALABLE, _ADD_SEALS, _GET_SEALS, _SEAL_SHRINK, _SEAL_GROW = 3, 1033, 1034, 2, 4


def _checked(result: int, action: str) -> int:
    if result == -1:
        raise DriverError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")
    return result


class MemfdCalls(VirtualCalls):
    """A chunk is an fd."""

    granularity = mmap.PAGESIZE
    host_visible = True
    chunks_are_fds = True

    def create(self, nbytes: int) -> int:
        action = f"allocate {nbytes} bytes of host memory"
        # A memfd is sparse, so the kernel would agree now and kill the process later.
        total = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        if nbytes > total:
            raise DriverError(f"cannot {action}: out of memory (the machine has {total} bytes)")
        fd = -1
        try:
            if (fd := int(_libc.memfd_create(b"xipc", _CLOEXEC_AND_SEALABLE))) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            os.ftruncate(fd, nbytes)
            fcntl.fcntl(fd, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
        except OSError as error:
            if fd >= 0:
                os.close(fd)
            raise os_error(action, error) from None
        fds.note(0, [fd])
        return fd

    def export_chunk(self, chunk: int) -> int:
        try:
            return os.dup(chunk)
        except OSError as error:
            raise os_error("share host memory", error) from None

    def import_chunk(self, fd: int, nbytes: int) -> int:
        try:
            sealed = fcntl.fcntl(fd, _GET_SEALS) & _SEAL_SHRINK
        except OSError:
            sealed = 0
        if not sealed:
            raise InvalidHandleError("the exporter sent a file that is not sealed shared memory")
        if (size := os.fstat(fd).st_size) < nbytes:
            raise InvalidHandleError(
                f"the exporter claims {nbytes} bytes of memory that has {size}"
            )
        return self.export_chunk(fd)

    def release(self, chunk: int) -> None:
        fds.forget(0, [chunk])
        os.close(chunk)

    def reserve(self, nbytes: int) -> int:
        ptr = _libc.mmap(None, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        return _checked(ptr, f"reserve {nbytes} bytes of address space")

    def unreserve(self, ptr: int, nbytes: int) -> None:
        _checked(_libc.munmap(ptr, nbytes), "unmap host memory")

    def map(self, ptr: int, nbytes: int, chunk: int) -> None:
        result = _libc.mmap(ptr, nbytes, _PROT_NONE, mmap.MAP_SHARED | _MAP_FIXED, chunk, 0)
        _checked(result, f"map {nbytes} bytes of host memory")

    def unmap(self, ptr: int, nbytes: int) -> None:
        # Not munmap: another thread could be given the hole before the range is unreserved.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _checked(_libc.mmap(ptr, nbytes, _PROT_NONE, flags, -1, 0), "unmap host memory")

    def allow(self, ptr: int, nbytes: int, readonly: bool) -> None:
        access = mmap.PROT_READ if readonly else mmap.PROT_READ | mmap.PROT_WRITE
        _checked(_libc.mprotect(ptr, nbytes, access), "open host memory for access")


MEMFD = MemfdCalls()
