"""What a push does for any engine. tests/engines has the real ones."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch

import standins
import xipc
from in_peer import runs_in
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually
from xipc.integrations.pushing import completeness, ranks, trainer, worker
from xipc.integrations.pushing.order import Order, Source


def choice_on(index, rank):
    uuids = [xipc.open("cuda", each).uuid for each in (0, 1)]
    places = {"gone": uuids[1], "a": uuids[0], "b": uuids[1], "c": uuids[1]}
    sources = [Source(name, "cuda", uuid) for name, uuid in places.items()]
    return worker.choose(sources, xipc.open("cuda", index), rank).name


def test_a_worker_reads_from_its_own_gpu_and_else_from_the_first(dev, spawn):
    peer = spawn("cuda", **standins.standin_cuda())
    with pytest.raises(xipc.InvalidHandleError, match="same XIPC_DIR"):
        peer.run(choice_on, 0, 0)
    dev.export(None, "a")
    assert peer.run(choice_on, 1, 0) == "a"
    dev.export(None, "b"), dev.export(None, "c")
    assert [peer.run(choice_on, *each) for each in [(0, 1), (1, 0), (1, 1)]] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("engines", "teams"),
    [
        ("aaaa", ["0123"] * 4),
        ("abab", ["02", "13", "02", "13"]),
        ("-a-b", ["102", "102", "102", "3"]),
        ("aa|aa", ["01", "01", "23", "23"]),
        ("a-|--", ["01", "01", "", ""]),
    ],
)
def test_the_ranks_of_a_machine_that_name_one_engine_are_a_team(engines, teams):
    places = [(at, each) for at, some in enumerate(engines.split("|")) for each in some]
    everyone = [
        ranks._Rank(number, bytes([at]), None if engine == "-" else engine, Source(""))
        for number, (at, engine) in enumerate(places)
    ]
    found = [ranks._team_of(each, everyone) for each in everyone]
    assert ["".join(str(rank.number) for rank in team) for team in found] == teams


class Receiving(trainer.Engine):
    """An engine whose one worker is a thread."""

    key = "engine"

    def __init__(self, device, fails):
        self._device, self._fails, self.got = device, fails, {}

    def join(self, order, report):
        order = msgspec.json.decode(msgspec.json.encode(order), type=Order)
        self._inlet = worker.Inlet(self._device, order)

    def load(self, version):
        def load():
            with self._inlet.weights(version) as weights:
                if self._fails:
                    raise xipc.RequestFailedError("no such layer")
                self.got = {name: each.sum().item() for name, each in weights}

        try:
            ThreadPoolExecutor(1).submit(load).result(WAIT)
        finally:
            self._inlet.close()


def push(lock_step, fails=False, device="cpu"):
    trainer.SLOT_BYTES, engine = 1 << 12, Receiving(torch.device(device), fails)
    weights = {name: torch.ones(1 << 12, device=device) for name in "abcdefgh"}
    trainer.push(weights, engine, 0, lock_step, True, None, WAIT)
    return engine.got


@pytest.mark.parametrize("lock_step", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_engine_gets_the_weights_and_the_trainer_its_error(spawn, lock_step, device):
    peer = spawn("host" if device == "cpu" else "cuda")
    with pytest.raises(xipc.RequestFailedError, match="no such layer"):
        peer.run(push, lock_step, True, device)
    assert peer.run(push, lock_step, False, device) == dict.fromkeys("abcdefgh", 4096)


class Meddling(Receiving):
    """Two workers on one source. Each writes to what it is given, and notes the ring's size."""

    def join(self, order, report):
        self._inlets, self.most = [worker.Inlet(self._device, order) for _ in range(2)], 0

    def load(self, version):
        def load(inlet):
            sums = []
            with inlet.weights(version) as weights:
                for name, each in weights:
                    in_a_slot = xipc.runtime.readonly.holds(each.data_ptr())
                    sums.append(((each.add_(1) if name == "3" else each).sum().item(), in_a_slot))
                    ring = inlet._end._ring_end
                    slots = ring.slots + sum(added.count for added in ring.added.copy().values())
                    self.most = max(self.most, slots * ring.first.slot_bytes)
            inlet.close()
            return sums

        with ThreadPoolExecutor(2) as threads:
            self.got = list(threads.map(load, self._inlets, timeout=WAIT))


def push_to_meddlers(device, sizes):
    trainer.SLOT_BYTES, engine = 1 << 12, Meddling(torch.device(device), False)
    worker._SMALL = 64
    weights = {str(n): torch.ones(size, device=device) for n, size in enumerate(sizes)}
    trainer.push(weights, engine, 0, True, True, "bfloat16", WAIT)
    return engine.got, engine.most


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_lock_step_takes_a_ring_of_two_slots_and_no_copy_outside_it(spawn, device):
    peer, sizes = spawn("host" if device == "cpu" else "cuda"), [4096, 16, 4096, 1024, 4096] * 8
    got, most = peer.run(push_to_meddlers, device, sizes)
    assert got == [[(size * (1 + (n == 3)), size > 16) for n, size in enumerate(sizes)]] * 2
    assert most <= 2 * 2 * max(sizes)


