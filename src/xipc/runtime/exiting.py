"""The order of a process's last steps. It goes on serving until its children have been joined."""

import atexit
import multiprocessing
from collections.abc import Callable
from enum import IntEnum
from multiprocessing import util


class Stage(IntEnum):
    """multiprocessing's priorities. It joins children at 0, and its queues' threads at -5."""

    FINISH_WRITES = 0
    DELIVER_PICKLES = -10
    STOP_SERVING = -20
    PARK_THREADS = -30


def at_exit(call: Callable[[], object], stage: Stage) -> None:
    def in_the_main_process() -> None:
        if multiprocessing.parent_process() is None:
            call()

    def in_a_child() -> None:
        if multiprocessing.parent_process() is not None:
            call()

    if stage > Stage.STOP_SERVING:
        util.Finalize(None, call, exitpriority=stage)
    else:  # a child's finalisers run while its other threads may still be at work
        util.Finalize(None, in_the_main_process, exitpriority=stage)
        atexit.register(in_a_child)


def is_failure(error: BaseException | None) -> bool:
    """Whether leaving a `with` block by this must tell peers that the job was not finished."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None
