"""A test that takes `kind` or a `..._kind` runs once for each declared kind that fits."""

import logging
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import pytest

import xipc
from xipc.contract.kills import mentions_a_kill
from xipc.contract.peer import Peer
from xipc.contract.probes import CannotHoldError, streams_can_wait

_FITS: dict[str, Callable[[xipc.Kind], bool]] = {
    "kind": lambda kind: True,
    "shared_kind": lambda kind: kind.exportable,
    "private_kind": lambda kind: not kind.exportable,
    "growable_kind": lambda kind: kind.exportable and kind.growable,
    "lasting_kind": lambda kind: kind.exportable and kind.outlives_exporter,
    "limited_kind": lambda kind: kind.max_nbytes is not None,
}


def _open(config: pytest.Config) -> xipc.Device:
    return xipc.open(config.getoption("--xipc-backend"))


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "asan: run it under AddressSanitizer and UndefinedBehaviorSanitizer too",
        "tsan: run it under ThreadSanitizer too",
        "relay: run it under AddressSanitizer on a ROCm whose waits the rescue thread must relay",
        "long_only: the sanitizers run it only with --xipc-long",
    ):
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for argument, fits in _FITS.items():
        if argument in metafunc.fixturenames:
            with _open(metafunc.config) as dev:  # an unusable backend fails the collection
                names = [kind.name for kind in dev.kinds.values() if fits(kind)]
            undeclared = pytest.mark.skip(reason=f"the backend declares no {argument}")
            metafunc.parametrize(argument, names or [pytest.param("none", marks=undeclared)])


@pytest.fixture
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("XIPC_DIR", str(tmp_path / "xipc"))
    monkeypatch.delenv("XIPC_GROUP", raising=False)
    return tmp_path / "xipc"


@pytest.fixture
def dev(
    request: pytest.FixtureRequest, folder: Path, caplog: pytest.LogCaptureFixture
) -> Iterator[xipc.Device]:
    """A free that fails in the background raises in no caller, so its log fails the test."""
    with _open(request.config) as device:
        Peer.spared = device._context.driver.shares_faults
        if Peer.spared and mentions_a_kill(request.node):
            request.getfixturevalue("may_kill")
        yield device
    records = [*caplog.get_records("setup"), *caplog.get_records("call"), *caplog.records]
    errors = [r.getMessage() for r in records if r.name == "xipc" and r.levelno >= logging.ERROR]
    assert not errors, "xipc logged an error, during this test or the clean-up of an earlier one"


@pytest.fixture
def stream_waits(dev: xipc.Device) -> None:
    """For a rule about a stream that waits, or a call that returns before a peer's work is done."""
    if not streams_can_wait(dev):
        pytest.skip("the backend declares no kind with stream_waits")


@pytest.fixture
def lasting_memory(dev: xipc.Device) -> None:
    """For a rule about what is read, or still in a stream, after its sender or owner has gone."""
    if not dev._context.lasting_kind.outlives_exporter:
        pytest.skip("the backend declares no lasting kind")


@pytest.fixture
def may_kill(request: pytest.FixtureRequest) -> None:
    """For a test that kills a process, or makes one fault. `dev` asks for it if it sees a kill."""
    with _open(request.config) as device:
        if device._context.driver.shares_faults:
            pytest.skip("the backend declares shares_faults, so nothing is killed or made to fault")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except CannotHoldError:
        pytest.skip("the backend has neither stream_waits nor spin, to keep a stream busy")


@pytest.fixture
def spawn(dev: xipc.Device) -> Iterator[Callable[..., Peer]]:
    peers: list[Peer] = []

    def start(*under: str, **env: str) -> Peer:
        peers.append(Peer(dev.backend, env, under))
        return peers[-1]

    yield start
    for peer in peers:
        peer.close()


@pytest.fixture
def peer(spawn: Callable[..., Peer]) -> Peer:
    return spawn()


@pytest.fixture
def third(spawn: Callable[..., Peer]) -> Peer:
    return spawn()