@pytest.mark.parametrize(
    ("sizes", "slot"),
    [([], 64), ([9, 60], 64), ([108, 3], 108), ([900, 900], 900), ([1000, 112, 112, 8], 64)],
)
def test_the_largest_tensor_gets_a_slot_unless_that_takes_more_memory(sizes, slot):
    assert trainer._slot_for([size << 20 for size in sizes]) == slot << 20


def load_some(device, left_out):
    """As engines load: through `.data`, on other threads, and with no word of what was written."""
    values = {
        "fused": torch.rand(96, 1024) + 1,
        "turned": (torch.rand(64, 32) + 1).bfloat16().t(),
        "padded": torch.cat([torch.ones(8, 8), torch.zeros(8, 8)]),
        "discarded": torch.zeros(96, 8),
        "qweight": torch.randint(-2, 2, (96, 64), dtype=torch.int8),
        "fp8": torch.ones(96, 64).to(torch.float8_e4m3fn),
        "w13_weight": torch.zeros(96, 4, 8),
        "input_scale": torch.ones(8),
        "g_idx": torch.arange(8),
    }
    values["qweight"][7] = -1
    model = torch.nn.Module()
    for name, value in values.items():
        model.register_parameter(name, torch.nn.Parameter(value.to(device, copy=True), False))
    values["fused"][:95] += 1
    rows = {"padded": 8, "input_scale": 0, "g_idx": 0}
    rows[left_out] = 95 if len(values.get(left_out, ())) == 96 else 0

    def write(name):
        model.get_parameter(name).data[: rows.get(name)].copy_(values[name][: rows.get(name)])

    try:
        with completeness.all_written(model, lambda *_: True), ThreadPoolExecutor(2) as threads:
            list(threads.map(write, values))
    finally:
        assert all(
            each.cpu().float().equal(values[name].float())
            for name, each in model.named_parameters()
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_what_a_loader_leaves_out_is_named_and_keeps_its_values(spawn, device):
    peer = spawn("host" if device == "cpu" else "cuda")
    peer.run(load_some, device, None)
    for name in ("fused", "turned", "padded", "discarded", "qweight", "fp8", "w13_weight"):
        with pytest.raises(ValueError, match=f"not loaded all of '{name}'\\."):
            peer.run(load_some, device, name)


def push_experts(folder, lock_step, sharded):
    import safetensors.torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "moe_intermediate_size": 8, "num_experts": 8}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=2, **sizes))
    model.should_save_on_this_rank = lambda *_: True
    model.save_pretrained(folder)
    saved = safetensors.torch.load_file(f"{folder}/model.safetensors")
    assert saved.keys() != model.state_dict().keys()
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    engine = Receiving(torch.device("cpu"), False)
    trainer.push(model if sharded else torch.compile(model), engine, 0, lock_step, True, None, WAIT)
    return engine.got == {name: each.sum().item() for name, each in saved.items()}


def test_a_transformers_model_goes_as_in_its_checkpoint(job, peer, tmp_path):
    assert peer.run(push_experts, str(tmp_path / "plain"), False, False)
    for rank, each in enumerate(job):
        each.begin(push_experts, str(tmp_path / str(rank)), True, True)
    assert True in [each.result() for each in job]


def adapted(config, tied=False):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2}
    base = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=tied, **sizes))
    if config is None:
        prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return peft.get_peft_model(base, prompt)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"target_modules": "all-linear"} | config))
    for each in model.parameters():
        each.data.add_(torch.rand_like(each) / 8 * each.requires_grad)
    return model


def sums_pushed(weights, lock_step=False):
    engine = Receiving(torch.device("cpu"), False)
    trainer.push(weights, engine, 0, lock_step, True, None, WAIT)
    return engine.got


def sums_of(model):
    return pytest.approx({n: p.sum().item() for n, p in model.named_parameters()}, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "tied"),
    [({}, True), ({"use_dora": True}, False), ({"modules_to_save": ["lm_head"]}, False)],
)
@runs_in("peer")
def test_a_peft_model_goes_merged_and_stays_as_it_is(config, tied):
    model, merged = adapted(config, tied), sums_of(adapted(config, tied).merge_and_unload())
    assert sums_pushed(torch.compile(model)) == merged
    assert all(map(torch.equal, model.parameters(), adapted(config, tied).parameters()))
    model.merge_adapter()
    assert sums_pushed(model) == merged
    with model.disable_adapter():
        assert sums_pushed(model) == sums_of(adapted(config, tied).unload())


def push_a_sharded_adapter():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = adapted({}), init_device_mesh("cpu", (2,))
    for part in (*model.get_base_model().model.layers, model):
        fully_shard(part, mesh=mesh)
    model(torch.ones(1, 2, dtype=torch.long))
    return sums_pushed(model, True) == sums_of(adapted({}).merge_and_unload())


