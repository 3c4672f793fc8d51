"""An xipc.Array in NumPy, PyTorch and JAX, on the host."""

import gc
import time

import numpy as np
import pytest
import torch

from xipc.contract.probes import MOMENT, eventually, filled, held_stream, is_allocated
from xipc.contract.waits import still_waiting

pytestmark = pytest.mark.asan


class Unversioned:
    """Shows an array as producers did before DLPack 1.0."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)


def test_both_kinds_of_capsule_are_given(dev):
    array = dev.empty((2, 3), "float32")
    assert '"dltensor"' in repr(array.__dlpack__())
    assert '"dltensor_versioned"' in repr(array.__dlpack__(max_version=(1, 0)))
    for source in (array, Unversioned(array)):
        assert np.from_dlpack(source).ctypes.data == array.ptr
        assert torch.from_dlpack(source).data_ptr() == array.ptr


def test_a_view_has_numpys_meaning(dev):
    data = bytes(range(96))
    array = filled(dev, data).view((3, 2), np.int16, offset=40, strides=(-16, 6))
    assert (array.shape, array.strides) == ((3, 2), (-16, 6))
    assert (array.dtype, array.nbytes) == ("int16", 12)
    assert (np.asarray(array) == np.ndarray((3, 2), np.int16, data, 40, (-16, 6))).all()


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.bfloat16, "bfloat16"),
        (torch.float8_e4m3fn, "float8_e4m3fn"),
        (np.dtype("u2"), "uint16"),
        (np.bool_, "bool"),
        (float, "float64"),
        ("complex64", "complex64"),
    ],
)
def test_a_frameworks_dtype_is_understood(dev, dtype, name):
    array = dev.empty(3, dtype)
    assert (array.dtype, torch.from_dlpack(array).dtype) == (name, getattr(torch, name))


@pytest.mark.parametrize("take", [torch.from_dlpack, np.from_dlpack, lambda a: a.__dlpack__()])
def test_a_consumer_or_an_unused_capsule_holds_the_memory_until_it_goes(dev, take):
    with dev.empty(8, "int8") as array:
        ptr, taken = array.ptr, take(array)
    time.sleep(MOMENT)
    assert is_allocated(dev, ptr)
    del taken
    gc.collect()
    eventually(lambda: not is_allocated(dev, ptr), "it is freed")


def test_a_readonly_import_is_flagged(dev, peer):
    array = dev.import_(peer.dev.export(peer.dev.empty(4, "int8"), readonly=True))
    assert not np.from_dlpack(array).flags.writeable


def test_a_cpu_consumer_waits_for_a_pending_copy(dev):
    array, (stream, gate) = filled(dev, b"old").view(3, "uint8"), held_stream(dev)
    dev.copy(array, np.frombuffer(b"new", np.uint8), stream)
    with still_waiting(lambda: np.from_dlpack(array).tobytes()) as seen:
        gate.set(1)
        assert seen.result(30) == b"new"


def test_what_cannot_be_given_is_refused(dev):
    array = dev.empty(4, "int8")
    assert not hasattr(array, "__cuda_array_interface__")
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("consumer", [np, torch], ids=["numpy", "torch"])
def test_a_consumer_can_ask_for_its_own_copy_of_a_readonly_import(dev, consumer):
    array = dev.import_(dev.export(filled(dev, b"\1\2").view(2, "int8"), readonly=True))
    copy = consumer.from_dlpack(array, copy=True)
    copy += 1
    assert (copy.tolist(), np.asarray(array).tolist()) == ([2, 3], [1, 2])
