"""A version's arrays are their reader's for as long as it keeps them, and keep nobody waiting."""

from collections.abc import Callable
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, eventually, filled, held_stream
from xipc.contract.reuse import reused_peer
from xipc.memory.storage import Storage
from xipc.memory.window import place_of, storage_of

SIZE = 4096
pytestmark = pytest.mark.asan
peer = pytest.fixture(reused_peer)


@pytest.fixture
def lends(dev: Device) -> None:
    kind = dev._context.lasting_kind
    if not (kind.enforces_readonly and kind.outlives_exporter):
        pytest.skip("the backend declares no kind that is read-only and lasts, so readers copy")


def publish(dev: Device, pub: xipc.Publisher, number: int, lazily: bool = False) -> None:
    weights = {name: filled(dev, bytes([number]) * SIZE) for name in "abcd"}
    pub.publish(iter(weights.items()) if lazily else weights, timeout=WAIT)


def keep(sub: xipc.Subscriber) -> Any:
    """The next version's arrays, in an object that a `Peer` leaves where it is."""
    assert sub.poll(WAIT)
    with sub.latest(timeout=WAIT) as snapshot:
        return snapshot.weights.values()


def numbers_in(dev: Device, arrays: Any) -> list[int]:
    return sorted({byte for array in arrays for byte in contents(dev, array)})


def copies(pub: xipc.Publisher, one: int) -> float:
    return pub.stats().used_bytes / one


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("snapshots", [1, 2, 3])
def test_every_version_may_be_kept(dev: Device, peer: Peer, snapshots: int, lazily: bool) -> None:
    pub, sub, kept = dev.publisher("w", snapshots), peer.dev.subscriber("w"), []
    for number in range(6):
        publish(dev, pub, number, lazily)
        kept.append(peer.run(keep, sub))
    assert [peer.run(numbers_in, peer.dev, each) for each in kept] == [[n] for n in range(6)]


def test_what_select_keeps_is_kept(dev: Device, peer: Peer) -> None:
    pub, sub, kept = peer.dev.publisher("w", 1), dev.subscriber("w"), list[Any]()
    own = {"a": dev.empty(SIZE, "uint8")}

    def select(given: dict[str, Any]) -> dict[str, Any]:
        kept.append(given["b"])
        return {"a": given["a"]}

    for number in range(3):
        peer.run(publish, peer.dev, pub, number)
        assert sub.update(own, select, timeout=WAIT)
        assert numbers_in(dev, own.values()) == [number]
    assert [numbers_in(dev, [array]) for array in kept] == [[0], [1], [2]]


@pytest.mark.parametrize("snapshots", [1, 2])
def test_bound_names_take_no_more_snapshots(dev: Device, peer: Peer, snapshots: int) -> None:
    pub, sub, used, kept = peer.dev.publisher("w", snapshots), dev.subscriber("w"), [], []
    for number in range(5):
        peer.run(publish, peer.dev, pub, number)
        used.append(pub.stats().used_bytes)
        assert sub.poll(WAIT)
        with sub.latest(timeout=WAIT) as snapshot:
            for array in snapshot.weights.values():
                assert numbers_in(dev, [array]) == [number]
            kept.append((number, snapshot.weights["a"]))
        assert (array.readonly, numbers_in(dev, [array])) == (True, [number])
    assert max(used) == snapshots * used[0]
    assert all(numbers_in(dev, [array]) == [number] for number, array in kept)
    assert snapshot.version == 5
    with pytest.raises(xipc.ClosedError, match="take them inside the block"):
        snapshot.weights  # noqa: B018


def load_on_a_busy_stream(dev: Device, sub: xipc.Subscriber) -> tuple[Any, ...]:
    landed = dev.alloc(SIZE)
    assert sub.poll(WAIT)
    stream, gate = held_stream(dev)
    with sub.latest(timeout=WAIT, stream=stream) as snapshot:
        array = snapshot.weights["a"]
        dev.copy(landed, array, stream)
    return array, landed, stream, gate


def test_a_blocks_end_does_not_wait_for_its_stream(dev: Device, peer: Peer) -> None:
    pub, sub = dev.publisher("w", 1), peer.dev.subscriber("w")
    publish(dev, pub, 1)
    array, landed, stream, gate = peer.run(load_on_a_busy_stream, peer.dev, sub)
    gate.set(1)
    publish(dev, pub, 2)
    assert (peer.run(numbers_in, peer.dev, [array]), set(landed.read(stream=stream))) == ([1], {1})


def test_a_select_that_keeps_nothing_takes_no_more_snapshots(dev: Device, peer: Peer) -> None:
    pub, sub, used = peer.dev.publisher("w", 1), dev.subscriber("w"), set()
    for number in range(3):
        peer.run(publish, peer.dev, pub, number)
        used.add(pub.stats().used_bytes)
        assert sub.update({name: dev.empty(SIZE, "uint8") for name in "abcd"}, dict, timeout=WAIT)
    assert len(used) == 1


def test_most_of_a_model_is_kept_where_it_is(dev: Device) -> None:
    pub, sub = dev.publisher("w"), dev.subscriber("w")
    publish(dev, pub, 1)
    with sub.latest(timeout=WAIT) as snapshot:
        kept = [snapshot.weights[name] for name in "abc"]
        before = list(map(place_of, kept))
    assert list(map(place_of, kept)) == before


