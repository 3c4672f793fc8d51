"""The entry point that vLLM calls in each of its processes.

It is no part of the package `xipc`, which is imported only when an engine asks for it by name.
"""

import importlib.util
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OURS = "xipc.integrations.vllm"
_registered = False


def register() -> None:
    global _registered
    if not _registered:
        _registered = True
        _when_imported("vllm.model_executor.model_loader", _add_loader)
        _when_imported("vllm.distributed.weight_transfer.factory", _add_backend)


def _add_loader(module: Any) -> None:
    def load(cls: type, *args: object, **kwargs: object) -> object:
        return importlib.import_module(f"{_OURS}.loader").Loader(*args, **kwargs)

    module.register_model_loader("xipc")(type("Xipc", (module.BaseModelLoader,), {"__new__": load}))


def _add_backend(module: Any) -> None:
    module.WeightTransferEngineFactory.register_engine("xipc", f"{_OURS}.transfer", "WorkerEngine")
    module.WeightTransferTrainerFactory.register_engine(
        "xipc", f"{_OURS}.transfer", "TrainerEngine"
    )


def _when_imported(name: str, add: Callable[[ModuleType], None]) -> None:
    def add_or_explain(module: ModuleType) -> None:
        try:
            add(module)
        except (AttributeError, TypeError, ValueError) as error:  # the engine may not want xipc
            logging.getLogger("vllm.xipc").warning(
                "xipc cannot register with this vLLM, whose %s it does not know: %s", name, error
            )

    if name in sys.modules:
        add_or_explain(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watch(name, add_or_explain))


class _Watch(MetaPathFinder):
    """vLLM's front end never imports its loaders, and should not have to for xipc's sake."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        try:
            self._searching = True
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]
