"""transformers' models on weights that `xipc serve` holds, for transformers 5.17 and later."""

import copy
import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

from xipc.backend.errors import PeerLostError
from xipc.device import import_tensors
from xipc.integrations.devices import device_for
from xipc.memory.frameworks.base import warn
from xipc.runtime.context import choose_backend, context_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.wording import some_of
from xipc.sharing.protocol import model_files

__all__ = ["from_pretrained"]

_loading = threading.Lock()


def from_pretrained(
    model_class: Any,
    name: str,
    timeout: float | None = 30.0,
    *,
    on_lost: Callable[[PeerLostError], object] | None = None,
    **options: Any,
) -> Any:
    """Make a model on the weights that `xipc serve` holds, with no copy and no files.

    A warning names any parameter that could not stay shared.

    Args:
        model_class: One such as `AutoModelForCausalLM` or `BertModel`.
        name: The name that the weights are served under.
        timeout: Seconds to wait for that name.
        on_lost: As for `Device.import_`.
        **options: As for transformers' own `from_pretrained`. With `config=`, any exported
            `state_dict` will do.

    Returns:
        The model, in eval mode, with the shared weights frozen.

    Raises:
        ValueError: The export has no usable `config.json`, or is no dict of tensors.
        WaitTimeoutError: The time-out passed.

    Examples:
        >>> from transformers import AutoModel, GPT2Config
        >>> config = GPT2Config(n_layer=1, n_head=1, n_embd=8)
        >>> handle = dev.export(AutoModel.from_config(config).state_dict(), "tiny", copy=True)
        >>> from xipc.integrations.transformers import from_pretrained
        >>> from_pretrained(AutoModel, "tiny", config=config).training
        False
    """
    import torch
    from transformers import PreTrainedModel

    is_model = isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)
    if not (is_model or hasattr(model_class, "from_config")):
        raise TypeError(f"expected a model class, such as AutoModel, not {model_class!r}")
    weights, files = _import(name, timeout, on_lost)
    dtype, config = options.pop("dtype", None) or files.dtype, options.pop("config", None)
    if config is None:
        config, options = _config(model_class if is_model else None, name, files, options)
    else:
        files.config = None
    if not is_model:
        with torch.device("meta"):
            chosen = model_class.from_config(copy.deepcopy(config), trust_remote_code=False)
        model_class = type(chosen)
        config = config if type(chosen.config) is type(config) else config.get_text_config()
    if "generation_config" not in options and model_class.can_generate():
        options["generation_config"] = _generation_config(name, files)
    if (device := next(iter(weights.values())).device).type != "cpu":
        options.setdefault("device_map", {"": device})
    model = _load(model_class, config=config, state_dict=dict(weights), dtype=dtype, **options)
    _check_shared(model[0] if isinstance(model, tuple) else model, weights, name)
    return model


def _import(
    name: str, timeout: float | None, on_lost: Callable[[PeerLostError], object] | None
) -> tuple[Mapping[str, AnyArray], model_files.ModelFiles]:
    import torch

    if not isinstance(name, str):
        raise TypeError(f"expected a handle or a name, not {type(name).__name__}")
    dev = device_for("models", context_of(choose_backend(), 0))
    imported = import_tensors(dev, name, Deadline(timeout), on_lost=on_lost)
    weights = imported.root
    values = list(weights.values()) if isinstance(weights, Mapping) else []
    if not (values and all(map(torch.is_tensor, values))):
        raise ValueError(f"{name!r} is not a dict of tensors, as `xipc serve` exports")
    return weights, model_files.of(imported.skeleton)


def _settings(name: str, file: str, text: bytes) -> dict[str, Foreign]:
    try:
        settings = json.loads(text, object_hook=_without_code)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {file} served with {name!r} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"the {file} served with {name!r} is not a JSON object")
    return settings


def _without_code(settings: dict[str, object]) -> object:
    """Drop the settings that would make transformers download and import a peer's code."""
    if settings.keys() == {"__float__"} and isinstance(settings["__float__"], str):  # an infinity
        return float(settings["__float__"])
    named = "attn_implementation", "experts_implementation", "auto_map", "custom_pipelines"
    return {key: value for key, value in settings.items() if not any(map(key.__contains__, named))}


def _config(
    model_class: Foreign, name: str, files: model_files.ModelFiles, options: dict[str, object]
) -> tuple[Foreign, dict[str, object]]:
    """The model's config, and those of `options` that it did not take."""
    from transformers import CONFIG_MAPPING

    if files.config is None:
        raise ValueError(
            f"{name!r} came with no config.json; serve a folder that has one, or pass config="
        )
    settings = _settings(name, "config.json", files.config)
    if model_class is not None:
        cls = model_class.config_class
        if settings.get("model_type") != cls.model_type:  # it may be one part of a larger model
            parts = (part for part in settings.values() if isinstance(part, dict))
            settings = next((p for p in parts if p.get("model_type") == cls.model_type), settings)
    elif (kind := settings.get("model_type")) in CONFIG_MAPPING:
        cls = CONFIG_MAPPING[kind]
    else:
        raise ValueError(
            f"this transformers does not know the model type {kind!r} of {name!r}. Upgrade it, or "
            "import the model's class yourself and pass that."
        )
    config, unused = cls.from_dict(settings, return_unused_kwargs=True, **options)
    return config, unused


def _generation_config(name: str, files: model_files.ModelFiles) -> Foreign:
    from transformers import GenerationConfig

    if files.generation_config is not None:
        settings = _settings(name, "generation_config.json", files.generation_config)
        return GenerationConfig.from_dict(settings)
    if files.config is None:
        return None
    return GenerationConfig.from_model_config(_settings(name, "config.json", files.config))


def _load(model_class: Foreign, **options: object) -> Foreign:
    """Call `from_pretrained` without its warm-up, which reserves GPU memory for an unmade copy."""
    from unittest import mock

    from transformers import modeling_utils

    warm_up = mock.patch.object(modeling_utils, "caching_allocator_warmup", lambda *_, **__: None)
    with _loading, warm_up:
        return model_class.from_pretrained(None, **options)


def _equal(parameter: AnyArray, served: AnyArray) -> bool:
    if served is None or (served.dtype, served.device) != (parameter.dtype, parameter.device):
        return False
    return not hasattr(parameter.data, "__tensor_flatten__") and bool(parameter.equal(served))


def _check_shared(model: Foreign, weights: Mapping[str, AnyArray], name: str) -> None:
    shared, copied = {weight.untyped_storage().data_ptr() for weight in weights.values()}, {}
    for key, parameter in model.named_parameters():
        served = weights.get(key)
        if parameter.untyped_storage().data_ptr() not in shared and _equal(parameter, served):
            parameter.data = served  # tying an embedding copies its layer's bias
        if parameter.untyped_storage().data_ptr() in shared:
            parameter.requires_grad_(False)  # a write to it would fault
        elif parameter.numel():
            copied[key] = parameter.nbytes
    if copied:
        size = sum(copied.values()) / (1 << 20)
        warn(
            f"{len(copied)} of the model's parameters ({size:,.1f} MiB) "
            f"are this process's own, and not those served as {name!r}: {some_of(copied, 10)}. "
            "transformers copies what it casts or fuses, and makes up what the checkpoint lacks. "
            "For a cast, give `xipc serve` the --dtype."
        )
