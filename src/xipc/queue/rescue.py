"""Making room for a worker's reply while the client waits elsewhere, as on a pipe or another queue.

No call of the client's would set its replies aside then. So a thread does, if it takes no result
for a while.
"""

import threading
import weakref
from contextlib import suppress
from functools import partial

from xipc.backend.errors import XipcError
from xipc.queue import own_replies
from xipc.queue.board import Board
from xipc.runtime import fork
from xipc.runtime.daemons import start_daemon
from xipc.runtime.exiting import Stage, at_exit
from xipc.runtime.reaper import GRACE, Job


@fork.per_process
def _rescuing() -> threading.Lock:
    """Exit takes it for good, so that no thread is halted inside a driver, or holding a lock."""
    lock, born = threading.Lock(), fork.generation
    at_exit(lambda: born == fork.generation and lock.acquire(timeout=GRACE), Stage.PARK_THREADS)
    return lock


def stand_by(board: Board) -> None:
    board.context.reaper.start(_watch(weakref.ref(board), _rescuing()))
    board.replies.is_watched = True  # only now, in case Ctrl-C came first


def _watch(ref: weakref.ref[Board], rescuing: threading.Lock) -> Job:
    while True:
        yield own_replies.PATIENCE
        if (board := ref()) is None or board.closed:
            return
        was_taking, board.replies.is_taking = board.replies.is_taking, False
        if board.live and not (was_taking or rescuing.locked()):
            with suppress(XipcError, RuntimeError):  # the latter if there is no thread to be had
                if own_replies.a_worker_waits(board, None):
                    start_daemon("xipc-replies", partial(_rescue, board, rescuing))
        del board


def _rescue(board: Board, rescuing: threading.Lock) -> None:
    """Not on the reaper's thread, which an allocation could hold up."""
    with rescuing, suppress(XipcError):  # the next attempt may find memory
        board.context.driver.enter_background()
        board.replies.set_all_aside()
