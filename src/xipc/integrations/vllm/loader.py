"""`--load-format xipc`: every engine runs on one resident copy of each rank's processed weights."""

import dataclasses
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

import xipc
from xipc.backend.errors import NameInUseError, XipcError
from xipc.device import folder_of
from xipc.integrations.torch import residence
from xipc.integrations.torch.moving import check_dense
from xipc.integrations.torch.residence import Residence
from xipc.integrations.vllm import identity, interface
from xipc.integrations.vllm.interface import log
from xipc.runtime.hints import Foreign
from xipc.runtime.wording import some_of
from xipc.sharing.protocol import names

_CHANGE_OF_HOLDER = 1.0
_found_early: dict[str, Residence] = {}


class Loader(interface.DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Foreign) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))

    def get_external_weight_memory(self, vllm_config: Foreign) -> int:
        """vLLM asks before it measures the free memory. What is found stays until it loads."""
        if _why_not_shared(vllm_config, vllm_config.model_config):
            return 0
        wanted = _Wanted(vllm_config, vllm_config.model_config)
        if (found := wanted.find()) is None:
            return 0
        _found_early[wanted.name] = found
        interface.record_external_weight_charge(wanted.name, found.nbytes)
        return found.nbytes

    def load_model(self, vllm_config: Foreign, model_config: Foreign, prefix: str = "") -> Foreign:
        def load_as_usual() -> Foreign:
            return super(Loader, self).load_model(vllm_config, model_config, prefix)

        if reason := _why_not_shared(vllm_config, model_config):
            log.warning("xipc: %s, so these weights are loaded as usual and not shared", reason)
            return load_as_usual()
        wanted = _Wanted(vllm_config, model_config)
        if (found := _found_early.pop(wanted.name, None) or wanted.find()) is None:
            wanted.say_why_not_the_others()
            with _forgetting(vllm_config) as keep:
                model = load_as_usual()
                if reason := _why_not_attachable(model):
                    log.warning("xipc: these weights are not shared: %s", reason)
                    keep()
                    return model
                found = wanted.offer(model)
                del model
            if found is None:
                return load_as_usual()
        try:
            with _forgetting(vllm_config) as keep:
                model = self._build_on(found, vllm_config, model_config, prefix)
                keep()
        except Exception:
            log.exception("xipc: cannot run on %r, so it is loaded as usual", wanted.name)
            found.leave()
            interface.record_external_weight_fallback(wanted.name)
        else:
            log.info("xipc: running on %r, %d bytes, and keeping it", wanted.name, found.nbytes)
            return model
        del found
        return load_as_usual()

    def _build_on(
        self, found: Residence, vllm_config: Foreign, model_config: Foreign, prefix: str
    ) -> Foreign:
        tensors, about = found.take_tensors(), found.about
        manifest = {"tensors": {name: {"is_param": name in found.parameters} for name in tensors}}
        place = (
            f"{found.device.type}:{found.device.index or 0}"  # vLLM needs an index for a CPU too
        )
        rest = about["aliases"], about["attrs"], dataclasses.replace(self.load_config, device=place)
        model = interface.build_model_from_processed_weights(
            vllm_config, model_config, prefix, tensors, manifest, *rest
        )
        if unknown := sorted(set(_names_in(model)) - set(about["names"])):  # vLLM makes those up
            raise ValueError(f"it lacks {some_of(unknown)}")
        for layer in model.modules():  # or a reload would build its layers on the meta device
            interface.get_layerwise_info(layer).restore_device = found.device
        interface.bind_model_loader(model, self)
        found.guard(model)
        if vllm_config.weight_transfer_config is not None and not found.reserve_room():
            log.warning("xipc: a push will be refused, as a copy of the weights does not fit")
        weakref.finalize(model, found.leave).atexit = False
        return model


class _Wanted:
    """The weights that this rank needs."""

    def __init__(self, vllm_config: Foreign, model_config: Foreign) -> None:
        device = torch.device(vllm_config.load_config.device or vllm_config.device_config.device)
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self._device, self._identity = device, identity.identity_of(vllm_config, model_config)
        with xipc.open(device) as dev:
            self._uuid, self._folder = dev.uuid, folder_of(dev)
        self.name = identity.name_of(self._identity, self._uuid)

    def find(self) -> Residence | None:
        try:
            found = Residence(self._device, self.name, _CHANGE_OF_HOLDER)
        except xipc.WaitTimeoutError:
            return None
        except (XipcError, ValueError) as error:
            log.warning("xipc: cannot use %r: %s", self.name, error)
            return None
        if found.about.get("identity") == self._identity:
            return found
        log.warning("xipc: %r holds other weights than its name says", self.name)
        found.leave()
        return None

    def say_why_not_the_others(self) -> None:
        log.info("xipc: nobody offers %r, so it is loaded as usual", self.name)
        with xipc.open(self._device) as dev, suppress(XipcError):
            for name in names.offered_in(self._folder):
                if name.startswith(identity.prefix_for(self._uuid)):
                    with suppress(XipcError, LookupError, TypeError):
                        theirs = dev.import_(name, timeout=0)["about"]["identity"]
                        if why := identity.differences(self._identity, theirs):
                            log.warning("xipc: not using %r, whose %s", name, why)

    def offer(self, model: Foreign) -> Residence | None:
        """The model is spent afterwards: its kernels may have noted where its tensors were."""
        tensors, kinds, aliases = interface.collect_tensors(model)
        attrs = interface.export_model_attrs(model)
        about: dict[str, Any] = {"identity": self._identity, "aliases": aliases, "attrs": attrs}
        about["names"] = _names_in(model)
        parameters = [name for name, kind in kinds.items() if kind == "param"]
        try:
            return residence.establish(self._device, self.name, tensors, parameters, about)
        except NameInUseError:  # an engine that started at the same time was quicker
            return self.find()
        except (XipcError, ValueError, TypeError) as error:
            log.warning("xipc: these weights are not shared: %s", error)
            return None


def _names_in(model: Foreign) -> list[str]:
    return [name for name, _ in model.named_parameters(remove_duplicate=False)]


def _why_not_attachable(model: Foreign) -> str | None:
    try:
        interface.check_ipc_quant_support(model)
        for tensor in (*model.parameters(), *model.buffers()):
            check_dense(tensor)
    except (TypeError, interface.UnsupportedQuantForIPCError) as error:
        return str(error)
    return None


def _why_not_shared(config: Foreign, model_config: Foreign) -> str | None:
    offload, transfer = config.offload_config, config.weight_transfer_config
    reasons = {
        "this is a draft model": model_config is not config.model_config,
        "sleep mode frees the weights": model_config.enable_sleep_mode,
        "expert load balancing moves the weights": config.parallel_config.enable_eplb,
        "offloading moves the weights": (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
        ),
        "another weight-transfer backend would write the weights": (
            transfer is not None and transfer.backend != "xipc"
        ),
    }
    return next(filter(reasons.get, reasons), None)


@contextmanager
def _forgetting(vllm_config: Foreign) -> Iterator[Any]:
    """Take back what building a model has registered, unless the block calls what it is given."""
    compilation, kept = vllm_config.compilation_config, list[bool]()
    layers, experts = compilation.static_forward_context, compilation.static_all_moe_layers
    before, count = dict(layers), len(experts)
    interface._ROPE_DICT.clear()  # noqa: SLF001
    try:
        yield lambda: kept.append(True)
    finally:
        if not kept:
            layers.clear()
            layers.update(before)
            del experts[count:]
            interface._ROPE_DICT.clear()  # noqa: SLF001
            gc.collect()
            torch.accelerator.empty_cache()
