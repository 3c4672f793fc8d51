"""One reload of a worker's model, direct or layerwise, that takes no part for the whole."""

from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext

import torch

from xipc.integrations.pushing import completeness
from xipc.integrations.pushing.worker import load_into
from xipc.integrations.vllm import interface
from xipc.runtime.hints import AnyArray, Foreign


@torch.no_grad()  # type: ignore[untyped-decorator]
def reload(
    model: Foreign,
    weights: Iterable[tuple[str, AnyArray]],
    strict: bool,
    model_config: Foreign,
    device: Foreign,
) -> None:
    layers = None if interface.reloads_directly(model) else _Layers(model)
    interface.start_reload(model)
    try:
        in_place = _is_from_a_checkpoint if layers is None else _bypasses_its_layer
        with completeness.all_written(model, in_place) if strict else nullcontext():
            if load_into(model, weights) == set():
                raise ValueError("xipc: the model knows none of the names; use a checkpoint's")
        if layers is not None:
            layers.check_fused()
            if strict and (missing := layers.left_out()):
                raise completeness.incomplete(missing)
    except BaseException:
        if layers is not None:
            layers.drop_unfinished()
            interface.finish_reload(model, model_config, device)
        raise
    interface.finish_reload(model, model_config, device)


def _is_from_a_checkpoint(path: str, parameter: AnyArray) -> bool:
    return hasattr(parameter, "_ckpt")


def _bypasses_its_layer(path: str, parameter: AnyArray) -> bool:
    return path.rpartition(".")[2] in interface.SKIP_LOAD_TENSORS


def _lacks_parts(layer: Foreign, info: Foreign) -> bool:
    if len(parts := getattr(layer, "output_partition_sizes", ())) < 2:
        return False
    loads = Counter(name for name, _ in info.loaded_weights)
    missing = 1 - info.load_numel / info.load_numel_total
    more_than_padding = missing > 0.9 * min(parts) / sum(parts)
    return more_than_padding or 0 < loads["bias"] < max(loads.values())


def _lacks_experts(layer: Foreign, info: Foreign) -> bool:
    """Every expert must have all of its matrices. Sizes do not tell, as experts are padded."""
    parts: dict[int, set[tuple[str, str]]] = {}
    for name, call in info.loaded_weights:
        given = call.arguments
        if name.endswith("weight") and "expert_id" in given and given["loaded_weight"].ndim < 3:
            parts.setdefault(given["expert_id"], set()).add((name, given["shard_id"]))
    if not parts or not (config := getattr(layer, "moe_config", None)):
        return False
    fewest = min(map(len, parts.values()))
    return bool(len(parts) < config.num_local_experts or fewest < 2 + config.is_act_and_mul)


class _Layers:
    """A layerwise reload gathers each layer's tensors, and writes it once it has them all."""

    def __init__(self, model: Foreign) -> None:
        """Make it before the reload, which takes the parameters out of their layers."""
        self._layers = [
            (path, layer, dict(layer.named_parameters(recurse=False)))
            for path, layer in model.named_modules()
        ]

    def check_fused(self) -> None:
        """A missing part, as `k_proj` or an expert is, would be filled with zeros."""
        for path, layer, _ in self._layers:
            info = interface.get_layerwise_info(layer)
            if info.load_numel and (_lacks_parts(layer, info) or _lacks_experts(layer, info)):
                raise ValueError(f"xipc: the push has only some of the parts of {path!r}")

    def left_out(self) -> list[str]:
        """Tied layers share a parameter, which comes only once."""
        required, loaded = dict[int, str](), set[int]()
        for path, layer, parameters in self._layers:
            info = interface.get_layerwise_info(layer)
            came = {name for name, _ in info.loaded_weights}
            as_loaded = info.restore_metadata[0] | {
                n: p for n, p in parameters.items() if n == "bias"
            }
            for name, each in as_loaded.items():
                key = id(parameters.get(name, each))
                if name in came or not info.can_load():
                    loaded.add(key)
                elif completeness.is_required(name, each):
                    required[key] = f"{path}.{name}"
        return [name for key, name in required.items() if key not in loaded]

    def drop_unfinished(self) -> None:
        """The next reload would count their parts twice, and take a layer for whole too soon."""
        for _, layer, _ in self._layers:
            info = interface.get_layerwise_info(layer)
            info.loaded_weights.clear()
            info.load_numel = 0
