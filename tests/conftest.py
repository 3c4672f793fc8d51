import os
import select
import subprocess
import sys

import hypothesis
import pytest

import standins
import xipc
from xipc.contract import conftest as contract
from xipc.contract.needs import lacking
from xipc.contract.peer import DEADLINE, Peer


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "xipc",
        max_examples=5000 if config.getoption("--xipc-long") else 150,
        derandomize=not config.getoption("--xipc-long"),
        database=None,
        phases=[hypothesis.Phase.generate],  # a case that hung would take hours to shrink
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("xipc")
    contract.pytest_configure(config)
    config.addinivalue_line("markers", "gpu: it needs a real NVIDIA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not standins.HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XIPC_DIR", str(tmp_path / "xipc"))
    monkeypatch.delenv("XIPC_GROUP", raising=False)
    monkeypatch.delenv("XIPC_BACKEND", raising=False)
    return tmp_path / "xipc"


@pytest.fixture
def dev(folder):
    with xipc.open("host") as device:
        yield device


def spawning(**common):
    peers = []

    def start(backend="host", **env):
        driver = standins.cuda() if backend == "cuda" else {}
        peers.append(Peer(backend, driver | common | env))
        return peers[-1]

    yield start
    for peer in peers:
        peer.close()


@pytest.fixture
def spawn():
    """Starts a peer. One on `cuda` has the GPU if there is one, and else the stand-in."""
    yield from spawning()


@pytest.fixture(scope="module")
def spawn_for_module(tmp_path_factory):
    """The same, for a peer that is slow to start and serves all of a file's tests."""
    yield from spawning(XIPC_DIR=str(tmp_path_factory.mktemp("module") / "xipc"))


@pytest.fixture
def peer(spawn):
    return spawn()


@pytest.fixture
def cuda_peer(spawn):
    return spawn("cuda")


@pytest.fixture
def python(tmp_path):
    """Runs the interpreter outside the checkout."""

    def run(*args, timeout=800, **env):
        return subprocess.run(
            [sys.executable, *args],
            env={**os.environ, **env},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run


@pytest.fixture
def install(tmp_path):
    """Registers entry points as an installed package would. Returns the environment to use."""

    def register(**targets):
        info = tmp_path / "site" / "outside-1.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in targets.items()]
        (info / "entry_points.txt").write_text("\n".join(["[xipc]", *lines]))
        paths = [str(info.parent), str(standins.SUPPORT), os.environ.get("PYTHONPATH", "")]
        return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    return register


@pytest.fixture
def need_model():
    """Skips the test if a model is neither in the hub's cache nor to be had from the hub."""
    from huggingface_hub import errors, hf_hub_download

    def need(hub_id):
        try:
            hf_hub_download(hub_id, "config.json")
        except errors.LocalEntryNotFoundError:
            lacking(f"{hub_id} has not been downloaded, and the hub cannot be reached")

    return need


@pytest.fixture
def serve():
    """Starts `xipc serve`, and waits for its first line."""
    servers = []

    def start(path, name="model", backend="host", options=(), **env):
        command = [sys.executable, "-m", "xipc", "serve", path, "--name", name, *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        server = subprocess.Popen([*command, "--backend", backend], env=os.environ | env, **pipes)
        servers.append(server)
        assert select.select([server.stdout], [], [], 5 * DEADLINE)[0]
        server.announcement = server.stdout.readline()
        return server

    yield start
    for server in servers:
        server.kill()
        server.communicate(timeout=DEADLINE)
