"""ROCm's own runtime and compiler, which need no GPU for this. `make rocm` gets and runs them."""

import os
import shutil
import subprocess
import sys

import msgspec
import pytest

import rocm_layouts
from standins import ROOT
from test_hip_libraries import ORDERS

ROCM = ROOT / "build" / "rocm"
BUNDLED = {"amdhip64": 6, "hiprtc": 6, "hsa-runtime64": 1, "amd_comgr": 2}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """As PyTorch's build does, it has each copy ask for the others by their new names."""
    folder = rocm_layouts.wheel(site := tmp_path_factory.mktemp("site"), ROCM, BUNDLED)
    for library in (folder / f"lib{name}.so" for name in BUNDLED):
        renames = [
            word
            for name, major in BUNDLED.items()
            for word in ("--replace-needed", f"lib{name}.so.{major}", f"lib{name}.so")
        ]
        # The second folder is for what is not ROCm's, such as libnuma.
        rpath = ["--force-rpath", "--set-rpath", f"$ORIGIN:{ROCM / 'lib'}"]
        for options in (renames, rpath):
            subprocess.run([ROCM / "bin" / "patchelf", *options, library], check=True, timeout=60)
    yield folder
    shutil.rmtree(site)


@pytest.fixture
def env(bundle):
    # Newer than the system's, as conda needs.
    newer = {"LD_PRELOAD": str(ROCM / "lib" / "libstdc++.so.6")}
    return {**os.environ, **newer, "ROCM_PATH": str(ROCM), "PYTHONPATH": str(bundle.parent.parent)}


@pytest.mark.parametrize("order", ORDERS, ids=" then ".join)
@pytest.mark.parametrize("rocm_installed", [True, False])
def test_the_wheels_hip_and_hsa_are_the_only_ones(env, bundle, order, rocm_installed):
    if not rocm_installed:
        del env["ROCM_PATH"]
    found = rocm_layouts.loaded(order, env)
    assert found["amdhip64"] == [str(bundle / "libamdhip64.so")]
    assert found["hsa-"] == [str(bundle / "libhsa-runtime64.so")]
    assert found["reason"] is None or "finds no AMD GPU" in found["reason"]


def test_hip_python_alone_loads_a_second_and_xipc_names_both(env):
    found = rocm_layouts.loaded(["torch", "hip-python", "xipc"], env)
    assert len(found["amdhip64"]) == 2
    assert found["reason"] is None or all(path in found["reason"] for path in found["amdhip64"])


COMPILE = """
import sys, xipc
from xipc_hip import kernel
xipc.backends()
try:
    sys.stdout.buffer.write(kernel.compile_for(sys.argv[1]))
except xipc.DriverError as error:
    sys.exit(str(error))
"""


def compiled(architecture, env):
    command = [sys.executable, "-c", COMPILE, architecture]
    return subprocess.run(command, env=env, capture_output=True, timeout=120)


@pytest.mark.parametrize("architecture", ["gfx942:sramecc+:xnack-", "gfx90a", "gfx1100"])
def test_hiprtc_compiles_the_packing_kernel(env, architecture):
    result = compiled(architecture, env)
    assert result.returncode == 0, result.stderr
    # An ELF note is the sizes of its name and its text, a type, the name, and the text.
    before, _, after = result.stdout.partition(b"AMDGPU\0\0")
    about = msgspec.msgpack.decode(after[: int.from_bytes(before[-8:-4], "little")])
    assert about["amdhsa.target"].endswith(architecture)
    sizes = {
        kernel[".name"]: (kernel[".kernarg_segment_size"], kernel[".private_segment_fixed_size"])
        for kernel in about["amdhsa.kernels"]
    }
    # The second is what each thread spills to memory: a copy of the table would be ruinous.
    assert sizes == {"batch_copy": (4000, 0), "few_copies": (520, 0)}


def test_a_gpu_that_hiprtc_does_not_know_is_an_error_and_no_crash(env):
    result = compiled("gfx9999", env)
    assert result.returncode == 1
    assert b"hiprtc cannot compile it for gfx9999" in result.stderr
