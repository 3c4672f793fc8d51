"""What `multiprocessing` pickles in place of a tensor or a storage."""

import ctypes
import io
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial, wraps
from multiprocessing.reduction import ForkingPickler

from xipc.backend.errors import XipcError
from xipc.integrations.torch import ordering, storages
from xipc.integrations.torch.places import block_under, gpu_of, is_readonly, supported_torch
from xipc.memory.frameworks.torch import Torch
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.retirer import log

_Reduced = tuple[Callable[..., object], tuple[object, ...]]
_Reducer = Callable[[Foreign], _Reduced]
_UNSHAREABLE = XipcError, TypeError, ValueError, RuntimeError  # the last: no thread can start
_FITS_A_PIPE = 32 << 10


def keep_storages_in_place(torch: Torch) -> None:
    """Send what lies in xipc's memory by xipc, with or without `install`.

    PyTorch would move a CPU storage out of that memory, in the sender too, and refuse a GPU's.
    """
    if torch.exchange is None:
        return
    _count_as_shared(storage_class := torch.module.UntypedStorage)
    has_gpus = torch.module.accelerator.current_accelerator() is not None
    for cls in (storage_class, *(torch.plain if has_gpus else ())):
        ours = _reduce_storage if cls is storage_class else _reduce_if_ours
        if (theirs := _reducer_of(cls)) is not None:
            ForkingPickler.register(cls, partial(ours, torch, theirs))


def _count_as_shared(cls: Foreign) -> None:
    """Have `is_shared` say so of xipc's CPU memory, and `share_memory_` leave it where it is."""
    is_shared, share = cls.is_shared, cls.share_memory_

    def is_ours(storage: Foreign) -> bool:
        block = block_under(storage) if storage.device.type == "cpu" else None
        return block is not None and not block.recycled

    cls.is_shared = wraps(is_shared)(lambda self: is_shared(self) or is_ours(self))
    cls.share_memory_ = wraps(share)(lambda self: self if is_ours(self) else share(self))


def take_over_tensors(undo: ExitStack) -> None:
    torch = supported_torch()
    for cls in torch.plain:
        theirs = _reducer_of(cls)
        ForkingPickler.register(cls, ours := partial(_reduce_tensor, torch, theirs))
        undo.callback(_give_back, cls, ours, theirs)


def _give_back(cls: type, ours: _Reducer, theirs: _Reducer) -> None:
    if _reducer_of(cls) is ours:
        ForkingPickler.register(cls, theirs)


def _reducer_of(cls: type) -> Foreign:
    return ForkingPickler(io.BytesIO()).dispatch_table.get(cls)


def _reduce_storage(torch: Torch, theirs: _Reducer, storage: Foreign) -> _Reduced:
    block = block_under(storage) if storage.device.type == "cpu" and storage.nbytes() else None
    if block is None:
        return theirs(storage)
    if block.recycled and storage.nbytes() <= _FITS_A_PIPE:  # then its sender may exit at once
        return _storage_of_bytes, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)
    # A program that has not asked for xipc's route expects to be able to write to what it gets.
    if block.recycled or not is_readonly(storage):
        try:
            return _rebuild_storage, (storages.send(torch, block.context, storage, False),)
        except _UNSHAREABLE as error:
            log.warning("a tensor in xipc's memory is sent as a copy: %s", error)
    return theirs(storage.clone())


def _reduce_if_ours(torch: Torch, theirs: _Reducer, tensor: AnyArray) -> _Reduced:
    block = None
    if not (tensor.is_cpu or tensor.is_meta):
        with suppress(RuntimeError):  # it has no storage, or that has no address
            block = block_under(tensor.untyped_storage())
    return theirs(tensor) if block is None else _reduce_tensor(torch, theirs, tensor)


def _reduce_tensor(torch: Torch, theirs: _Reducer, tensor: AnyArray) -> _Reduced:
    """By xipc if it can be, else by PyTorch, which also raises for a non-leaf that has a grad."""
    usual = tensor.layout is torch.module.strided and not (tensor.is_nested or tensor.is_quantized)
    if usual and (tensor.is_leaf or not tensor.requires_grad):
        try:
            if (reduced := _by_xipc(torch, tensor)) is not None:
                return reduced
        except _UNSHAREABLE as error:
            log.info("a tensor goes by PyTorch's route: %s", error)
    if not tensor.is_cpu:
        ordering.wait_for_the_marker()
    return theirs(tensor)


def _by_xipc(torch: Torch, tensor: AnyArray) -> _Reduced | None:
    storage, on_cpu = tensor.untyped_storage(), tensor.is_cpu
    context = None if on_cpu else gpu_of(tensor.device)
    if not ((on_cpu or context) and (nbytes := storage.nbytes())):
        return None
    if context is None:
        block = None if storage.resizable() else block_under(storage)
        if block is None or block.recycled:  # `_reduce_storage` sends the latter
            return None
        context = block.context
    lazy = tensor.is_neg(), tensor.is_conj()
    view, whole = None, tensor
    unusual = any(lazy) or tensor.dtype in _narrow_integers(torch)
    if unusual or tensor.nbytes != nbytes or not tensor.is_contiguous():
        view = tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), *lazy
        whole = None
    sent = storages.send(torch, context, storage, not on_cpu, whole)
    if tensor._backward_hooks:
        torch.module.utils.hooks.warn_if_has_hooks(tensor)
    is_parameter = type(tensor) is not torch.module.Tensor
    return _rebuild_tensor, (sent, view, is_parameter, tensor.requires_grad)


@cache
def _narrow_integers(torch: Torch) -> frozenset[object]:
    """DLPack would turn these into 8-bit types."""
    names = (f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8))
    return frozenset(getattr(torch.module, name, None) for name in names)


def _storage_of_bytes(data: bytes) -> object:
    torch = supported_torch().module
    return torch.UntypedStorage.from_buffer(data, dtype=torch.uint8)


def _rebuild_storage(sent: storages.Sent) -> object:
    return storages.receive(supported_torch(), sent)[0]


def _rebuild_tensor(
    sent: storages.Sent, view: tuple[object, ...] | None, is_parameter: bool, requires_grad: bool
) -> AnyArray:
    torch = supported_torch()
    storage, tensor = storages.receive(torch, sent)
    if view is not None:
        dtype, offset, shape, strides, negated, conjugated = view
        tensor = torch.module.empty(0, dtype=dtype, device=storage.device)
        tensor.set_(storage, offset, shape, strides)
        tensor = tensor.conj() if conjugated else tensor
        tensor = tensor._neg_view() if negated else tensor
    if is_parameter:
        return torch.module.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor
