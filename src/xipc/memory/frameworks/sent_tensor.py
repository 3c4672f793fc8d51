"""What a reservation's tensor becomes once its message has been sent.

A meta tensor would not do: PyTorch computes `x @ meta` from uninitialised memory, with no error.
"""

from types import ModuleType
from typing import NoReturn

from xipc.memory import dtypes
from xipc.memory.frameworks.base import already_sent
from xipc.memory.layout import Layout


def sent_tensor_class(torch: ModuleType) -> type:
    class SentTensor(torch.Tensor):  # type: ignore[name-defined, misc]
        """It has no memory, and refuses everything but questions about its former shape."""

        sent_layout: Layout
        shape = property(lambda self: torch.Size(self.sent_layout.shape))
        dtype = property(lambda self: getattr(torch, dtypes.name_of(self.sent_layout.dtype)))
        ndim = property(lambda self: len(self.shape))
        nbytes = property(lambda self: self.sent_layout.nbytes)

        def __repr__(self) -> str:
            return f"<{self.dtype} tensor of shape {tuple(self.shape)}, already sent>"

        @classmethod
        def __torch_function__(cls, *call: object, **options: object) -> NoReturn:
            raise already_sent("tensor", "clone")

    return SentTensor
