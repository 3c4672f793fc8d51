"""Noticing the parameters that an engine's loader has left as they were.

Loaders skip names that they do not know, say little of what they have written, and may write on
other threads. So some elements of each parameter are marked first, and must be gone afterwards.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.wording import some_of

_MARKS = 2048  # in each parameter: enough to fall in every expert of a fused one
_MARK = 0x7FF5_A3C9_6E1B_D742
"""Its top 16, 32 or 64 bits are a NaN that no arithmetic makes, and no run of equal integers."""


def is_required(name: str, parameter: AnyArray) -> bool:
    """A checkpoint may lack a quantisation's indexes, and the scales of inputs and caches."""
    is_weight = parameter.is_floating_point() or name.endswith(("weight", "weight_packed"))
    return bool(is_weight and parameter.numel() > 1 and "input_scale" not in name)


def incomplete(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"xipc: the engine has not loaded all of {some_of(names)}. Push every tensor, named as in "
        "the checkpoint. If you left those out, and they are to stay as they are, pass "
        "strict=False (and start a vLLM with VLLM_RELOAD_MODE=layerwise)"
    )


@contextmanager
def all_written(model: Foreign, is_loaded: Callable[[str, AnyArray], bool]) -> Iterator[None]:
    """Raise unless the block writes the parameters in place. No mark is left in any case.

    `is_loaded` gets a parameter with its path, and is false for one that the engine derives.
    """
    marks: dict[str, _Marks] = {}
    try:
        for path, parameter in model.named_parameters():
            name = path.rpartition(".")[2]
            wanted = is_required(name, parameter) and is_loaded(path, parameter)
            if wanted and (words := _as_words(parameter.data)) is not None:
                marks[path] = _Marks(words, name)
        yield
    finally:
        left = [path for path, each in marks.items() if each.take_back()]
    if left:
        raise incomplete(left)


class _Marks:
    def __init__(self, words: AnyArray, name: str) -> None:
        self._flat = flat = words.view(-1)
        evenly = sys.modules["torch"].arange(
            0, len(flat), len(flat) // _MARKS | 1, device=flat.device
        )
        self._places = evenly[flat[evenly] != 0]  # zeros may be padding, which no loader writes
        if not len(self._places):  # as after the engine has slept
            self._places = (
                _starts_of_experts(words, name) if name.startswith(("w13_", "w2_")) else evenly
            )
        self._before = flat[self._places]
        flat[self._places] = self._mark = _MARK >> (64 - 8 * flat.itemsize)

    def take_back(self) -> bool:
        """Whether any were left."""
        left = self._flat[self._places] == self._mark
        self._flat[self._places[left]] = self._before[left]
        return bool(left.any())


def _starts_of_experts(words: AnyArray, name: str) -> AnyArray:
    """Those are never padding. An expert's `w13` has two halves."""
    parts = len(words) * (2 if name.startswith("w13_") and words.ndim > 2 else 1)
    return sys.modules["torch"].arange(parts, device=words.device) * (words.numel() // parts)


def _as_words(data: AnyArray) -> AnyArray | None:
    """Its memory, as integers so wide that no weights look like a mark."""
    torch = sys.modules["torch"]
    if type(data) is not torch.Tensor or data.is_meta:
        return None
    data = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True))
    if not data.is_contiguous():
        return None
    if data.is_floating_point() and data.itemsize > 1:
        return data.view(getattr(torch, f"int{8 * data.itemsize}"))
    width = math.gcd(8, data.shape[-1] * data.itemsize, data.storage_offset() * data.itemsize)
    return (
        data.view(getattr(torch, f"int{8 * width}"))
        if width >= 4 and data.stride(-1) == 1
        else None
    )
