"""Ctrl-C, and a signal handler that closes the Device, at any point of a call.

Python runs a handler as a function begins and as a call into C returns. A profile hook stands for
one at each such step in turn. The victim is another process, so a hang meets a deadline.
"""

import asyncio
import dis
import itertools
import os
import random
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import xipc
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import filled, pattern
from xipc.contract.test_waking import CountingSelector, blocked

SLOT, WAIT = 256, DEADLINE / 6
SENDS = ["send", "reserve", "send_all"]
RECEIVES = ["recv", "messages", "recv_into", "recv_all"]
TRANSFERS = {"send_all", "recv_into", "recv_all"}
SOURCES = 11
RESUME = dis.opmap["RESUME"]


@pytest.fixture(params=["host", "cuda"])
def start(request, spawn):
    return lambda: spawn(request.param)


@pytest.fixture
def long(request):
    return request.config.getoption("--xipc-long")


def at_step(step, handler, call, within=("",)):
    """Returns where the handler ran, or None if the call has fewer steps, and what it raised.

    Only the steps of modules whose names begin with one of `within` count.
    """
    steps, place = itertools.count(), []

    def hook(frame, event, argument):
        del argument  # a real handler's traceback does not keep what was called
        # A generator that is thrown into has a "call" too, at which no handler runs.
        begins = event == "call" and frame.f_code.co_code[frame.f_lasti] == RESUME
        counts = frame.f_globals.get("__name__", "").startswith(within)
        if counts and (begins or event == "c_return") and next(steps) == step:
            sys.setprofile(None)
            if frame.f_code is not at_step.__code__:
                place.append(f"step {step}, {event} in {frame.f_code.co_qualname}:{frame.f_lineno}")
                handler()

    error = None
    try:
        sys.setprofile(hook)
        try:
            call()
        finally:
            sys.setprofile(None)
    except BaseException as raised:
        error = raised
    return place[0] if place else None, error


def ctrl_c():
    raise KeyboardInterrupt


class Ends:
    """Item n has n as its meta. As a transfer it is two arrays, of which one is cut in two."""

    def __init__(self, dev, own_stream):
        self.dev, self.stream = dev, dev.stream() if own_stream else None
        self.sources = filled(dev, b"".join(pattern(2 * SLOT, n) for n in range(SOURCES)))
        self.landed = dev.alloc(2 * SLOT)
        self.options = {"stream": self.stream, "timeout": WAIT}
        self.got = []

    def named(self, buffer):
        return {"small": buffer[:64], "large": buffer[64:]}

    def sending(self, tx, way, n):
        source = self.sources[n % SOURCES * 2 * SLOT :][: 2 * SLOT]
        first, named = source[:SLOT], self.named(source)

        def reserve():
            with tx.reserve(SLOT, "uint8", n, **self.options) as out:
                self.dev.copy(out, first, self.stream)

        return {
            "send": lambda: tx.send(first, n, **self.options),
            "reserve": reserve,
            "send_all": lambda: tx.send_all(named, n, **self.options),
        }[way]

    def receiving(self, rx, way):
        """The call notes the item's number in `got`, as soon as it has the item."""
        first, named = self.landed[:SLOT], self.named(self.landed)

        def use(message):
            message.confirm(WAIT)
            self.dev.copy(first, message.data, self.stream)

        def recv():
            with rx.recv(**self.options) as message:
                self.got.append(message.meta)
                use(message)

        def messages():
            for message in rx.messages(**self.options):
                self.got.append(message.meta)
                use(message)
                break

        def recv_all():
            transfer = rx.recv_all(**self.options)
            self.got.append(transfer.meta)
            for name, view in transfer:
                self.dev.copy(named[name], view, self.stream)

        def recv_into():
            self.got.append(rx.recv_into(named, **self.options))

        calls = {"recv": recv, "messages": messages, "recv_all": recv_all, "recv_into": recv_into}
        return calls[way]

    def check(self, way):
        size, n = 2 * SLOT if way in TRANSFERS else SLOT, self.got[-1]
        landed = self.landed.read(stream=self.stream)
        assert landed[:size] == pattern(2 * SLOT, n % SOURCES)[:size], f"item {n} is wrong"

    def take(self, rx, way):
        try:
            self.receiving(rx, way)()
        except xipc.PeerLostError as error:
            assert "gave up the transfer" in str(error)
        else:
            self.check(way)

    def take_to_the_end(self, rx, way):
        with suppress(xipc.EndOfStreamError):
            while True:
                self.take(rx, way)
        return self.got


