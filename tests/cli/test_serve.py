"""`xipc serve`, with files that the safetensors package wrote, and with a real model."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file, save_model

import standins
from tensors import TORCH_DTYPES, describe
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import contents

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MIB = 1 << 20


def test_every_dtype_is_served_read_only_until_the_server_is_stopped(serve, dev, tmp_path, folder):
    bits = torch.randint(2, (3, 16), dtype=torch.uint8)
    dtypes = set(TORCH_DTYPES) - {"complex128"}  # which the format lacks
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in dtypes}
    tensors |= {"[bold]\x1b": torch.tensor(1.5), "none": torch.ones(0, 3), "nil": torch.ones(0)}
    tensors["large"] = torch.rand(9 * MIB)  # more than both stages
    save_file(tensors, tmp_path / "all.safetensors")
    server = serve(tmp_path / "all.safetensors")
    assert server.announcement.startswith(f"Serving 'model': {len(tensors)} tensors, 36.0 MiB")
    arrays, served = dev.import_("model"), dev.import_("model", framework="torch")
    assert all(array.readonly for array in arrays.values() if array.nbytes)
    server.send_signal(signal.SIGTERM)
    assert (server.communicate(timeout=DEADLINE), server.returncode) == (("", ""), 0)
    assert not list(folder.glob("*.name"))
    assert served.pop("large").equal(tensors.pop("large"))
    assert describe(served) == describe(tensors)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_folder_of_shards_is_one_model(serve, dev, tmp_path, indexed):
    tensors = {name: torch.rand(5) for name in "abc"}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"model-{name}.safetensors")
    if indexed:
        index = {"weight_map": {name: f"model-{name}.safetensors" for name in tensors}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        save_file({"a": torch.zeros(5)}, tmp_path / "consolidated.safetensors")
    serve(tmp_path)
    assert describe(dev.import_("model", framework="torch")) == describe(tensors)


def test_names_that_save_model_left_out_are_served_as_ties(serve, dev, tmp_path):
    layer = torch.nn.Linear(3, 3, bias=False)
    save_model(torch.nn.Sequential(layer, layer), tmp_path / "model.safetensors")
    serve(tmp_path)
    served = dev.import_("model")
    assert served["0.weight"].ptr == served["1.weight"].ptr


def peak_besides_shared_kib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) - int(status.split("RssShmem:")[1].split()[0])


def test_host_memory_stays_bounded_while_a_gpu_is_loaded(serve, spawn, tmp_path):
    peaks, worker = [], spawn("cuda", **standins.cuda())
    for name, count in (("small", 1), ("large", 400 * MIB)):
        save_file(
            {"w": torch.full((count,), 7, dtype=torch.uint8), "z": torch.ones(1)}, tmp_path / name
        )
        peaks.append(
            peak_besides_shared_kib(serve(tmp_path / name, name, "cuda", **standins.cuda()).pid)
        )
    served = worker.dev.import_("large")
    assert (served["w"].kind, served["w"].readonly) == ("virtual", True)
    assert worker.run(contents, worker.dev, served["z"]) == b"\0\0\x80?"
    assert peaks[1] - peaks[0] < 64 << 10


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("model.safetensors", {}, "it has no tensors"),
        ("m-1-of-2.safetensors", {"w": torch.ones(1)}, "it lacks the shard 'm-2-of-2.safetensors'"),
    ],
)
def test_a_refused_checkpoint_is_one_line_of_error(python, tmp_path, name, tensors, cause):
    save_file(tensors, tmp_path / name)
    result = python("-m", "xipc", "serve", ".", "--name", "model", "--backend", "host", timeout=60)
    assert (result.returncode, result.stderr) == (1, f"xipc: cannot load '.': {cause}\n")


def test_a_name_that_is_taken_or_wrong_is_refused_before_the_file_is_read(python, dev):
    dev.export(1, "taken")
    for name, status, cause in (("taken", 1, "another live process"), ("", 2, "1 to 255 bytes")):
        result = python("-m", "xipc", "serve", "absent", "--name", name, COLUMNS="200")
        assert (result.returncode, cause in result.stderr) == (status, True)


def attach(dev, config):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(config)
    with torch.device("meta"):
        return dev.attach(AutoModelForCausalLM.from_config(config), "model")


def logits(model):
    return model(torch.tensor([[15, 49, 6, 99, 5]])).logits.detach().numpy().tobytes()


def load_normally(path):
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    return logits(AutoModelForCausalLM.from_pretrained(path))


def shares_of_the_weights(pids):
    """The kernel divides each page among those that map it, so the sum counts it once."""
    total = 0
    for pid in pids:
        for mapping in Path(f"/proc/{pid}/smaps").read_text().split("/memfd:xipc")[1:]:
            total += int(mapping.split("Pss:")[1].split()[0]) << 10
    return total


def test_three_workers_share_one_distilgpt2_and_outlive_its_server(
    serve, spawn, python, need_model
):
    from huggingface_hub import snapshot_download

    need_model("distilbert/distilgpt2")
    wanted = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    path = snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    server, workers = serve(path), [spawn(OMP_NUM_THREADS="1") for _ in range(3)]
    for worker in workers:
        worker.patience = 3 * DEADLINE
        worker.begin(attach, worker.dev, path)
    models = [worker.result() for worker in workers]

    def answers():
        return [worker.run(logits, model) for worker, model in zip(workers, models, strict=True)]

    before = answers()
    nbytes, pids = os.path.getsize(f"{path}/model.safetensors"), [w.process.pid for w in workers]
    assert nbytes <= shares_of_the_weights([server.pid, *pids]) + MIB < 1.15 * nbytes
    for worker, model in zip(workers, models, strict=True):
        assert worker.run(kinds_of_memory, worker.dev, model) == (["virtual"], True)
    example = python(EXAMPLES / "resident_model.py", path, "model", XIPC_BACKEND="host")
    assert example.stdout.startswith("Shared memory is "), example.stderr
    server.kill()
    server.wait(DEADLINE)
    assert before == answers() == [workers[0].run(load_normally, path)] * 3


def kinds_of_memory(dev, model):
    kinds = {dev.inspect(parameter).kind for parameter in model.parameters()}
    return sorted(kinds), model.lm_head.weight is model.get_input_embeddings().weight


def test_a_sharded_llama_gets_its_rotary_buffers_back(serve, dev, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4)).eval()
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    serve(tmp_path)
    assert logits(attach(dev, tmp_path)) == logits(model)
