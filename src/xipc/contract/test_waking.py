"""A sleeper is woken, not polled: `fileno`, `poll`, `xipc.wait` and the `_async` calls."""

import asyncio
import select
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import (
    MOMENT,
    contents,
    eventually,
    filled,
    held_stream,
    open_files,
)
from xipc.contract.reuse import reused_peer

SLOT = 256
PROMPTLY = 0.7
"""A blocking wait looks again each second, so one that takes less was woken."""
for_each_call = pytest.mark.parametrize("call", ["recv_async", "send_async", "wait_async"])
peer = pytest.fixture(reused_peer)


def readable(rx: xipc.Receiver | int, within: float = 0) -> bool:
    return bool(select.select([rx], [], [], within)[0])


def later(function: Callable[..., object], *args: object) -> None:
    time.sleep(MOMENT / 2)
    function(*args)


def begin_later(peer: Peer, function: Callable[..., object], *args: object) -> None:
    peer.run(callable, later)  # it imports this module now, and not while the test is timing it
    peer.begin(later, function, *args)


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """A time-out of the call's own would make it look again, and so hide a lost wake-up."""
    return asyncio.run(asyncio.wait_for(coroutine, WAIT))


@pytest.mark.parametrize("policy", ["block", "latest"])
@pytest.mark.asan
def test_the_fd_is_readable_from_a_message_until_all_are_taken(
    dev: Device, peer: Peer, policy: str
) -> None:
    tx, rx = peer.dev.sender("ring", SLOT, policy=policy), dev.receiver("ring")
    fd = rx.fileno()
    for count in (1, 3, 1):
        assert not readable(fd, MOMENT / 5)
        for n in range(count):
            tx.send(None, n)
        for n in range(count) if policy == "block" else [count - 1]:
            assert readable(fd, WAIT)
            with rx.recv(timeout=WAIT) as message:
                assert message.meta == n
        eventually(lambda: rx.poll() is None and not readable(fd), "the fd is quiet")
    assert rx.fileno() == fd


@pytest.mark.parametrize("how", ["recv", "recv_async", "recv_into", "recv_all"])
def test_taking_the_last_thing_quiets_the_fd_and_the_next_wakes_it(dev: Device, how: str) -> None:
    tx, rx = dev.sender("ring", SLOT, slots=8), dev.receiver("ring")
    fd, source, landed, stream = rx.fileno(), filled(dev, b"data"), dev.alloc(4), dev.stream()

    async def await_a_message() -> None:
        waiting = asyncio.ensure_future(rx.recv_async(stream=stream))
        await asyncio.sleep(0.01)
        tx.send(source)
        source.read()  # having to wait for the copy too may leave the fd readable
        (await waiting).release()

    for _ in range(3):
        if how == "recv_async":
            run(await_a_message())
        elif how == "recv":
            tx.send(source)
            assert readable(fd, WAIT)
            rx.recv(timeout=WAIT).release()
        else:
            tx.send_all({"w": source})
            assert readable(fd, WAIT)
            if how == "recv_into":
                rx.recv_into({"w": landed}, timeout=WAIT)
            else:
                assert [name for name, _ in rx.recv_all(timeout=WAIT)] == ["w"]
        assert not readable(fd, MOMENT / 5)
    tx.send(source)
    assert readable(fd, WAIT)


@pytest.mark.parametrize("ending", ["close", "death", "disconnect"])
def test_every_ending_wakes_every_kind_of_sleeper(dev: Device, peer: Peer, ending: str) -> None:
    tx = peer.dev.sender("ring", SLOT)
    selected, polled, waited, awaited = receivers = [dev.receiver("ring") for _ in range(4)]
    error = xipc.EndOfStreamError if ending == "close" else xipc.PeerLostError
    fd = selected.fileno()
    with ThreadPoolExecutor(3) as pool:
        raising = [pool.submit(polled.poll, WAIT), pool.submit(run, awaited.recv_async())]
        waiting = pool.submit(xipc.wait, [waited], WAIT)
        assert not readable(fd, MOMENT / 2)
        if ending == "disconnect":
            for rx in receivers:
                tx.disconnect(rx.id)
        else:
            (tx.close if ending == "close" else peer.kill)()
        assert readable(fd, WAIT)
        assert waiting.result(PROMPTLY) == [waited]
        assert [type(future.exception(PROMPTLY)) for future in raising] == [error] * 2
    for _ in range(2):
        with pytest.raises(error):
            selected.poll()
        assert readable(fd)


