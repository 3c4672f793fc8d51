"""Which imports a framework's array may have come from.

All imports of one allocation share a mapping, so an address tells only which of them reach those
bytes. Whatever is done for the array is then done for each. There may be thousands, so imports of
the very same bytes form a group, and a call spends time only on what has changed since the last.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator

from xipc.memory.storage import Storage
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.lifetime import StreamRef, Streams
from xipc.runtime.weak import still_alive

Spans = tuple[tuple[int, int], ...]

_MANY_STREAMS = 16
_numbers = itertools.count(1)
_lock = fork.per_process(threading.RLock)


class _Twin(weakref.ref[Storage]):
    __slots__ = ("group", "number")
    group: "Twins"
    number: int


class Twins:
    """The imports that reach exactly `spans` of a block. A call on the group acts on them all."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        self.members: dict[int, _Twin] = {}
        """By number, oldest first."""
        self._tracked: dict[Hashable, int] = {}
        """For each stream, the newest member that has tracked it. All older ones have too."""
        self._users: dict[Hashable, set[int]] = {}
        """For a stream's key, the members that have been used on it."""
        self._copied_into: set[int] = set()
        """The members into which xipc has enqueued a copy that may be unfinished."""

    def newest(self) -> Storage | None:
        alive = (member() for member in reversed(self.members.values()))
        return next(filter(None, alive), None)

    def use(self, stream: StreamRef) -> None:
        """Keep every member until `stream` is done with it."""
        # The driver reuses a closed stream's handle, so tell streams apart by their keeper too.
        identity = stream.context, stream.handle, getattr(stream.owner, "xipc_number", 0)
        with _lock():
            tracked, newest = self._tracked.get(identity, 0), next(reversed(self.members), 0)
            newer = itertools.takewhile(tracked.__lt__, reversed(self.members))
            for storage in list(self._alive(newer)):
                storage.lifetime.track(stream)
                self.note_streams(storage)
            if identity not in self._tracked and len(self._tracked) >= _MANY_STREAMS:
                del self._tracked[next(iter(self._tracked))]
            self._tracked[identity] = newest

    def hand_to(self, stream: StreamRef) -> None:
        for storage in self._waited_for(stream):
            storage.hand_to(stream)
        self.use(stream)

    def streams(self) -> Streams:
        found = {}
        with _lock():
            for key, numbers in list(self._users.items()):
                refs = (storage.lifetime.streams.get(key) for storage in self._alive(numbers))
                if stream := next(filter(None, refs), None):
                    found[key] = stream
                else:
                    del self._users[key]
        return found

    def note_streams(self, storage: Storage) -> None:
        with _lock():
            for key in list(storage.lifetime.streams):
                if key not in self._users and len(self._users) >= _MANY_STREAMS:
                    self.streams()  # drops those that were closed
                self._users.setdefault(key, set()).add(storage.twin_number)

    def note_copy(self, storage: Storage) -> None:
        with _lock():
            self._copied_into.add(storage.twin_number)

    def remove(self, number: int) -> None:
        del self.members[number]
        for numbers in (self._copied_into, *self._users.values()):
            numbers.discard(number)

    def _alive(self, numbers: Iterable[int]) -> Iterator[Storage]:
        return filter(None, (self.members[number]() for number in numbers))

    def _waited_for(self, stream: StreamRef) -> list[Storage]:
        if not self._copied_into or stream.is_capturing():
            return []
        with _lock():
            waited_for = [s for s in self._alive(self._copied_into) if s.awaits_a_copy()]
            self._copied_into = {storage.twin_number for storage in waited_for}
        return waited_for


class _Groups:
    """One block's groups, by the bytes that they reach.

    A span of up to 2**n bytes is filed under n and under its start divided by 2**n, so the spans
    around a byte lie in two buckets for each n.
    """

    def __init__(self) -> None:
        self.groups: dict[Spans, Twins] = {}
        self._buckets: dict[int, dict[int, set[tuple[int, int, Twins]]]] = {}
        self._ended: deque[_Twin] = deque()

    def add(self, storage: Storage) -> None:
        spans = merged(zip(storage.extents[::2], storage.extents[1::2], strict=True))
        if (group := self.groups.get(spans)) is None:
            group = self.groups[spans] = Twins(spans)
            for low, high in spans:
                buckets = self._buckets.setdefault(n := (high - low).bit_length(), {})
                buckets.setdefault(low >> n, set()).add((low, high, group))
        member = _Twin(storage, self._ended.append)
        member.group, member.number = group, next(_numbers)
        group.members[member.number] = member
        storage.twin_number, storage.twins = member.number, group
        group.note_streams(storage)
        if storage.copies:
            group.note_copy(storage)

    def drop_ended(self) -> None:
        while self._ended:
            member = self._ended.popleft()
            (group := member.group).remove(member.number)
            if group.members:
                continue
            del self.groups[group.spans]
            for low, high in group.spans:
                buckets = self._buckets[n := (high - low).bit_length()]
                buckets[low >> n].remove((low, high, group))
                if not buckets[low >> n]:
                    del buckets[low >> n]

    def around(self, offset: int) -> list[Twins]:
        return [
            group
            for n, buckets in self._buckets.items()
            for bucket in (offset >> n, (offset >> n) - 1)
            for low, high, group in buckets.get(bucket, ())
            if low <= offset < high
        ]


def candidates(blocks: list[Block], offset: int) -> tuple[Storage | None, list[Twins]]:
    """The best guess at the storage of an array at that byte, and the imports that it could be.

    An import that covers that byte is preferred, as only its lease keeps the byte from reuse.
    """
    if len(blocks) == 1 and blocks[0].index is None:
        users = still_alive(blocks[0].users)
        if len(users) < 2 and blocks[0].index is None:  # or another thread has just moved them
            return next(iter(users), None), []
    own, indexes = None, []
    with _lock():
        for block in blocks:
            block.index = index = block.index if isinstance(block.index, _Groups) else _Groups()
            indexes.append(index)
            for storage in still_alive(block.users):
                if storage.lease is None:
                    own = storage
                else:
                    index.add(storage)
                    block.users.discard(weakref.ref(storage))
            index.drop_ended()
        groups = [group for index in indexes for group in index.around(offset)]
        if not (groups or own):
            groups = [group for index in indexes for group in index.groups.values()]
        return own or next(filter(None, map(Twins.newest, groups)), None), groups


def merged(extents: Iterable[tuple[int, int]]) -> Spans:
    spans: list[tuple[int, int]] = []
    for low, high in sorted(extents):
        if spans and low <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], high)
        else:
            spans.append((low, high))
    return tuple(spans)
