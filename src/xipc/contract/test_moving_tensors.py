"""PyTorch may move a CPU tensor's storage while a call waits. The copy follows it.

It all happens in a peer, which alone imports PyTorch, and which a use after free may kill.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import contents, held_stream
from xipc.contract.reuse import reused_peer
from xipc.contract.waits import still_waiting

SLOT = 4096
pytestmark = pytest.mark.asan
peer = pytest.fixture(reused_peer)


@pytest.fixture(autouse=True)
def _torch_is_installed(peer: Peer) -> None:
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    peer.patience = 3 * DEADLINE


def cpu_tensor(value: int, size: int = SLOT) -> Any:
    """It starts part of the way into its storage."""
    import torch

    return torch.full((size + 64,), value, dtype=torch.uint8)[64:]


def move_during(call: Callable[[], object], tensor: Any, unblock: Callable[[], object]) -> None:
    """A copy from the old address misses the 7s, and a copy to it leaves them."""
    with still_waiting(call) as waiting:
        tensor.share_memory_().fill_(7)
        unblock()
        waiting.result(WAIT)


def send(dev: Device) -> set[int]:
    tx, rx, tensor = dev.sender("c", SLOT, slots=1), dev.receiver("c"), cpu_tensor(1)
    tx.send(tensor)
    call = partial(tx.send, tensor[::2], timeout=WAIT)
    move_during(call, tensor, lambda: rx.recv(timeout=WAIT).release())
    with rx.recv(timeout=WAIT) as message:
        return set(contents(dev, message.data))


def put(dev: Device) -> set[int]:
    tensor = cpu_tensor(1)
    with dev.queue("q", create=True, nbytes=SLOT, max_items=1) as q:
        q.put(tensor)
        call = partial(q.put, tensor[::2], timeout=WAIT)
        move_during(call, tensor, lambda: q.get(timeout=WAIT).release())
        with q.get(timeout=WAIT) as item:
            return set(contents(dev, item.data))


def publish(dev: Device) -> set[int]:
    pub, sub, weights = dev.publisher("w", 1), dev.subscriber("w"), {"w": cpu_tensor(1)}
    pub.publish(weights)
    (block := sub.latest(timeout=WAIT)).__enter__()
    call = partial(pub.publish, weights, timeout=WAIT)
    move_during(call, weights["w"], partial(block.__exit__, None, None, None))
    sub.update(own := {"w": dev.alloc(SLOT)}, timeout=WAIT)
    return set(own["w"].read())


def send_all(dev: Device) -> set[int]:
    """The tensor takes several slots, and moves between two of them."""
    tx, rx = dev.sender("c", SLOT, slots=4), dev.receiver("c")
    tensor, own = cpu_tensor(1, 8 * SLOT), dev.alloc(8 * SLOT)
    call = partial(tx.send_all, {"w": tensor}, timeout=WAIT)
    move_during(call, tensor, partial(rx.recv_into, {"w": own}, timeout=WAIT))
    return set(own.read()[4 * SLOT :])


@pytest.mark.parametrize("call", [send, put, publish, send_all])
def test_a_source_is_read_where_it_is_after_the_wait(peer: Peer, call: Any) -> None:
    assert peer.run(_listed, call, peer.dev) == [7]


def recv_into(dev: Device) -> set[int]:
    tx, rx, tensor = dev.sender("c", SLOT), dev.receiver("c"), cpu_tensor(1, 3 * SLOT)
    call = partial(rx.recv_into, {"w": tensor}, timeout=WAIT)
    move_during(call, tensor, partial(tx.send_all, {"w": cpu_tensor(9, 3 * SLOT)}, timeout=WAIT))
    return set(tensor.tolist())


def update(dev: Device) -> set[int]:
    pub, sub, own = dev.publisher("w"), dev.subscriber("w"), {"w": cpu_tensor(1)}
    weights = {"w": dev.alloc(SLOT)}
    weights["w"].write(bytes([9]) * SLOT)
    for _ in range(2):
        pub.publish(weights)
        sub.update(own, timeout=WAIT)
    stream, gate = held_stream(dev)
    pub.publish(weights, stream=stream)
    move_during(partial(sub.update, own, timeout=WAIT), own["w"], partial(gate.set, 1))
    return set(own["w"].tolist())


@pytest.mark.parametrize("call", [recv_into, update])
def test_a_target_is_written_where_it_is_after_the_wait(peer: Peer, call: Any) -> None:
    assert peer.run(_listed, call, peer.dev) == [9]


def _listed(call: Callable[[Device], set[int]], dev: Device) -> list[int]:
    return sorted(call(dev))


def free_during_recv_into(dev: Device) -> None:
    tx, rx, tensor = dev.sender("c", SLOT), dev.receiver("c"), cpu_tensor(1)
    with still_waiting(rx.recv_into, {"w": tensor}, timeout=WAIT) as waiting:
        tensor.untyped_storage().resize_(0)
        tx.send_all({"w": cpu_tensor(9)}, timeout=WAIT)
        waiting.result(WAIT)


def test_a_storage_that_is_freed_during_the_wait_is_refused(peer: Peer) -> None:
    with pytest.raises(ValueError, match="storage was shrunk or freed while the call waited"):
        peer.run(free_during_recv_into, peer.dev)
