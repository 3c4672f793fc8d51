"""As much of PyTorch as xipc uses, with byte tensors on the stand-in GPU.

A PyTorch without CUDA cannot make GPU tensors, so CI could not reach the paths for those.
Put this folder first on PYTHONPATH. The tests also get `empty`, `free`, `write`, `read` and
`use_stream`.
"""

import ctypes
import math
from collections import namedtuple
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, c_int, c_int32, c_int64, c_void_p, py_object
from types import SimpleNamespace

from cuda.bindings import driver as cu

strided, uint8, from_dlpack = "strided", type("uint8", (), {"is_complex": False}), None
_current_stream = 0
_Device = namedtuple("device", "type index")


def _call(function, *args):
    error, *results = function(*args)
    assert not error, error
    return results[0] if results else None


_call(cu.cuInit, 0)
_context = _call(cu.cuDevicePrimaryCtxRetain, 0)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_int64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_int64),
        ("tensor", _DLTensor),
    )


class Storage:
    device, is_shared, share_memory_ = _Device("cuda", 0), None, None

    def __init__(self, ptr, nbytes, free=None):
        self._ptr, self._nbytes, self._free = ptr, nbytes, free
        self.recorded = []

    def __del__(self):
        if self._free:
            self._free()

    def nbytes(self):
        return self._nbytes

    def resizable(self):
        return not self._free

    def data_ptr(self):
        return self._ptr


UntypedStorage = Storage


class Tensor:
    layout, dtype, is_meta, is_quantized = strided, uint8, False, False
    is_cpu, is_nested, is_leaf = False, False, True
    device = property(lambda self: self._storage.device)
    requires_grad, _backward_hooks = False, None

    def __init__(self, storage, ptr, shape):
        self._storage, self.ptr, self.shape = storage, ptr, tuple(shape)
        self._sizes = (c_int64 * len(shape))(*shape)

    def __getitem__(self, part):
        start, stop, _ = part.indices(self.numel())
        return Tensor(self._storage, self.ptr + start, [stop - start])

    def untyped_storage(self):
        return self._storage

    def numel(self):
        return math.prod(self.shape)

    def element_size(self):
        return 1

    def stride(self):
        return (1,)

    def set_(self, storage, offset, shape, stride):
        self._storage, self.ptr = storage, storage.data_ptr() + offset
        return self

    def record_stream(self, stream):
        self._storage.recorded.append(stream)

    def _use_count(self):
        return 1

    data = property(None, lambda self, other: self.__init__(other._storage, other.ptr, other.shape))

    def is_neg(self):
        return False

    is_conj, nbytes, __dlpack__ = is_neg, property(numel), None

    def is_contiguous(self):
        return True

    def write(self, data):
        """On the current stream, without waiting."""
        _call(cu.cuCtxSetCurrent, _context)
        source = ctypes.create_string_buffer(data)
        _call(cu.cuMemcpyAsync, self.ptr, ctypes.addressof(source), len(data), _current_stream)
        return self

    def read(self):
        _call(cu.cuCtxSetCurrent, _call(cu.cuDevicePrimaryCtxRetain, self.device.index))
        out = ctypes.create_string_buffer(self.numel())
        _call(cu.cuMemcpyAsync, ctypes.addressof(out), self.ptr, len(out), _current_stream)
        _call(cu.cuStreamSynchronize, _current_stream)
        return out.raw


def empty(nbytes, device="cuda"):
    if device == "cpu":
        return Tensor(None, 0, [nbytes])
    _call(cu.cuCtxSetCurrent, _context)
    ptr = int(_call(cu.cuMemAlloc, nbytes))
    return Tensor(Storage(ptr, nbytes), ptr, [nbytes])  # a caching allocator keeps it


def free(tensor):
    _call(cu.cuCtxSetCurrent, _context)
    _call(cu.cuMemFree, tensor.ptr)


def use_stream(handle):
    global _current_stream
    _current_stream = handle


def is_inference_mode_enabled():
    return False


@PYFUNCTYPE(c_int, POINTER(_Managed), POINTER(c_void_p))
def _wrap(managed, out):
    described, address = managed[0].tensor, ctypes.addressof(managed[0])
    delete = PYFUNCTYPE(None, c_void_p)(managed[0].deleter)
    shape = described.shape[: described.ndim]
    storage = Storage(described.data, math.prod(shape), lambda: delete(address))
    storage.device = _Device("cuda", described.device[1])
    tensor = Tensor(storage, described.data, shape)
    ctypes.pythonapi.Py_IncRef(py_object(tensor))
    out[0] = id(tensor)
    return 0


@PYFUNCTYPE(c_int, py_object, POINTER(_DLTensor))
def _describe(tensor, out):
    place = 2, tensor.device.index
    out[0] = _DLTensor(tensor.ptr, place, len(tensor.shape), (1, 8, 1, 0), tensor._sizes)
    return 0


@CFUNCTYPE(c_int, c_int, c_int32, POINTER(c_void_p))
def _stream(device_type, index, out):
    out[0] = _current_stream
    return 0


_functions = [ctypes.cast(function, c_void_p) for function in (_wrap, _describe, _stream)]
_api = (c_void_p * 7)(1, None, None, None, *_functions)  # it starts with the version
_NAME = b"dlpack_exchange_api"
_capsule = PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
Tensor.__dlpack_c_exchange_api__ = _capsule(_api, _NAME, None)

nn = SimpleNamespace(Parameter=type("Parameter", (Tensor,), {}), Module=type("Module", (), {}))
cuda = SimpleNamespace(is_initialized=lambda: True)
accelerator = SimpleNamespace(
    current_accelerator=lambda: Storage.device,
    current_stream=lambda: SimpleNamespace(stream_id=_current_stream, device=Storage.device),
)
_C = SimpleNamespace(_increment_version=len)
autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=len))