def test_a_receiver_works_with_selectors_and_add_reader(dev: Device, peer: Peer) -> None:
    tx, rx = peer.dev.sender("ring", SLOT), dev.receiver("ring")
    with selectors.DefaultSelector() as selector:
        selector.register(rx, selectors.EVENT_READ)
        assert not selector.select(0)
        tx.send(None, "selected")
        assert [key.fileobj for key, _ in selector.select(WAIT)] == [rx]
        with rx.recv(timeout=WAIT) as message:
            assert message.meta == "selected"

    async def by_callback() -> list[int]:
        loop, got = asyncio.get_running_loop(), asyncio.Queue[int]()

        def take() -> None:
            if rx.poll():
                with rx.recv(timeout=WAIT) as message:
                    got.put_nowait(message.meta)

        loop.add_reader(rx, take)
        return [await got.get() for _ in range(100)]

    peer.begin(send_numbers, tx, 100)
    assert run(by_callback()) == list(range(100))
    peer.result()


def send_numbers(tx: xipc.Sender, count: int) -> None:
    for n in range(count):
        tx.send(None, n, timeout=WAIT)
        if n % 7 == 0:
            time.sleep(1e-3)  # so that the receiver goes to sleep now and then


def test_poll_says_what_comes_next_and_takes_nothing(dev: Device, peer: Peer) -> None:
    tx, rx = peer.dev.sender("ring", SLOT, slots=8), dev.receiver("ring")
    source, landed, start = peer.run(filled, peer.dev, b"data"), dev.alloc(4), time.monotonic()
    assert (rx.poll(), rx.poll(0.05)) == (None, None)
    assert time.monotonic() - start >= 0.05
    begin_later(peer, tx.send, source, "first")
    start = time.monotonic()
    assert rx.poll(WAIT) == "message"
    assert time.monotonic() - start < PROMPTLY
    peer.result()
    tx.send_all({"w": source}, "second")
    tx.close()
    assert (rx.poll(), rx.poll(None)) == ("message", "message")
    with rx.recv(timeout=WAIT) as message:
        assert (message.meta, contents(dev, message.data)) == ("first", b"data")
    assert (rx.poll(WAIT), rx.poll()) == ("transfer", "transfer")
    assert (rx.recv_into({"w": landed}, timeout=WAIT), landed.read()) == ("second", b"data")
    with pytest.raises(xipc.EndOfStreamError):
        rx.poll()
    rx.close()
    for call in (rx.poll, rx.fileno):
        with pytest.raises(xipc.ClosedError):
            call()


def test_wait_gives_those_that_have_something_in_the_order_given(dev: Device, peer: Peer) -> None:
    senders = [peer.dev.sender(name, SLOT) for name in "abc"]
    a, b, c = receivers = [dev.receiver(name) for name in "abc"]
    assert xipc.wait(receivers, 0) == xipc.wait(receivers, 0.03) == xipc.wait([], 0) == []
    begin_later(peer, senders[1].send, None)
    start = time.monotonic()
    assert xipc.wait(iter(receivers), WAIT) == [b]
    assert time.monotonic() - start < PROMPTLY
    peer.result()
    senders[2].close()
    assert xipc.wait([c, a, b], WAIT) == [c, b]
    b.recv(timeout=WAIT).release()
    a.close()
    assert xipc.wait(receivers, WAIT) == [a, c]


