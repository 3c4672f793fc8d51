"""What must be equal for one engine's processed weights to serve another, and their name."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path

from xipc.integrations.vllm import interface
from xipc.runtime.hints import Foreign

_RANKS = {"tp_rank", "pp_rank", "dp_rank"}
_NOT_WEIGHTS = "_name_or_path", "transformers_version"


def identity_of(vllm_config: Foreign, model_config: Foreign) -> dict[str, str]:
    """Ask before loading, which changes the configuration.

    vLLM's own key knows a checkpoint by its tensors' names and shapes, which a fine-tune shares.
    """
    key = dataclasses.asdict(interface.build_weight_cache_key(vllm_config, model_config))
    source, config = model_config.model_weights or model_config.model, model_config.hf_config
    settings = {name: each for name, each in config.to_dict().items() if name not in _NOT_WEIGHTS}
    key |= {
        "model": os.path.realpath(source) if os.path.isdir(source) else source,
        "checkpoint": _digest(_files_in(source) or _commit_of(source, model_config.revision)),
        "config": _digest(settings),
        "runner": (model_config.runner_type, model_config.convert_type, model_config.model_impl),
        "pp_layers": os.environ.get("VLLM_PP_LAYER_PARTITION"),
        "encoder_sharding": getattr(model_config.multimodal_config, "mm_encoder_tp_mode", None),
        "lora": vllm_config.lora_config is not None,
    }
    return {field: str(value) for field, value in key.items()}


def prefix_for(device_uuid: str) -> str:
    return f"vllm/{_digest(device_uuid)[:8]}/"


def name_of(identity: dict[str, str], device_uuid: str) -> str:
    model = os.path.basename(identity["model"]).encode(errors="replace")[:100]
    return f"{prefix_for(device_uuid)}{model.decode(errors='ignore')}/{_digest(identity)}"


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Nothing if it is only another rank's."""
    fields = [field for field in ours if ours[field] != theirs.get(field)]
    shown = [] if _RANKS.issuperset(fields) else fields
    return "; ".join(f"{field} is {theirs.get(field)!r}, not {ours[field]!r}" for field in shown)


def _files_in(folder: str) -> list[tuple[str, int, int, int]]:
    """Saving a checkpoint over the old one changes these."""
    paths = sorted(Path(folder).rglob("*")) if os.path.isdir(folder) else []
    weights = [path for path in paths if path.suffix in (".safetensors", ".bin", ".pt")]
    return [(p.name, (s := p.stat()).st_ino, s.st_size, s.st_ctime_ns) for p in weights]


def _commit_of(hub_id: str, revision: str | None) -> object:
    """vLLM has just fetched the configuration, so the hub's cache knows the revision's commit."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(hub_id, file, revision=revision) for file in _CONFIGS)
    return next((Path(path).parent.name for path in found if isinstance(path, str)), None)


_CONFIGS = "config.json", "params.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
