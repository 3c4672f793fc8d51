"""`shared_pool()` under the real PyTorch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually
from xipc.integrations.torch import shared_pool

MIB = 1 << 20


def test_without_a_mempool_it_names_the_remedy(spawn):
    with pytest.raises(xipc.BackendUnavailableError, match=r"call share_\(model\)"):
        spawn(CUDA_VISIBLE_DEVICES="").run(enter)


def enter():
    with shared_pool():
        pass


def layers(device):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device=device) for _ in range(8)))


def outputs(model):
    with torch.no_grad():
        return model(torch.ones(2048, device="cuda")).tolist()


def build_and_export(dev):
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    with shared_pool(), ThreadPoolExecutor(1) as thread:
        model = thread.submit(layers, "cuda").result()
        torch.cuda.empty_cache()  # as loaders do
    assert torch.cuda.memory._snapshot()["allocator_settings"] == settings
    assert dev.inspect(torch.ones(1, device="cuda")).base != dev.inspect(model[0].bias).base
    dev.export(model, "model", readonly=True)
    return model, outputs(model)


class Engine:
    def __init__(self, dev):
        self.model = dev.attach(layers("meta"), "model", timeout=WAIT, keep=True)
        self.mappings = len({dev.inspect(each).base for each in self.model.parameters()})
        outputs(self.model)
        self.graph, self.ones = torch.cuda.CUDAGraph(), torch.ones(2048, device="cuda")
        with torch.no_grad(), torch.cuda.graph(self.graph):
            self.result = self.model(self.ones)

    def replay(self):
        self.result.zero_()
        self.graph.replay()
        return self.result.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["max_split_size_mb:512", "expandable_segments:True"])
def test_a_graph_stays_valid_while_the_name_passes_from_holder_to_holder(spawn, allocator):
    owner = spawn("cuda", PYTORCH_CUDA_ALLOC_CONF=allocator)
    second, third = spawn("cuda"), spawn("cuda")
    _model, expected = owner.run(build_and_export, owner.dev)
    early = second.run(Engine, second.dev)
    assert early.mappings <= 3
    owner.kill()
    late = third.run(Engine, third.dev)
    assert early.replay() == late.replay() == pytest.approx(expected, abs=1e-5)
    second.kill()
    assert late.replay() == pytest.approx(expected, abs=1e-5)


def chunk_is_freed(dev):
    with shared_pool(512 * MIB):
        model = layers("cuda")
    dev.revoke(dev.export(model, readonly=True))
    chunk = xipc._native.ext.anchor(xipc.memory.segments.allocation_at(model[0].bias.data_ptr())[4])
    with pytest.raises(torch.OutOfMemoryError), shared_pool():
        torch.empty(1 << 40, device="cuda")
    assert chunk.reached
    del model
    dev.empty_cache()
    torch.cuda.empty_cache()
    eventually(lambda: not chunk.reached, "the pool's memory to be freed")
    assert torch.cuda.memory_reserved() == 0


def allocate_beside_a_thread_that_holds_the_gil():
    stop = threading.Event()

    def ask_the_allocator():
        while not stop.is_set():
            torch.cuda.memory_stats()

    torch.cuda.init()
    with ThreadPoolExecutor(1) as thread, shared_pool():
        thread.submit(ask_the_allocator)
        with shared_pool():
            made = [torch.empty(12 * MIB, dtype=torch.uint8, device="cuda") for _ in range(40)]
        stop.set()
    return made


@pytest.mark.gpu
def test_it_gives_its_memory_back_and_never_waits_for_itself(cuda_peer):
    cuda_peer.run(chunk_is_freed, cuda_peer.dev)
    made = cuda_peer.run(allocate_beside_a_thread_that_holds_the_gil)
    assert cuda_peer.dev.inspect(made[-1]).kind == "virtual"
    assert (cuda_peer.exit(), cuda_peer.output()) == (0, "")


def load_in_the_pool(dev, folder):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=64)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    with shared_pool():
        model = transformers.AutoModel.from_pretrained(folder, device_map="cuda")
    arrays = dev.import_(dev.export(model, readonly=True))
    return {array.readonly for array in arrays.values()} == {True}


@pytest.mark.gpu
def test_transformers_loads_into_it(cuda_peer, tmp_path):
    assert cuda_peer.run(load_in_the_pool, cuda_peer.dev, str(tmp_path / "model"))
