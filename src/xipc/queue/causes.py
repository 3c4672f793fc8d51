"""Saying whom a time-out has waited for."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import TypeVarTuple

from xipc._native import ext
from xipc.queue.board import Board
from xipc.queue.pages import OWNER
from xipc.runtime.deadline import Deadline
from xipc.runtime.wording import some_of

_Args = TypeVarTuple("_Args")
_MOST_NAMED = 4
_FEW_RECORDS, _FEW_MEMBERS = 256, 16
_FRESH_FOR = 0.1


def _kept_a_moment(find: Callable[[Board, *_Args], str]) -> Callable[[Board, *_Args], str]:
    """For words that look at all records or members. Programs poll, and tasks time out together."""

    @wraps(find)
    def get(board: Board, /, *args: *_Args) -> str:
        if (last := board.last_words.get(key := (find, *args))) and last[1].left():
            return last[0]
        words = find(board, *args)
        if board.counts().records > _FEW_RECORDS or board.control.size() > _FEW_MEMBERS:
            board.last_words[key] = words, Deadline(_FRESH_FOR)
        return words

    return get


def _named(board: Board, numbers: Iterable[int]) -> str:
    rows = (board.control.member(number) for number in dict.fromkeys(numbers) if number)
    names = dict.fromkeys(map(str, rows))
    return some_of(names, _MOST_NAMED, str) if names else ""


@_kept_a_moment
def _who_must_take(board: Board, what: str) -> str:
    named = _named(board, (m.number for m in board.control.members() if m.consumes and not m.left))
    if named:
        return f"{named} must take {what}"
    return f"the queue of {_named(board, [OWNER])} has no consumer to take {what}"


@_kept_a_moment
def _who_must_make_room(board: Board, is_reply: bool) -> str:
    both = board.groups()
    groups = [group for group in both if group.is_reply == is_reply]
    placed = (group for group in groups if ext.State.FILLING <= group.state < ext.State.KEPT)
    held = _named(board, (g.holder for g in placed if g.state != ext.State.READY or not g.settled))
    causes = [f"{held} must finish with what is held there"] if held else []
    if not is_reply and any(group.state == ext.State.READY for group in groups):
        causes.append(_who_must_take(board, "the items that wait"))
    unread = ext.State.READY if is_reply else ext.State.SPENT
    if askers := _named(board, (group.asker for group in groups if group.state == unread)):
        causes.append(f"{askers} must take the replies that have come")
    in_hand = (g.holder for g in both if g.is_reply and g.state == ext.State.TAKEN)
    if not is_reply and (holders := _named(board, in_hand)):
        causes.append(f"{holders} must release the replies in hand")
    if waiters := _named(board, (g.holder for g in groups if g.state == ext.State.WAITING)):
        causes = causes or [f"{waiters} asked first"]
    kept = [group for group in groups if group.state == ext.State.KEPT]
    if keepers := _named(board, (group.holder for group in kept)):
        nbytes = sum(group.units for group in kept) * ext.UNIT
        causes.append(f"{keepers} must drop the arrays that keep {nbytes} of those bytes")
    return "; ".join(causes)


def for_room(board: Board, is_reply: bool) -> str:
    totals, causes = board.counts(), _who_must_make_room(board, is_reply)
    units = totals.reply_units if is_reply else totals.item_units
    used = f"{units * ext.UNIT} of {board.capacities[is_reply]} bytes"
    if is_reply:
        return f"room for a reply, with {used} in use: {causes}"
    used += f" and {totals.in_use} of {board.max_items} items"
    return f"room in the queue, with {used} in use: {causes}"


@_kept_a_moment
def for_an_item(board: Board) -> str:
    groups = [g for g in board.groups() if not g.is_reply and g.state < ext.State.KEPT]
    unwritten = (
        g
        for g in groups
        if g.state == ext.State.FILLING or (g.state == ext.State.READY and not g.settled)
    )
    if filling := _named(board, (group.holder for group in unwritten)):
        return f"an item: {filling} must finish writing one"
    if board.counts().phase:
        holders = _named(board, (group.holder for group in groups))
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
