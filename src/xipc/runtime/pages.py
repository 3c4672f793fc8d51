"""The `pinned` and `signal` kinds on every backend: shared pages, registered in each process."""

from xipc.backend import PINNED, SIGNAL, Descriptor, Driver, Memory, VirtualMemory

PAGE_KINDS = (PINNED.name, SIGNAL.name)


class Pages(Memory):
    host_ptr: int

    def __init__(self, driver: Driver, mapping: VirtualMemory) -> None:
        self._driver = driver
        self.mapping = mapping
        self.host_ptr, self.nbytes = mapping.ptr, mapping.nbytes
        self.free_stalls = not driver.inline_default_stream
        try:
            self.ptr = driver.register_host(mapping.ptr, mapping.nbytes)
        except BaseException:
            mapping.free()
            raise

    def export(self) -> Descriptor:
        return self.mapping.export()

    def free(self) -> None:
        self._driver.unregister_host(self.host_ptr)
        self.mapping.free()
