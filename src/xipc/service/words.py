"""The host memory that a service shares with its members."""

import ctypes

from xipc._native import ext
from xipc.memory.buffer import Buffer
from xipc.memory.window import host_ptr_of, storage_of
from xipc.sharing.protocol.messages import malformed


class HostWords:
    """Host memory as bytes and as 64-bit words. `load` and `store` are sequentially consistent."""

    def __init__(self, buffer: Buffer, nbytes: int) -> None:
        if not (address := host_ptr_of(buffer)) or buffer.nbytes < nbytes:
            raise malformed("shared control memory is missing or too small")
        if buffer.readonly or address % 8:
            raise malformed("shared control memory is read-only or misaligned")
        self._storage, self.address = storage_of(buffer), address
        self.bytes = memoryview((ctypes.c_char * nbytes).from_address(self.address)).cast("B")
        self.words = self.bytes.cast("Q")

    def load(self, index: int) -> int:
        return ext.load_word(self.address + 8 * index)

    def store(self, index: int, value: int) -> None:
        ext.store_word(self.address + 8 * index, value)