def test_closing_a_receiver_wakes_its_threads(dev: Device) -> None:
    _tx, rx = dev.sender("ring", SLOT), dev.receiver("ring")
    with ThreadPoolExecutor(2) as pool:
        polling, waiting = pool.submit(rx.poll, WAIT), pool.submit(xipc.wait, [rx], WAIT)
        later(rx.close)
        assert isinstance(polling.exception(PROMPTLY), xipc.ClosedError)
        assert waiting.result(PROMPTLY) == [rx]


class Blocked(NamedTuple):
    """A call that sleeps until the other side's `unblock`. Its nth success gives n."""

    call: Callable[..., Awaitable[int]]
    unblock: Callable[[], object]
    close: Callable[[], object]


def blocked(call: str, dev: Device, other: Any) -> Blocked:
    """`other` is a Device, in this process or another."""
    if call == "wait_async":
        signal, asked = dev.signal(), list[int]()
        theirs = other.import_(dev.export(signal))

        async def wait(timeout: float | None = None) -> int:
            asked.append(value := min(set(range(1, len(asked) + 2)).difference(asked)))
            try:
                await signal.wait_async(value, timeout)
            except BaseException:
                asked.remove(value)
                raise
            return value

        return Blocked(wait, lambda: theirs.set(theirs.value + 1), signal.close)
    if call == "recv_async":
        tx, rx = other.sender("ring", SLOT), dev.receiver("ring")

        async def receive(timeout: float | None = None) -> int:
            with await rx.recv_async(timeout=timeout) as message:
                return message.seq

        return Blocked(receive, partial(tx.send, None, timeout=WAIT), rx.close)
    tx, rx = dev.sender("ring", SLOT, slots=1, require_receiver=False), other.receiver("ring")
    tx.send(None)

    async def send(timeout: float | None = None) -> int:
        return int(await tx.send_async(None, timeout=timeout)) - 1

    return Blocked(send, lambda: rx.recv(timeout=WAIT).release(), tx.close)


class CountingSelector(selectors.DefaultSelector):
    turns = 0

    def select(self, timeout: float | None = None) -> Any:
        self.turns += 1
        return super().select(timeout)


@for_each_call
def test_an_async_call_leaves_its_loop_asleep_until_a_peer_wakes_it(
    dev: Device, peer: Peer, call: str
) -> None:
    subject, selector = blocked(call, dev, peer.dev), CountingSelector()

    async def main() -> None:
        for n in (1, 2):
            task = asyncio.ensure_future(subject.call())
            await asyncio.sleep(MOMENT / 5)
            before = selector.turns
            await asyncio.sleep(MOMENT)
            assert not task.done()
            assert selector.turns - before <= 6
            subject.unblock()
            assert await asyncio.wait_for(task, WAIT) == n

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(main())


def test_send_async_leaves_its_loop_free_while_another_stream_writes_the_last_message(
    dev: Device,
) -> None:
    tx, rx = dev.sender("ring", SLOT), dev.receiver("ring")
    source, (slow, gate) = filled(dev, b"late"), held_stream(dev)
    tx.send(source, stream=slow)

    async def main() -> int:
        task = asyncio.ensure_future(tx.send_async(None, timeout=WAIT / 5))
        await asyncio.sleep(0.02)
        gate.set(1)
        return await task

    assert run(main()) == 2
    with rx.recv(timeout=WAIT) as message:
        assert contents(dev, message.data) == b"late"


@for_each_call
def test_an_async_call_that_is_cancelled_or_times_out_loses_nothing(dev: Device, call: str) -> None:
    subject = blocked(call, dev, dev)

    async def main() -> None:
        with pytest.raises(xipc.WaitTimeoutError):
            await subject.call(0.02)
        for n, as_it_is_woken in enumerate([False, True], 1):
            task = asyncio.ensure_future(subject.call())
            await asyncio.sleep(0.02)
            if as_it_is_woken:
                subject.unblock()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            if not as_it_is_woken:
                subject.unblock()
            assert await subject.call() == n

    run(main())


