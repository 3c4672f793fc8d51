"""A channel or a queue of `kind="pinned"` serves processes with a GPU and those with none."""

from collections.abc import Iterator
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.frames import send, take
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, filled, held_stream, torch_device
from xipc.contract.queues import answer, ask, result
from xipc.runtime.context import is_gpu

MIB = 1 << 20


@pytest.fixture
def plain(dev: Device) -> Iterator[Peer]:
    """A process that sees no GPU."""
    peer = Peer("host", {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""})
    yield peer
    peer.close()


def started_no_gpu() -> bool:
    from xipc.runtime import context

    return not context._gpu_started_in


@pytest.mark.parametrize("copy", [None, False])
@pytest.mark.parametrize("sender_has_a_gpu", [True, False])
def test_both_sorts_of_stage_share_a_channel(
    dev: Device, peer: Peer, plain: Peer, sender_has_a_gpu: bool, copy: bool | None
) -> None:
    sender = peer if sender_has_a_gpu else plain
    tx = sender.dev.sender("camera", kind="pinned")
    ours, theirs = dev.receiver("camera", copy=copy), plain.dev.receiver("camera", copy=copy)
    for number, nbytes in enumerate([100, MIB, 100, 3 * MIB]):
        sender.run(send, sender.dev, tx, [number], nbytes)
        assert take(dev, ours, 1) == plain.run(take, plain.dev, theirs, 1) == [number]
    assert plain.run(started_no_gpu)


@pytest.mark.parametrize("owner_has_a_gpu", [True, False])
def test_both_sorts_of_stage_share_a_queue(
    dev: Device, peer: Peer, plain: Peer, owner_has_a_gpu: bool
) -> None:
    _owned = (peer if owner_has_a_gpu else plain).dev.queue("q", True, MIB, kind="pinned")
    ours, theirs = dev.queue("q", copy=False), plain.dev.queue("q")
    request = plain.run(ask, plain.dev, theirs, 1)
    assert (answer(dev, ours), plain.run(result, plain.dev, request)) == (1, 101)
    request = ask(dev, ours, 2)
    assert (plain.run(answer, plain.dev, theirs), result(dev, request)) == (2, 102)
    assert plain.run(started_no_gpu)


def test_a_stage_with_no_gpu_gets_only_what_the_stream_has_finished(
    dev: Device, plain: Peer
) -> None:
    tx, rx = dev.sender("camera", kind="pinned"), plain.dev.receiver("camera")
    source, (slow, gate) = filled(dev, b"late"), held_stream(dev)
    tx.send(source, stream=slow)
    assert rx.poll(MOMENT) is None
    gate.set(1)
    assert plain.run(contents, plain.dev, rx.recv(timeout=WAIT).data) == b"late"


def test_a_slot_is_kept_until_a_gpu_stages_stream_has_read_it(dev: Device, plain: Peer) -> None:
    tx = plain.dev.sender("camera", 4, slots=1, kind="pinned")
    rx, landed, (slow, gate) = dev.receiver("camera"), dev.alloc(4), held_stream(dev)
    tx.send(plain.run(filled, plain.dev, b"kept"))
    with rx.recv(timeout=WAIT, stream=slow) as message:
        dev.copy(landed, message.data, slow)
    with pytest.raises(xipc.WaitTimeoutError):
        tx.send(plain.run(filled, plain.dev, b"next"), timeout=MOMENT)
    gate.set(1)
    assert landed.read(stream=slow) == b"kept"


@pytest.mark.parametrize("copy", [None, True])
def test_pytorch_gets_host_tensors_whether_or_not_they_are_copies(
    dev: Device, copy: bool | None
) -> None:
    if (place := torch_device(dev)) is None:
        pytest.skip("PyTorch cannot compute on this device")
    import torch

    tx, rx = dev.sender("camera", kind="pinned"), dev.receiver("camera", copy=copy)
    q = dev.queue("q", True, MIB, retries=0, kind="pinned", copy=copy)
    values = torch.arange(1000, device=place) * 2
    tx.send({"frame": values, "turned": values.view(10, 100).T, "on the host": values.cpu()})
    with tx.reserve(1000, torch.int64, framework="torch") as out:
        out.copy_(values, non_blocking=True)
    q.put(values)
    first: Any = rx.recv("torch", WAIT).data
    others = rx.recv("torch", WAIT).data, q.get("torch", WAIT).data
    for got in (first["frame"], first["turned"].T.flatten(), first["on the host"], *others):
        assert got.device.type == "cpu"
        assert got.to(place, non_blocking=True).equal(values)


def test_a_stage_with_no_gpu_is_told_which_kind_it_could_join(dev: Device, plain: Peer) -> None:
    if not is_gpu(dev.backend) or plain.run(sees, dev.backend):
        pytest.skip("this backend's devices cannot be hidden")
    _ends = dev.sender("camera"), dev.queue("q", True, MIB)
    for join, name in ((plain.dev.receiver, "camera"), (plain.dev.queue, "q")):
        with pytest.raises(xipc.BackendUnavailableError, match='kind="pinned"'):
            join(name)


def sees(backend: str) -> bool:
    return any(each.available for each in xipc.backends() if each.name == backend)
