"""transformers' models on weights that `xipc serve` holds, for transformers 5.17 and later."""

from collections.abc import Callable, Mapping
from typing import Any

from xipc.backend.errors import PeerLostError
from xipc.device import import_tensors, keeping
from xipc.integrations.devices import device_for
from xipc.integrations.transformers import checks, settings
from xipc.integrations.transformers.folder import load
from xipc.memory import copy_on_write
from xipc.runtime.context import choose_backend, context_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import AnyArray, Foreign
from xipc.sharing.importing.importer import Imported
from xipc.sharing.protocol import model_files

__all__ = ["from_pretrained"]


def from_pretrained(
    model_class: Any,
    name: str,
    timeout: float | None = 30.0,
    *,
    strict: bool = True,
    on_lost: Callable[[PeerLostError], object] | None = None,
    keep: bool = False,
    **options: Any,
) -> Any:
    """Make a model on the weights that `xipc serve` holds, with no copy and no files.

    It is the model that transformers would load from the server's folder, with any adapter that
    is there. A warning names any parameter that could not stay shared.

    Args:
        model_class: One such as `AutoModelForCausalLM` or `BertModel`.
        name: The name that the weights are served under.
        timeout: Seconds to wait for that name.
        strict: Refuse if transformers would make up weights other than a new task's head, or
            needs the bits that `xipc serve --dtype` rounded away.
        on_lost: As for `Device.import_`.
        keep: Stand by to take the name over from its server, until this process ends.
        **options: As for transformers' own `from_pretrained`. With `config=`, any exported
            `state_dict` will do.

    Returns:
        The model, in eval mode, with the shared weights frozen.

    Raises:
        ValueError: The export has no usable `config.json`, is no dict of tensors, or is not the
            whole model.
        WaitTimeoutError: The time-out passed.

    Examples:
        >>> from transformers import AutoModel, GPT2Config
        >>> config = GPT2Config(n_layer=1, n_head=1, n_embd=8)
        >>> handle = dev.export(AutoModel.from_config(config).state_dict(), "tiny", copy=True)
        >>> from xipc.integrations.transformers import from_pretrained
        >>> from_pretrained(AutoModel, "tiny", config=config).training
        False
    """
    from transformers import PreTrainedModel

    is_model = isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)
    if not (is_model or hasattr(model_class, "from_config")):
        raise TypeError(f"expected a model class, such as AutoModel, not {model_class!r}")
    if not isinstance(name, str):
        raise TypeError(f"expected a handle or a name, not {type(name).__name__}")
    dev = device_for("models", context_of(choose_backend(), 0))

    def load_from(handle: str) -> Any:
        imported = import_tensors(dev, handle, Deadline(timeout), on_lost=on_lost)
        return _load(model_class, name, *_weights_and_files(name, imported), strict, options)

    if keep is False:
        return load_from(name)
    return keeping(dev, name, timeout, keep, on_lost, load_from)


def _load(
    model_class: Any,
    name: str,
    weights: Mapping[str, AnyArray],
    files: model_files.ModelFiles,
    strict: bool,
    options: dict[str, Any],
) -> Any:
    config = options.get("config")
    texts = settings.checked(name, files, config)
    checks.check_adapter(name, files, weights)
    if files.dtype and (options.get("dtype") or options.get("torch_dtype")) in (None, "auto"):
        options["dtype"] = files.dtype
    if (device := next(iter(weights.values())).device).type != "cpu":
        options.setdefault("device_map", {"": device})
    shared = set(map(checks.memory_of, weights.values()))  # a write while loading moves a tensor
    loaded = load(model_class, name, texts, weights, options, files.metadata)
    if strict:
        checks.check_whole(name, files, loaded)
        checks.check_not_rounded(name, files, loaded)
    _rename(loaded.model, loaded.folder, files.source or getattr(config, "name_or_path", ""))
    checks.check_shared(name, loaded.model, weights, shared)
    return loaded.result


def _weights_and_files(
    name: str, imported: Imported
) -> tuple[Mapping[str, AnyArray], model_files.ModelFiles]:
    import torch

    weights = imported.root
    values = list(weights.values()) if isinstance(weights, Mapping) else []
    if not (values and all(map(torch.is_tensor, values))):
        raise ValueError(f"{name!r} is not a dict of tensors, as `xipc serve` exports")
    copy_on_write.spare_the_exporter(values)
    return weights, model_files.of(imported.skeleton)


def _rename(model: Foreign, folder: str, source: str) -> None:
    """TRL and PEFT find a model's tokenizer and its base by the name that it was loaded under."""
    for module in model.modules():
        parts: Foreign = module, vars(module).get("config")
        for part in parts:
            if getattr(part, "name_or_path", None) == folder:
                part.name_or_path = source
