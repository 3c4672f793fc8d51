"""What a program does while a thread sets its replies aside. The contract has the usual course."""

import os
import signal
import sys
import threading
import time

import pytest

import xipc
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.probes import MOMENT, eventually
from xipc.contract.queues import KIB, answer, ask, create_and_join, is_empty, number_in, result
from xipc.queue import own_replies
from xipc.queue.arena import Arena


def serve(dev, q):
    answer(dev, q)
    answer(dev, q)


@pytest.fixture
def copying(dev, peer, monkeypatch):
    """A queue, two requests, and a gate at which the thread waits to copy the first reply."""

    def paused(*args):
        reached.set()
        assert gate.wait(DEADLINE)
        return copy_out(*args)

    reached, gate, copy_out = threading.Event(), threading.Event(), Arena.copy_out
    monkeypatch.setattr(own_replies, "PATIENCE", MOMENT)
    monkeypatch.setattr(Arena, "copy_out", paused)
    theirs, q = create_and_join(peer.dev, dev, 4 * KIB, reply_nbytes=KIB)
    requests = ask(dev, q, 1), ask(dev, q, 2)
    peer.begin(serve, peer.dev, theirs)
    assert reached.wait(DEADLINE)
    yield q, requests, gate
    gate.set()


def test_ctrl_c_in_result_strands_no_room(dev, peer, copying, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    q, requests, gate = copying
    main = threading.main_thread().ident
    threading.Timer(MOMENT, signal.pthread_kill, (main, signal.SIGINT)).start()
    threading.Timer(3 * MOMENT, gate.set).start()
    with pytest.raises(KeyboardInterrupt):
        requests[0].result(timeout=WAIT)
    with requests[0].result(timeout=WAIT) as reply:
        assert (number_in(dev, reply), result(dev, requests[1])) == (101, 102)
    peer.result()
    eventually(lambda: is_empty(q), "all the room is free")


def test_a_reply_whose_room_was_freed_by_close_is_not_given(peer, copying):
    q, requests, gate = copying
    q.close()
    peer.result()
    gate.set()
    eventually(lambda: all(t.name != "xipc-replies" for t in threading.enumerate()), "it has ended")
    with pytest.raises(xipc.ClosedError):
        requests[0].result(timeout=WAIT)


class Cancels:
    def __init__(self, request):
        self.request = request

    def __del__(self):
        self.request.cancel()
        os.write(1, b"cancelled")


def copy_slowly(dev):
    def slowly(*args):
        reached.set()
        time.sleep(1)
        return copy_out(*args)

    reached, copy_out, Arena.copy_out = threading.Event(), Arena.copy_out, slowly
    own_replies.PATIENCE = MOMENT
    q = dev.queue("q", create=True, nbytes=4 * KIB, reply_nbytes=KIB)
    sys.modules["__main__"].kept = q, Cancels(ask(dev, q, 1)), ask(dev, q, 2)
    assert reached.wait(DEADLINE)


def test_a_finaliser_can_cancel_at_exit(peer, spawn):
    worker = spawn()
    peer.begin(copy_slowly, peer.dev)
    worker.begin(serve, worker.dev, worker.dev.queue("q"))
    peer.result()
    assert (peer.exit(), peer.output()) == (0, "cancelled")
