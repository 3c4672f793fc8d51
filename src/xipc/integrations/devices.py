"""The Devices of programs that never open one. Each lasts as long as its process."""

from xipc.device import Device
from xipc.runtime import fork
from xipc.runtime.context import Context, context_of, devices_of
from xipc.sharing.protocol.folders import default_folder


def device_for(purpose: str, context: Context) -> Device:
    """A Device for each `purpose`, so that one integration never revokes another's exports."""
    return _device(purpose, context, default_folder())


@fork.per_process
def _device(purpose: str, context: Context, folder: str) -> Device:
    return Device(context)


def context_with(backend: str, uuid: str) -> Context:
    """That GPU's context. If it is hidden here, GPU 0's: an import there explains the problem."""
    return context_of(backend, next((i.index for i in devices_of(backend) if i.uuid == uuid), 0))
