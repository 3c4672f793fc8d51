"""Peers that run as other users, on a volume that root owns. Only root can start them."""

import ctypes
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

from xipc.contract.needs import lacking
from xipc.contract.peer import Peer
from xipc.sharing.protocol import folders

ALICE, BOB, EVE, TEAM = 61001, 61002, 61003, 61000
_SET_DUMPABLE = 4


@pytest.fixture
def volume() -> Iterator[Path]:
    """As a Kubernetes emptyDir is. Other users cannot reach pytest's own folders."""
    if os.geteuid():
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory(dir="/tmp") as above:
        os.chmod(above, 0o755)
        (path := Path(above, "volume")).mkdir()
        path.chmod(0o777)
        yield path


@pytest.fixture
def user(
    request: pytest.FixtureRequest, spawn: Callable[..., Peer], volume: Path
) -> Iterator[Callable[..., Peer]]:
    """Starts a peer. One that is given a `group` is in it, and has it as its XIPC_GROUP."""
    peers = []

    def start(
        uid: int,
        group: int | None = None,
        gid: int | None = None,
        groups: Sequence[int] | None = None,
        **env: str,
    ) -> Peer:
        usual = {"XIPC_DIR": str(volume), "XIPC_GROUP": "" if group is None else str(group)}
        peers.append(peer := spawn(**(usual | env)))
        if groups is None:
            groups = [] if group is None else [group]
        peer.run(_load, request.module.__name__)
        peer.run(_become, uid, uid if gid is None else gid, groups)
        if not peer.run(os.access, __file__, os.R_OK):
            lacking("xipc is installed where other users cannot read it")
        return peer

    yield start
    for peer in peers:  # or they would put their files back into the volume
        peer.kill()


def use_as_tmp(path: Path) -> None:
    """So that a test of the default folders meets none of this machine's real ones."""
    folders._USUAL_VOLUME = str(path)


def _load(module: str) -> None:
    """Python itself may be under a folder that only root can enter, so hold its library open."""
    importlib.import_module(module)
    library = os.path.dirname(os.__file__)
    route = f"/proc/self/fd/{os.open(library, os.O_PATH)}"
    packages = [
        getattr(each, "__dict__", {}).get("__path__") for each in list(sys.modules.values())
    ]
    for paths in (sys.path, *packages):
        if isinstance(paths, list):
            paths[:] = [path.replace(library, route) for path in paths]


def _become(uid: int, gid: int, groups: Sequence[int]) -> None:
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 1, 0, 0, 0)  # as after an exec
