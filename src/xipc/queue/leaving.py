"""How a member leaves a queue: by `close`, by dropping its Queue, or by exiting."""

import os
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial

from xipc._native import ext
from xipc.backend.errors import (
    ClosedError,
    DriverError,
    InvalidHandleError,
    WaitTimeoutError,
    XipcError,
)
from xipc.queue import losses
from xipc.queue.board import Board
from xipc.queue.pages import OWNER
from xipc.runtime import exiting, fork
from xipc.runtime.deadline import Deadline, await_progress
from xipc.runtime.reaper import GRACE, IDLE, PATIENCE, Job

_CLOSED = b"the worker closed the queue without a reply"
_EXITED = b"the worker exited"


class Membership:
    """It lasts while the board does, and keeps that until the streams have written what was put."""

    def __init__(self, board: Board, queue: object) -> None:
        board.membership, self._board = self, weakref.ref(board)
        self._has_answered = False
        self._after_use = board.context.reaper.when_dropped(queue, _linger(board))
        self._resigning = threading.RLock()
        exiting.call_before_exit(self)
        if board.number != OWNER:  # whose fault ends the queue
            board.context.faults.tell(self)

    def note_fault(self, fault: str) -> None:
        with self._resigning:
            if (board := self._board()) is not None and not board.fault:
                pid, board.fault = os.getpid(), fault
                if unfinished := board.resign(pid):
                    _unheard()[self] = losses.by_a_fault(board, unfinished, "were written", fault)

    def leave(self, board: Board, why: bytes | None) -> None:
        """Give back this member's items, and cancel its requests. `why` is an exception's text.

        An entry that another thread is filling stays with that thread, until its next step fails.
        """
        board.closed = True
        board.wake_all(board.number)
        try:
            try:
                with suppress(InvalidHandleError):  # damage is no reason to stay
                    self._leave(board, why)
            finally:
                board.note_leaving()
            if why is None:
                self._answer(board)
        finally:
            board.context.reaper.start(self._after_use)

    def prepare_for_exit(self) -> None:
        """What it still holds is left to the owner, which redelivers requests too."""
        if (board := self._board()) is None:
            self._answer_for_a_fault()
            return
        try:
            with suppress(InvalidHandleError, ClosedError):  # closed: it has let go
                self._prepare_for_exit(board)
        finally:
            board.note_leaving()
        if not exiting.ends_by_an_exception():
            with suppress(ClosedError):
                self._answer(board)

    def _leave(self, board: Board, why: bytes | None) -> None:
        for entry in board.entries():
            if entry.asks:
                entry.cancel()
            with suppress(InvalidHandleError):
                entry.release(None if entry.excused else why or _CLOSED)
        if why is None and sys.exception() is None and not board.fault:
            losses.decline_the_rest(board)
        self._finish_writing(board, patiently=why is None)

    def _prepare_for_exit(self, board: Board) -> None:
        if not self._has_answered:
            self._finish_writing(board, patiently=not exiting.ends_by_an_exception())
        with suppress(XipcError):  # so that only items that are really held are redelivered
            for entry in board.entries():
                if entry.excused:
                    entry.release(None)
            Deadline(GRACE).poll(lambda: not any(each.dropped for each in board.entries()), "")
        if board.control.handed_over.value():
            for entry in board.entries():
                entry.release(_EXITED)

    def _finish_writing(self, board: Board, patiently: bool) -> None:
        """Wait for this member's streams to write what it put: exit would kill them."""
        try:
            await_progress(
                partial(unwritten, board),
                PATIENCE if patiently else GRACE,
                lambda: (
                    f"this process's stream to write {unwritten(board)} more item(s) of the "
                    f"queue {board.name!r}, which are lost if it exits first"
                ),
            )
        except WaitTimeoutError:
            if patiently:
                self._has_answered = True
                raise

    def _answer(self, board: Board) -> None:
        self._answer_for_a_fault()
        if board.number != OWNER and not self._has_answered and not board.fault:
            self._has_answered = True
            with suppress(InvalidHandleError):
                losses.answer_as_a_member(board)

    def _answer_for_a_fault(self) -> None:
        with self._resigning:
            if (loss := _unheard().pop(self, None)) is not None:
                raise loss


@fork.per_process
def _unheard() -> dict[Membership, DriverError]:
    """It keeps a member for the exit, even if its Queue has been dropped."""
    return {}


def unwritten(board: Board) -> int:
    """An item that was taken has been given back, and is whole."""
    if board.fault or board.has_failed():
        return 0
    return sum(
        group.records
        for group in board.groups()
        if group.holder == board.number
        and group.state == ext.State.READY
        and not (group.settled or group.was_taken)
    )


def _linger(board: Board) -> Job:
    """After the Queue has gone, and its items too, arrays that are kept make nobody a member."""
    with suppress(InvalidHandleError):
        while unwritten(board):
            yield IDLE / 4
    ref, has_left = weakref.ref(board), board.closed or board.number == OWNER
    del board
    while (left := ref()) and left.live:
        if not has_left and (has_left := left.only_keeps_arrays()):
            left.note_leaving()
        del left
        yield IDLE / 4
    if left is not None:
        left.let_go()
