"""A PEFT model's state with its active adapters merged, as an engine has no layers for those.

Copies are merged. Merging in place and unmerging would round the trainer's frozen weights.
"""

import copy
import sys
from collections import Counter

from xipc.memory import modules
from xipc.runtime.hints import Foreign, Tree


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
    if (peft := sys.modules.get("peft")) is None:
        return state
    start = base_of(module).prefix
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    layers: dict[str, Foreign] = {}
    for each in modules.owners(module):
        if isinstance(each.module, kinds) and not each.prefix.startswith(tuple(layers)):
            layers[each.prefix] = each.module
    uses, result, prefixes = Counter(map(id, state.values())), {}, tuple(layers)
    for name, value in state.items():
        if not name.startswith(prefixes):
            result[name] = value
            continue
        prefix = next(each for each in prefixes if name.startswith(each))
        if uses[id(value)] > 1 and name.endswith(("base_layer.weight", "original_module.weight")):
            raise ValueError(
                f"cannot merge the adapter of {prefix[:-1]!r}: its weight is tied to another "
                "layer's, in the engine too. Untie them in the checkpoint, or adapt neither."
            )
        if (layer := layers.pop(prefix, None)) is not None:
            result |= _plain_copy(layer).state_dict(prefix=prefix, keep_vars=True)
    return {name.removeprefix(start): value for name, value in result.items()}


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
