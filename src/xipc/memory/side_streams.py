"""Making `Tensor.record_stream` hold xipc's memory too. PyTorch's own ignores foreign memory."""

from functools import wraps

from xipc.memory import dtypes, frameworks, locate
from xipc.memory.frameworks.torch import Torch
from xipc.memory.held import Held
from xipc.memory.layout import layout_of
from xipc.memory.views import View
from xipc.runtime.block import addresses
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.lifetime import StreamRef
from xipc.sync.stream import any_stream

_ONE_BYTE = layout_of(dtypes.BYTE, (), None)


def _hold_for(tensor: AnyArray, stream: Foreign) -> bool:
    """Keep the tensor's memory for that stream's work. False if the memory is not xipc's."""
    try:
        ptr = 0 if tensor.is_cpu else tensor.untyped_storage().data_ptr()
    except RuntimeError:  # it has no memory of its own
        return False
    known = addresses()
    if not (blocks := known.find(ptr)[1]):
        return False
    view = View(StreamRef(blocks[0].context), ptr, _ONE_BYTE, None)
    locate.find_storage(view, known)
    ref = any_stream(view.context, stream)
    for storage in view.storages():
        if isinstance(storage, Held):
            storage.track(ref)  # `use` would also put that stream behind the message's
        else:
            storage.use(ref)
    return True


def _wrap(torch: Torch) -> None:
    original, plain = torch.module.Tensor.record_stream, torch.plain

    @wraps(original)
    def record_stream(self: AnyArray, s: Foreign) -> None:
        if type(self) in plain:
            if _hold_for(self, s):
                return  # the `cudaMallocAsync` allocator raises for memory that it does not know
        else:
            with torch.module._C.DisableTorchFunction():  # its hook is to see only the one call
                _hold_for(self, s)
        original(self, s)

    torch.module.Tensor.record_stream = record_stream


def register() -> None:
    frameworks.when_torch_is_used.append(_wrap)
