"""What buffers, arrays, signals and events have in common."""

from typing import NoReturn, Self


class Exportable:
    __slots__ = ()

    def __enter__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"only multiprocessing can pickle an xipc.{type(self).__name__}; "
            "export it and send the handle"
        )
