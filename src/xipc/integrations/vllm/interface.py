"""What the plug-in imports from vLLM, so that an unknown version fails here, with a reason."""
# ruff: noqa: F401

from xipc.backend.errors import BackendUnavailableError
from xipc.integrations.vllm.control import TESTED

try:
    from vllm.distributed.weight_transfer.base import (
        TrainerInitInfo,
        TrainerWeightTransferEngine,
        WeightTransferEngine,
    )
    from vllm.logger import init_logger
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
    from vllm.model_executor.model_loader.base_loader import bind_model_loader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload
    from vllm.model_executor.model_loader.reload.direct import reloads_directly
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS
    from vllm.model_executor.model_loader.utils import build_model_from_processed_weights
    from vllm.preload.protocol import UnsupportedQuantForIPCError, check_ipc_quant_support
    from vllm.preload.utils import (
        build_weight_cache_key,
        collect_tensors,
        export_model_attrs,
        record_external_weight_charge,
        record_external_weight_fallback,
    )
except ImportError as error:
    import vllm

    raise BackendUnavailableError(
        f"xipc does not know the interface of vLLM {vllm.__version__} ({error}). It was tested "
        f"with {TESTED}."
    ) from error

log = init_logger("vllm.xipc")
