"""The packing kernel on HIP: its cache, its check, and the plain copies that take its place."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import standins
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import filled, pattern

FAULTS = {
    "FORWARD_HIP_COMPILE_ERROR": ("no such instruction", "cannot compile.*no such instruction"),
    "FORWARD_HIP_IDLE_KERNELS": ("1", "disagrees with plain copies"),
    "XIPC_HIP_KERNEL": ("0", "XIPC_HIP_KERNEL is 0"),
}


@pytest.fixture
def env(tmp_path):
    return {**standins.hip("7.2"), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def transfer(dev):
    """Send more arrays than one launch takes, and check them. Gives the number of plain copies."""
    tx, rx = dev.sender("weights", 4 << 20), dev.receiver("weights")
    data, chance = pattern(1 << 20), random.Random(0)
    source, landed = filled(dev, data), dev.alloc(len(data))
    cuts = sorted(chance.sample(range(256, len(data)), 300))
    runs = list(zip([256, *cuts], [*cuts, len(data)], strict=True))
    arrays, targets = ({str(a): side[a:b] for a, b in runs} for side in (source, landed))
    arrays["turned"] = source.view((8, 16), "int16", strides=(2, 16))
    targets["turned"] = landed.view((8, 16), "int16")
    driver, copies = dev._context.driver, []
    plain, driver.copy = driver.copy, lambda *args: (copies.append(args), plain(*args))
    tx.send_all(arrays, timeout=DEADLINE)
    rx.recv_into(targets, timeout=DEADLINE)
    count, turned = len(copies), numpy.frombuffer(data[:256], "int16").reshape(16, 8).T
    assert landed.read() == turned.tobytes() + data[256:]
    tx.close()
    return count


def test_a_transfer_goes_by_the_kernel_which_is_compiled_once(spawn, env, tmp_path):
    broken = {"FORWARD_HIP_COMPILE_ERROR": "it was compiled again"}
    for peer in (spawn("hip", **env), spawn("hip", **env, **broken)):
        assert peer.run(transfer, peer.dev) == 0
    [cached] = (tmp_path / "cache" / "xipc").iterdir()
    whole = cached.read_bytes()
    cached.write_bytes(whole[:-20])
    peer = spawn("hip", **env)
    assert (peer.run(transfer, peer.dev), cached.read_bytes()) == (0, whole)


def test_a_cache_that_cannot_be_written_costs_only_time(spawn, env, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    peer = spawn("hip", **env)
    assert peer.run(transfer, peer.dev) == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_without_a_sound_kernel_transfers_use_plain_copies(spawn, env, fault):
    peer = spawn("hip", **env, **{fault: FAULTS[fault][0]})
    assert peer.run(transfer, peer.dev) > 600
    assert re.search(FAULTS[fault][1], peer.dev._context.driver.why_no_batch_copy)
    assert not peer.output()


def open_a_channel_beside_a_wait(dev):
    from xipc_hip import kernel

    gate, stream, real = dev.signal(), dev.stream(), kernel.compile_for

    def compile_for(architecture):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gate.wait_on, stream, 1).result(DEADLINE / 8)
        gate.set(1)
        return real(architecture)

    kernel.compile_for = compile_for
    dev.sender("ring", 8)
    return dev._context.driver.load_batch_copy()


def test_compiling_holds_up_no_other_threads_wait(spawn, env):
    peer = spawn("hip", **env)
    assert peer.run(open_a_channel_beside_a_wait, peer.dev)


def load_and_leave_the_clean_up(dev):
    driver, before = dev._context.driver, dev._context.driver.free_bytes()
    driver.load_batch_copy()
    kept = driver.free_bytes() < before
    dev.empty_cache()
    return kept, driver.free_bytes() == before


def test_the_checks_memory_is_freed_later_since_a_free_waits_for_every_stream(spawn):
    peer = spawn("hip", **standins.hip("7.2", standins.standin_cuda))
    assert peer.run(load_and_leave_the_clean_up, peer.dev) == (True, True)


def test_doctor_says_why(python, env):
    arguments = "-m", "xipc", "doctor", "--backend=hip", "--json"
    result = python(*arguments, **env, FORWARD_HIP_COMPILE_ERROR="no such instruction")
    [found] = json.loads(result.stdout)["backends"]
    [kernel] = [test for test in found["tests"] if test["name"] == "packing kernel"]
    assert (result.returncode, kernel["result"]) == (0, "plain copies")
    assert "no such instruction" in kernel["detail"]
