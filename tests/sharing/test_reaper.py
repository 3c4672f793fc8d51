"""`Context.with_retry` tries again when the reaper stops being busy, so that must not be early."""

import threading

import pytest

from xipc.contract.probes import eventually
from xipc.runtime.reaper import Reaper

WAIT = 15


class Target:
    pass


def job(call):
    call()
    yield from ()


# Each way to give it work, and the method that its thread calls once it has taken that work.
WORK = {
    "started": (lambda reaper, call: reaper.soon(call), "_step"),
    "dropped": (lambda reaper, call: reaper.when_dropped(Target(), job(call)), "_step"),
    "free": (lambda reaper, call: reaper.when_no_stream_waits(call), "_try_free"),
}


@pytest.mark.parametrize("work", WORK)
def test_it_is_busy_between_taking_work_from_its_queue_and_running_it(work):
    reaper, (give, method) = Reaper(), WORK[work]
    taken, go_on, done = (threading.Event() for _ in range(3))
    run = getattr(reaper, method)

    def held_up(*args):
        taken.set()
        go_on.wait(WAIT)
        return run(*args)

    setattr(reaper, method, held_up)
    reaper.when_dropped(_alive := Target(), job(int))
    assert not reaper.busy()
    give(reaper, done.set)
    assert taken.wait(WAIT)
    busy = reaper.busy()
    go_on.set()
    assert busy
    eventually(lambda: not reaper.busy(), "it is idle")
    assert done.is_set()


def test_it_is_busy_when_work_moves_to_a_queue_that_it_has_just_looked_at():
    reaper = Reaper()
    go_on, moved, end = (threading.Event() for _ in range(3))

    def free():
        go_on.wait(WAIT)
        reaper.soon(lambda: end.wait(WAIT))

    class LookedAtLate:
        """The queue of frees, for a caller of `busy` that loses the CPU before it looks there."""

        def __init__(self, frees):
            self.get, self._empty = frees.get, frees.empty

        def empty(self):
            go_on.set()
            eventually(lambda: self._empty() and not reaper._freeing.locked(), "the free has run")
            moved.set()
            return True

    reaper.when_no_stream_waits(free)
    reaper._frees = LookedAtLate(reaper._frees)
    busy = reaper.busy()
    end.set()
    assert moved.is_set()
    assert busy