class TensorEnds(Ends):
    """PyTorch's tensors go through C with few steps, and some are made ahead."""

    def __init__(self, dev):
        import torch

        super().__init__(dev, own_stream=False)
        self.tensors = torch.from_dlpack(self.sources.view((SOURCES, 2 * SLOT), "uint8"))
        self.target = torch.from_dlpack(self.landed.view(2 * SLOT, "uint8"))[:SLOT]

    def sending(self, tx, way, n):
        tensor = self.tensors[n % SOURCES, :SLOT].clone()

        def reserve():
            with tx.reserve(SLOT, "uint8", n, "torch", timeout=WAIT) as out:
                out.copy_(tensor)

        return reserve if way == "reserve" else lambda: tx.send(tensor, n, timeout=WAIT)

    def receiving(self, rx, way):
        def recv():
            with rx.recv("torch", WAIT) as message:
                self.got.append(message.meta)
                self.target.copy_(message.data)

        return recv


def counterpart(way):
    if way in SENDS:
        return "recv_into" if way in TRANSFERS else "recv"
    return "send_all" if way in TRANSFERS else "send"


def interrupt_each_step(ends, way, policy, selected, stride):
    tx, rx = ends.dev.sender("ring", SLOT, 12, policy), ends.dev.receiver("ring")
    send, receive = (way, counterpart(way)) if way in SENDS else (counterpart(way), way)
    ends.sending(tx, send, 0)()
    ends.take(rx, receive)
    fd = rx.fileno() if selected else None
    for step in itertools.count(0, stride):
        n = 2 * step + 1
        ends.got.clear()
        if way in RECEIVES:
            ends.sending(tx, send, n)()
        call = ends.sending(tx, way, n) if way in SENDS else ends.receiving(rx, way)
        place, error = at_step(step, ctrl_c, call)
        try:
            assert isinstance(error, KeyboardInterrupt | None), repr(error)
            del error
            ends.sending(tx, send, n + 1)()
            assert not selected or select.select([fd], [], [], WAIT)[0], "the fd is silent"
            while n + 1 not in ends.got:
                if policy == "latest":  # a message counts until the stream's work on it is done
                    ends.landed.read(stream=ends.stream)
                ends.take(rx, receive)
            may_be_lost = way not in ("recv", "messages") or policy == "latest"
            assert ends.got == [n, n + 1] or (may_be_lost and ends.got == [n + 1]), ends.got
            assert rx.poll() is None
        except BaseException as failure:
            raise AssertionError(f"{way}, {policy}, Ctrl-C at {place}: {failure!r}") from None
        if place is None:
            break
    return step


@pytest.mark.parametrize("ways", [SENDS, RECEIVES], ids=["sending", "receiving"])
def test_the_next_call_works_after_ctrl_c_at_any_step(start, long, ways):
    victim = start()
    for way, own_stream, policy in itertools.product(ways, (False, True), ("block", "latest")):
        if way in TRANSFERS and policy == "latest":
            continue
        thorough = long or (victim.backend == "host" and not own_stream)
        stride = 1 if thorough else 7 if way in TRANSFERS else 2
        ends, selected = victim.run(Ends, victim.dev, own_stream), own_stream != (policy == "block")
        assert victim.run(interrupt_each_step, ends, way, policy, selected, stride) > 10


