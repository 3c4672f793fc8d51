"""Every difference between versions of the HIP runtime that matters to xipc."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Runtime:
    release: tuple[int, int]

    @classmethod
    def from_number(cls, number: int) -> "Runtime":
        """From `hipRuntimeGetVersion`. This is HIP's own version: ROCm 10.0 has HIP 7.15."""
        return cls((number // 10_000_000, number // 100_000 % 100))

    def __str__(self) -> str:
        return "{}.{}".format(*self.release)

    @property
    def supported(self) -> bool:
        return self.release >= (6, 0)

    @property
    def shares_virtual_memory(self) -> bool:
        return self.release >= (6, 2)

    @property
    def takes_fd_by_value(self) -> bool:
        """An older `hipMemImportFromShareableHandle` takes its address, and crashes on an fd."""
        return self.release >= (7, 1)

    @property
    def tells_ipc_capability(self) -> bool:
        """Whether a pointer attribute says that `hipIpcGetMemHandle` is safe to call."""
        return self.release >= (7, 11)

    @property
    def captures_stream_operations(self) -> bool:
        """Older runtimes run a capturing stream's wait or write at once, and not in the graph."""
        return self.release >= (7, 15)
