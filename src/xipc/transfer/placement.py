"""Where arrays lie in a slot, an arena or a snapshot."""

from collections.abc import Iterable

from xipc.memory.layout import aligned


def place(sizes: Iterable[int], used: int = 0) -> tuple[list[int], int]:
    """Lay arrays of these sizes after `used` bytes. Returns their offsets, and the new `used`.

    Each starts at an aligned offset. An empty one lies at 0, which is inside any memory.
    """
    offsets = []
    for nbytes in sizes:
        offsets.append(aligned(used) if nbytes else 0)
        used = offsets[-1] + nbytes if nbytes else used
    return offsets, used
