"""Pushing weights to the real vLLM and SGLang. `make engines` builds them and runs this."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import xipc
from servers import (
    ADMIN_KEY,
    HERE,
    SMALL_MODEL,
    START,
    TRANSFER,
    Sglang,
    Vllm,
    check_runs,
    tiny_model,
    under,
)
from xipc.cli.survey import survey
from xipc.contract.probes import eventually

LOADER = "--custom-weight-loader", "xipc.integrations.sglang.load"
TWO = "--tensor-parallel-size", "2"


@contextmanager
def running(*command, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = under("vllm.env", *command)
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        reading = ThreadPoolExecutor(1)
        process.line = lambda: reading.submit(process.stdout.readline).result(START)
        try:
            yield process
        finally:
            process.kill()
            reading.shutdown()


def run_trainer(*arguments):
    with running(HERE / "trainers.py", *arguments) as trainer:
        return trainer.wait(START)


def check_nothing_is_left():
    eventually(lambda: not survey().processes, "the push's memory to be freed")


def check_both_ways(engine):
    push = engine.push
    check_runs(engine, tiny_model(0))  # which fills its prefix cache
    for seed, lock_step in [(1, False), (2, True)]:
        push(model := tiny_model(seed), engine.url, seed, lock_step=lock_step)
        check_runs(engine, model)
        assert engine.version() == str(seed)
    check_nothing_is_left()


def check_a_part_may_be_pushed(engine):
    with pytest.raises(xipc.RequestFailedError, match=r"base_model|none of the names"):
        engine.push({"base_model.norm.weight": torch.ones(256)}, engine.url, strict=False)
    engine.push(model := tiny_model(2), engine.url)
    engine.push(
        {"model.norm.weight": model.model.norm.weight.data.mul_(0.5)}, engine.url, strict=False
    )
    check_runs(engine, model)


def check_failures_are_repaired(name, engine):
    push, model = engine.push, tiny_model(3)
    wrong = model.state_dict() | {"model.layers.1.mlp.up_proj.weight": torch.ones(2, 2)}
    for lock_step in (False, True):
        with pytest.raises(xipc.RequestFailedError, match=r"up_proj.*\(2, 2\).*stays paused"):
            push(wrong, engine.url, lock_step=lock_step)
    with pytest.raises(
        xipc.RequestFailedError, match=r"base_model|none of the names|not loaded all"
    ):
        push({"base_model.norm.weight": torch.ones(256)}, engine.url)
    for left_out in ("1.mlp.", "1.self_attn.k_proj", "model.norm", "lm_head"):
        some = {key: each for key, each in model.state_dict().items() if left_out not in key}
        with pytest.raises(xipc.RequestFailedError, match=r"not loaded all|some of the parts"):
            push(some, engine.url)
    push(model, engine.url)
    check_runs(engine, model)
    assert run_trainer("die_in_the_middle", name, engine.url, "by version") == -signal.SIGKILL
    check_nothing_is_left()
    if name == "vllm":
        check_runs(engine, model)
    else:
        assert "not finished" in engine.version()
    assert run_trainer("die_in_the_middle", name, engine.url, "lock-step") == -signal.SIGKILL
    eventually(lambda: "PeerLostError" in engine.log(), "the engine to notice")
    assert "not finished" in engine.version()
    push(model := tiny_model(4), engine.url, lock_step=True)
    check_runs(engine, model)
    assert engine.version() == "default"


def check_a_sharded_trainer(name, engine):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = HERE / "trainers.py", "sharded", name, engine.url, "5"
    with (
        running(*command, RANK="0", WORLD_SIZE="2", **env) as first,
        running(*command, RANK="1", WORLD_SIZE="2", **env) as second,
    ):
        for seed in (5, 6):
            while (line := first.line()) != "pushed\n":
                assert line, "the trainer has ended"
            check_runs(engine, tiny_model(seed))
            print(file=first.stdin, flush=True)
        assert (first.wait(START), second.wait(START)) == (0, 0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("reload", ["direct", "layerwise"])
def test_vllm_runs_on_what_was_pushed(start, tiny, reload, ranks):
    engine = start(Vllm, tiny, *TRANSFER, *TWO * (ranks - 1), VLLM_RELOAD_MODE=reload).ready()
    before = engine.probe()
    assert [each["direct"] for each in before] == [reload == "direct"] * ranks
    check_both_ways(engine)
    if reload == "layerwise":
        check_a_part_may_be_pushed(engine)
    check_failures_are_repaired("vllm", engine)
    check_a_sharded_trainer("vllm", engine)
    assert [each["addresses"] for each in engine.probe()] == [e["addresses"] for e in before]


def pause_and_update(engine, version):
    post = engine.http.post
    post("pause")
    post("start_weight_update")
    post("update_weights", update_info={"version": version})
    post("finish_weight_update")


def test_vllms_own_interfaces_reach_the_backend(start, tiny):
    engine = start(Vllm, tiny, *TRANSFER).ready()
    post = engine.http.post
    post("start_weight_update")  # as a trainer that then died
    assert run_trainer("by_vllms_factory", "vllm", engine.url, "1") == 0
    check_runs(engine, tiny_model(1))
    with xipc.open() as dev, dev.publisher("policy") as pub:
        post("init_weight_transfer_engine", init_info={"order": {"sources": [{"name": "policy"}]}})
        for version in (2, 3):
            pub.publish(tiny_model(version), version=version)
        pause_and_update(engine, 2)
        post("resume")
        check_runs(engine, tiny_model(2))
    with xipc.open() as dev, dev.publisher("policy") as restarted:
        eventually(lambda: restarted.subscribers, "the engine to follow the new trainer")
        restarted.publish(tiny_model(7), version=2)
        pause_and_update(engine, 2)
    post("resume")
    check_runs(engine, tiny_model(7))
    post("pause")
    xipc.integrations.vllm.push(tiny_model(4), engine.url)
    assert engine.is_paused()
    post("resume")
    check_runs(engine, tiny_model(4))


def test_a_vllm_that_does_not_ask_for_xipc_never_imports_it(start, tiny):
    engine = start(Vllm, tiny).ready()
    assert [each["imported"] for each in engine.probe()] == [False]
    with pytest.raises(xipc.RequestFailedError, match="--weight-transfer-config"):
        xipc.integrations.vllm.push(tiny_model(1), engine.url)
    check_runs(engine, tiny_model(0))


def test_sglang_runs_on_what_was_pushed(start, tiny):
    engine = start(Sglang, tiny, *LOADER).ready()
    with pytest.raises(xipc.RequestFailedError, match="401"):
        xipc.integrations.sglang.push(tiny_model(1), engine.url)
    check_both_ways(engine)
    check_a_part_may_be_pushed(engine)
    check_failures_are_repaired("sglang", engine)
    check_a_sharded_trainer("sglang", engine)


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_an_engine_in_the_trainers_process_takes_a_push(tiny, name):
    command = under(f"{name}.env", HERE / "in_process.py", name, tiny)
    assert subprocess.run(command, timeout=START).returncode == 0


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_the_grpo_example_matches_its_server_across_a_kill(start, tmp_path, name):
    kind, flags = (
        (Vllm, (*TRANSFER, "--load-format", "xipc")) if name == "vllm" else (Sglang, LOADER)
    )
    engine, steps = start(kind, SMALL_MODEL, *flags).ready(), []
    example = HERE.parents[1] / "examples/grpo.py", name, engine.url, "--checkpoint", tmp_path / "s"
    with running(*example, "--lock-step", ENGINE_KEY=ADMIN_KEY) as trainer:
        steps += trainer.line(), trainer.line()
        eventually(lambda: survey().processes, "the next push to begin", START)
    with running(*example, ENGINE_KEY=ADMIN_KEY) as trainer:
        steps += iter(trainer.line, "")
        assert trainer.wait(START) == 0
    print(*steps, file=sys.__stdout__)
    found = [re.fullmatch(r"step (\d): .* (\S+), .* (\S+)\n", each).groups() for each in steps]
    assert [step for step, _, _ in found] == ["0", "1", "2", "3"]
    assert all(float(gap) < 1e-3 and float(moved) > 2e-2 for _, gap, moved in found)


def test_whole_pushes_of_other_families_load_and_partial_ones_are_refused(tmp_path):
    command = under("vllm.env", HERE / "families.py", tmp_path)
    done = subprocess.run(command, timeout=START, stdout=subprocess.PIPE, text=True)
    assert (done.returncode, done.stdout.count("passed:")) == (0, 8)
