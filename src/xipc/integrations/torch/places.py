"""Which of xipc's devices a tensor's memory is on."""

from functools import cache
from typing import cast

from xipc.backend import BackendUnavailableError
from xipc.memory import dtypes, frameworks
from xipc.memory.frameworks.base import warn
from xipc.memory.frameworks.torch import Torch
from xipc.memory.layout import layout_of
from xipc.memory.locate import find_storage
from xipc.memory.views import View
from xipc.runtime import fork
from xipc.runtime.block import Block, addresses
from xipc.runtime.context import Context, choose_backend, context_of, host
from xipc.runtime.hints import Foreign
from xipc.runtime.lifetime import StreamRef


@cache
def supported_torch() -> Torch:
    framework = cast(Torch, frameworks.named("torch"))
    if framework.exchange is None:
        raise RuntimeError(f"this needs PyTorch 2.11 or later, not {framework.module.__version__}")
    return framework


def block_under(storage: Foreign) -> Block | None:
    """The block under a PyTorch storage, if xipc allocated or imported its memory."""
    return next(iter(addresses().find(storage.data_ptr())[1]), None)


def is_readonly(storage: Foreign) -> bool:
    """Of a CPU storage in xipc's memory."""
    view = View(StreamRef(host()), storage.data_ptr(), layout_of(dtypes.BYTE, (), None), None)
    find_storage(view, addresses())
    return view.readonly


@fork.per_process
def gpu_of(device: Foreign) -> Context | None:
    """`None` for a `torch.device` that is no GPU, or that no backend drives."""
    if device.type in ("cpu", "meta"):
        return None
    backend = choose_backend()
    try:
        context = context_of(backend, 0 if backend == "host" else device.index)
    except BackendUnavailableError as error:
        why = str(error)
    else:
        if backend != "host" and context.conventions.torch_device == device.type:
            return context
        why = f"its backend here is {backend!r}; `xipc doctor` says why"
    warn(f"xipc cannot share tensors on {device}: {why}")
    return None
