"""What `multiprocessing` pickles in place of a tensor or a storage."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler

from xipc.backend.errors import XipcError
from xipc.integrations.torch import ordering, storages
from xipc.integrations.torch.moving import count_as_shared
from xipc.integrations.torch.places import block_under, gpu_of, stays_writable, supported_torch
from xipc.memory.frameworks.torch import Torch
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.retirer import log

_Reduced = tuple[Callable[..., object], tuple[object, ...]]
_Reducer = Callable[[Foreign], _Reduced]
_UNSHAREABLE = XipcError, TypeError, ValueError, RuntimeError  # the last: no thread can start


def keep_storages_in_place(torch: Torch) -> None:
    """Send CPU storages in xipc's memory by xipc: PyTorch would move them, in the sender too."""
    cls = torch.module.UntypedStorage
    if torch.exchange is not None and (theirs := _reducer_of(cls)) is not None:
        ForkingPickler.register(cls, partial(_reduce_storage, torch, theirs))


def take_over_tensors(undo: ExitStack) -> None:
    torch = supported_torch()
    count_as_shared()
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
    # A program that has not asked for xipc's route expects to be able to write to what it gets.
    if stays_writable(storage):
        try:
            return _rebuild_storage, (storages.send(torch, block.context, storage, False),)
        except _UNSHAREABLE as error:
            log.warning("a tensor in xipc's memory is sent as a copy: %s", error)
    return theirs(storage.clone())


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
    block = None if storage.resizable() else block_under(storage)
    recycled = block is not None and block.recycled
    if context is None:
        if block is None or recycled:
            return None
        context = block.context
    elif recycled:
        ordering.wait_for_the_marker()
        storage = storage.clone()
    lazy = tensor.is_neg(), tensor.is_conj()
    view, whole = None, tensor
    unusual = recycled or any(lazy) or tensor.dtype in _narrow_integers(torch)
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


def _rebuild_storage(sent: storages.Sent) -> object:
    count_as_shared()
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
