"""`xipc doctor`, on backends that work and on backends that are broken on purpose."""

import json
import shutil

import pytest

import standins
from xipc.cli.doctor.settings import findings


@pytest.fixture
def doctor(python):
    def run(*arguments, **env):
        result = python("-m", "xipc", "doctor", "--json", *arguments, **env)
        report = json.loads(result.stdout)
        assert (result.returncode, result.stderr) == (0 if report["ok"] else 1, "")
        return report

    return run


def results(report, backend):
    [found] = [found for found in report["backends"] if found["name"] == backend]
    return {test["name"]: test["result"] for test in found["tests"]}


def test_every_kind_of_every_backend_is_tried(doctor):
    report = doctor(**standins.hip("7.2"))
    assert report["ok"]
    for backend, refused in (
        ("host", []),
        ("cuda", ["managed"]),
        ("hip", ["hip-signal", "managed"]),
    ):
        tried = results(report, backend)
        assert {"virtual", "device", "pinned", "signal", "stream waits"} <= set(tried)
        assert ("packing kernel" in tried, "frameworks" in tried) == (
            backend != "host",
            backend == "hip",
        )
        others = {name: result for name, result in tried.items() if result != "passed"}
        assert others == dict.fromkeys(refused, "refused, as declared")


@pytest.mark.parametrize(
    ("fault", "test", "result"),
    [
        ("copies", "device", "failed"),
        ("claims_exportable", "private", "failed"),
        ("does_not_wait", "stream waits", "failed"),
        ("crashes_on_import", "device", "failed"),
        ("denies_exportable", "device", "exports now"),
    ],
)
def test_a_platform_where_sharing_is_broken_is_found(doctor, install, fault, test, result):
    report = doctor("--backend", "outside", **install(outside=f"broken_backends:{fault}"))
    tried = results(report, "outside")
    assert (tried[test], report["ok"]) == (result, result != "failed")
    assert tried["pinned"] == "passed"


def test_the_table_gives_reasons_and_fixes(python, install):
    env = install(idle="broken_backends:no_devices", absent="no_such_module")
    result = python("-m", "xipc", "doctor", **env, XIPC_BACKEND="[b]\x1b", COLUMNS="200")
    assert result.returncode == 1
    for text in ("idle is not usable: it sees no device", "No module named 'no_such_module'"):
        assert text in result.stdout
    assert "it names '[b]\\x1b', which is not usable.\nFix: unset it" in result.stdout


def test_settings_that_break_sharing_are_named_with_their_fixes(doctor, python, folder):
    settings = {
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, backend:cudaMallocAsync",
        "PYTORCH_HIP_ALLOC_CONF": "expandable_segments:True",
        "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "HSA_ENABLE_IPC_MODE_LEGACY": "1",
        "GPU_STREAMOPS_CP_WAIT": "1",
    }
    report = doctor("--backend", "hip", **standins.hip("7.2"), **settings, GPU_MAX_HW_QUEUES="4")
    named = {finding["setting"] for finding in report["findings"]}
    assert named - {"ulimit -n", "MPS"} == set(settings)
    assert all(finding["fix"] for finding in report["findings"])
    shutil.rmtree(folder)
    folder.touch()
    few_fds = "import resource as r, xipc.cli; r.setrlimit(r.RLIMIT_NOFILE, (256, 4096)); "
    result = python("-c", f"{few_fds}xipc.cli.main()", "doctor", "--backend=host", COLUMNS="300")
    assert result.returncode == 1
    for text in (
        "only 256 files",
        "`ulimit -n 4096`",
        "it is not a folder",
        "Fix: set XIPC_DIR",
    ):
        assert text in result.stdout


def test_a_named_backend_or_device_that_is_unusable_fails(doctor):
    assert not doctor("--device", "99")["ok"]
    assert not doctor("--backend", "absent")["ok"]


@pytest.mark.skipif(standins.HAS_GPU, reason="needs the stand-in, which can claim to be under MPS")
@pytest.mark.parametrize("mps", ["off", "on"])
def test_it_times_a_turn_and_names_xipc_mps_if_switching_is_the_cost(doctor, mps):
    report = doctor(
        "--backend", "cuda", **standins.cuda(), **{"STANDIN_MPS": "1"} if mps == "on" else {}
    )
    (found,) = report["backends"]
    assert (found["versions"]["MPS"], found["shares_faults"]) == (mps, mps == "on")
    assert results(report, "cuda")["a turn"] == "passed"
    assert min(found["turn"].values()) > 0
    for apart, named in ((334e-6, mps == "off"), (49e-6, False)):
        found["turn"] = {"apart": apart, "together": 40e-6}
        fixes = [finding.fix for finding in findings([found], True, 0)]
        assert any("xipc-mps COMMAND" in fix for fix in fixes) == named