def test_the_next_call_works_after_ctrl_c_at_any_step_of_a_tensors_shortcut(peer):
    ends = peer.run(TensorEnds, peer.dev)
    for way, policy in itertools.product(["send", "reserve", "recv"], ("block", "latest")):
        assert peer.run(interrupt_each_step, ends, way, policy, False, 1) > 3


def interrupt_each_async_step(dev, what):
    """On one loop that goes on after each Ctrl-C, as a notebook's does."""
    selector, other_side = CountingSelector(), ThreadPoolExecutor(1)
    loop, subject = asyncio.SelectorEventLoop(selector), blocked(what, dev, dev)
    unblocked = 0

    def unblock():
        nonlocal unblocked
        unblocked += 1
        other_side.submit(subject.unblock).result(WAIT)  # on a thread that has no hook

    async def woken():
        timer = loop.call_later(1e-3, unblock)
        try:
            return await subject.call()
        finally:
            timer.cancel()

    async def go_on(interrupted):
        await asyncio.wait([interrupted])
        assert isinstance(interrupted.exception(), KeyboardInterrupt | None)
        with suppress(xipc.WaitTimeoutError):
            while True:
                await subject.call(0)  # what the interrupted call left
        unblock()
        await asyncio.sleep(1e-3)
        before = selector.turns
        await asyncio.sleep(3e-3)
        assert selector.turns - before < 8, "the loop spins"
        assert await subject.call() == unblocked
        assert await woken() == unblocked

    def run(awaitable):
        return loop.run_until_complete(asyncio.wait_for(awaitable, WAIT))

    def until_done(task):
        """An interrupted `run_until_complete` can leave a stop queued, for the next run."""
        end = time.monotonic() + WAIT
        while not task.done():
            assert time.monotonic() < end, "the call was not woken"
            timer = loop.call_later(1e-3, loop.stop)
            try:
                loop.run_forever()
            finally:
                timer.cancel()

    run(woken())
    for step in itertools.count():
        task, ours = loop.create_task(woken()), ("xipc.channel", "xipc.runtime", "xipc.sync")
        place, error = at_step(step, ctrl_c, partial(until_done, task), ours)
        try:
            assert isinstance(error, KeyboardInterrupt | None), repr(error)
            run(go_on(task))
        except BaseException as failure:
            raise AssertionError(f"{what}, Ctrl-C at {place}: {failure!r}") from None
        if place is None:
            break
    return step


@pytest.mark.parametrize("what", ["recv_async", "send_async", "wait_async"])
def test_an_event_loop_goes_on_after_ctrl_c_at_any_step_of_an_async_call(peer, what):
    assert peer.run(interrupt_each_async_step, peer.dev, what) > 20


def under_fire(count, seed, attempt):
    """Repeats `attempt` until `count` real SIGINTs have each ended one."""
    armed, hits, over = False, 0, threading.Event()

    def handler(number, frame):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    def fire():
        moments = random.Random(seed)
        while not over.wait(moments.uniform(0, 1e-3)):
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, handler)
    sys.setswitchinterval(1e-4)  # or the signals would come only where the victim sleeps
    threading.Thread(target=fire, daemon=True).start()
    end = time.monotonic() + 2 * WAIT
    try:
        while hits < count:
            assert time.monotonic() < end, f"only {hits} interrupts arrived"
            try:
                armed = True
                attempt()
                armed = False
            except KeyboardInterrupt:
                hits += 1
    finally:
        armed = False
        over.set()


def send_under_fire(ends, tx, way, count):
    numbers, finished = itertools.count(), []

    def attempt():
        ends.sending(tx, way, n := next(numbers))()
        finished.append(n)

    with tx:
        under_fire(count, 1, attempt)
        attempt()
    return finished


def receive_under_fire(ends, rx, way, stop, count):
    under_fire(count, 2, lambda: ends.take(rx, way))
    stop.set(1)
    while ends.got[-1:] != [-1]:
        ends.take(rx, way)
    return ends.got


