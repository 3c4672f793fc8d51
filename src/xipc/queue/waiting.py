"""Taking a queue's steps until they succeed."""

import math
from collections.abc import Callable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import DriverError
from xipc.queue import causes
from xipc.queue.askers import Askers
from xipc.queue.board import Board
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.service.waiting import until, until_async


def until_placed(
    board: Board, entry: ext.Entry, is_reply: bool, even_if_unwanted: bool, deadline: Deadline
) -> bool:
    """False for a reply that nobody wants."""
    place = board.replies.making_room(board, partial(entry.place, even_if_unwanted))
    awaited = partial(causes.for_room, board, is_reply)
    entry.patience = min(entry.patience, deadline.timeout / 2)
    while (wanted := until(place, deadline, awaited)) is None:
        try:
            board.arena(is_reply + ext.OVERFLOW)
        except DriverError as error:
            _go_without_the_overflow(entry, awaited, error)
    return wanted


async def until_placed_async(
    board: Board, entry: ext.Entry, is_reply: bool, even_if_unwanted: bool, deadline: Deadline
) -> bool:
    """A loop's tasks get room in the order in which they ask, but none waits for a far larger."""
    line = board.for_room[is_reply, (entry.nbytes // ext.UNIT).bit_length()]
    if line.is_empty() and isinstance(at_once := entry.place(even_if_unwanted), bool):
        return at_once
    place = board.replies.making_room(board, partial(entry.place, even_if_unwanted))
    awaited = partial(causes.for_room, board, is_reply)
    entry.patience = min(entry.patience, deadline.timeout / 2)

    async def wait() -> bool:
        while (wanted := await until_async(place, deadline, awaited)) is None:
            try:
                await board.arena_async(is_reply + ext.OVERFLOW)
            except DriverError as error:
                _go_without_the_overflow(entry, awaited, error)
        return wanted

    return await line.in_turn(wait, deadline)


async def until_collected_async(
    board: Board,
    request: ext.Entry,
    stream: StreamRef,
    deadline: Deadline,
    awaited: Callable[[], str],
) -> None:
    """It takes time to join the `Askers`, so a member's first waiter does without."""
    import asyncio  # slow to import, and already loaded if this runs

    collect = board.replies.making_room(board, partial(request.collect, stream), request.record)
    if not board.awaits_a_reply:
        try:
            board.awaits_a_reply = True
            await until_async(collect, deadline, awaited)
            return
        finally:
            board.awaits_a_reply = False
    askers = board.askers.get(key := id(asyncio.get_running_loop()))
    if askers is None:
        answers = board.control.answers_of(board.number)
        askers = board.askers[key] = Askers(board, answers, board.replies)
    await askers.wait(request, deadline)
    await until_async(collect, deadline, awaited)


def _go_without_the_overflow(
    entry: ext.Entry, awaited: Callable[[], str], error: DriverError
) -> None:
    """Wait on, if there are items that will make room."""
    if entry.stuck:
        raise DriverError(f"cannot get {awaited()}. There is no memory for more: {error}") from None
    entry.patience = math.inf
