"""The `pinned` and `signal` kinds on every backend: shared pages, registered in each process."""

from xipc.backend import PINNED, SIGNAL, Descriptor, Driver, Memory, VirtualMemory
from xipc.backend.memfd import MEMFD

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

    @classmethod
    def allocate(cls, driver: Driver, nbytes: int) -> "Pages":
        return cls(driver, VirtualMemory.allocate(MEMFD, nbytes, nbytes))

    @classmethod
    def from_descriptor(cls, driver: Driver, descriptor: Descriptor) -> "Pages":
        return cls(driver, VirtualMemory.from_descriptor(MEMFD, descriptor, readonly=False))

    def export(self) -> Descriptor:
        return self.mapping.export()

    def free(self) -> None:
        self._driver.unregister_host(self.host_ptr)
        self.mapping.free()
