"""`Tensor.record_stream` on xipc's memory, with the imitation of PyTorch on the stand-in."""

import pytest

from gpu_tensors import address, new_tensor
from holdings import private_array
from in_peer import runs_in
from standins import imitation
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually, held_stream
from xipc.contract.waits import assert_held


@pytest.fixture
def imitating(spawn):
    return spawn("cuda", **imitation())


def is_reused(dev, ptr):
    return ptr in [address(x) for x in [private_array(dev, "torch", 4, "uint8")[1] for _ in "12"]]


@runs_in("imitating")
def test_record_stream_holds_a_message_for_that_streams_work(dev):
    stream, gate = held_stream(dev)
    tensor = private_array(dev, "torch", 4, "uint8")[1]
    ptr = address(tensor)
    tensor[2:].record_stream(stream)
    del tensor
    assert not is_reused(dev, ptr)
    gate.set(1)
    eventually(lambda: is_reused(dev, ptr), "its memory is used again")


def import_and_record(dev, handle, stream):
    dev.import_(handle, "torch")[2:].record_stream(stream)


def test_record_stream_holds_an_import_for_that_streams_work(imitating, spawn):
    owner, user = spawn("cuda", **imitation()), imitating
    array = owner.dev.empty(4, "uint8")
    for _ in range(2):  # the second finds it mapped
        stream, gate = user.run(held_stream, user.dev)
        user.run(import_and_record, user.dev, handle := owner.dev.export(array), stream)
        assert_held(owner.dev, handle)
        gate.set(1)
        owner.dev.wait_released(handle, DEADLINE / 2)


@runs_in("imitating")
def test_record_stream_leaves_other_tensors_to_pytorch(dev):
    private_array(dev, "torch", 4, "uint8")
    tensor, stream = new_tensor(b"data"), dev.stream()
    tensor.record_stream(stream)
    assert tensor.untyped_storage().recorded == [stream]
