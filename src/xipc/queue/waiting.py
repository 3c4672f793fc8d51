"""Taking a queue's steps until they succeed, and saying whom a time-out waited for."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import DriverError
from xipc.queue.board import Board
from xipc.queue.line import Line
from xipc.queue.pages import OWNER
from xipc.runtime.deadline import Deadline
from xipc.runtime.wording import some_of
from xipc.service.waiting import until, until_async

_MOST_NAMED = 4


def until_placed(
    board: Board, entry: ext.Entry, is_reply: bool, even_if_unwanted: bool, deadline: Deadline
) -> bool:
    """False for a reply that nobody wants."""
    place, awaited = partial(entry.place, even_if_unwanted), partial(for_room, board, is_reply)
    entry.patience = min(entry.patience, deadline.timeout / 2)
    while (wanted := until(place, deadline, awaited)) is None:
        try:
            board.arena(is_reply + ext.OVERFLOW, deadline)
        except DriverError as error:
            _go_without_the_overflow(entry, awaited, error)
    return wanted


async def until_placed_async(
    board: Board, entry: ext.Entry, is_reply: bool, even_if_unwanted: bool, deadline: Deadline
) -> bool:
    """A loop's tasks get room in the order in which they ask, and only the first is woken."""
    import asyncio

    key, place = (id(asyncio.get_running_loop()), is_reply), partial(entry.place, even_if_unwanted)
    line = board.lines.get(key)
    if not (line and line.turn.locked()) and isinstance(at_once := place(), bool):
        return at_once
    line = board.lines.setdefault(key, Line())
    awaited = partial(line.words, partial(for_room, board, is_reply))
    entry.patience = min(entry.patience, deadline.timeout / 2)
    try:
        async with asyncio.timeout(
            deadline.left(math.inf) if deadline.timeout < math.inf else None
        ):
            await line.turn.acquire()
    except TimeoutError:
        raise deadline.error(awaited()) from None
    try:
        while (wanted := await until_async(place, deadline, awaited)) is None:
            try:
                await board.arena_async(is_reply + ext.OVERFLOW, deadline)
            except DriverError as error:
                _go_without_the_overflow(entry, awaited, error)
        return wanted
    finally:
        line.turn.release()


def _go_without_the_overflow(
    entry: ext.Entry, awaited: Callable[[], str], error: DriverError
) -> None:
    """Wait on, if there are items that will make room."""
    if entry.stuck:
        raise DriverError(f"cannot get {awaited()}. There is no memory for more: {error}") from None
    entry.patience = math.inf


def _named(board: Board, numbers: Iterable[int]) -> str:
    names = list(dict.fromkeys(str(board.control.member(number)) for number in numbers if number))
    return some_of(names, _MOST_NAMED, str) if names else ""


def _who_must_take(board: Board, what: str) -> str:
    named = _named(board, (m.number for m in board.control.members() if m.consumes and not m.left))
    if named:
        return f"{named} must take {what}"
    return f"the queue of {_named(board, [OWNER])} has no consumer to take {what}"


def for_room(board: Board, is_reply: bool) -> str:
    records = [record for record in board.records() if record.is_reply == is_reply]
    placed = [record for record in records if ext.State.FILLING <= record.state <= ext.State.KEPT]
    kept = [record for record in placed if record.state == ext.State.KEPT]
    busy = (r for r in placed if r.state != ext.State.READY or not r.settled)
    held = _named(board, (record.holder for record in busy if record.state != ext.State.KEPT))
    causes = [f"{held} must finish with what is held there"] if held else []
    if not is_reply and any(record.state == ext.State.READY for record in records):
        causes.append(_who_must_take(board, "the items that wait"))
    unread = ext.State.READY if is_reply else ext.State.SPENT
    if askers := _named(board, (record.asker for record in records if record.state == unread)):
        causes.append(f"{askers} must take the replies that have come")
    if waiters := _named(board, (r.holder for r in records if r.state == ext.State.WAITING)):
        causes = causes or [f"{waiters} asked first"]
    if keepers := _named(board, (record.keeper for record in kept)):
        nbytes = sum(record.units for record in kept) * ext.UNIT
        causes.append(f"{keepers} must drop the arrays that keep {nbytes} of those bytes")
    used = (
        f"{sum(record.units for record in placed) * ext.UNIT} of {board.capacities[is_reply]} bytes"
    )
    if is_reply:
        return f"room for a reply, with {used} in use: {'; '.join(causes)}"
    used += f" and {sum(record.counted for record in records)} of {board.max_items} items"
    return f"room in the queue, with {used} in use: {'; '.join(causes)}"


def for_an_item(board: Board) -> str:
    records = [r for r in board.records() if not r.is_reply and r.state < ext.State.KEPT]
    ours = (
        r
        for r in records
        if r.state == ext.State.FILLING or (r.state == ext.State.READY and not r.settled)
    )
    if filling := _named(board, (record.holder for record in ours)):
        return f"an item: {filling} must finish writing one"
    if board.counts().phase:
        holders = _named(board, (record.holder for record in records))
        return f"the end of the queue: {holders} must finish with the last items"
    producers = _named(board, (m.number for m in board.control.members() if m.put and not m.left))
    return f"an item from {producers or f'any member of the queue of {_named(board, [OWNER])}'}"


def for_a_reply(board: Board, item: int) -> str:
    records = [record for record in board.records(item) if record.state < ext.State.KEPT]
    if any(record.state == ext.State.READY and not record.is_reply for record in records):
        if all(record.settled for record in records):
            return f"a reply: {_who_must_take(board, 'the request')}"
        return f"a reply: the stream of {_named(board, [board.number])} must write the request"
    return f"a reply from {_named(board, (record.holder for record in records)) or 'its worker'}"
