"""Real engines on loopback, from the folder that build.sh has filled."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.error import URLError

import psutil
import torch

import xipc
from xipc.backend.errors import XipcError
from xipc.integrations.pushing.http import Server

HERE = Path(__file__).parent
BUILD = Path(sys.prefix).parent
START = 300
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [5, 17, 3, 99, 42, 7, 7, 64, 21, 2] * 5
TRANSFER = "--weight-transfer-config", '{"backend": "xipc"}'
RESIDENT = "--load-format", "xipc"
_VLLM = """--enforce-eager --dtype float32 --max-model-len 128 --max-num-seqs 4 --block-size 32
    --kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.05 -cc {"custom_ops":["none"]}
    --worker-extension-cls worker_probe.Probe"""
_SGLANG = """--device cpu --dtype float32 --attention-backend torch_native --grammar-backend none
    --disable-overlap-schedule --max-total-tokens 512 --context-length 128 --skip-server-warmup"""
ADMIN_KEY = "for the tests"


def under(env_file, *command):
    return ["bash", "-c", f'. "$0/{env_file}"; exec python "$@"', BUILD, *command]


class Engine:
    def __init__(self, command, **env):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._log = f"http://127.0.0.1:{port}", tempfile.TemporaryFile()  # noqa: SIM115
        self.http, self.started = Server(self.url, 60, None, "no such route"), time.monotonic()
        self.process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"PYTHONPATH": str(HERE), "VLLM_SERVER_DEV_MODE": "1"} | env,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def ready(self):
        while time.monotonic() < self.started + START and self.process.poll() is None:
            with suppress(XipcError, URLError):
                self.http.get("v1/models")
                return self
            time.sleep(0.1)
        raise AssertionError("the engine did not start")

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def kill(self):
        if self.process.returncode is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(START)
            end = time.monotonic() + 30
            for child in family:
                with suppress(psutil.NoSuchProcess):
                    while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < end:
                        time.sleep(0.02)


class Vllm(Engine):
    def __init__(self, model, *flags, **env):
        serve = "-m", "vllm.entrypoints.cli.main", "serve", model
        super().__init__(under("vllm.env", *serve, *_VLLM.split(), *flags), **env)

    push = staticmethod(xipc.integrations.vllm.push)

    def next_token(self):
        """Its most likely one and that one's log-probability, for which it may use its cache."""
        body = {"prompt": TOKENS, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
        [choice] = self.http.post("v1/completions", logprobs=0, **body)["choices"]
        return choice["token_ids"][0], choice["logprobs"]["token_logprobs"][0]

    def probe(self):
        """For each worker; see worker_probe.py."""
        results = self.http.post("collective_rpc", method="probe")["results"]
        return [json.loads(each) for each in results]

    def is_paused(self):
        return self.http.get("is_paused")["is_paused"]

    def version(self):
        return self.http.get("weight_info")["weight_version"]


class Sglang(Engine):
    def __init__(self, model, *flags, **env):
        serve = "-m", "sglang.launch_server", "--model-path", model, "--admin-api-key", ADMIN_KEY
        super().__init__(under("sglang.env", *serve, *_SGLANG.split(), *flags), **env)

    push = staticmethod(partial(xipc.integrations.sglang.push, api_key=ADMIN_KEY))

    def next_token(self):
        options = {"max_new_tokens": 1, "temperature": 0}
        body = {"input_ids": TOKENS, "sampling_params": options, "return_logprob": True}
        [(value, token, _)] = self.http.post("generate", **body)["meta_info"][
            "output_token_logprobs"
        ]
        return token, value

    def version(self):
        return self.http.get("model_info")["weight_version"]


def tiny_model(seed):
    """vLLM has its own code for this one, and runs `SMALL_MODEL` by transformers'."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    config = Qwen3Config(vocab_size=49152, initializer_range=0.1, **sizes, **heads)
    return Qwen3ForCausalLM(config).eval()


def save_tiny_model(folder, seed=0):
    from transformers import AutoTokenizer

    tiny_model(seed).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    return str(folder)


def check_runs(engine, model):
    with torch.no_grad():
        value, token = model(torch.tensor([TOKENS])).logits[0, -1].log_softmax(-1).max(-1)
    served = engine.next_token()
    assert served[0] == token and abs(served[1] - value) < 1e-3, (served, token, value)
