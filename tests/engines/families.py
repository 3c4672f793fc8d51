"""Reloads of several families of models in vLLM's own modules, with no server and no kernels.

`python families.py FOLDER` prints a line for each family and way of reloading that has passed.
"""

import os
import sys
from collections.abc import Mapping

import pytest
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.model_loader import get_model

from xipc.integrations.pushing import checkpoints
from xipc.integrations.vllm.reloading import reload

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 128}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTING = {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
FAMILIES = {
    "qwen2": ({"tie_word_embeddings": True}, ["0.self_attn.k_proj.bias", "_proj.bias", "embed"]),
    "gemma3_text": ({"head_dim": 32}, ["1.pre_feedforward_layernorm"]),
    "qwen3_moe": (EXPERTS | {"num_experts": 4}, ["experts.3.", "up_proj", "1.mlp.experts.2.down"]),
    "deepseek_v3": (
        EXPERTS | ROUTING | {"n_routed_experts": 4, "first_k_dense_replace": 1, "q_lora_rank": 64},
        ["e_score", "kv_b_proj", "shared_experts"],
    ),
}
"""Each one's settings, and what to leave out of a push in turn."""


def save(family, seed, folder):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    for each in model.state_dict().values():
        each.normal_()
    model.save_pretrained(folder)
    return model


def load(folder):
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"}
    options |= {"weight_transfer_config": {"backend": "xipc"}}
    config = EngineArgs(folder, compilation_config={"custom_ops": ["none"]}, **options)
    with set_current_vllm_config(config := config.create_engine_config()):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        return config, get_model(vllm_config=config)


def check(family, folder):
    save(family, 0, f"{folder}/old")
    trained = save(family, 1, f"{folder}/new")
    (config, model), (_, expected) = load(f"{folder}/old"), load(f"{folder}/new")

    def push(left_out="nothing"):
        weights, _ = checkpoints.as_saved(trained, checkpoints.state_of(trained))
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        pairs = (pair for pair in pairs if left_out not in pair[0])
        with set_current_vllm_config(config):
            reload(model, pairs, True, config.model_config, torch.device("cpu"))

    for left_out in FAMILIES[family][1]:
        for has_slept in (False, True):
            for each in model.parameters() if has_slept else ():
                each.data.zero_()
            with pytest.raises(ValueError, match=r"not loaded all|some of the parts"):
                push(left_out)
            push()
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


if __name__ == "__main__":
    cpu_moe.cpu_prepack_moe_weight = lambda weight, *_, **__: weight.clone()  # a compiled kernel
    torch.accelerator.empty_cache = lambda: None  # as vLLM's worker does on a CPU
    for family in reversed(FAMILIES):  # the first makes the groups, which must suit experts
        for way in ("direct", "layerwise"):
            os.environ["VLLM_RELOAD_MODE"] = way
            check(family, f"{sys.argv[1]}/{family}-{way}")
            print("passed:", family, way, flush=True)
