"""One reload of a worker's model, direct or layerwise, that takes no part for the whole."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch

from xipc.integrations.pushing import completeness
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
        with completeness.all_written(model) if strict and layers is None else nullcontext():
            if model.load_weights(weights) == set():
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


class _Layers:
    """A layerwise reload gathers each layer's tensors, and writes it once it has them all."""

    def __init__(self, model: Foreign) -> None:
        """Make it before the reload, which takes the parameters out of their layers."""
        self._layers = [
            (path, layer, dict(layer.named_parameters(recurse=False)))
            for path, layer in model.named_modules()
        ]

    def check_fused(self) -> None:
        """A missing part of such a layer, as `k_proj` is, would be filled with zeros."""
        for path, layer, _ in self._layers:
            info = interface.get_layerwise_info(layer)
            parts = getattr(layer, "output_partition_sizes", ())
            if info.load_numel and len(parts) > 1:
                missing = 1 - info.load_numel / info.load_numel_total
                if missing > 0.9 * min(parts) / sum(parts):  # less than that is padding
                    raise ValueError(f"xipc: the push has only some of the parts of {path!r}")

    def left_out(self) -> list[str]:
        """Tied layers share a parameter, which comes only once."""
        required, loaded = dict[int, str](), set[int]()
        for path, layer, parameters in self._layers:
            info = interface.get_layerwise_info(layer)
            came = {name for name, _ in info.loaded_weights} if info.can_load() else parameters
            for name, each in parameters.items():
                is_derived = came and name not in info.restore_metadata[0]  # as a repacked weight
                if name in came or is_derived:
                    loaded.add(id(each))
                elif completeness.is_required(name, each):
                    required[id(each)] = f"{path}.{name}"
        return [name for key, name in required.items() if key not in loaded]

    def drop_unfinished(self) -> None:
        """The next reload would count their parts twice, and take a layer for whole too soon."""
        for _, layer, _ in self._layers:
            info = interface.get_layerwise_info(layer)
            info.loaded_weights.clear()
            info.load_numel = 0
