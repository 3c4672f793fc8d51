"""A framework's allocator can take its memory from xipc, and that is shared with no copy."""

import ctypes
import importlib
from typing import Any
from unittest import mock

import pytest

from xipc import Device
from xipc._native import ext
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import contents, eventually, filled, held_stream, torch_device
from xipc.memory import segments
from xipc.memory.layout import parse_layout

_MIB = 1 << 20
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

pytestmark = pytest.mark.usefixtures("lasting_memory")


class Segment:
    """A framework's array, in memory that it has asked xipc for as PyTorch does."""

    def __init__(self, dev: Device, nbytes: int, stream: int = 0) -> None:
        take, give_back = ext.segment_functions_at()
        self._place, self._give_back = (nbytes, dev.index, stream), give_back
        self.ptr = ctypes.CFUNCTYPE(_ADDRESS, _SIZE, _INT, _ADDRESS)(take)(*self._place)
        self._device = dev._context.dlpack_device

    def free(self) -> None:
        call = ctypes.CFUNCTYPE(None, _ADDRESS, _SIZE, _INT, _ADDRESS)(self._give_back)
        call(self.ptr, *self._place)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **options: object) -> object:
        return ext.make_capsule(True, self, self.ptr, self._device, parse_layout(4, "uint8"), 0)


def build_and_export(dev: Device) -> list[Any]:
    with segments.serving(dev._context, 0):
        model = [Segment(dev, 2 * _MIB) for _ in range(40)]
    for number, each in enumerate(model):
        dev.copy(each, filled(dev, bytes([number]) * 4).view(4, "uint8"))
    dev.export(model, "model", readonly=dev._context.lasting_kind.enforces_readonly)
    return model


def test_it_is_read_only_and_outlives_its_owner_in_a_few_mappings(
    dev: Device, peer: Peer, third: Peer
) -> None:
    _model = peer.run(build_and_export, peer.dev)
    third.dev.import_("model", keep=True)
    peer.kill()
    arrays = dev.import_("model", timeout=WAIT)
    assert [contents(dev, each)[0] for each in arrays] == list(range(40))
    assert len({dev.inspect(each).base for each in arrays}) == 2
    assert arrays[0].readonly == dev._context.lasting_kind.enforces_readonly


def test_an_expected_size_comes_in_one_piece_and_more_is_added(dev: Device) -> None:
    with segments.serving(dev._context, 80 * _MIB):
        model = [Segment(dev, 20 * _MIB) for _ in range(5)]
    found = [dev.inspect(each) for each in model]
    assert [each.nbytes for each in found] == [82 * _MIB] * 4 + [64 * _MIB]
    assert {each.kind for each in found} == {dev._context.lasting_kind.name}
    for each in model:
        each.free()


def test_a_chunk_is_freed_after_its_last_segment_and_that_ones_stream(dev: Device) -> None:
    stream, gate = held_stream(dev)
    with segments.serving(dev._context, 0):
        first, second = Segment(dev, _MIB), Segment(dev, _MIB, stream.handle)
    chunk = segments.allocation_at(first.ptr)
    assert chunk is not None
    block = ext.anchor(chunk.identity)
    del chunk
    for each in (first, second):
        assert segments.allocation_at(first.ptr)
        each.free()
        segments.collect()
    eventually(lambda: not segments.allocation_at(first.ptr), "the chunk to be dropped")
    assert block.reached
    gate.set(1)
    eventually(lambda: not block.reached, "the chunk to be freed")


def test_too_much_or_too_late_gets_no_memory(dev: Device) -> None:
    with segments.serving(dev._context, 0):
        assert Segment(dev, 1 << 46).ptr is None
    assert Segment(dev, _MIB).ptr is None


def test_lending_it_again_asks_the_driver_nothing(dev: Device, peer: Peer) -> None:
    if torch_device(dev) is None:
        pytest.skip("it needs a PyTorch that can use this device")
    torch, driver = importlib.import_module("torch"), dev._context.driver
    with segments.serving(dev._context, 0):
        weight = torch.from_dlpack(segment := Segment(dev, _MIB))
    tx, rx = dev.sender("weights"), peer.dev.receiver("weights")
    target = peer.dev.empty(4, "uint8")
    with mock.patch.object(driver, "locate", wraps=driver.locate) as asked:
        for number in (1, 2):
            peer.begin(rx.recv_into, {"w": target}, timeout=WAIT)
            tx.send_all({"w": weight.fill_(number)}, direct=True, timeout=WAIT)
            peer.result()
            assert peer.run(contents, peer.dev, target) == bytes([number]) * 4
    assert tx._checked().lender._loan is not None
    assert not asked.called
    segment.free()
