"""PyTorch's tensors, which the C module reads and makes by itself, arrive whole by every road.

Only the two peers import PyTorch. In the test's process it would change the other files' cases,
since xipc follows the streams of any framework that is loaded.
"""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import torch_device
from xipc.contract.reuse import reused_peer
from xipc.contract.waits import assert_held

SLOT = 4 << 20
LAYERS = [5, 1000, 600_000, 33, 600_000, 7]
"""In elements. C leaves the two large ones to PyTorch's allocator, and they overflow a slot."""

pytestmark = [pytest.mark.asan, pytest.mark.tsan]
peer = pytest.fixture(reused_peer)
third = pytest.fixture(reused_peer)


@pytest.fixture(autouse=True)
def _torch_reaches_the_device(peer: Peer) -> None:
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    peer.patience = 3 * DEADLINE  # PyTorch can take a minute to load from a cold disk
    if peer.run(torch_device, peer.dev) is None:
        pytest.skip(f"this PyTorch cannot use the devices of the backend {peer.backend!r}")


def numbers(dev: Device, seed: int, *shape: int, dtype: str = "float32") -> Any:
    """The same in every process. It leaves the stream idle."""
    import torch

    values = torch.randint(100, shape, generator=torch.Generator().manual_seed(seed))
    return values.to(getattr(torch, dtype)).to(torch_device(dev))


def batch(dev: Device, seed: int, strided: bool = False) -> dict[str, Any]:
    grid = numbers(dev, seed, 6, 8)
    tensors = {
        "grid": grid,
        "rows": grid[2:4],
        "ids": numbers(dev, seed, 3 + seed, dtype="int64"),
        "half": numbers(dev, seed, 2, 3, 5, dtype="bfloat16"),
        "scalar": numbers(dev, seed, dtype="uint8"),
    }
    return tensors | {"turned": grid.T, "stepped": grid[::2, 1::3]} if strided else tensors


def assert_same(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    assert list(found) == list(expected), f"got {list(found)}"
    for name, wanted in expected.items():
        got = found[name]
        forms = [(type(each), each.device, each.dtype, each.shape) for each in (got, wanted)]
        assert forms[0] == forms[1], f"{name} is {forms[0]}, not {forms[1]}"
        assert got.cpu().equal(wanted.cpu()), f"{name} has wrong values"


def assert_batch(dev: Device, found: Mapping[str, Any], seed: int, strided: bool = False) -> None:
    assert_same(found, batch(dev, seed, strided))


def test_an_export_of_tensors_arrives_as_tensors(peer: Peer, third: Peer) -> None:
    for seed in range(3):  # an exporter's first export takes another path than its later ones
        handle = peer.dev.export(peer.run(batch, peer.dev, seed, True), once=True, copy=None)
        third.run(assert_batch, third.dev, third.dev.import_(handle, "torch"), seed, True)
        with pytest.raises(xipc.StaleHandleError):
            third.dev.import_(handle, "torch")


def import_twice(dev: Device, handle: str) -> Any:
    """Gives the second import. C makes that one, as the first has just used the mapping."""
    return [dev.import_(handle, "torch", timeout=WAIT) for _ in range(2)][-1]


def test_mapped_tensors_are_imported_without_their_exporter_and_hold_the_export(
    peer: Peer, third: Peer
) -> None:
    handle = peer.dev.export(peer.run(batch, peer.dev, 1, True), copy=None)
    cold = third.dev.import_(handle, "torch")
    with peer.stopped():
        warm = third.run(import_twice, third.dev, handle)
    assert warm["grid"].data_ptr() == cold["grid"].data_ptr()
    del cold
    third.run(assert_batch, third.dev, warm, 1, True)
    assert_held(peer.dev, handle)
    del warm
    third.collect()
    peer.dev.wait_released(handle, WAIT)


def views_of_shared_memory(dev: Device) -> dict[str, Any]:
    import torch

    whole = torch.from_dlpack(dev.empty(8, "int32"))
    whole.copy_(torch.arange(8))
    return {"whole": whole, "odd": whole[1::2]}


def test_views_of_one_storage_stay_one_memory_in_both_processes(peer: Peer, third: Peer) -> None:
    ours = peer.run(views_of_shared_memory, peer.dev)
    theirs = third.run(import_twice, third.dev, peer.dev.export(ours))
    assert len({view.untyped_storage().data_ptr() for view in theirs.values()}) == 1
    theirs["odd"].neg_()
    for side in (theirs, ours):  # reading the first waits for the write
        assert side["whole"].tolist() == [0, -1, 2, -3, 4, -5, 6, -7]


def test_an_imported_tensor_can_be_passed_on(dev: Device, peer: Peer, third: Peer) -> None:
    handle = peer.dev.export(peer.run(views_of_shared_memory, peer.dev)["whole"])
    tensor = third.run(import_twice, third.dev, handle)
    with dev.alloc(32) as landed:
        dev.copy(landed, dev.import_(third.dev.export(tensor)))
        assert memoryview(landed.read()).cast("i").tolist() == list(range(8))


def send_and_overwrite(dev: Device, send: Any, seed: int, strided: bool) -> Any:
    tensors = batch(dev, seed, strided)
    outcome = send(tensors, seed, timeout=WAIT)
    for tensor in tensors.values():
        tensor.zero_()
    return outcome


def take_batch(dev: Device, take: Any, seed: int, strided: bool) -> None:
    with take("torch", WAIT) as taken:
        assert taken.meta == seed, f"got number {taken.meta}, not {seed}"
        assert_batch(dev, taken.data, seed, strided)


def ends(road: str, peer: Peer, third: Peer) -> tuple[Any, Any, Any]:
    """The peer's end and its call that sends, and the third's call that takes. Two batches fit."""
    if road == "message":
        tx = peer.dev.sender("road", 4096, slots=2)
        return tx, tx.send, third.dev.receiver("road").recv
    q = peer.dev.queue("road", create=True, nbytes=8192, max_items=2)
    return q, q.put, third.dev.queue("road").get


@pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])
@pytest.mark.parametrize("road", ["message", "item"])
def test_tensors_arrive_as_they_were_when_they_were_sent(
    peer: Peer, third: Peer, road: str, strided: bool
) -> None:
    _, send, take = ends(road, peer, third)
    for seeds in ((0, 1), (2, 3), (4, 5)):
        for seed in seeds:
            peer.run(send_and_overwrite, peer.dev, send, seed, strided)
        for seed in seeds:
            third.run(take_batch, third.dev, take, seed, strided)


