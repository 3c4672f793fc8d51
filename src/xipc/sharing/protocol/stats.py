"""What `stats()` gives, and `xipc ls` is sent."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PeerStats:
    """One receiver, subscriber or member of a queue."""

    id: int
    pid: int
    """As that process knows itself, so in its own container."""
    program: str
    """Its script's name. If it is in another container than the owner, that follows."""
    lag: int
    """A receiver's slots to release, a subscriber's versions to go, or a member's items in hand."""
    put: int = 0
    got: int = 0
    """A member's items so far; `got` is a receiver's messages, or a subscriber's versions, too."""
    dropped: int = 0
    """The messages that a receiver has skipped, or the versions that a subscriber has."""
    age: float = 0.0
    """Seconds from the sending, publishing or putting of what it got last, until it got that."""
    waited: float = 0.0
    """Seconds for which the sender or publisher has waited for it, in all."""


@dataclass(frozen=True)
class Stats:
    """A sender's, publisher's or queue's figures. Those from `reply_bytes` on are a queue's."""

    count: int
    """The messages and transfers sent, versions published, or items put."""
    nbytes: int
    """Their arrays' bytes in all."""
    depth: int
    """The slowest peer's lag; in a queue, the items that wait for a consumer."""
    peers: list[PeerStats]
    used_bytes: int
    capacity: int
    """The GPU memory that it has, or may take, replies aside."""
    epoch: int
    """A number that differs for each sender, publisher and queue, and so after a restart."""
    reply_bytes: int = 0
    held: int = 0
    done: int = 0
    failed: int = 0
    """Requests that their worker ended with no reply."""
    cancelled: int = 0
    redelivered: int = 0
    lost: int = 0
    """Given up after `retries` redeliveries."""
    unfinished: int = 0
    """Dropped because the producer died before its stream had written them."""
