"""Giving a read-only PyTorch tensor a private copy of its storage just before a write to it.

A watched tensor has one more dispatch key, which its views, `.data` and Parameters inherit. Only
operations that write have a kernel for that key, and the dispatcher skips it for all the others.
So the tensor keeps its class and its address. A subclass would put Python into every read, and
PyTorch's own lazy clones copy at any `data_ptr()`, which compiled code calls.
"""
# ruff: noqa: SLF001

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from types import ModuleType
from typing import cast

from xipc._native import ext
from xipc.memory import torch_fields, torch_filters
from xipc.runtime import fork, readonly
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.interrupts import uninterrupted

_KEY, _WRITTEN = "TESTING_ONLY_GenericWrapper", "TESTING_ONLY_GenericMode"
"""The keys that neither PyTorch nor an extension claims. No tensor has the second."""

_WRITE_NO_ELEMENTS = frozenset(
    f"aten::{name}"
    for name in (
        *("as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
        *("detach_", "record_stream", "rename_", "requires_grad_", "retain_grad"),
        *("resize_", "resize_as_", "set_", "set_data"),
    )
)
_READ_WEIGHTS = frozenset(
    f"aten::{name}.out" for name in ("mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm")
)
"""Compiled code multiplies by its weights through these, and a kernel would cost each 2 µs."""
_NORMALISE = "aten::batch_norm", "aten::native_batch_norm"
_WRITE_STATISTICS = (
    *_NORMALISE,
    *(
        f"aten::batch_norm_{n}"
        for n in ("gather_stats", "gather_stats_with_counts", "update_stats")
    ),
)
"""Their schemas do not say so."""

_changing = fork.per_process(lambda: threading.RLock())  # not the lock that others share
_mark: Callable[[AnyArray], object] | None = None
spares_any = False


def watch(tensor: AnyArray) -> None:
    """For a new tensor on read-only memory, which has no views yet."""
    (_mark or _start())(tensor)


def spare_the_exporter(weights: Iterable[object]) -> None:
    """Treat a model's new imports as read-only even if they are not: other workers run on them."""
    global spares_any
    for tensor in filter(sys.modules["torch"].is_tensor, weights):
        storage = cast(AnyArray, tensor).untyped_storage()
        if not readonly.holds(storage.data_ptr()):
            spares_any = storage._xipc_spared = True
            watch(tensor)


def instead_of_copying(tensor: AnyArray, make_writable: Callable[[], object]) -> None:
    """Before a write to its read-only storage, make that call, which keeps the address."""
    tensor.untyped_storage()._xipc_make_writable = make_writable


def is_spared(storage: object) -> bool:
    return spares_any and hasattr(storage, "_xipc_spared") and not hasattr(storage, "_xipc_shared")


def share_again(tensor: AnyArray) -> None:
    """Drop a tensor's private copy if no byte of it has changed. Nobody may have its address."""
    storage, byte = tensor.untyped_storage(), sys.modules["torch"].uint8
    if (shared := getattr(storage, "_xipc_shared", None)) is not None and (watcher := _watcher()):
        ours, theirs = (tensor.new_empty(0, dtype=byte).set_(each) for each in (storage, shared))
        if ours.equal(theirs):
            watcher.swap(storage, shared)
            del storage._xipc_shared


class _Watcher:
    def __init__(self, torch: ModuleType, keys_at: int, fields: torch_fields.StorageFields) -> None:
        self._torch, self._c = torch, torch._C
        self._keys_at, self._fields = keys_at, fields
        self._keys = self._c.DispatchKeySet(self._c._parse_dispatch_key(_KEY))
        self._bit = self._keys.raw_repr()
        self.mark = partial(ext.add_dispatch_keys, keys_at, self._bit)
        # Not torch.library's, which are unregistered at exit, while tensors are still in use.
        self._library = cache(lambda namespace: self._c._dispatch_library("IMPL", namespace, ""))

    def register(self) -> None:
        self._library("_").fallback(_KEY, self._torch.library.fallthrough_kernel, False)
        dispatched = set(self._c._dispatch_get_all_op_names()) - _READ_WEIGHTS
        written = self._c.DispatchKeySet(self._c._parse_dispatch_key(_WRITTEN)).raw_repr()
        for name in torch_filters.REDISPATCH:
            self._catch(name, _WRITTEN)
            operation, keys = _operation(self._torch, name)[0], (self._keys_at, self._bit, written)
            torch_filters.register(self._torch, operation, partial(self._catch, name), keys)
            dispatched.remove(name)
        for schema in self._c._jit_get_all_schemas():
            if _writes(schema) and (name := _name_of(schema)) in dispatched:
                self._catch(name)
        frames = self._c._dynamo.eval_frame  # or torch.compile would try to compile the kernel
        skip = frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2)
        self._c._increment_version = announced = self._announced(self._c._increment_version)
        for function in (self._kernel, announced):
            frames.set_code_exec_strategy(function.__code__, skip)
        for name in ("new", "new_tensor"):
            setattr(self._torch.Tensor, name, self._unmarked(name))

    def swap(self, *storages: Foreign) -> None:
        """Exchange two storages' memory. PyTorch has a call for that only since 2.13."""
        start, size, *_ = self._fields
        one, other = ((ctypes.c_char * size).from_address(s._cdata + start) for s in storages)
        one.raw, other.raw = other.raw, one.raw

    def _is_marked(self, tensor: AnyArray) -> bool:
        return bool(self._c._dispatch_keys(tensor).raw_repr() & self._bit)

    def _catch(self, name: str, key: str = _KEY) -> None:
        self._library(name.partition("::")[0]).impl(name, key, partial(self._kernel, name), False)

    def _kernel(self, name: str, /, *args: Foreign, **kwargs: Foreign) -> Foreign:
        operation, written = _operation(self._torch, name)
        with self._c.DisableTorchFunction():  # such hooks have seen the call already
            if name not in _NORMALISE or args[5]:  # `training`
                for index, keyword in written:
                    self._before_writing(args[index] if index < len(args) else kwargs.get(keyword))
            with self._c._ExcludeDispatchKeyGuard(self._keys):
                return operation._op(*args, **kwargs)

    def _announced(self, increment: Callable[[Foreign], None]) -> Callable[[Foreign], None]:
        """Compiled code and custom operations raise a tensor's version before their kernels write.

        Other callers tell of a write that is over, which may have been the exporter's.
        """

        def call(tensors: Foreign) -> None:
            caller = sys._getframe(1).f_back  # of `torch.autograd.graph.increment_version`
            if caller and caller.f_globals.get("__name__", "torch.generated").startswith("torch."):
                with self._c.DisableTorchFunction():
                    self._before_writing(tensors := list(tensors))
            increment(tensors)

        return call

    def _before_writing(self, value: Foreign) -> None:
        if type(value) is list:
            for each in value:
                self._before_writing(each)
        elif isinstance(value, self._c.TensorBase) and self._is_marked(value):
            self._make_private(value)

    def _make_private(self, tensor: AnyArray) -> None:
        if self._torch._is_functional_tensor(tensor):  # it has its base's keys, and no memory
            return
        storage = tensor.untyped_storage()
        with _changing():
            if not (tensor.numel() and (is_spared(storage) or readonly.holds(storage.data_ptr()))):
                return
            if tensor.is_cuda and self._torch.cuda.is_current_stream_capturing():
                raise ValueError(
                    "cannot write to a read-only tensor while a graph is captured, as it must be "
                    "copied first. Run the code once before the capture."
                )
            if make_writable := getattr(storage, "_xipc_make_writable", None):
                make_writable()
                return
            with self._c._DisableTorchDispatch():
                # Kernels in flight and other libraries' aliases still need the shared memory.
                storage._xipc_shared = other = storage.clone()
            self.swap(storage, other)

    def _unmarked(self, name: str) -> Callable[..., AnyArray]:
        """Those methods take a tensor's highest dispatch key for its device."""
        method = getattr(self._torch.Tensor, name)

        @wraps(method)
        def call(tensor: AnyArray, /, *args: object, **kwargs: object) -> AnyArray:
            if self._torch.compiler.is_dynamo_compiling():  # it records this, and runs it later
                return getattr(tensor, name)(*args, **kwargs)
            like = tensor.new_empty(0) if self._is_marked(tensor) else tensor
            return method(like, *args, **kwargs)

        return call


