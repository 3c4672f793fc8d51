"""The built-in backend: real shared memory and ordered streams, with no GPU."""

from xipc.backend import Backend, DeviceInfo, Driver, hookimpl
from xipc.host.driver import HostDriver


class HostBackend(Backend):
    gpu = False

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(index=0, uuid="host", name="host memory")]

    def open(self, device: DeviceInfo) -> Driver:
        return HostDriver(device)


@hookimpl
def xipc_backend() -> Backend:
    return HostBackend()
