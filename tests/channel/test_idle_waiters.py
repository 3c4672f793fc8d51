"""A waiter to which nothing happens uses under 1% of a core."""

import asyncio
import select
import threading
import time

import pytest

import standins
import xipc
from xipc.contract.peer import DEADLINE

WAITS = {
    "recv": lambda rx, tx, signal: rx.recv(),
    "recv_into": lambda rx, tx, signal: rx.recv_into({}),
    "poll": lambda rx, tx, signal: rx.poll(None),
    "select": lambda rx, tx, signal: select.select([rx], [], []),
    "xipc.wait": lambda rx, tx, signal: xipc.wait([rx]),
    "send": lambda rx, tx, signal: tx.send(None),
    "Signal.wait": lambda rx, tx, signal: signal.wait(1),
    "recv_async": lambda rx, tx, signal: asyncio.run(rx.recv_async()),
    "send_async": lambda rx, tx, signal: asyncio.run(tx.send_async(None)),
    "wait_async": lambda rx, tx, signal: asyncio.run(signal.wait_async(1)),
}
QUEUE_WAITS = {
    "get": lambda empty, full: empty.get(),
    "put": lambda empty, full: full.put(None),
    "result": lambda empty, full: empty.request(None).result(),
    "get_async": lambda empty, full: asyncio.run(empty.get_async()),
    "result_async": lambda empty, full: asyncio.run(empty.request(None).result_async()),
}


def share_of_a_core(backend, kind):
    """Of the whole process, in its quietest second: load and start-up only add to it."""
    dev = xipc.open(backend)
    _silent, rx = dev.sender(f"silent {kind}", 8), dev.receiver(f"silent {kind}")
    tx, _slow = dev.sender(f"full {kind}", 8, slots=1), dev.receiver(f"full {kind}")
    tx.send(None)
    queues = [dev.queue(f"{kind} {n}", create=True, nbytes=8, max_items=1) for n in range(2)]
    queues[1].put(None)
    arguments = (rx, tx, dev.signal()) if kind in WAITS else queues
    waiter = threading.Thread(target={**WAITS, **QUEUE_WAITS}[kind], args=arguments, daemon=True)
    waiter.start()
    time.sleep(0.3)
    shares, end = [1.0], time.monotonic() + DEADLINE / 6
    while shares[-1] >= 0.01 and time.monotonic() < end:
        used, start = time.process_time(), time.monotonic()
        time.sleep(1)
        shares.append((time.process_time() - used) / (time.monotonic() - start))
    assert waiter.is_alive()
    return min(shares)


@pytest.mark.parametrize("backend", ["host", "cuda", "hip"])
def test_an_idle_waiter_uses_under_one_percent_of_a_core(spawn, backend):
    env = standins.hip("7.2") if backend == "hip" else {}
    kinds = ["recv", "recv_async", "send_async", "wait_async", "get"]
    kinds = [*WAITS, *QUEUE_WAITS] if backend == "host" else kinds
    peers = {kind: spawn(backend, **env) for kind in kinds}
    for kind, peer in peers.items():
        peer.begin(share_of_a_core, backend, kind)
    shares = {kind: peer.result() for kind, peer in peers.items()}
    assert max(shares.values()) < 0.01, shares
