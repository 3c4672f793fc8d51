"""A trainer with its engine in its own process: `python in_process.py ENGINE FOLDER`."""

import sys

import pytest

import xipc
from servers import TOKENS, check_runs, tiny_model


class Vllm:
    def __init__(self, folder):
        import vllm

        self.engine = vllm.LLM(
            folder,
            load_format="xipc",
            weight_transfer_config={"backend": "xipc"},
            enforce_eager=True,
            dtype="float32",
            max_model_len=128,
            block_size=32,
            kv_cache_memory_bytes=100_000_000,
            gpu_memory_utilization=0.05,
            compilation_config={"custom_ops": ["none"]},
        )
        self._options = vllm.SamplingParams(max_tokens=1, temperature=0, logprobs=0)

    def next_token(self):
        [output] = self.engine.generate({"prompt_token_ids": TOKENS}, self._options)[0].outputs
        return output.token_ids[0], output.cumulative_logprob

    def version(self):
        return self.engine.get_weight_version()


class Sglang:
    def __init__(self, folder):
        import sglang

        self.engine = sglang.Engine(
            model_path=folder,
            custom_weight_loader=["xipc.integrations.sglang.load"],
            device="cpu",
            dtype="float32",
            attention_backend="torch_native",
            grammar_backend="none",
            disable_overlap_schedule=True,
            max_total_tokens=512,
            context_length=128,
        )

    def next_token(self):
        options = {"max_new_tokens": 1, "temperature": 0}
        answer = self.engine.generate(None, options, TOKENS, return_logprob=True)
        [(value, token, _)] = answer["meta_info"]["output_token_logprobs"]
        return token, value

    def version(self):
        return self.engine.get_model_info()["weight_version"]


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    ours = {"vllm": Vllm, "sglang": Sglang}[name](folder)
    check_runs(ours, tiny_model(0))
    push = getattr(xipc.integrations, name).push
    for seed, lock_step in [(1, False), (2, True)]:
        model = tiny_model(seed)
        with pytest.raises(xipc.RequestFailedError, match="not loaded all"):
            push(dict(list(model.state_dict().items())[:12]), ours.engine, lock_step=lock_step)
        with pytest.raises(xipc.RequestFailedError, match="push again"):
            ours.next_token()
        push(model, ours.engine, seed, lock_step=lock_step)
        check_runs(ours, model)
        assert ours.version() == str(seed)
