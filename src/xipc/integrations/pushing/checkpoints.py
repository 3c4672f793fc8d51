"""A module's tensors as its checkpoint has them, which is how an engine's loader knows them."""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby

from xipc.integrations.pushing import adapters
from xipc.memory import frameworks, modules
from xipc.runtime.hints import AnyArray, Foreign, Weights

_WRAPPERS = re.compile(
    r"^(?:(?:module|_orig_mod)\.)+|\b(?:_orig_mod|_(?:checkpoint|fsdp)_wrapped_module)\."
)


def state_of(module: Foreign) -> dict[str, AnyArray]:
    """A tied tensor goes under its first name alone, so the engine need not hold it for another."""
    first: dict[int, tuple[str, AnyArray]] = {}
    for name, value in adapters.merged(module, modules.state_dict(module, keep_vars=True)).items():
        if sys.modules["torch"].is_tensor(value):
            first.setdefault(id(value), (name, value))
    return {name: tensor.detach() for name, tensor in first.values()}


def unwrapped(weights: Foreign) -> Foreign:
    """Named tensors, without what `torch.compile`, DDP and their like have added to the names."""
    if isinstance(weights, dict):
        renamed = dict(map(_unwrapped, weights.items()))
        return renamed if len(renamed) == len(weights) else weights
    if isinstance(weights, list):
        return list(map(_unwrapped, weights))
    return map(_unwrapped, weights) if isinstance(weights, Iterator) else weights


def _unwrapped(pair: Foreign) -> Foreign:
    match pair:
        case (str(name), tensor):
            return _WRAPPERS.sub("", name), tensor
    return pair


def as_saved(module: Foreign, state: dict[str, AnyArray]) -> tuple[Weights, Iterable[AnyArray]]:
    """The weights to send, and tensors of their sizes.

    transformers renames some models' tensors as it loads them, and fuses their experts.
    """
    loading = sys.modules.get("transformers.core_model_loading")
    model = adapters.base_of(module).module
    if loading is None or not hasattr(model, "base_model_prefix"):
        return state, ()
    revert = partial(loading.revert_weight_conversion, model)
    empty = partial(sys.modules["torch"].empty, device="meta")
    blanks = {name: empty(each.shape, dtype=each.dtype) for name, each in state.items()}
    saved = revert(blanks)
    names = {id(blank): name for name, blank in saved.items()}
    renamed = {name: names[id(blank)] for name, blank in blanks.items() if id(blank) in names}
    if len(renamed) == len(state):
        return {renamed[name]: each for name, each in state.items()}, ()
    return _converted(state, renamed, revert), saved.values()


def _converted(
    state: dict[str, AnyArray], renamed: dict[str, str], revert: Foreign
) -> Iterator[tuple[str, AnyArray]]:
    """One block's at a time, as a conversion copies, and may join the tensors of several layers."""
    torch = frameworks.torch()
    assert torch is not None
    for name, saved in renamed.items():
        yield saved, state[name]
    rest = (name for name in state if name not in renamed)
    for _, block in groupby(rest, lambda name: name.rsplit(".", 2)[0]):
        tensors = {name: state[name] for name in block}
        whole = {n: torch.gather(t) if torch.is_sharded(t) else t for n, t in tensors.items()}
        yield from revert(whole).items()
