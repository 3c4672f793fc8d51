"""Any thread may use either end of a channel. They take turns, and each message goes to one."""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import MOMENT, filled, pattern
from xipc.contract.reuse import reused_peer
from xipc.runtime.hints import Policy

SLOT, THREADS = 1024, 4
PER_THREAD = 2
WAYS = ["send", "reserve", "send_all"]
peer = pytest.fixture(reused_peer)


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    """Its threads are switched often, so that they meet in the middle of a call."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as threads:
            yield threads
    finally:
        sys.setswitchinterval(usual)


class Items:
    """Item n has n as its meta and as its bytes' seed. As a transfer it takes three slots."""

    def __init__(self, dev: Device, count: int) -> None:
        self.dev = dev
        self.whole = filled(dev, b"".join(pattern(3 * SLOT, n) for n in range(count)))

    def send(
        self, tx: xipc.Sender, way: str, n: int, stream: Any = None, timeout: float = WAIT
    ) -> None:
        source = self.whole[3 * SLOT * n :][: 3 * SLOT]
        if way == "send":
            tx.send(source[:SLOT], n, stream=stream, timeout=timeout)
        elif way == "send_all":
            tx.send_all({"w": source}, n, stream=stream, timeout=timeout)
        else:
            with tx.reserve(SLOT, "uint8", n, stream=stream, timeout=timeout) as out:
                time.sleep(0)  # lets the other threads try
                self.dev.copy(out, source[:SLOT], stream)


def send_items(dev: Device, tx: xipc.Sender, ways: list[str]) -> None:
    items = Items(dev, len(ways))
    with tx:
        for n, way in enumerate(ways):
            items.send(tx, way, n)


def take_message(dev: Device, rx: xipc.Receiver, landed: Any, stream: Any) -> int:
    with rx.recv(timeout=WAIT, stream=stream) as message:
        time.sleep(0)
        dev.copy(landed[:SLOT], message.data, stream)
    n: int = message.meta
    assert landed.read(stream=stream)[:SLOT] == pattern(3 * SLOT, n)[:SLOT], f"message {n}"
    return n


def take_transfer(rx: xipc.Receiver, landed: Any, stream: Any) -> int:
    n: int = rx.recv_into({"w": landed}, stream=stream, timeout=WAIT)
    assert landed.read(stream=stream) == pattern(3 * SLOT, n), f"transfer {n}"
    return n


def take_all(dev: Device, rx: xipc.Receiver, stream: Any = None, polls: bool = True) -> list[int]:
    landed, got = dev.alloc(3 * SLOT), list[int]()
    with suppress(xipc.EndOfStreamError):
        while True:
            form = rx.poll(WAIT) if polls else "message"
            assert form, f"nothing came after {got[-3:]}"
            try:
                if form == "message":
                    got.append(take_message(dev, rx, landed, stream))
                else:
                    got.append(take_transfer(rx, landed, stream))
            except ValueError as error:  # another thread took what `poll` had seen
                assert polls and "comes next" in str(error), error
    return got


def streams_for_threads(dev: Device) -> list[Any]:
    return [None, *(dev.stream() for _ in range(THREADS - 1))]


@pytest.mark.parametrize(
    "options",
    [{"slots": 2}, {"slots": 8}, {"policy": "latest"}, {"policy": "latest", "max_held": 3}],
    ids=["block-2", "block-8", "latest-1", "latest-3"],
)
@pytest.mark.asan
def test_each_message_goes_whole_to_one_thread(
    dev: Device, peer: Peer, pool: ThreadPoolExecutor, options: dict[str, Any]
) -> None:
    tx, rx = peer.dev.sender("items", SLOT, **options), dev.receiver("items")
    takers = [pool.submit(take_all, dev, rx, s, False) for s in streams_for_threads(dev)]
    peer.run(send_items, peer.dev, tx, ["send"] * 200)
    shares = [taker.result(DEADLINE) for taker in takers]
    got = sorted(n for share in shares for n in share)
    assert all(share == sorted(share) for share in shares)
    assert len(set(got)) == len(got) == 200 - rx.dropped
    assert got[-1] == 199
    assert "policy" in options or not rx.dropped


@pytest.mark.parametrize("slots", [1, 3])
def test_threads_share_out_transfers_and_messages(
    dev: Device, peer: Peer, pool: ThreadPoolExecutor, slots: int
) -> None:
    tx, rx = peer.dev.sender("items", SLOT, slots), dev.receiver("items")
    takers = [pool.submit(take_all, dev, rx, stream) for stream in streams_for_threads(dev)]
    peer.run(send_items, peer.dev, tx, [WAYS[byte % 3] for byte in pattern(120)])
    assert sorted(n for taker in takers for n in taker.result(DEADLINE)) == list(range(120))


