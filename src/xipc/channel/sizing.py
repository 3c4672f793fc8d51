"""How many slots a channel keeps, and their size if its sender gave none."""

from collections import deque

SMALLEST = 64 << 10
LARGEST = 1 << 38
TRANSFER_SLOT = 64 << 20
"""A transfer is cut into parts, so it needs no larger slots than this."""
_IDLE_TIMES = 5  # as long as small messages must last, before the slots of an idle channel go
_FAR_SMALLER = 8


def size_for(nbytes: int) -> int:
    """There are four sizes between two powers of 2, so messages that vary a little share one."""
    nbytes = max(nbytes, SMALLEST)
    step = 1 << nbytes.bit_length() - 3
    return nbytes + -nbytes % step


class Need:
    """What was needed in the last seconds. It looks back twice as far whenever what was given back
    is needed again, so a stream whose need comes and goes comes to rest."""

    def __init__(self, seconds: int, most_seconds: int) -> None:
        self.seconds, self.regrets, self.gave_back = seconds, 0, False
        self._recent = deque[int](maxlen=most_seconds)

    def peak(self, latest: int) -> int | None:
        """Call it each second. `None` until it has seen enough of them."""
        self._recent.append(latest)
        recent = list(self._recent)[-self.seconds :]
        return max(recent) if len(recent) == self.seconds else None

    def note_growth(self) -> None:
        if self.gave_back:
            self.seconds = min(2 * self.seconds, self._recent.maxlen or 0)
            self.regrets, self.gave_back = self.regrets + 1, False


class Sizing:
    """Slots shrink after some seconds of messages that fill no more than half of one."""

    def __init__(self) -> None:
        self._need, self._peak, self._idle = Need(2, 64), 0, 0

    def should_shrink(self, largest: int, slot_bytes: int) -> bool:
        """Call it each second, with the largest message of that second, or 0."""
        self._idle = 0 if largest else self._idle + 1
        if largest:
            peak = self._need.peak(largest) or LARGEST
            self._peak = peak if 2 * size_for(peak) <= slot_bytes else 0
        return bool(self._peak)

    def should_give_all_back(self) -> bool:
        is_idle = self._idle >= _IDLE_TIMES * self._need.seconds
        self._need.gave_back |= is_idle
        return is_idle

    def would_waste(self, nbytes: int, slot_bytes: int) -> bool:
        """Whether smaller slots should come at once, in place of one more for this message."""
        if self._need.regrets < 2 and _FAR_SMALLER * size_for(nbytes) <= slot_bytes:
            self._peak = 0
            return True
        if self._idle:
            self._need.note_growth()
        return False

    def choose(self, nbytes: int, slot_bytes: int) -> int:
        """The size from this message on."""
        size, self._peak = size_for(max(nbytes, self._peak)), 0
        if size > slot_bytes:
            self._need.note_growth()
        elif 2 * size > slot_bytes:
            return slot_bytes
        else:
            self._need.gave_back = True
        return size
