"""The AMD backend for xipc. Importing it loads neither the bindings nor the runtime."""

from xipc.backend import Backend, BackendUnavailableError, DeviceInfo, Driver, hookimpl


class HipBackend(Backend):
    def devices(self) -> list[DeviceInfo]:
        try:
            from xipc_hip.calls import list_devices
        except ImportError as error:
            raise BackendUnavailableError(f"hip-python cannot be imported ({error})") from error
        return list_devices()

    def open(self, device: DeviceInfo) -> Driver:
        from xipc_hip.driver import HipDriver

        return HipDriver(device)


@hookimpl
def xipc_backend() -> Backend:
    return HipBackend()
