"""Backends that each break one rule, and plugins that do not load properly."""

import ctypes
import os
import signal
from dataclasses import replace

from xipc.backend import Backend, DeviceInfo, Kind, hookimpl
from xipc.host.driver import HostDriver


class DropsTheOffset(HostDriver):
    """Allocations start inside their file, and imports at its start."""

    def allocate(self, kind, nbytes, max_nbytes, stream):
        memory = super().allocate(kind, nbytes + 256, max_nbytes + 256, stream)
        descriptor = memory.export()
        memory.export = lambda: descriptor
        memory.ptr = memory.host_ptr = memory.ptr + 256
        memory.nbytes -= 256
        return memory


class Copies(HostDriver):
    def import_memory(self, kind, descriptor, owner, readonly):
        shared = super().import_memory(kind, descriptor, owner, readonly)
        private = self.allocate(kind, shared.nbytes, shared.nbytes, 0)
        ctypes.memmove(private.ptr, shared.ptr, shared.nbytes)
        shared.free()
        return private


class LeaksAnFd(HostDriver):
    def import_memory(self, kind, descriptor, owner, readonly):
        os.dup(descriptor.fds[0])
        return super().import_memory(kind, descriptor, owner, readonly)


class DoesNotWait(HostDriver):
    def wait_value(self, stream, ptr, value):
        pass


class RaisesOnFree(HostDriver):
    def allocate(self, kind, nbytes, max_nbytes, stream):
        memory = super().allocate(kind, nbytes, max_nbytes, stream)
        free = memory.free
        memory.free = lambda: free().no_such_attribute
        return memory


class CrashesOnImport(HostDriver):
    def import_memory(self, kind, descriptor, owner, readonly):
        os.kill(os.getpid(), signal.SIGKILL)


class ClaimsReadonly(HostDriver):
    def import_memory(self, kind, descriptor, owner, readonly):
        return super().import_memory(kind, descriptor, owner, False)


class ClaimsExportable(HostDriver):
    @property
    def kinds(self):
        return {**super().kinds, "private": Kind(name="private", exportable=True)}

    def allocate(self, kind, nbytes, max_nbytes, stream):
        memory = super().allocate(kind, nbytes, max_nbytes, stream)
        if kind == "private":
            del memory._chunks[:]
        return memory


class DeniesExportable(HostDriver):
    @property
    def kinds(self):
        kinds = super().kinds
        return {**kinds, "device": replace(kinds["device"], exportable=False, reason="no reason")}


class Plugin:
    def __init__(self, driver, gpu=False, devices=1):
        class Outside(Backend):
            def devices(self):
                return [DeviceInfo(index=i, uuid=f"toy{i}", name="toy") for i in range(devices)]

            def open(self, device):
                return driver(device)

        Outside.gpu = gpu
        self._backend = Outside()

    @hookimpl
    def xipc_backend(self):
        return self._backend


class Misspelt:
    @hookimpl
    def xipc_bakcend(self):
        return None


drops_the_offset = Plugin(DropsTheOffset)
copies = Plugin(Copies)
leaks_an_fd = Plugin(LeaksAnFd)
does_not_wait = Plugin(DoesNotWait)
claims_readonly = Plugin(ClaimsReadonly)
claims_exportable = Plugin(ClaimsExportable)
denies_exportable = Plugin(DeniesExportable)
raises_on_free = Plugin(RaisesOnFree)
crashes_on_import = Plugin(CrashesOnImport)
sound = Plugin(HostDriver)
sound_gpu = Plugin(HostDriver, gpu=True)
no_devices = Plugin(HostDriver, gpu=True, devices=0)
crashes_listing = Plugin(HostDriver, gpu=True, devices=None)
misspelt = Misspelt()
