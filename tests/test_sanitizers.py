"""The C module, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

import standins

TESTS = Path(__file__).resolve().parent
SOURCES = sorted((TESTS.parent / "src/xipc/_native").glob("*.c"))
# Every interpreter that the tests start takes this build in place of the installed one.
SITE = """
import importlib.util, pathlib, sys
path = pathlib.Path(__file__).with_name("ext.so")
spec = importlib.util.spec_from_file_location("xipc._native.ext", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
"""


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    site = tmp_path_factory.mktemp("sanitized")
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", "-O1", "-pthread"]
    dlpack = Path(*importlib.util.find_spec("tvm_ffi").submodule_search_locations, "include")
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{dlpack}"]
    command = ["gcc", "-shared", "-fPIC", *flags, *includes, *SOURCES, "-o", site / "ext.so"]
    subprocess.run(command, check=True, timeout=300)
    (site / "sitecustomize.py").write_text(SITE)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True, timeout=60).strip()
        for name in ("libasan.so", "libstdc++.so")  # the second lets the first follow exceptions
    ]
    return {
        "LD_PRELOAD": " ".join(runtimes),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PYTHONMALLOC": "malloc",
        # CPython frees little at exit. A write to read-only memory is meant to fault.
        "ASAN_OPTIONS": f"detect_leaks=0:handle_segv=0:log_path={site}/report",
        "UBSAN_OPTIONS": f"print_stacktrace=1:log_path={site}/report",
    }


def reports(sanitized):
    files = list(Path(sanitized["PYTHONPATH"].split(os.pathsep)[0]).glob("report*"))
    text = "".join(file.read_text() for file in files)
    for file in files:
        file.unlink()
    return text


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("load_word(start + 16)", "heap-buffer-overflow"),
        ("copy_strided(0, 0, 0, True, 1, 2, (3,), (1 << 62,))", "signed integer overflow"),
    ],
)
def test_the_sanitizers_are_watching(python, sanitized, fault, finding):
    start = "ctypes.CDLL(None).malloc; start.restype = ctypes.c_void_p; start = start(16)"
    program = f"import ctypes; from xipc._native import ext; start = {start}; ext.{fault}"
    result = python("-c", program, **sanitized)
    assert result.returncode
    assert finding in reports(sanitized) + result.stderr


CONTRACT = ["--pyargs", "xipc.contract"]
FILES = [TESTS / f"test_{name}.py" for name in ("dlpack", "channels", "fuzz", "frameworks")]


@pytest.mark.parametrize(
    ("backend", "suite", "short"),
    [
        ("host", CONTRACT, "thousand or death_releases or rescue or forked_child or gaps or late"),
        ("hip", CONTRACT, "thousand or death_releases"),  # for the rescue thread's relay
        ("host", FILES, "test_dlpack.py or keeps_none or any_grant"),
    ],
    ids=["signals", "relay", "arrays"],
)
def test_the_c_module_is_clean(python, sanitized, pytestconfig, backend, suite, short):
    env = {**sanitized, **standins.hip("7.2", standins.standin_cuda), "GPU_STREAMOPS_CP_WAIT": "1"}
    rules = "" if pytestconfig.getoption("--xipc-long") else short
    options = ["-q", "-p", "no:cacheprovider", f"--xipc-backend={backend}", "-k", rules]
    result = python("-m", "pytest", *options, *suite, timeout=3000, **env)
    assert (reports(sanitized), result.returncode) == ("", 0), result.stdout + result.stderr