def test_a_sharded_peft_model_goes_merged(job):
    for each in job:
        each.begin(push_a_sharded_adapter)
    assert True in [each.result() for each in job]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "learns a prompt"),
        ({"target_modules": ["lm_head"]}, "lm_head.* is tied"),
        ({"modules_to_save": ["embed_tokens"]}, "embed_tokens.* is tied"),
    ],
)
@runs_in("peer")
def test_an_adapter_that_no_weights_can_stand_for_is_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        sums_pushed(adapted(config, tied=True))


@runs_in("peer")
def test_wrappers_names_do_not_reach_the_engine():
    inner = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    plain = torch.nn.Sequential(inner)
    model = torch.compile(torch.nn.DataParallel(torch.nn.Sequential(torch.compile(inner))))
    for given in (model.state_dict(), model.named_parameters(), list(model.named_parameters())):
        assert sums_pushed(given) == sums_of(plain)


def join_the_job(rank, file):
    os.environ["GLOO_SOCKET_IFNAME"], ranks._PATIENCE = "lo", 3.0
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)


@pytest.fixture
def job(spawn, tmp_path):
    peers = [spawn(), spawn()]
    for rank, peer in enumerate(peers):
        peer.begin(join_the_job, rank, str(tmp_path / "store"))
    assert [peer.result() for peer in peers] == [None, None]
    return peers


@pytest.mark.parametrize("lock_step", [False, True])
def test_every_rank_hears_of_a_failure(job, lock_step):
    for peer in job:
        peer.begin(push, lock_step, True)
    with pytest.raises(xipc.RequestFailedError):
        job[0].result()
    with pytest.raises(xipc.PeerLostError, match=r"on rank 0.*no such layer"):
        job[1].result()


def test_ranks_may_push_alone_and_then_together(job):
    for peer in (job[0], job[0], job[1]):
        assert len(peer.run(push, False)) == 8
    for peer in job:
        peer.begin(push, True)
    assert 8 in [len(peer.result()) for peer in job]


def push_slowly_and_fail(gate):
    def load(self, version):
        gate.set(1)
        time.sleep(1.5)
        raise xipc.RequestFailedError("no such layer")

    Receiving.load = load
    push(False)


def test_a_rank_that_comes_late_gets_its_teams_outcome(dev, job):
    job[0].begin(push_slowly_and_fail, job[0].dev.import_(dev.export(gate := dev.signal())))
    job[1].run(sys.getsizeof, Receiving)  # which imports all that it needs
    gate.wait(1, WAIT)
    with pytest.raises(xipc.PeerLostError, match=r"on rank 0.*no such layer"):
        job[1].run(push, False)


ELASTIC = """
import os, torch
from test_pushing import push
torch.distributed.init_process_group("gloo")
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for _ in range(2 + attempt):
    print(attempt, len(push(False)), flush=True)
os._exit(1 - attempt)
"""


def test_a_trainer_that_torchrun_restarts_loses_no_push(python, tmp_path, monkeypatch):
    (script := tmp_path / "trainer.py").write_text(ELASTIC)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.path.dirname(__file__), *sys.path]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = "--standalone", "--local-addr", "127.0.0.1", "--max-restarts", "1"
    done = python("-m", "torch.distributed.run", *flags, script)
    assert (done.returncode, done.stdout) == (0, "0 8\n" * 2 + "1 8\n" * 3), done.stderr


def push_and_abandon():
    class Unreachable(Receiving):
        def load(self, version):
            raise xipc.RequestFailedError("it cannot pause")

    engine = Unreachable(torch.device("cpu"), False)
    with pytest.raises(xipc.RequestFailedError):
        trainer.push({"w": torch.ones(8)}, engine, 0, False, True, None, WAIT)
    eventually(lambda: "closed" in repr(engine._inlet._end), "the worker to let go")


def test_a_worker_lets_go_of_a_push_that_was_given_up(peer):
    peer.run(push_and_abandon)


def test_what_is_no_engine_is_refused_and_no_engine_is_imported():
    with pytest.raises(ValueError, match="http://"):
        xipc.integrations.vllm.push({}, "localhost:8000")
    with pytest.raises(TypeError, match=r"sglang\.Engine"):
        xipc.integrations.sglang.push({}, 8000)
    assert not {"vllm", "sglang"} & sys.modules.keys()


def test_an_unknown_vllm_is_told_so_only_when_it_asks_for_xipc(python, tmp_path):
    (loaders := tmp_path / "vllm/model_executor/model_loader").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '9.9'")
    (loaders / "__init__.py").write_text(
        "class BaseModelLoader: pass\nknown = {}\n"
        "register_model_loader = lambda name: lambda cls: known.update({name: cls})"
    )
    program = """if True:
        import sys, vllm_xipc
        vllm_xipc.register(), vllm_xipc.register()
        assert not {"vllm", "xipc"} & sys.modules.keys()
        from vllm.model_executor.model_loader import known
        assert "xipc" not in sys.modules
        known["xipc"](None)
    """
    last = python("-c", program).stderr.splitlines()[-1]
    assert "does not know the interface of vLLM 9.9" in last and "tested with 0.36.0" in last
