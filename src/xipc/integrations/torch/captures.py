"""Sparing a graph that the program captures while another thread pickles or unpickles tensors."""

import threading
import traceback
from multiprocessing.pool import Pool
from multiprocessing.queues import Queue

from xipc.runtime import fork
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER
from xipc.runtime.lifetime import StreamRef

_FEEDERS = Queue._feed.__code__, Pool._handle_tasks.__code__  # type: ignore[attr-defined]  # noqa: SLF001
"""What the threads run that pickle on behalf of others."""


class _Thread(threading.local):
    context: Context | None = None
    """The latest one for which this thread called `spare`."""


_thread = fork.per_process(_Thread)


def spare(context: Context) -> None:
    """Let this thread query events and map memory, which would ruin another thread's capture.

    The driver's check stays on for the main thread, where it finds the program's own mistakes.
    """
    if (thread := _thread()).context is not context:
        if threading.current_thread() is not threading.main_thread():
            context.driver.enter_background()
        thread.context = context


def wait_for_the_default_stream(context: Context) -> None:
    """Nothing may touch it while a stream that is ordered with it is being captured.

    Only a queue's or a pool's thread waits, since any other could be the one that captures.
    """
    if any(frame.f_code in _FEEDERS for frame, _ in traceback.walk_stack(None)):
        FOREVER.poll(lambda: not StreamRef(context).is_capturing(), "a graph capture")
