"""Noticing the parameters that an engine's loader has left as they were.

Loaders skip names that they do not know, say little of what they have written, and may write on
other threads. So some elements of each parameter are marked first, and must be gone afterwards.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.wording import some_of

_MARKS = 2048  # in each parameter: enough to fall in every expert of a fused one
_MARK = -1  # all bits set, which is a NaN that no arithmetic makes


def is_required(name: str, parameter: AnyArray) -> bool:
    """A checkpoint may lack a quantisation's scales and indexes, which the engine computes."""
    own_name = name.rpartition(".")[2]
    is_weight = parameter.is_floating_point() or own_name.endswith(("weight", "weight_packed"))
    return bool(is_weight and parameter.numel() > 1 and "scale" not in own_name)


def incomplete(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"xipc: the push leaves out all or part of {some_of(names)}. Name the tensors as in the "
        "checkpoint, and push every one; or pass strict=False to keep the old values"
    )


@contextmanager
def all_written(model: Foreign) -> Iterator[None]:
    """Raise unless the block writes every parameter in place. No mark is left in any case."""
    marks: dict[str, _Marks] = {}
    try:
        for name, parameter in model.named_parameters():
            if is_required(name, parameter) and (flat := _flat(parameter.data)) is not None:
                marks[name] = _Marks(flat)
        yield
    finally:
        left = {name: each.take_back() for name, each in marks.items()}
    if names := [name for name, some in left.items() if some]:
        raise incomplete(names)


class _Marks:
    """On evenly spaced elements. Zeros after the first may be padding, which no loader writes."""

    def __init__(self, flat: AnyArray) -> None:
        torch = sys.modules["torch"]
        self._sample = flat.view(getattr(torch, f"int{8 * flat.itemsize}"))[
            :: len(flat) // _MARKS | 1
        ]
        self._is_nan = flat.dtype.is_floating_point and flat.itemsize > 1
        self._before, self._marked = self._sample.clone(), self._sample != 0
        self._marked[0] = True
        self._sample.masked_fill_(self._marked, _MARK)

    def take_back(self) -> AnyArray:
        """Whether any were left. Where a mark could be a weight, that takes all of them."""
        left = (self._sample == _MARK) & self._marked
        if not self._is_nan:
            left &= (left == self._marked).all()
        self._sample.copy_(self._before.where(left, self._sample))
        return left.any()


def _flat(data: AnyArray) -> AnyArray | None:
    if type(data) is not sys.modules["torch"].Tensor or data.is_meta:
        return None
    data = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True))
    return data.view(-1) if data.is_contiguous() else None