@for_each_call
def test_many_tasks_wait_at_once_and_outlast_those_that_are_cancelled(
    dev: Device, call: str
) -> None:
    subject = blocked(call, dev, dev)

    async def main() -> list[int]:
        tasks = [asyncio.ensure_future(subject.call()) for _ in range(40)]
        await asyncio.sleep(0.02)
        for task in tasks[30:]:
            task.cancel()
        for _ in range(30):
            await asyncio.to_thread(subject.unblock)
        return await asyncio.gather(*tasks[:30])

    assert sorted(run(main())) == list(range(1, 31))


@pytest.mark.parametrize("call", ["recv_async", "send_async"])
def test_loops_in_several_threads_share_one_end(dev: Device, peer: Peer, call: str) -> None:
    subject = blocked(call, dev, peer.dev)

    async def share() -> list[int]:
        return [await subject.call() for _ in range(30)]

    with ThreadPoolExecutor(3) as pool:
        loops = [pool.submit(run, share()) for _ in range(3)]
        for _ in range(90):
            subject.unblock()
        assert sorted(n for loop in loops for n in loop.result(DEADLINE)) == list(range(1, 91))


def test_loops_in_several_threads_wait_for_one_signal(dev: Device) -> None:
    signal, in_step, stream = dev.signal(), threading.Barrier(4, timeout=WAIT), dev.stream()

    async def follow() -> list[int]:
        seen = []
        for value in range(1, 21):
            await signal.wait_async(value)
            seen.append(signal.value)
            in_step.wait()
        return seen

    with ThreadPoolExecutor(3) as pool:
        loops = [pool.submit(run, follow()) for _ in range(3)]
        for value in range(1, 21):
            time.sleep(1e-3)
            signal.set_on(stream, value)
            in_step.wait()
        assert [loop.result(DEADLINE) for loop in loops] == [list(range(1, 21))] * 3


def test_more_signals_than_one_system_call_can_watch_each_wake_their_own_task(dev: Device) -> None:
    signals = [dev.signal() for _ in range(200)]

    async def main() -> None:
        before = open_files()
        tasks = [asyncio.ensure_future(signal.wait_async(1)) for signal in signals]
        await asyncio.sleep(MOMENT / 3)
        assert open_files() - before <= 4
        for woken, index in enumerate([0, 199, 1, 72, 73, 127, 128], 1):
            signals[index].set(1)
            await tasks[index]
            assert sum(task.done() for task in tasks) == woken
        for signal in signals:
            signal.set(1)
        await asyncio.gather(*tasks)

    run(main())


@for_each_call
@pytest.mark.parametrize("closed", ["object", "device"])
def test_closing_ends_an_async_call(dev: Device, call: str, closed: str) -> None:
    with xipc.open(dev.backend) as ours:
        subject = blocked(call, ours, dev)

        async def main() -> list[object]:
            tasks = [asyncio.ensure_future(subject.call()) for _ in range(3)]
            await asyncio.sleep(0.02)
            await asyncio.to_thread(subject.close if closed == "object" else ours.close)
            return [type(end) for end in await asyncio.gather(*tasks, return_exceptions=True)]

        assert run(main()) == [xipc.ClosedError] * 3


@for_each_call
def test_async_calls_and_their_loops_leave_no_fds(dev: Device, call: str) -> None:
    subject = blocked(call, dev, dev)

    async def main() -> None:
        task = asyncio.ensure_future(subject.call())
        await asyncio.sleep(1e-3)
        subject.unblock()
        await task
        with pytest.raises(xipc.WaitTimeoutError) as timed_out:
            await subject.call(1e-3)
        left_to_the_loops_end = asyncio.ensure_future(subject.call())
        kept.extend((timed_out.value, left_to_the_loops_end))
        await asyncio.sleep(1e-3)

    kept = list[object]()  # with their tracebacks, as a log or a reference cycle keeps them
    run(main())
    before = open_files()
    for _ in range(15):
        run(main())
    eventually(lambda: open_files() <= before, "the fds are closed", 3)
