"""The processes that have joined a service, as its owner knows them."""

from collections.abc import Iterable
from typing import ClassVar

from xipc._native import ext
from xipc.backend import SIGNAL
from xipc.memory.buffer import host_buffer, new_buffer
from xipc.runtime.context import Context
from xipc.runtime.waking import Bell
from xipc.service.words import HostWords
from xipc.sharing.exporting import listing
from xipc.sharing.protocol.messages import Hello
from xipc.sharing.protocol.stats import PeerStats
from xipc.sync.counter import Counter
from xipc.sync.timeline import Timeline

READY = ext.ROW_READY
"""The first word of a `TicketHolder`'s row. It is 0 until the member has finished joining."""


class Member:
    role: ClassVar[str]
    bell: Bell | None = None
    """What the owner rings to wake it."""

    def __init__(self, id_: int, who: Hello) -> None:
        self.id, self.who = id_, who

    def __str__(self) -> str:
        return f"process {self.who.pid}, {self.who.program}"

    @property
    def title(self) -> str:
        """What logs and errors call it."""
        return f"{self.role} {self.id} ({self})"

    @property
    def is_this_process(self) -> bool:
        ours = listing.introduce()
        return (self.who.pid, self.who.container) == (ours.pid, ours.container)

    def has_joined(self) -> bool:
        """False until it has accepted its welcome, which it may refuse."""
        raise NotImplementedError

    def said_goodbye(self) -> bool:
        """Once its lease has ended, this tells a member that left from one that died."""
        raise NotImplementedError


class TicketHolder(Member):
    """A receiver or a subscriber: a member that reads the owner's memory, and says when it is done.

    For each release it writes a ticket in its `row`, and its stream raises `counter` to that.
    """

    bell: Bell

    def __init__(
        self, id_: int, who: Hello, context: Context, row_bytes: int, for_streams: bool = False
    ) -> None:
        """With `for_streams`, the member's streams can write its row too."""
        super().__init__(id_, who)
        self.row_buffer = (
            new_buffer(context, SIGNAL.name, row_bytes) if for_streams else host_buffer(row_bytes)
        )
        self.row = HostWords(self.row_buffer, row_bytes)
        self.counter = Counter(Timeline.new(context))
        self.cell = self.counter.timeline.cell
        self.bell = Bell()

    @property
    def present(self) -> bool:
        return not self.cell.failure()

    @property
    def ready(self) -> bool:
        return self.present and self.has_joined()

    def has_joined(self) -> bool:
        return bool(self.row.load(READY))

    def stats(self, lag: int, got: int, dropped: int, age: float, waited: float) -> PeerStats:
        return PeerStats(self.id, self.who.pid, self.who.program, lag, 0, got, dropped, age, waited)


def titles(members: Iterable[Member]) -> str:
    return " and ".join(dict.fromkeys(member.title for member in members))