@pytest.mark.parametrize("policy", ["block", "latest"])
@pytest.mark.asan
def test_threads_take_turns_to_send(
    dev: Device, peer: Peer, pool: ThreadPoolExecutor, policy: Policy
) -> None:
    tx, items = dev.sender("items", SLOT, policy=policy), Items(dev, 120)
    ways = WAYS if policy == "block" else WAYS[:2]
    rx = peer.dev.receiver("items")
    peer.begin(take_all, peer.dev, rx)

    def send_share(first: int, stream: Any) -> None:
        for n in range(first, 120, THREADS):
            items.send(tx, ways[n // THREADS % len(ways)], n, stream)

    with tx:
        list(pool.map(send_share, range(THREADS), streams_for_threads(dev), timeout=DEADLINE))
    got = peer.result()
    assert len(set(got)) == len(got) == 120 - rx.dropped
    assert policy == "latest" or len(got) == 120
    for first in range(THREADS):
        share = [n for n in got if n % THREADS == first]
        assert share == sorted(share)


@pytest.mark.parametrize("way", WAYS)
def test_a_time_out_fires_while_another_thread_has_the_sender(
    dev: Device, pool: ThreadPoolExecutor, way: str
) -> None:
    tx, rx, items = dev.sender("items", SLOT, slots=8), dev.receiver("items"), Items(dev, 3)
    with tx.reserve(SLOT, "uint8", 0) as out:
        dev.copy(out, items.whole[:SLOT])
        with pytest.raises(xipc.WaitTimeoutError, match="another thread"):
            pool.submit(items.send, tx, way, 1, None, 0.06).result(WAIT)
    pool.submit(items.send, tx, way, 2).result(WAIT)
    tx.close()
    assert take_all(dev, rx) == [0, 2]


def test_a_time_out_fires_while_another_thread_takes_a_transfer(
    dev: Device, pool: ThreadPoolExecutor
) -> None:
    tx, rx = dev.sender("items", SLOT, slots=8), dev.receiver("items")
    send_items(dev, tx, ["send_all", "send"])
    transfer = rx.recv_all(timeout=WAIT)
    with pytest.raises(xipc.WaitTimeoutError, match="another thread"):
        pool.submit(rx.recv, timeout=0.06).result(WAIT)
    waiting = pool.submit(take_all, dev, rx)
    assert [name for name, _ in transfer] == ["w"]
    assert waiting.result(WAIT) == [1]


def test_a_thread_that_sends_again_at_once_goes_behind_those_that_wait(
    dev: Device, pool: ThreadPoolExecutor
) -> None:
    tx, rx, items = dev.sender("items", SLOT, slots=16), dev.receiver("items"), Items(dev, 5)
    started = threading.Barrier(4, timeout=WAIT)

    def wait_for_a_turn(way: str, n: int) -> None:
        started.wait()
        items.send(tx, way, n)

    with tx.reserve(SLOT, "uint8", 0) as out:
        dev.copy(out, items.whole[:SLOT])
        waiters = [pool.submit(wait_for_a_turn, way, n) for n, way in enumerate(WAYS, 1)]
        started.wait()
        time.sleep(2 * MOMENT)
    items.send(tx, "send", 4)
    for waiter in waiters:
        waiter.result(WAIT)
    tx.close()
    first, *waited, last = take_all(dev, rx)
    assert (first, sorted(waited), last) == (0, [1, 2, 3], 4)


def test_a_thread_cannot_wait_for_its_own_turn(dev: Device) -> None:
    tx, items = dev.sender("items", SLOT, require_receiver=False), Items(dev, 1)
    with tx.reserve(SLOT, "uint8"):
        for way in WAYS:
            with pytest.raises(ValueError, match="middle of another message"):
                items.send(tx, way, 0)


def read_late_and_release_elsewhere(
    dev: Device, rx: xipc.Receiver, landed: Any, gate: xipc.Signal
) -> ThreadPoolExecutor:
    def read_late() -> xipc.Message:
        message = rx.recv(stream=PER_THREAD, timeout=WAIT)
        gate.wait_on(PER_THREAD, 1)
        dev.copy(landed, message.data, PER_THREAD)
        return message

    thread = ThreadPoolExecutor(1)  # its stream lasts as long as it does
    thread.submit(read_late).result(WAIT).release()
    return thread


@pytest.mark.parametrize("policy", ["block", "latest"])
@pytest.mark.asan
def test_a_release_follows_the_receiving_threads_own_default_stream(
    dev: Device, peer: Peer, policy: Policy
) -> None:
    if dev._context.driver.inline_default_stream or 2 not in dev._context.conventions.aliases:
        pytest.skip("the backend has no per-thread default stream")
    items, stream = Items(dev, 8), dev.stream()
    tx = dev.sender("items", SLOT, 1 if policy == "block" else 3, policy)
    rx, landed, gate = peer.dev.receiver("items"), peer.dev.alloc(SLOT), peer.dev.signal()
    items.send(tx, "send", 0, stream)
    thread = peer.run(read_late_and_release_elsewhere, peer.dev, rx, landed, gate)
    (opener := threading.Timer(MOMENT, gate.set, [1])).start()
    for n in range(1, 2 if policy == "block" else 8):
        items.send(tx, "send", n, stream)
    opener.join(WAIT)
    assert landed.read() == pattern(3 * SLOT, 0)[:SLOT]
    assert peer.run(take_message, peer.dev, rx, peer.dev.alloc(SLOT), None) == n
    thread.shutdown()
