"""Finding backends, and choosing one."""

import pytest

import standins
import xipc
from xipc.runtime import context

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
CHOOSE = "import xipc; print(xipc.open().backend)"


def test_importing_xipc_loads_no_framework_and_no_driver(python):
    script = """
import sys, threading, xipc
heavy = {"torch", "cupy", "jax", "numpy", "cuda", "hip", "xipc_cuda", "xipc_hip", "typer", "pytest"}
maps = open("/proc/self/maps").read()
print(heavy & set(sys.modules), "libcuda" in maps, "libamdhip" in maps, threading.active_count())
"""
    assert python("-c", script, **standins.cuda()).stdout == "set() False False 1\n"


def test_broken_plugins_are_explained_and_hide_nothing(python, install):
    env = install(
        a_missing="no_such_module",
        b_misspelt="broken_backends:misspelt",
        d_crash="broken_backends:crashes_listing",
        e_empty="json",
        z_good="broken_backends:sound_gpu",
    )
    script = f"{CHOOSE}\nfor b in xipc.backends(): print(b.name, b.available, b.reason)"
    chosen, *lines = python("-c", script, **env, **NO_GPU).stdout.splitlines()
    reasons = dict(line.split(" ", 1) for line in lines)
    assert chosen == "z_good"
    assert reasons["z_good"] == reasons["host"] == "True None"
    for name, cause in {
        "a_missing": "No module named 'no_such_module'",
        "b_misspelt": "xipc_bakcend",
        "d_crash": "TypeError",
        "e_empty": "no xipc_backend hook",
    }.items():
        assert reasons[name].startswith("False")
        assert cause in reasons[name]


def test_auto_prefers_a_gpu_unless_the_environment_says_otherwise(python):
    assert python("-c", CHOOSE, **standins.cuda()).stdout == "cuda\n"
    assert python("-c", CHOOSE, **standins.cuda(), XIPC_BACKEND="host").stdout == "host\n"
    assert python("-c", CHOOSE, **standins.cuda(), **NO_GPU).stdout == "host\n"


@pytest.mark.parametrize(("backend", "advice"), [("cuda", "CUDA_VISIBLE"), ("new", "xipc-new")])
def test_auto_warns_of_a_gpu_that_it_cannot_use(python, backend, advice):
    node = {context.__file__: ("a", backend)}
    script = f"from xipc.runtime import context; context._GPU_NODES = {node}\n{CHOOSE}"
    result = python("-c", script, **standins.cuda(), **NO_GPU)
    assert result.stdout == "host\n"
    assert "<string>:2: RuntimeWarning" in result.stderr
    assert advice in result.stderr


def test_a_missing_backend_or_device_is_named():
    with pytest.raises(xipc.BackendUnavailableError, match=r"'tpu'.*not installed.*host"):
        xipc.open("tpu")
    with pytest.raises(xipc.BackendUnavailableError, match="no device 3"):
        xipc.open("host", 3)


def test_a_forked_child_can_use_the_host_afresh(python):
    script = """
import multiprocessing, xipc
def child(handle):
    with xipc.open("host") as dev:
        dev.import_(handle).write(b"child")
dev = xipc.open("host")
buffer = dev.alloc(5)
process = multiprocessing.get_context("fork").Process(target=child, args=[dev.export(buffer)])
process.start()
process.join(60)
print(buffer.read())
"""
    assert python("-c", script).stdout == "b'child'\n"


AS_CONDA_BUILDS_IT = """
import fcntl, os
for module in (os, fcntl):
    for name in dir(module):
        if name.startswith(("memfd_", "MFD_", "pidfd_")) or "SEAL" in name:
            delattr(module, name)
import xipc
dev = xipc.open("host")
dev.import_(dev.export(dev.alloc(8), readonly=True))
print(any("pidfd" in os.readlink(fd) for fd in os.scandir("/proc/self/fd")))
"""


def test_a_python_that_was_built_for_an_old_libc_works(python):
    result = python("-c", AS_CONDA_BUILDS_IT)
    assert (result.stdout, result.stderr) == ("True\n", "")
