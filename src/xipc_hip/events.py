"""Events that can be asked about without ruining a graph capture.

Through 7.2, hipEventQuery ruins a capture on the event's stream, however old the record, and from
7.0 any other thread's too. Those runtimes never capture a stream's write, so there each record is
followed by a write to a word in host memory, and that is read instead.
"""

import ctypes
import mmap
import time
from collections import deque
from dataclasses import dataclass

from hip import hip

from xipc.backend import DriverEvent
from xipc_hip.calls import Error, Gpu, check, sparing_captures
from xipc_hip.entry_points import ALL_BITS, AT_LEAST

_UNTIMED = 2


class HipEvent(DriverEvent):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._event = gpu.call("create an event", hip.hipEventCreateWithFlags, _UNTIMED)
        self.handle = int(self._event)

    def record(self, stream: int) -> None:
        self._gpu.call("record an event", hip.hipEventRecord, self._event, stream)

    def done(self) -> bool:
        return self._gpu.is_done(hip.hipEventQuery, self._event)

    def wait_on(self, stream: int) -> None:
        result = self._gpu.attempt(hip.hipStreamWaitEvent, stream, self._event, 0)
        if result[0] != Error.hipErrorStreamCaptureIsolation:
            check(result, "enqueue a wait for an event")
        else:
            self._wait_without_the_event(stream)

    def _wait_without_the_event(self, stream: int) -> None:
        """Wait on the host. HIP refuses a stream's wait once the event's stream is capturing."""
        while not self.done():
            time.sleep(1e-4)

    def close(self) -> None:
        self._gpu.call("destroy an event", hip.hipEventDestroy, self._event)


@dataclass(slots=True)
class Word:
    cell: ctypes.c_uint64
    ptr: int
    expected: int = 0

    @property
    def landed(self) -> bool:
        return self.cell.value >= self.expected


class Words:
    """A pool of pinned words. One is reused only after its write lands: a late one would lower it.

    The pages are kept: unregistering one would wait for every stream, the user's included.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pages: list[mmap.mmap] = []
        self._spare: deque[Word] = deque()
        self.give_back = self._spare.append

    def take(self) -> Word:
        for _ in range(len(self._spare)):
            try:
                word = self._spare.popleft()
            except IndexError:
                break
            if word.landed:
                return word
            self._spare.append(word)
        self._pages.append(page := mmap.mmap(-1, mmap.PAGESIZE))
        cells = [ctypes.c_uint64.from_buffer(page, at) for at in range(0, len(page), 8)]
        with sparing_captures():
            ptr = self._gpu.pin(ctypes.addressof(cells[0]), len(page))
        first, *rest = (Word(cell, ptr + 8 * index) for index, cell in enumerate(cells))
        self._spare.extendleft(rest)
        return first


class WordEvent(HipEvent):
    def __init__(self, gpu: Gpu, words: Words) -> None:
        self._words = words
        self._use(words.take())
        super().__init__(gpu)

    def record(self, stream: int) -> None:
        super().record(stream)
        if not (earlier := self._word).landed:
            self._use(self._words.take())
            self._words.give_back(earlier)
        word, write = self._word, hip.hipStreamWriteValue64
        word.expected = word.cell.value + 1  # first: Ctrl-C may come just after the write
        self._gpu.call("record an event", write, stream, word.ptr, word.expected, 0)

    def done(self) -> bool:
        return self._word.landed

    def close(self) -> None:
        self._words.give_back(self._word)
        super().close()

    def _wait_without_the_event(self, stream: int) -> None:
        word, wait = self._word, hip.hipStreamWaitValue64
        if self._gpu.attempt(wait, stream, word.ptr, word.expected, AT_LEAST, ALL_BITS)[0]:
            super()._wait_without_the_event(stream)

    def _use(self, word: Word) -> None:
        self._word, self.word = word, (ctypes.addressof(word.cell), word.ptr)
