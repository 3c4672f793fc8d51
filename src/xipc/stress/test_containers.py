"""Two processes that share one folder and nothing else, and are both pid 1."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

import xipc
from xipc import Device
from xipc.contract.needs import need_to_run
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import Inbox, contents, eventually, filled
from xipc.contract.test_shared_pool import build_and_export
from xipc.contract.waits import assert_held
from xipc.stress.kinds import try_each_kind

_UNSHARE = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--ipc", "--net", "--kill-child"]
# The folder moves to a path of the container's own, and is hidden at the one that both know.
_ENTER = """set -e; mount -t tmpfs none /dev/shm
mount --bind "$0" "$XIPC_DIR"; mount -t tmpfs none "$0"; exec "$@"
"""


@pytest.fixture
def container(spawn: Callable[..., Peer], folder: Path, tmp_path: Path) -> Callable[[], Peer]:
    need_to_run(*_UNSHARE, "true")
    folder.mkdir(0o700)

    def start() -> Peer:
        path = tempfile.mkdtemp(dir=tmp_path)
        peer = spawn(*_UNSHARE, "sh", "-c", _ENTER, str(folder), XIPC_DIR=path)
        assert peer.run(os.getpid) == 1
        return peer

    return start


@pytest.fixture
def containers(container: Callable[[], Peer]) -> list[Peer]:
    pair = [container(), container()]
    for name in ("pid", "mnt", "ipc", "net"):
        assert len({peer.run(os.readlink, f"/proc/self/ns/{name}") for peer in pair}) == 2
    return pair


def labels(peers: list[Peer]) -> list[str]:
    """What xipc should call each, from the number by which `lsns` knows its pid namespace."""
    numbers = [peer.run(os.stat, "/proc/self/ns/pid").st_ino for peer in peers]
    return [f"python in container {number} on {os.uname().nodename}" for number in numbers]


def test_each_kind_works_or_names_one_that_does(
    dev: Device, containers: list[Peer], report: Callable[[str], None]
) -> None:
    report(try_each_kind(dev, *containers))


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


@pytest.mark.usefixtures("lasting_memory")
def test_receivers_that_are_both_pid_1_are_told_apart(dev: Device, containers: list[Peer]) -> None:
    tx, names = dev.sender("frames", 8, slots=1), labels(containers)
    prompt, _slow = (peer.dev.receiver("frames") for peer in containers)
    assert [(peer.pid, peer.program) for peer in tx.stats().peers] == [(1, name) for name in names]
    tx.send(None)
    prompt.recv(timeout=WAIT).release()
    with pytest.raises(xipc.WaitTimeoutError) as caught:
        tx.send(None, timeout=0.5)
    assert [name in str(caught.value) for name in names] == [False, True]


@pytest.mark.usefixtures("lasting_memory")
def test_members_that_are_both_pid_1_are_told_apart(dev: Device, containers: list[Peer]) -> None:
    q, names = dev.queue("work", create=True, nbytes=1 << 20, max_items=1), labels(containers)
    _idle, busy = (peer.dev.queue("work") for peer in containers)
    assert [peer.program for peer in q.stats().peers if peer.pid == 1] == names
    q.put(None)
    item = busy.get(timeout=WAIT)
    with pytest.raises(xipc.WaitTimeoutError) as caught:
        q.put(None, timeout=0.5)
    assert [name in str(caught.value) for name in names] == [False, True]
    item.release()


def test_containers_share_a_volume_that_anyone_may_write(
    container: Callable[[], Peer], folder: Path
) -> None:
    folder.chmod(0o777)
    owner, user = container(), container()
    assert user.dev.import_(owner.dev.export("by handle")) == "by handle"
    owner.dev.export("by name", name="model")
    assert user.dev.import_("model", timeout=WAIT) == "by name"
