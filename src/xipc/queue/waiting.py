"""Taking a queue's steps until they succeed, and saying whom a time-out waited for."""

import math
from collections.abc import Iterable
from functools import partial

from xipc._native import ext
from xipc.queue.board import Board
from xipc.queue.line import Line
from xipc.queue.pages import OWNER
from xipc.runtime.deadline import Deadline
from xipc.runtime.wording import some_of
from xipc.service.waiting import until_async

_MOST_NAMED = 4


async def until_placed(
    board: Board, entry: ext.Entry, is_reply: bool, even_if_unwanted: bool, deadline: Deadline
) -> bool:
    """A loop's tasks get room in the order in which they ask, and only the first is woken."""
    import asyncio

    key, place = (id(asyncio.get_running_loop()), is_reply), partial(entry.place, even_if_unwanted)
    line = board.lines.get(key)
    if not (line and line.turn.locked()) and isinstance(wanted := place(), bool):
        return wanted
    line, awaited = board.lines.setdefault(key, Line()), partial(for_room, board, is_reply)
    try:
        async with asyncio.timeout(
            deadline.left(math.inf) if deadline.timeout < math.inf else None
        ):
            await line.turn.acquire()
    except TimeoutError:
        raise deadline.error(line.words(awaited)) from None
    try:
        return await until_async(place, deadline, partial(line.words, awaited))
    finally:
        line.turn.release()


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
    placed = [
        record for record in records if ext.State.FILLING <= record.state <= ext.State.DRAINING
    ]
    held = _named(board, (r.holder for r in placed if r.state != ext.State.READY or not r.settled))
    causes = [f"{held} must finish with what is held there"] if held else []
    if not is_reply and any(record.state == ext.State.READY for record in records):
        causes.append(_who_must_take(board, "the items that wait"))
    unread = ext.State.READY if is_reply else ext.State.SPENT
    if askers := _named(board, (record.asker for record in records if record.state == unread)):
        causes.append(f"{askers} must take the replies that have come")
    if waiters := _named(board, (r.holder for r in records if r.state == ext.State.WAITING)):
        causes = causes or [f"{waiters} asked first"]
    used = (
        f"{sum(record.units for record in placed) * ext.UNIT} of {board.capacities[is_reply]} bytes"
    )
    if is_reply:
        return f"room for a reply, with {used} in use: {'; '.join(causes)}"
    used += f" and {len(records)} of {board.max_items} items"
    return f"room in the queue, with {used} in use: {'; '.join(causes)}"


def for_an_item(board: Board) -> str:
    records = [record for record in board.records() if not record.is_reply]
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
    records = board.records(item)
    if any(record.state == ext.State.READY and not record.is_reply for record in records):
        if all(record.settled for record in records):
            return f"a reply: {_who_must_take(board, 'the request')}"
        return f"a reply: the stream of {_named(board, [board.number])} must write the request"
    return f"a reply from {_named(board, (record.holder for record in records)) or 'its worker'}"
