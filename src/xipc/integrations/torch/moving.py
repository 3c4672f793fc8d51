"""Moving tensors, in place, into memory that other processes can map."""

from collections.abc import Iterator
from types import ModuleType
from typing import TypeVar

from xipc.backend.errors import NotExportableError
from xipc.device import Device
from xipc.integrations.devices import device_for
from xipc.integrations.torch import files
from xipc.integrations.torch.places import gpu_of, supported_torch
from xipc.memory import modules
from xipc.memory.buffer import Buffer
from xipc.memory.layout import aligned
from xipc.memory.window import storage_of
from xipc.runtime.context import host
from xipc.runtime.hints import AnyArray, Foreign

_Target = TypeVar("_Target")


def share_(module_or_tensor: _Target) -> _Target:
    """Do what `share_memory_()` does, for any device. Exports and queues then need no copy.

    What can be shared where it lies is left there. The rest moves, in place, into one allocation
    for each device.

    Args:
        module_or_tensor: A tensor; or a module, for its parameters, their gradients and its
            buffers.

    Returns:
        The same object.

    Raises:
        TypeError: A tensor is sparse or nested, or wraps others.
        NotExportableError: No backend drives its device.

    Examples:
        >>> dev.inspect(xipc.integrations.torch.share_(torch.ones(2))).exportable
        True
    """
    framework = supported_torch()
    stranded: dict[Device, dict[int, list[AnyArray]]] = {}
    for tensor in _tensors_of(framework.module, module_or_tensor):
        check_dense(tensor)
        storage = tensor.untyped_storage()
        if tensor.is_meta or not storage.nbytes():
            continue
        context = host() if tensor.is_cpu else gpu_of(tensor.device)
        if context is None:
            raise NotExportableError(f"no backend drives {tensor.device}; see `xipc doctor`")
        dev = device_for("memory", context)
        if not dev.inspect(_bytes_of(framework.module, storage)).exportable:
            stranded.setdefault(dev, {}).setdefault(storage._cdata, []).append(tensor)
    for dev, groups in stranded.items():
        block = storage_of(move(framework.module, dev, list(groups.values()))).block
        if block is not None and block.context is host():
            files.bequeath(block)
    return module_or_tensor


def check_dense(tensor: AnyArray) -> None:
    framework = supported_torch()
    dense = tensor.layout is framework.module.strided and not tensor.is_nested
    if not dense or framework.wraps_others(tensor):
        raise TypeError("only dense tensors can be shared, not sparse, nested or wrapping ones")


def _tensors_of(torch: ModuleType, target: Foreign) -> Iterator[AnyArray]:
    if modules.is_module(target):
        tensors = [*target.parameters(), *target.buffers()]
        yield from tensors
        yield from (each.grad for each in target.parameters() if each.grad is not None)
    elif isinstance(target, torch.Tensor):
        yield target
    else:
        raise TypeError(f"expected a tensor or a torch.nn.Module, not {type(target).__name__}")


def _bytes_of(torch: ModuleType, storage: Foreign) -> AnyArray:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def move(
    torch: ModuleType, dev: Device, groups: list[list[AnyArray]], kind: str = "auto"
) -> Buffer:
    """Copy each group's storage into one new allocation, and point its tensors at the copy."""
    sizes = [group[0].untyped_storage().nbytes() for group in groups]
    memory, offset = dev.alloc(sum(map(aligned, sizes)), kind), 0
    for group, nbytes in zip(groups, sizes, strict=True):
        old = group[0].untyped_storage()
        new = torch.from_dlpack(memory.view(nbytes, "uint8", offset))
        dev.copy(new, _bytes_of(torch, old))
        offset += aligned(nbytes)
        if hasattr(old, "_swap_data_ptr_"):  # then every view of it follows
            old._swap_data_ptr_(new.untyped_storage())
            continue
        for tensor in group:
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensor.data = tensor.new_empty(0).set_(new.untyped_storage(), *layout)
    return memory
