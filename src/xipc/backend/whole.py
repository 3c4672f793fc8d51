"""Memory that is shared whole, by a driver's opaque handle."""

from collections.abc import Callable

from xipc.backend.interface import Descriptor, Memory


class WholeMemory(Memory):
    """`handle_of(ptr)` exports it, and `release(ptr)` frees it unless a framework owns it."""

    def __init__(
        self,
        ptr: int,
        nbytes: int,
        handle_of: Callable[[int], bytes],
        release: Callable[[int], object] | None = None,
    ) -> None:
        self.ptr, self.nbytes, self._handle_of, self._release = ptr, nbytes, handle_of, release
        self.free_stalls = release is not None

    def export(self) -> Descriptor:
        return Descriptor(self._handle_of(self.ptr))

    def free(self) -> None:
        if self._release is not None:
            self._release(self.ptr)