@pytest.mark.usefixtures("lends")
@pytest.mark.parametrize("how", ["dropped", "closed and dropped", "killed"])
def test_kept_versions_are_given_back(dev: Device, third: Peer, how: str) -> None:
    pub, sub, kept = dev.publisher("w", 1), third.dev.subscriber("w"), []
    publish(dev, pub, 0)
    one = pub.stats().used_bytes
    for number in (1, 2, 3):
        kept.append(third.run(keep, sub))
        publish(dev, pub, number)
    assert copies(pub, one) == 4
    if how == "killed":
        third.kill()
    else:
        if how != "dropped":
            sub.close()
        kept.clear()
        third.collect()
    eventually(lambda: copies(pub, one) == 1, "the publisher has one snapshot again")


@pytest.mark.usefixtures("lends")
def test_a_snapshot_that_comes_back_in_time_is_used_again(dev: Device, peer: Peer) -> None:
    pub, sub = dev.publisher("w", 1), peer.dev.subscriber("w")
    versions: Any = pub._versions
    publish(dev, pub, 1)
    memory, kept = versions.snapshots[0], peer.run(keep, sub)
    assert versions._pinned(memory)
    del kept
    peer.collect()
    eventually(lambda: not versions._pinned(memory), "it is given back")
    publish(dev, pub, 2)
    assert versions.snapshots == [memory]


def copy_later(dev: Device, arrays: Any) -> tuple[Any, Any, Any]:
    landed = dev.alloc(SIZE)
    stream, gate = held_stream(dev)
    dev.copy(landed, next(iter(arrays)), stream)
    return landed, stream, gate


def test_a_dropped_array_is_kept_for_its_streams_work(dev: Device, peer: Peer) -> None:
    pub, sub = dev.publisher("w", 1), peer.dev.subscriber("w")
    publish(dev, pub, 1)
    landed, stream, gate = peer.run(copy_later, peer.dev, peer.run(keep, sub))
    peer.collect()
    assert sub.poll(MOMENT) is None
    publish(dev, pub, 2)
    assert sub.poll(WAIT) == 2
    gate.set(1)
    assert set(landed.read(stream=stream)) == {1}


@pytest.mark.parametrize("ending", ["subscriber closes", "publisher closes", "publisher dies"])
def test_kept_arrays_outlast_both_ends(dev: Device, third: Peer, ending: str) -> None:
    pub = third.dev.publisher("w", 1)
    sub = dev.subscriber("w")
    third.run(publish, third.dev, pub, 1)
    kept = keep(sub)
    if ending == "subscriber closes":
        sub.close()
        for number in (2, 3):
            third.run(publish, third.dev, pub, number)
        assert pub.subscribers == []
    else:
        third.kill() if ending == "publisher dies" else (pub.close(), third.exit())
        with pytest.raises((xipc.PeerLostError, xipc.EndOfStreamError)):
            sub.poll(WAIT)
    dev.empty_cache()
    assert numbers_in(dev, kept) == [1]


@pytest.mark.usefixtures("lends")
@pytest.mark.parametrize("lazily", [False, True])
def test_out_of_memory_says_who_keeps_how_much_and_loses_nothing(
    dev: Device, peer: Peer, monkeypatch: pytest.MonkeyPatch, lazily: bool
) -> None:
    pub, sub, kept = dev.publisher("w", 1), peer.dev.subscriber("w"), []
    for number in (1, 2):
        publish(dev, pub, number)
        kept.append(peer.run(keep, sub))
    weights, used = {"a": filled(dev, b"\3")}, pub.stats().used_bytes

    def refuse(*arguments: object) -> None:
        raise xipc.DriverError("out of memory")

    who = rf"subscriber {sub.id} .process {peer.process.pid}\b.* 2 version.* {used} bytes"
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "allocate", refuse)
        with pytest.raises(xipc.DriverError, match=f"out of memory; {who}"):
            pub.publish(iter(weights.items()) if lazily else weights, timeout=WAIT)
    assert numbers_in(dev, keep(dev.subscriber("w"))) == [2]
    assert pub.publish(weights, timeout=WAIT) == 3


def scribble(dev: Device, arrays: dict[str, Any]) -> dict[str, Any]:
    """As a framework's kernel would, which knows nothing of `readonly`."""
    for array in arrays.values():
        block: Any = storage_of(array).block
        if not (block.origin and block.kind.enforces_readonly):  # else the write would fault
            junk = filled(dev, b"\xff" * SIZE)
            dev._context.driver.copy(array.ptr, junk.ptr, SIZE, 0)
            junk.read()
    return arrays


@pytest.mark.parametrize("where", ["this process", "another"])
def test_a_readers_write_reaches_nobody_else(dev: Device, peer: Peer, where: str) -> None:
    theirs: Any = dev if where == "this process" else peer.dev
    run: Callable[..., Any] = peer.run if theirs is not dev else lambda call, *args: call(*args)
    run(publish, theirs, _pub := theirs.publisher("w"), 1)
    writer, reader = dev.subscriber("w"), dev.subscriber("w")
    own = {name: dev.empty(SIZE, "uint8") for name in "abcd"}
    with writer.latest(timeout=WAIT) as snapshot:
        scribble(dev, snapshot.weights)
    writer.update(own, lambda given: scribble(dev, given), timeout=WAIT)
    assert numbers_in(dev, keep(reader)) == [1]
    assert reader.update(own)
    assert numbers_in(dev, own.values()) == [1]
