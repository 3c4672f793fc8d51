"""One peer for a whole module, where starting processes would take longer than the tests.

A module opts in with `peer = pytest.fixture(reused_peer)`, and may do the same for `third`. Each
test gets a new Device there.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

import xipc
from xipc.contract.peer import Peer

_IDLE = pytest.StashKey[dict[str | None, Peer]]()


def _use_folder(folder: str) -> None:
    os.environ["XIPC_DIR"] = folder


def reused_peer(request: pytest.FixtureRequest, dev: xipc.Device, folder: Path) -> Iterator[Peer]:
    module, failures = request.node.getparent(pytest.Module), request.session.testsfailed
    idle = module.stash.setdefault(_IDLE, {})
    peer = idle.get(request.fixturename)
    if peer is None or peer.process.poll() is not None:
        peer = idle[request.fixturename] = Peer(dev.backend)
        module.addfinalizer(peer.close)
    peer.run(_use_folder, str(folder))
    yield peer
    if request.session.testsfailed > failures:  # it may be in the middle of a call
        del idle[request.fixturename]
        peer.close()
    elif peer.process.poll() is None:
        peer.dev.close()
        peer._dev = None
