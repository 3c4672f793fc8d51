"""Keeping an exported tensor's memory when its storage is resized, as FSDP does at every step.

PyTorch has no call that marks a storage as resizable again, and before 2.13 none that takes its
memory. So _native/sharing/anchor.c changes the storage's own fields, which are found here.
"""

import ctypes
import operator
from functools import wraps
from types import ModuleType

from xipc._native import ext
from xipc.memory.frameworks.torch import Torch
from xipc.runtime.hints import Foreign

_WORDS_SEARCHED = 10
_DATA_PTR_WORDS = 4  # the address, its deleter and that one's argument, and the device
_TRIAL_BYTES = 12345

unprotected: dict[type, str] = {}
"""Why the memory of such a storage cannot be shared where it lies."""


def protect_storages(torch: Torch) -> None:
    cls = torch.module.UntypedStorage
    if not hasattr(cls, "_cdata"):  # it has no C++ object that could replace its memory
        return
    if (fields := _find_fields(torch.module)) is None:
        unprotected[cls] = (
            f"xipc does not know the storages of PyTorch {torch.module.__version__}, so a resize_ "
            "could free this memory under its importers. Upgrade xipc"
        )
        return
    ext.mark_storages(cls, *fields)
    resize = cls.resize_

    @wraps(resize)
    def resize_(storage: Foreign, size: int) -> Foreign:
        if storage.resizable() or not (anchor := ext.anchor(storage)).marks:
            return resize(storage, size)
        _resize_beside(anchor, storage, operator.index(size))
        return storage

    cls.resize_ = resize_


def _find_fields(torch: ModuleType) -> tuple[int, int, int] | None:
    """Where a storage names its memory, in how many bytes, and where its `resizable` flag is."""
    trial = torch.UntypedStorage(_TRIAL_BYTES, device="cpu")
    words = list((ctypes.c_uint64 * _WORDS_SEARCHED).from_address(trial._cdata))
    if trial.data_ptr() not in words:
        return None
    size = (start := words.index(trial.data_ptr())) + _DATA_PTR_WORDS
    if size + 1 >= _WORDS_SEARCHED or words[size] != _TRIAL_BYTES:
        return None
    resizable = 8 * (size + 1) + 1  # after a flag that says how the size is stored
    flag = ctypes.c_uint8.from_address(trial._cdata + resizable)
    if flag.value != 1 or not trial.resizable():
        return None
    try:
        flag.value = 0
        return None if trial.resizable() else (8 * start, 8 * (size + 1 - start), resizable)
    finally:
        flag.value = 1


def _resize_beside(anchor: ext.Anchor, storage: Foreign, size: int) -> None:
    """As PyTorch's own, except that the old memory stays with the anchor."""
    if size != storage.nbytes():
        fresh = type(storage)(size, device=storage.device)
        if common := min(size, storage.nbytes()):
            fresh[:common].copy_(storage[:common])
        anchor.swap(fresh)
