"""File descriptors that close with their last reference, and that no forked child inherits."""

import os
from typing import Self

from xipc.backend import fds
from xipc.backend.errors import os_error
from xipc.runtime import fork


class OwnedFds:
    def __init__(self, numbers: list[int]) -> None:
        self.numbers, self._born = numbers, fork.generation
        fds.note(id(self), numbers)

    @classmethod
    def pipe(cls) -> tuple[Self, Self]:
        """Its reading end, which hangs up when every copy of its writing end has been closed."""
        try:
            with fork.lock:
                reading, writing = os.pipe()
                return cls([reading]), cls([writing])
        except OSError as error:
            raise os_error("make a pipe", error) from None

    def __del__(self) -> None:
        self.close()

    def fileno(self) -> int:
        return self.numbers[0]

    def detach(self) -> int:
        """The last of them, for another owner."""
        fds.forget(id(self), self.numbers[-1:])
        return self.numbers.pop()

    def close(self) -> None:
        numbers, self.numbers = self.numbers, []
        if self._born == fork.generation:
            fds.forget(id(self), numbers)
            for fd in numbers:
                os.close(fd)
