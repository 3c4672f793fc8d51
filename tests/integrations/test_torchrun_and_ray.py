"""torchrun and Ray, for real, on two nodes that can reach nothing but each other."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import standins
from xipc.contract.needs import need_to_run

CLUSTER = Path(__file__).with_name("cluster.py")
# When the script ends, so does every process that it started, since it is pid 1.
ISOLATED = ["--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo", "XIPC_BACKEND": "host"}


def run_cluster(*arguments):
    need_to_run("unshare", *ISOLATED, "true")
    backend = {"XIPC_BACKEND": "auto"} if arguments[0] in ("ray", "bench") else {}
    with tempfile.TemporaryDirectory() as folder:  # pytest's is too long for Ray's sockets
        result = subprocess.run(
            ["unshare", *ISOLATED, sys.executable, CLUSTER, *arguments],
            env={**os.environ, **QUIET, **backend, "RAY_TMPDIR": folder, "HOME": folder},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=800,
        )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_under_torchrun_one_rank_on_each_node_loads_and_the_others_attach():
    assert sorted(run_cluster("resident").splitlines()) == [
        "rank 0 loaded: 80",
        "rank 1 attached: 80",
        "rank 2 loaded: 80",
        "rank 3 attached: 80",
    ]


def test_under_torchrun_one_rank_on_each_node_publishes_what_was_broadcast():
    printed = run_cluster("sync")
    assert sorted(printed.splitlines()) == ["rank 1 has step 3: 216", "rank 3 has step 3: 216"]


def test_ray_actors_share_on_a_node_and_copy_between_nodes():
    printed = run_cluster("ray")
    assert "the owner sees [2.0, 2.0, 2.0, 2.0]" in printed
    place = "cuda" if standins.HAS_GPU else "cpu"
    assert f"the transport's scenarios passed on {place}" in printed


def test_the_benchmark_times_ray_with_xipc_and_with_its_object_store():
    rows = json.loads(run_cluster("bench", "--quick", "--json"))["results"]
    assert [row["method"] for row in rows[:2]] == ["xipc", "Ray's object store"]
