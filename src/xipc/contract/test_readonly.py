"""No call writes to a read-only import, whoever's array it is given as."""

from collections.abc import Callable
from typing import Any

import pytest

from xipc import Array, Device
from xipc._native import ext
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import contents, filled
from xipc.memory import dlpack
from xipc.memory.window import storage_of
from xipc.sharing.importing import owning


class Unflagged:
    """As PyTorch's and CuPy's arrays do, it passes the memory on without its read-only flag."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream: int | None = None, **options: object) -> object:
        ptr, device, layout, capsule, _ = dlpack.describe(self._array, stream)
        return ext.make_capsule(True, capsule, ptr, device, layout, 0)


def copy(dev: Device, target: Any, source: Any) -> None:
    dev.copy(target, source)


def update(dev: Device, target: Any, source: Any) -> None:
    with dev.publisher("weights") as pub, dev.subscriber("weights") as sub:
        pub.publish({"w": source})
        try:
            sub.update({"w": target}, timeout=WAIT)
        finally:
            assert sub.update({"w": dev.empty(4, "uint8")}, timeout=WAIT) is not None


def recv_into(dev: Device, target: Any, source: Any) -> None:
    with dev.sender("weights", 1 << 12) as tx, dev.receiver("weights") as rx:
        tx.send_all({"w": source}, timeout=WAIT)
        try:
            rx.recv_into({"w": target}, timeout=WAIT)
        finally:
            rx.recv_into({"w": dev.empty(4, "uint8")}, timeout=WAIT)


def refuses(dev: Device, handle: str, write: Callable[..., None]) -> None:
    part, source = dev.import_(handle).view(4, "uint8", 4), filled(dev, b"junk").view(4, "uint8")
    for target in (part, Unflagged(part)):
        with pytest.raises(ValueError, match="read-only"):
            write(dev, target, source)
    assert contents(dev, part) == b"tine"


@pytest.fixture
def handle(dev: Device) -> str:
    if not (kinds := [kind.name for kind in dev.kinds.values() if kind.enforces_readonly]):
        pytest.skip("the backend declares no kind that enforces read-only")
    return dev.export(filled(dev, b"pristine", kinds[0]), readonly=True)


@pytest.mark.parametrize("write", [copy, update, recv_into])
def test_it_is_refused_as_a_target_and_what_was_sent_is_kept(
    peer: Peer, handle: str, write: Callable[..., None]
) -> None:
    peer.run(refuses, peer.dev, handle, write)


def pass_on(dev: Device, handle: str) -> str:
    return str(dev.export(Unflagged(dev.import_(handle).view(8, "uint8")), "passed on"))


def test_passing_it_on_does_not_make_it_writable(dev: Device, peer: Peer, handle: str) -> None:
    arrived = dev.import_(peer.run(pass_on, peer.dev, handle))
    assert (arrived.readonly, contents(dev, arrived)) == (True, b"pristine")


def own_and_write(dev: Device, handle: str) -> Any:
    imported = dev.import_(handle)
    ptr, storage = imported.ptr, storage_of(imported)
    owning.let_go_of_leases([storage])
    owning.make_own(storage)
    imported.write(b"own", 5)
    assert (imported.ptr, imported.read()) == (ptr, b"pristown")
    assert dev.import_(handle).read() == b"pristine"
    return imported


def test_an_import_that_is_made_its_own_keeps_its_address_and_changes_no_other(
    dev: Device, peer: Peer, handle: str
) -> None:
    own = peer.run(own_and_write, peer.dev, handle)
    dev.wait_released(handle, WAIT)
    assert dev.import_(handle).read() == b"pristine"
    assert dev.import_(peer.dev.export(own)).read() == b"pristown"
