"""One HIP runtime in a process. real_rocm.py asks the same of ROCm's own libraries."""

import ctypes
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import rocm_layouts
import standins
import xipc
from test_hip import Foreign, call
from xipc.contract.probes import filled

ORDERS = [("torch", "xipc"), ("xipc", "torch")]


@pytest.fixture
def env(tmp_path):
    """The forwarding library's folder stands for /opt/rocm."""
    return {**os.environ, **standins.hip("7.2"), "PYTHONPATH": str(tmp_path / "my site")}


@pytest.fixture
def bundled(tmp_path, env):
    return rocm_layouts.wheel(tmp_path / "my site", Path(env["ROCM_PATH"])) / "libamdhip64.so"


@pytest.mark.parametrize("order", ORDERS, ids=" then ".join)
@pytest.mark.parametrize("rocm_installed", [True, False])
def test_the_runtime_of_pytorchs_wheel_is_the_only_one(env, bundled, order, rocm_installed):
    if not rocm_installed:
        env["ROCM_PATH"] = "/nowhere"
    found = rocm_layouts.loaded(order, env)
    assert (found["amdhip64"], found["reason"]) == ([str(bundled)], None)


@pytest.mark.parametrize("order", ORDERS, ids=" then ".join)
def test_so_is_the_one_that_pytorch_was_built_against(env, tmp_path, order):
    runtime = shutil.copy(f"{env['ROCM_PATH']}/lib/libamdhip64.so", tmp_path / "libamdhip64.so.6")
    rocm_layouts.built_against(tmp_path / "my site", runtime)
    found = rocm_layouts.loaded(order, env)
    assert (found["amdhip64"], found["reason"]) == ([str(runtime)], None)


def test_one_that_is_mapped_already_goes_before_pytorchs(env, bundled, tmp_path):
    mapped = shutil.copy(bundled, tmp_path / "libamdhip64.so.7")
    found = rocm_layouts.loaded(["xipc"], {**env, "LD_PRELOAD": str(mapped)})
    assert (found["amdhip64"], found["reason"]) == ([str(mapped)], None)


def test_doctor_names_both_of_two(python, env, bundled):
    other = f"{env['ROCM_PATH']}/lib/libamdhip64.so"
    result = python("-m", "xipc", "doctor", "--backend=hip", "--json", **env, LD_PRELOAD=other)
    [found] = json.loads(result.stdout)["backends"]
    [failed] = [test for test in found["tests"] if test["result"] == "failed"]
    assert (result.returncode, failed["name"]) == (1, "frameworks")
    assert str(bundled) in failed["detail"]
    assert other in failed["detail"]


class Lent:
    """Another library's array, by DLPack."""

    def __dlpack_device__(self):
        return 10, 0

    def __dlpack__(self, **options):
        raise AssertionError("it was given a stream of the wrong runtime")


def share_beside_a_second_runtime(dev, second):
    own = dev.empty(4, "uint8")
    tx, rx, handle = dev.sender("ring", 8), dev.receiver("ring"), dev.export(own)
    own.__dlpack__()
    ctypes.CDLL(second)
    import torch  # noqa: F401

    foreign, stream = Foreign(call("hipMalloc", 4), 4), SimpleNamespace(cuda_stream=1 << 20)
    for share in (
        lambda: dev.export(foreign),
        lambda: dev.export(Lent(), copy=None),
        lambda: dev.copy(own, foreign),
        lambda: tx.send(foreign),
        lambda: tx.reserve(4, "uint8", framework="torch", stream=dev.stream()),
        lambda: rx.recv("torch", 0),
        lambda: dev.import_(handle, "torch"),
        lambda: dev.import_(handle, stream=stream),
        own.__dlpack__,
        lambda: own.__cuda_array_interface__,
    ):
        with pytest.raises(xipc.BackendUnavailableError, match=re.escape(second)):
            share()
    return dev.import_(dev.export(filled(dev, b"ours"))).read()


def test_beside_a_second_one_only_xipcs_own_memory_is_shared(spawn, bundled):
    peer = spawn("hip", **standins.hip("7.2"))
    assert peer.run(share_beside_a_second_runtime, peer.dev, str(bundled)) == b"ours"
