"""Helpers for the tests of queues. They work on local objects, and on a peer's."""

from typing import Any

import xipc
from xipc._native import ext
from xipc.contract.peer import WAIT
from xipc.contract.probes import contents, filled
from xipc.memory.window import layout_in, storage_of

KIB = 1024


def create_and_join(owner: Any, member: Any, nbytes: int, **options: Any) -> tuple[Any, Any]:
    """The queue "q", as each of two Devices has it."""
    return owner.queue("q", create=True, nbytes=nbytes, **options), member.queue("q")


def payload(dev: Any, number: int, nbytes: int = KIB) -> Any:
    return filled(dev, bytes([number]) * nbytes)


def put(dev: Any, q: Any, number: int, nbytes: int = KIB, timeout: float = WAIT) -> None:
    q.put(payload(dev, number, nbytes), number, timeout=timeout)


def ask(dev: Any, q: Any, number: int, nbytes: int = KIB, timeout: float = WAIT) -> Any:
    return q.request(payload(dev, number, nbytes), number, timeout=timeout)


def number_in(dev: xipc.Device, held: xipc.Reply) -> int:
    """What fills an item or a reply, which must be its meta too."""
    (number,) = set(contents(dev, held.data))
    assert number == held.meta
    return number


def take(dev: xipc.Device, q: xipc.Queue, timeout: float = WAIT) -> int:
    with q.get(timeout=timeout) as item:
        return number_in(dev, item)


def answer(dev: xipc.Device, q: xipc.Queue, nbytes: int = KIB) -> int:
    """Reply to the next request with its number plus 100."""
    with q.get(timeout=WAIT) as item:
        number = number_in(dev, item)
        item.reply(payload(dev, number + 100, nbytes), number + 100, timeout=WAIT)
    return number


def result(dev: xipc.Device, request: xipc.Request, timeout: float = WAIT) -> int:
    with request.result(timeout=timeout) as reply:
        return number_in(dev, reply)


def is_empty(q: xipc.Queue) -> bool:
    stats = q.stats()
    return not (stats.depth or stats.held or stats.used_bytes or stats.reply_bytes)


def waiters(q: xipc.Queue) -> int:
    """How many puts and replies have a place in the line for room."""
    return sum(record.state == ext.State.WAITING for record in q._checked().records())


def is_accounted_for(stats: xipc.Stats) -> bool:
    ended = stats.done + stats.failed + stats.cancelled + stats.lost + stats.unfinished
    return stats.count == ended + stats.depth + stats.held


def alias_of(array: xipc.Array) -> xipc.Array:
    """What a framework's view is to its array."""
    return xipc.Array(storage_of(array), 0, layout_in(array), array)


def kept_bytes(q: xipc.Queue) -> int:
    """The room that only arrays hold, after their items have ended."""
    records = q._checked().records()
    return sum(record.units * ext.UNIT for record in records if record.state == ext.State.KEPT)


def is_in_place(q: xipc.Queue, array: xipc.Array) -> bool:
    """Whether it lies in the queue's shared memory, and so is no copy."""
    arenas = [arena for arena in q._checked().arenas if arena]
    mappings = [memory for arena in arenas for memory in (arena.lendable, arena.to_read)]
    return any(0 <= array.ptr - memory.ptr < memory.nbytes for memory in mappings)
