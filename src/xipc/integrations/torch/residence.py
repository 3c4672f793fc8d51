"""An engine's weights as one resident, read-only export, which every engine runs on and keeps."""

import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import xipc
from xipc.backend.errors import DriverError, WaitTimeoutError
from xipc.device import context_in, folder_of, import_tensors, keeping
from xipc.integrations.torch import moving
from xipc.memory import copy_on_write
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.reaper import IDLE
from xipc.sharing.exporting import server
from xipc.sharing.importing import owning

_BATCH_BYTES = 1 << 30
_LEAST_SHARED = 1024
"""Smaller parameters are scales and kernels' work space, which an engine may write."""
_KEEPERS_TIME = 0.5
_guarded: "weakref.WeakKeyDictionary[Foreign, Residence]" = weakref.WeakKeyDictionary()


class Residence:
    """One engine's hold on the export. `device` is a `torch.device`."""

    def __init__(
        self, device: Foreign, name: str, timeout: float, dev: xipc.Device | None = None
    ) -> None:
        self.device, self._name = device, name
        self._room: xipc.Buffer | None = None
        self._dev = dev = dev or xipc.open(device)
        try:
            imported = keeping(
                dev, name, timeout, True, None, lambda own: import_tensors(dev, own, Deadline(30))
            )
            match imported.root:
                case {"tensors": dict(tensors), "parameters": list(names), "about": dict(about)}:
                    self._tensors, self.parameters, self.about = tensors, set(names), about
                case _:
                    raise ValueError("it is no engine's weights")
        except BaseException:
            dev.close()
            raise
        self._storages = imported.storages
        self.nbytes = sum(
            each.block.memory.nbytes
            for each in self._storages
            if each.block and each.context is context_in(dev)
        )

    def take_tensors(self) -> dict[str, AnyArray]:
        """The parameters in place. The rest is copied, since kernels may write it."""
        tensors: dict[str, AnyArray]
        tensors, self._tensors, torch = self._tensors, {}, sys.modules["torch"]
        for group in _by_storage(tensors):
            storage = next(iter(group.values())).untyped_storage()
            if storage.nbytes() < _LEAST_SHARED or self.parameters.isdisjoint(group):
                own = storage.clone()
                for name, each in group.items():
                    empty = torch.empty(0, dtype=each.dtype, device=each.device)
                    tensors[name] = empty.set_(
                        own, each.storage_offset(), each.shape, each.stride()
                    )
        return tensors

    def guard(self, model: Foreign) -> None:
        """From now on, PyTorch's first write to a shared parameter is preceded by `make_own`."""
        _guarded[model] = self
        for parameter in model.parameters():
            copy_on_write.instead_of_copying(parameter, self.make_own)

    def reserve_room(self) -> bool:
        """Set aside what `make_own` will need, before a KV cache takes it. False if it cannot."""
        export = server.server_in(folder_of(self._dev)).exports.find(None, self._name)
        if export is not None and export.heir_to is None:  # one of its leases is this engine's
            try:
                Deadline(_KEEPERS_TIME).poll(lambda: len(export.leases) > 1, "")
            except WaitTimeoutError:
                return True
        with suppress(DriverError):
            self._room = self._dev.alloc(self.nbytes, context_in(self._dev).lasting_kind.name)
        return self._room is not None

    def make_own(self) -> None:
        """Stop keeping the export, and put a copy under the same addresses, a batch at a time."""
        if not any(each.readonly for each in self._storages):
            return
        torch = sys.modules["torch"]
        if self.device.type != "cpu":
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
        owning.let_go_of_leases(self._storages)
        try:
            self._leave_if_it_fits()
            for storage in self._storages:
                owning.make_own(storage)
        except DriverError as error:
            raise DriverError(
                f"cannot change weights that others share, since this engine's own copy of "
                f"{self.nbytes} bytes does not fit ({error}). They are as they were. Stop the "
                "processes that `xipc ls` shows to hold them, or start this engine after those."
            ) from None

    def _leave_if_it_fits(self) -> None:
        """If nobody offers the export once this engine has left, each copy frees its original."""
        self.leave()
        self._dev = dev = xipc.open(self.device)
        try:
            keeping(dev, self._name, IDLE, True, None, str)
        except WaitTimeoutError:
            pass
        else:
            dev.empty_cache()
            if (free := context_in(dev).driver.free_bytes()) is not None and free < self.nbytes:
                raise DriverError(f"{free} are free")
        self.leave()

    def leave(self) -> None:
        self._dev.close()


def make_own(model: Foreign) -> None:
    """Call it before anything writes the model's weights."""
    if (residence := _guarded.get(model)) is not None:
        residence.make_own()


def establish(
    device: Foreign,
    name: str,
    tensors: Mapping[str, AnyArray],
    parameters: Collection[str],
    about: dict[str, Any],
) -> Residence:
    """Move dense tensors into a new export, in batches, so that there is no second copy."""
    torch, dev = sys.modules["torch"], xipc.open(device)
    try:
        here = {
            key: each for key, each in tensors.items() if each.device == device and each.numel()
        }
        for batch in _batches(here):
            moving.move(torch, dev, batch, context_in(dev).lasting_kind.name)
            if device.type != "cpu":
                torch.cuda.synchronize(device)
                dev.empty_cache()
                torch.cuda.empty_cache()
        plain = {key: each.detach().as_subclass(torch.Tensor) for key, each in tensors.items()}
        tree = {"tensors": plain, "parameters": [*parameters], "about": about}
        dev.export(tree, name, readonly=True, copy=None)
    except BaseException:
        dev.close()
        raise
    return Residence(device, name, 30.0, dev)


def _by_storage(tensors: Mapping[str, AnyArray]) -> list[dict[str, AnyArray]]:
    groups: dict[int, dict[str, AnyArray]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(tensor.untyped_storage()._cdata, {})[name] = tensor
    return list(groups.values())


def _batches(tensors: Mapping[str, AnyArray]) -> Iterator[list[list[AnyArray]]]:
    batch: list[list[AnyArray]] = []
    used = 0
    for group in _by_storage(tensors):
        batch.append(views := list(group.values()))
        used += views[0].untyped_storage().nbytes()
        if used >= _BATCH_BYTES:
            yield batch
            batch, used = [], 0
    if batch:
        yield batch
