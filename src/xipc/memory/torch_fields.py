"""Finding the fields of PyTorch's C++ objects for which it has no call.

Each is found by trial in the running PyTorch, and checked. The offsets count from `_cdata`.
"""

import ctypes
from types import ModuleType
from typing import NamedTuple

from xipc.runtime.hints import AnyArray

_STORAGE_WORDS, _TENSOR_WORDS = 10, 26  # the most that are searched
_DATA_PTR_WORDS = 4  # the address, its deleter and that one's argument, and the device
_TRIAL_BYTES = 12345


class StorageFields(NamedTuple):
    memory: int
    """Where it names its memory and that one's size."""
    memory_bytes: int
    resizable: int
    deleter: int
    """A function, and then its argument."""


def of_storages(torch: ModuleType) -> StorageFields | None:
    trial = torch.UntypedStorage(_TRIAL_BYTES, device="cpu")
    words = list((ctypes.c_uint64 * _STORAGE_WORDS).from_address(trial._cdata))
    if trial.data_ptr() not in words:
        return None
    size = (start := words.index(trial.data_ptr())) + _DATA_PTR_WORDS
    if size + 1 >= _STORAGE_WORDS or words[size] != _TRIAL_BYTES:
        return None
    if words[start + 2] != words[start]:  # the CPU's deleter is given the address
        return None
    resizable = 8 * (size + 1) + 1  # after a flag that says how the size is stored
    flag = ctypes.c_uint8.from_address(trial._cdata + resizable)
    if flag.value != 1 or not trial.resizable():
        return None
    try:
        flag.value = 0
        fields = StorageFields(8 * start, 8 * (size + 1 - start), resizable, 8 * (start + 1))
        return None if trial.resizable() else fields
    finally:
        flag.value = 1


def dispatch_keys_of_tensors(torch: ModuleType) -> int | None:
    """Where a tensor has the bits by which PyTorch chooses each operation's kernels."""
    if not hasattr(torch._C, "_dispatch_keys"):
        return None
    trial, keys_of = _plain_tensor(torch), torch._C._dispatch_keys  # noqa: SLF001
    words = (ctypes.c_uint64 * _TENSOR_WORDS).from_address(trial._cdata)
    # They are its last field, and the search must not read on beyond them.
    at = next((n for n, word in enumerate(words) if word == keys_of(trial).raw_repr()), None)
    torch._C._set_neg(trial, True)  # noqa: SLF001
    return None if at is None or words[at] != keys_of(trial).raw_repr() else 8 * at


class TensorFields(NamedTuple):
    cdata: int
    """Where the Python object points to the C++ one. This alone counts from the Python object."""
    storage: int
    keys: int
    negated: int
    """The bit among those keys that says that its elements are lazily negated."""


def of_tensors(torch: ModuleType) -> TensorFields | None:
    if (keys_at := dispatch_keys_of_tensors(torch)) is None:
        return None
    trial = _plain_tensor(torch)
    outer = list((ctypes.c_uint64 * (type(trial).__basicsize__ // 8)).from_address(id(trial)))
    inner = list((ctypes.c_uint64 * (keys_at // 8)).from_address(trial._cdata))
    if outer.count(trial._cdata) != 1 or (storage := trial.untyped_storage()._cdata) not in inner:
        return None
    keys = ctypes.c_uint64.from_address(trial._cdata + keys_at)
    before = keys.value
    torch._C._set_neg(trial, True)  # noqa: SLF001
    cdata_at, storage_at = 8 * outer.index(trial._cdata), 8 * inner.index(storage)
    return TensorFields(cdata_at, storage_at, keys_at, keys.value & ~before)


def _plain_tensor(torch: ModuleType) -> AnyArray:
    """Inside `torch.func` or a dispatch mode, a new tensor would be a wrapper."""
    with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():  # noqa: SLF001
        return torch.empty(0, device="cpu")
