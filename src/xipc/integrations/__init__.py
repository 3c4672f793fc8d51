"""xipc inside other people's tools. Each module loads its tool only when it is used."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xipc.integrations import ray, sglang, torch, transformers, vllm

__all__ = ["ray", "sglang", "torch", "transformers", "vllm"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
