"""The size of a channel's slots, if its sender gave none: it follows the messages, up and down."""

SMALLEST = 64 << 10
LARGEST = 1 << 38
TRANSFER_SLOT = 64 << 20
"""A transfer is cut into parts, so it needs no larger slots than this."""
_PATIENCE, _MOST_PATIENCE = 2, 64


def size_for(nbytes: int) -> int:
    """There are four sizes between two powers of 2, so messages that vary a little share one."""
    nbytes = max(nbytes, SMALLEST)
    step = 1 << nbytes.bit_length() - 3
    return nbytes + -nbytes % step


class Sizing:
    """Slots shrink after some seconds of messages that fill no more than half of one.

    That takes twice as long whenever they have had to grow again, so a stream with a large message
    now and then comes to rest.
    """

    def __init__(self) -> None:
        self._patience, self._has_shrunk = _PATIENCE, False
        self._seconds = self._largest = 0

    def should_shrink(self, largest: int, slot_bytes: int) -> bool:
        """Call it after each second in which messages were sent, with the largest."""
        if 2 * size_for(largest) > slot_bytes:
            self._seconds = self._largest = 0
        else:
            self._seconds, self._largest = self._seconds + 1, max(self._largest, largest)
        return self._seconds >= self._patience

    def choose(self, nbytes: int, slot_bytes: int) -> int:
        """The size from this message on."""
        size = size_for(max(nbytes, self._largest))
        if size > slot_bytes and self._has_shrunk:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._seconds = self._largest = 0
        if slot_bytes < 2 * size <= 2 * slot_bytes:
            return slot_bytes
        self._has_shrunk = size < slot_bytes
        return size
