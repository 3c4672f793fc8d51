"""Having PyTorch allocate in xipc's own GPU memory."""
# ruff: noqa: SLF001

import ctypes
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType

from xipc._native import ext
from xipc.backend.errors import BackendUnavailableError
from xipc.integrations.torch.places import gpu_of, supported_torch
from xipc.memory import segments
from xipc.runtime.arguments import integer
from xipc.runtime.hints import Foreign

_UNLOCKED = "release_lock_on_cudamalloc"
_changing = threading.RLock()
_blocks: list[object] = []
_restore = ExitStack()


@contextmanager
def shared_pool(nbytes: int | None = None, device: Foreign = None) -> Iterator[None]:
    """Have PyTorch put the GPU tensors that any thread makes in this block in xipc's own memory.

    They can then be exported read-only, kept, and sent across containers, all with no copy.

    Args:
        nbytes: About how much will be allocated, if you know. That much comes in one piece, which
            is the quickest to import. More is added as it is needed.
        device: The GPU, as PyTorch names it. By default, the current one.

    Raises:
        BackendUnavailableError: PyTorch has no `MemPool` here. For CPU tensors, use `share_`.

    Examples:
        >>> with xipc.integrations.torch.shared_pool():  # doctest: +SKIP
        ...     model = torch.nn.Linear(4, 4, device="cuda")
    """
    torch = supported_torch().module
    nbytes = 0 if nbytes is None else integer("nbytes", nbytes)
    if not torch.cuda.is_available() or torch.cuda.get_allocator_backend() != "native":
        raise BackendUnavailableError(
            "shared_pool() needs PyTorch's MemPool, and so a GPU and PyTorch's usual allocator. "
            "Build the model as usual, and call share_(model)."
        )
    index = torch.cuda._utils._get_device_index(device, optional=True)
    if (context := gpu_of(torch.device("cuda", index))) is None:
        raise BackendUnavailableError(f"no backend drives cuda:{index}; see `xipc doctor`")
    with torch.cuda.device(index), ExitStack() as undo:
        torch.cuda.synchronize()  # which makes the context
        undo.enter_context(segments.serving(context, nbytes))
        undo.enter_context(_allocating_unlocked(torch))
        # A MemPool's destructor aborts the process if another pool or a capture is in use. So it
        # never runs, and the pool's own reference is released by hand.
        pool_id = _for_ever(torch.cuda.MemPool(_allocator(torch))).id
        undo.callback(torch.cuda.empty_cache)
        undo.callback(torch._C._cuda_releasePool, index, pool_id)
        # `use_mem_pool` covers one thread, and transformers loads on several.
        torch._C._cuda_beginAllocateToPool(index, pool_id)
        undo.callback(torch._C._cuda_releasePool, index, pool_id)
        undo.callback(torch._C._cuda_endAllocateToPool, index, pool_id)
        entered = undo.pop_all()
    with entered:
        yield


@cache
def _allocator(torch: ModuleType) -> Foreign:
    """It is never freed, since PyTorch calls it for as long as any of its tensors is left."""
    return _for_ever(torch._C._cuda_customAllocator(*ext.segment_functions_at()))


def _for_ever(made: Foreign) -> Foreign:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    return made


@contextmanager
def _allocating_unlocked(torch: ModuleType) -> Iterator[None]:
    """A new segment takes the GIL, whose holder may be waiting for the allocator's lock."""
    configure = torch._C._accelerator_setAllocatorSettings
    with _changing:
        if not _blocks:
            before = torch.cuda.memory._snapshot()["allocator_settings"]
            if not before[_UNLOCKED]:
                # Each call resets most of what it does not name.
                text = before["PYTORCH_CUDA_ALLOC_CONF"]
                configure(f"{text},{_UNLOCKED}:True".lstrip(","))
                _restore.callback(configure, text)
                _restore.callback(configure, f"{_UNLOCKED}:False")
        _blocks.append(block := object())
    try:
        yield
    finally:
        with _changing:
            _blocks.remove(block)
            if not _blocks:
                _restore.close()
