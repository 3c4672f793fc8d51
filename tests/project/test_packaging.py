"""The distributions, installed as a user would, in a clean venv outside the checkout."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import standins
import xipc
from standins import ROOT
from xipc.cli.doctor.suites import contract_files
from xipc.contract.needs import need_to_run

BACKENDS = sorted(path.parent.name for path in ROOT.glob("src/xipc_*/pyproject.toml"))
NAMES = [package.removeprefix("xipc_") for package in BACKENDS]
THE_TESTS_OWN = ("PYTHONPATH", "PYTEST_PLUGINS", "MAKEFLAGS")


def run(*command, cwd, **env):
    clean = {name: value for name, value in os.environ.items() if name not in THE_TESTS_OWN}
    result = subprocess.run(
        command, cwd=cwd, env={**clean, **env}, capture_output=True, text=True, timeout=800
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Venv:
    def __init__(self, path, python=sys.executable, **env):
        self.path, self.env = path, env
        run(python, "-m", "venv", path / "venv", cwd=path)

    def python(self, *args, **env):
        return run(self.path / "venv/bin/python", *args, cwd=self.path, **self.env | env)

    def pip(self, *args):
        return self.python("-m", "pip", "-q", *args)

    def backends(self):
        script = "import xipc; print(*(b.name for b in xipc.backends()))"
        return set(self.python("-c", script).split())

    def demo(self, backend, *options, **env):
        said = self.python("-m", "xipc", "demo", "--turns=20", *options, **env)
        assert f"Backend {backend}" in said and "every value was right" in said


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree's sources."""
    copy = tmp_path / "source"
    litter = shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=litter)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@test.invalid"]
    run("git", *author, "commit", "-qmx", cwd=copy)
    return copy


MOSTLY_THE_CORES = [
    "leases",
    "warm_imports",
    "wrong_exporters",
    "exhaustion",
    "requests",
    "queue_ownership",
    "queue_losses",
    "channel_losses",
    "forgotten_exports",
    "moving_tensors",
    "publisher_endings",
]
"""Files of the contract that the toy backend runs only in the long form."""


def test_wheels_from_a_git_url_add_and_remove_backends(tmp_path, source, pytestconfig):
    venv, wheels, url = Venv(tmp_path), tmp_path / "wheels", f"git+{source.as_uri()}"
    folders = [*(f"src/{name}" for name in BACKENDS), "examples/toy_backend"]
    projects = [url, *(f"{url}#subdirectory={folder}" for folder in folders)]
    venv.pip("wheel", "--no-deps", "-w", wheels, *projects)
    shutil.rmtree(source)
    built = {wheel.name.split("-")[0]: wheel for wheel in wheels.iterdir()}
    assert "-abi3-" in built["xipc"].name
    for package, wheel in built.items():
        with zipfile.ZipFile(wheel) as archive:
            files = archive.namelist()
            metadata = archive.read(next(name for name in files if name.endswith("/METADATA")))
        tops = {name.split("/")[0].split("-")[0].removesuffix(".py") for name in files}
        assert tops == ({package, "pytest_xipc", "vllm_xipc"} if package == "xipc" else {package})
        assert not [name for name in files if re.search(r"\.c$|/lib.*\.so", name)]
        if package == "xipc":
            assert {"xipc/backend/packing.cu", "xipc/backend/casts.cuh"} <= set(files)
        assert str(tmp_path).encode() not in metadata

    venv.pip("install", f"{built.pop('xipc')}[contract]", "pytest-xdist")
    assert venv.backends() == {"host"}
    venv.pip("install", *built.values())
    assert venv.backends() == {"host", "toy", *NAMES}
    venv.demo("cuda", **standins.cuda())
    left_out = [] if pytestconfig.getoption("--xipc-long") else MOSTLY_THE_CORES
    files = [path.stem.removeprefix("test_") for path in contract_files()]
    assert set(left_out) < set(files)
    cases = [f"xipc.contract.test_{name}" for name in files if name not in left_out]
    options = ["-q", "-n3", "--dist=worksteal", "--xipc-backend=toy", "--pyargs"]
    forked = {"PYTHONPATH": str(standins.SUPPORT / "plugins"), "PYTEST_PLUGINS": "forked_peers"}
    contract = venv.python("-m", "pytest", *options, *cases, **forked)
    assert " passed" in contract
    venv.pip("uninstall", "-y", *built)
    assert venv.backends() == {"host"}


COMPILERS = """
import os, shutil
print(*filter(shutil.which, ["cc", "gcc", "clang", "c++", "g++", "as", "ld"]), os.getenv("CC", ""))
"""


def test_manylinux_wheels_run_with_no_compiler_and_on_an_old_glibc(tmp_path, source):
    need_to_run("micromamba", "--version")
    run("make", "wheels", cwd=source)
    wheels = sorted((source / "dist").iterdir())
    machine, version = platform.machine(), xipc.__version__
    assert [wheel.name for wheel in wheels] == [
        f"xipc-{version}-cp311-abi3-manylinux_2_28_{machine}.whl",
        *(f"{package}-{version}-py3-none-any.whl" for package in BACKENDS),
    ]

    tools = source / "build/manylinux-2.28/bin"
    venv = Venv(tmp_path, tools / "python", PATH=str(tmp_path / "venv/bin"), CC="")
    assert venv.python("-c", COMPILERS).split() == []
    assert venv.python("-c", COMPILERS, PATH=str(tools)).split()
    venv.pip("install", "--only-binary=:all:", *wheels)
    assert venv.backends() == {"host", *NAMES}
    venv.demo("host", "--backend=host")
    venv.demo("cuda", **standins.cuda())
    [module] = tmp_path.glob("venv/lib/*/site-packages/xipc/_native/*.so")
    assert not run(tools / "patchelf", "--print-rpath", module, cwd=tmp_path).strip()

    # The interpreter is given the loader and the libraries that the module was linked against.
    old = Path(run(tools / "gcc", "-print-sysroot", cwd=tmp_path).strip(), "lib64")
    [loader], python = old.glob("ld-linux*"), tmp_path / "venv/bin/python"
    python.unlink()
    paths = "--set-interpreter", loader, "--force-rpath", "--set-rpath", f"{old}:{tools}/../lib"
    run(tools / "patchelf", *paths, "--output", python, tools / "python", cwd=tmp_path)
    assert (
        venv.python("-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.28\n"
    )
    venv.demo("host", "--backend=host")
