"""Helpers for what must still be waiting, and for calls on another thread."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import pytest

import xipc
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT


def assert_held(exporter: Any, handle: str, seconds: float = MOMENT) -> None:
    with pytest.raises(xipc.WaitTimeoutError):
        exporter.wait_released(handle, seconds)


@contextmanager
def still_waiting(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
    """Makes the call on another thread, where it must not return before the block begins."""
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, *args, **kwargs)
        time.sleep(MOMENT)
        assert not waiting.done()
        yield waiting


def on_a_fresh_thread(call: Callable[..., Any], *args: Any) -> Any:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *args).result(DEADLINE)
