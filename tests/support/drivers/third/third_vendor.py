"""A backend that shares none of CUDA's conventions, and whose streams cannot wait for a signal.

Its DLPack device type is the one for extensions, which PyTorch maps to a device of one's own.
Its memory and streams are the toy's, except that the CPU is not to touch that memory.
"""

from dataclasses import replace

from xipc_toy import DEVICE, ToyBackend, ToyDriver

from xipc.backend import PINNED, SIGNAL, Conventions, Driver, hookimpl

EXTENSION = 12


class ThirdConventions(Conventions):
    torch_device = "third"


class ThirdDriver(ToyDriver):
    dlpack_type = EXTENSION
    inline_default_stream = False
    wait_value, spin = Driver.wait_value, ToyDriver.wait_value

    def __init__(self, info):
        super().__init__(info)
        self._streams[0] = self._streams.pop(self.create_stream())

    @property
    def kinds(self):
        return {kind.name: kind for kind in (DEVICE, PINNED, replace(SIGNAL, stream_waits=False))}

    def conventions(self):
        return ThirdConventions()

    def allocate(self, *args):
        return out_of_reach(super().allocate(*args))

    def import_memory(self, *args):
        return out_of_reach(super().import_memory(*args))

    def stream_done(self, stream):
        return not self._streams[stream].unfinished_tasks

    def enqueue(self, stream, step):
        self._streams[stream].put(step)


def out_of_reach(memory):
    memory.host_ptr = None
    return memory


class ThirdBackend(ToyBackend):
    gpu = True

    def open(self, device):
        return ThirdDriver(device)


@hookimpl
def xipc_backend():
    return ThirdBackend()
