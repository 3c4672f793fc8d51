"""A DLPack consumer may ask for a copy, and for one on the host."""

import ctypes
from typing import Any

import pytest

from xipc import Device
from xipc._native import ext
from xipc.contract.probes import filled

CPU, COPIED = (1, 0), 2
VIEWS = {
    "whole": ((6, "uint8"), b"abcdef"),
    "reversed": ((3, "uint16", 4, [-2]), b"efcdab"),
    "broadcast": (((2, 2), "uint8", 1, [0, 2]), b"bdbd"),
}


class Capsule:
    def __init__(self, capsule: object) -> None:
        self.ptr, device, _, self.flags = ext.read_capsule(capsule)
        self._capsule, self._device = capsule, device

    def __dlpack_device__(self) -> Any:
        return self._device


@pytest.mark.parametrize("to", [None, CPU], ids=["in place", "to the host"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_copy_is_contiguous_writable_and_the_consumers_own(
    dev: Device, view: str, to: Any
) -> None:
    buffer, (arguments, expected) = filled(dev, b"abcdef"), VIEWS[view]
    array = buffer.view(*arguments)
    copy = Capsule(array.__dlpack__(max_version=(1, 0), dl_device=to, copy=True))
    buffer.write(bytes(6))
    assert (copy.flags, copy.__dlpack_device__()) == (COPIED, to or array.__dlpack_device__())
    if copy.__dlpack_device__() == CPU:
        assert ctypes.string_at(copy.ptr, len(expected)) == expected
    else:
        landed = dev.alloc(len(expected))
        dev._context.driver.copy(landed.ptr, copy.ptr, len(expected), 0)
        assert landed.read() == expected


@pytest.mark.parametrize("copy", [None, True])
def test_an_empty_array_has_a_null_pointer(dev: Device, copy: bool | None) -> None:
    for array in (dev.empty((3, 0), "int8"), dev.alloc(8).view(0, "int8", 4)):
        assert Capsule(array.__dlpack__(copy=copy)).ptr == 0