def send_until(ends, tx, way, stop):
    for n in itertools.count():
        if stop.value:
            break
        ends.sending(tx, way, n)()
    ends.sending(tx, way, -1)()
    return n


@pytest.fixture
def interrupts(long):
    return 1000 if long else 40


def test_real_sigints_in_a_send_loop_repeat_and_damage_nothing(start, interrupts):
    victim, other = start(), start()
    for way, own_stream in itertools.product(SENDS, (False, True)):
        tx, rx = victim.dev.sender("ring", SLOT), other.dev.receiver("ring")
        ours, theirs = victim.run(Ends, victim.dev, own_stream), other.run(Ends, other.dev, False)
        other.begin(Ends.take_to_the_end, theirs, rx, counterpart(way))
        victim.begin(send_under_fire, ours, tx, way, interrupts)
        finished, got = victim.result(), other.result()
        assert got == sorted(set(got)), (way, own_stream)
        assert set(finished) <= set(got), (way, own_stream)


def test_real_sigints_in_a_receive_loop_repeat_and_damage_nothing(start, interrupts):
    victim, other = start(), start()
    for way, own_stream in itertools.product(RECEIVES, (False, True)):
        tx = other.dev.sender("ring", SLOT)
        rx = victim.dev.receiver("ring")
        stop = other.dev.signal()
        ours, theirs = victim.run(Ends, victim.dev, own_stream), other.run(Ends, other.dev, False)
        our_stop = victim.dev.import_(other.dev.export(stop))
        other.begin(send_until, theirs, tx, counterpart(way), stop)
        *got, last = victim.run(receive_under_fire, ours, rx, way, our_stop, interrupts)
        count = other.result()
        assert last == -1
        assert got == (sorted(set(got)) if way in TRANSFERS else list(range(count))), way


def prepare(dev, home, what, handle):
    """`home` is a Device that stays open."""
    if what == "import_":
        return lambda: dev.import_(handle)
    if what.startswith("export"):
        things = [dev.alloc(8), dev.signal()]
        return lambda: dev.export(things, name="things" if what == "export by name" else None)
    if what == "sender":
        return lambda: dev.sender("ring", SLOT)
    if what == "receiver":
        return lambda: dev.receiver("theirs", WAIT)
    ends = Ends(home, own_stream=False)
    sender, receiver = (dev, home) if what in SENDS else (home, dev)
    tx, rx = sender.sender("ring", SLOT, 8), receiver.receiver("ring")
    if what in SENDS:
        ends.receiver = rx  # or it would leave the channel
        return ends.sending(tx, what, 0)
    ends.sending(tx, counterpart(what), 0)()
    return rx.poll if what == "poll" else ends.receiving(rx, what)


def close_at_each_step(backend, what, handle, stride):
    wrong = []
    for step in itertools.count(0, stride):
        with xipc.open(backend) as home, xipc.open(backend) as dev:
            place, error = at_step(step, dev.close, prepare(dev, home, what, handle))
            if not isinstance(error, xipc.ClosedError | None):
                wrong.append(f"{place}: {error!r}")
            del error
        if place is None:
            break
    return step, wrong


@pytest.mark.parametrize(
    "calls",
    [SENDS, [*RECEIVES, "poll"], ["sender", "receiver"], ["export", "export by name", "import_"]],
    ids=["sending", "receiving", "opening", "sharing"],
)
def test_a_call_finishes_or_says_closed_if_a_handler_closes_its_device(dev, peer, long, calls):
    _tx, handle = dev.sender("theirs", SLOT), dev.export([dev.alloc(8), dev.signal()])
    for what in calls:
        stride = 1 if long else 7 if what in {*TRANSFERS, "sender", "receiver"} else 2
        steps, wrong = peer.run(close_at_each_step, "host", what, str(handle), stride)
        assert steps > 5, what
        assert not wrong, "\n".join([what, *wrong])
    assert not peer.output()