def write_in_place(dev: Device, end: Any, seed: int) -> None:
    with end.reserve((4, 5), "float32", framework="torch", timeout=WAIT) as out:
        out.copy_(numbers(dev, seed, 4, 5))


def take_written(dev: Device, take: Any, seed: int) -> None:
    with take("torch", WAIT) as taken:
        assert_same({"data": taken.data}, {"data": numbers(dev, seed, 4, 5)})


@pytest.mark.parametrize("road", ["message", "item"])
def test_a_reserved_tensor_is_written_in_place(peer: Peer, third: Peer, road: str) -> None:
    end, _, take = ends(road, peer, third)
    for seed in range(5):
        peer.run(write_in_place, peer.dev, end, seed)
        third.run(take_written, third.dev, take, seed)


def reply_with_the_next(dev: Device, q: xipc.Queue) -> None:
    with q.get("torch", WAIT) as item:
        found: Any = item.data
        assert_batch(dev, found, item.meta)
        send_and_overwrite(dev, item.reply, item.meta + 1, False)


def test_a_request_of_tensors_gets_its_reply_as_tensors(peer: Peer, third: Peer) -> None:
    ours, theirs = peer.dev.queue("q", create=True, nbytes=8192), third.dev.queue("q")
    for seed in (0, 2, 4):
        request = peer.run(send_and_overwrite, peer.dev, ours.request, seed, False)
        third.run(reply_with_the_next, third.dev, theirs)
        peer.run(take_batch, peer.dev, request.result, seed + 1, False)


def layers(dev: Device, seed: int, dtype: str = "float32") -> dict[str, Any]:
    return {str(n): numbers(dev, seed + n, size, dtype=dtype) for n, size in enumerate(LAYERS)}


def refilled(dev: Device, seed: int) -> Iterator[tuple[str, Any]]:
    """Yields every layer from one tensor, which it overwrites as soon as it is resumed."""
    scratch = numbers(dev, 0, max(LAYERS))
    for name, layer in layers(dev, seed).items():
        yield name, scratch[: len(layer)].copy_(layer)
        scratch.fill_(-1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_generator_may_refill_the_tensor_that_it_sent(
    peer: Peer, third: Peer, dtype: str
) -> None:
    tx, rx = peer.dev.sender("w", SLOT, slots=2), third.dev.receiver("w")
    targets = third.run(layers, third.dev, 0, dtype)
    for seed in (10, 20):
        third.begin(rx.recv_into, targets, timeout=DEADLINE)
        tx.send_all(peer.run(refilled, peer.dev, seed), dtype=dtype, timeout=DEADLINE)
        third.result()
        third.run(assert_same, targets, third.run(layers, third.dev, seed, dtype))


def test_a_generator_may_refill_the_tensor_that_it_published(peer: Peer, third: Peer) -> None:
    pub, sub = peer.dev.publisher("w"), third.dev.subscriber("w")
    targets = third.run(layers, third.dev, 0)
    for seed in (10, 20, 30):
        pub.publish(peer.run(refilled, peer.dev, seed), timeout=WAIT)
        sub.update(targets, timeout=WAIT)
        third.run(assert_same, targets, third.run(layers, third.dev, seed))
