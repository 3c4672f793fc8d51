"""The order of a process's last steps. It serves importers until its children have been joined."""

import atexit
import multiprocessing
import os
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

    def register(unused: object) -> None:
        if os.getpid() == pid:
            util.Finalize(None, finalise, exitpriority=stage)

    # A child runs its finalisers before its other threads end, so the last stages wait for atexit.
    pid, finalise = os.getpid(), call if stage > Stage.STOP_SERVING else in_the_main_process
    register(None)
    # A fork server's child forgets its finalisers after it has unpickled its arguments.
    util.register_after_fork(at_exit, register)
    if stage <= Stage.STOP_SERVING:
        atexit.register(in_a_child)


def is_failure(error: BaseException | None) -> bool:
    """Whether a `with` block that ends in `error` must tell peers that the job is unfinished."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None