def _start() -> Callable[[AnyArray], object]:
    global _mark
    with _changing():
        watcher = uninterrupted(_watcher)  # PyTorch would refuse a second attempt
    _mark = watcher.mark if watcher else lambda tensor: None
    return _mark


@cache
def _watcher() -> _Watcher | None:
    """`None` for a PyTorch whose objects xipc does not know. A write then faults."""
    torch = sys.modules["torch"]
    keys_at = torch_fields.dispatch_keys_of_tensors(torch)
    if keys_at is None or (fields := torch_fields.of_storages(torch)) is None:
        return None
    (watcher := _Watcher(torch, keys_at, fields)).register()
    return watcher


def _writes(schema: Foreign) -> bool:
    name = schema.name
    is_collective = name.startswith("c10d::") and name.endswith("_")
    writes = schema.is_mutable or is_collective or name in _WRITE_STATISTICS
    return writes and name not in _WRITE_NO_ELEMENTS


def _name_of(schema: Foreign) -> str:
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


@cache
def _operation(torch: ModuleType, name: str) -> tuple[Foreign, list[tuple[int, str]]]:
    """The operation of that name, and the positions and names of the arguments that it writes."""
    namespace, _, name_in_it = name.partition("::")
    base, _, overload = name_in_it.partition(".")
    operation = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    arguments = list(enumerate(operation._schema.arguments))
    written = [
        (index, each.name)
        for index, each in arguments
        if each.is_write or (name in _WRITE_STATISTICS and each.name.startswith("running_"))
    ]
    return operation, written or [(0, "")]  # a collective's schema marks nothing
