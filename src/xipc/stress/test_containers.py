"""Two processes that share one folder and nothing else, and are both pid 1."""

import os
from collections.abc import Callable
from pathlib import Path

import pytest

import xipc
from xipc import Device
from xipc.contract.needs import need_to_run
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import Inbox, contents, eventually, filled
from xipc.contract.test_shared_pool import build_and_export
from xipc.contract.waits import assert_held

_UNSHARE = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--ipc", "--net", "--kill-child"]
# The folder moves to a path of the container's own, and is hidden at the one that both know.
_ENTER = """set -e; mount -t tmpfs none /dev/shm
mount --bind "$0" "$XIPC_DIR"; mount -t tmpfs none "$0"; exec "$@"
"""


@pytest.fixture
def containers(spawn: Callable[..., Peer], folder: Path, tmp_path: Path) -> list[Peer]:
    need_to_run(*_UNSHARE, "true")
    paths = [tmp_path / "one", tmp_path / "other"]
    for path in (folder, *paths):
        path.mkdir(0o700)
    pair = [spawn(*_UNSHARE, "sh", "-c", _ENTER, str(folder), XIPC_DIR=str(path)) for path in paths]
    assert [peer.run(os.getpid) for peer in pair] == [1, 1]
    for name in ("pid", "mnt", "ipc", "net"):
        assert len({peer.run(os.readlink, f"/proc/self/ns/{name}") for peer in pair}) == 2
    return pair


def test_each_kind_works_or_names_one_that_does(
    dev: Device, containers: list[Peer], report: Callable[[str], None]
) -> None:
    owner, user = containers
    working, refused = [], {}
    for kind in (kind.name for kind in dev.kinds.values() if kind.exportable):
        buffer = owner.run(filled, owner.dev, b"outside", kind)
        try:
            imported = user.dev.import_(owner.dev.export(buffer))
        except xipc.InvalidHandleError as error:
            refused[kind] = str(error)
            continue
        imported.write(b" in")
        assert buffer.read() == b" inside"
        working.append(kind)
    report(f"{', '.join(working)} work; {', '.join(refused) or 'none'} refused")
    assert {"pinned", "signal"} <= set(working)
    for message in refused.values():
        assert any(f'kind="{kind}"' in message for kind in working), message


def test_signals_cross_and_a_death_is_noticed(containers: list[Peer]) -> None:
    owner, user = containers
    signal, stream, inbox = owner.dev.signal(), user.dev.stream(), user.run(Inbox)
    owner.dev.export(signal, name="turn")
    imported = user.dev.import_("turn", on_lost=inbox)
    imported.wait_on(stream, 1)
    imported.set_on(stream, 2)
    imported.wait_on(stream, 3)
    signal.set_on(owner.dev.stream(), 1)
    signal.wait(2, DEADLINE / 2)
    owner.kill()
    stream.synchronize(DEADLINE / 2)
    eventually(lambda: inbox.errors, "on_lost has run")
    with pytest.raises(xipc.PeerLostError):
        imported.wait(3)
    user.dev.export(None, name="turn")


def test_a_killed_importers_lease_ends(containers: list[Peer]) -> None:
    owner, user = containers
    handle = owner.dev.export(owner.dev.alloc(8, "pinned"), once=True)
    held = user.dev.import_(handle)
    assert held.nbytes == 8
    assert_held(owner.dev, handle, 0)
    user.kill()
    owner.dev.wait_released(handle, DEADLINE / 2)


def test_a_channel_crosses_if_its_ring_can(dev: Device, containers: list[Peer]) -> None:
    owner, user = containers
    tx = owner.dev.sender("frames", 8)
    try:
        rx = user.dev.receiver("frames")
    except xipc.InvalidHandleError:
        assert not dev._context.lasting_kind.outlives_exporter  # it goes by a driver's handle
        return
    tx.send(owner.run(filled, owner.dev, b"a frame"))
    assert user.run(contents, user.dev, rx.recv().data) == b"a frame"


@pytest.mark.usefixtures("lasting_memory")
def test_a_shared_pool_crosses_and_outlives_its_container(containers: list[Peer]) -> None:
    owner, user = containers
    _model = owner.run(build_and_export, owner.dev)
    arrays = user.dev.import_("model", keep=True)
    owner.kill()
    assert [user.run(contents, user.dev, each)[0] for each in arrays] == list(range(40))
