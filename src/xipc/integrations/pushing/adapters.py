"""A PEFT model's state with its active adapters merged, as an engine has no layers for those.

Copies are merged. Merging in place and unmerging would round the trainer's frozen weights.
"""

import copy
import sys
from collections import Counter
from collections.abc import Container
from itertools import accumulate, groupby

from xipc.memory import modules
from xipc.runtime.hints import Foreign, Tree

_FROZEN = "base_layer.weight", "original_module.weight"


def base_of(module: Foreign) -> modules.Owner:
    """The model within any wrappers, PEFT's included."""
    owners = list(modules.owners(module))
    *_, outer = (each for each in owners if not each.prefix)
    if "peft" not in sys.modules or not isinstance(outer.module, sys.modules["peft"].PeftModel):
        return outer
    if outer.module.active_peft_config.is_prompt_learning:
        raise ValueError("cannot push an adapter that learns a prompt: no weight can hold it")
    return next(each for each in owners if each.module is outer.module.get_base_model())


def merged(module: Foreign, state: dict[str, Tree]) -> dict[str, Tree]:
    """`state` is the module's, with `keep_vars`."""
    if "peft" not in sys.modules:
        return state
    start, uses = base_of(module).prefix, Counter(map(id, state.values()))
    layers = {
        each.prefix: each.module
        for each in modules.owners(module)
        if hasattr(type(each.module), "adapter_layer_names")
    }
    result: dict[str, Tree] = {}
    for prefix, names in groupby(state, lambda name: _outermost(name, layers)):
        part = {name: state[name] for name in names}
        if prefix is None:
            result |= part
        elif any(uses[id(each)] > 1 and name.endswith(_FROZEN) for name, each in part.items()):
            raise ValueError(
                f"cannot merge the adapter of {prefix[:-1]!r}: its weight is tied to another "
                "layer's, in the engine too. Untie them in the checkpoint, or adapt neither."
            )
        else:
            result |= _plain_copy(layers[prefix]).state_dict(prefix=prefix, keep_vars=True)
    return {name.removeprefix(start): value for name, value in result.items()}


def _outermost(name: str, prefixes: Container[str]) -> str | None:
    parents = accumulate(f"{part}." for part in name.split(".")[:-1])
    return next((each for each in parents if each in prefixes), None)


def _plain_copy(layer: Foreign) -> Foreign:
    twin, is_merged = copy.deepcopy(layer), getattr(layer, "merged", False)
    if is_merged and layer.disable_adapters:
        twin.unmerge()
    wanted = not (is_merged or layer.disable_adapters)
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(wanted, False, None)
    if wanted:
        twin.merge()
    return twin.get_base_layer()
