"""A message's arrays are their holder's: they keep their values, and writes to them go nowhere."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, contents, eventually, filled, finish_work, held_stream
from xipc.contract.reuse import reused_peer
from xipc.memory.storage import Storage
from xipc.runtime.hints import Policy

FRAME = 1024
peer = pytest.fixture(reused_peer)
third = pytest.fixture(reused_peer)
for_each_policy = pytest.mark.parametrize("policy", ["block", "latest"])


def send(dev: Device, tx: xipc.Sender, value: int) -> None:
    tx.send(filled(dev, bytes([value]) * FRAME), value, timeout=WAIT)


def values(dev: Device, arrays: list[Any]) -> list[int]:
    found = [set(contents(dev, array)) for array in arrays]
    assert all(len(each) == 1 for each in found), "a frame is torn"
    return [each.pop() for each in found]


def take(rx: xipc.Receiver) -> Any:
    with rx.recv(timeout=WAIT) as message:
        return message.data


def slots_of(tx: xipc.Sender) -> int:
    return tx.stats().capacity // FRAME


def lends(dev: Device) -> bool:
    """Whether a sole receiver gets its messages in place by default."""
    return dev._context.lasting_kind.outlives_exporter


def is_in_place(array: Any) -> bool:
    """A copy lies in the receiver's own memory, and a slot in an import."""
    return array._storage.lease is not None


@for_each_policy
@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.asan
def test_every_frame_can_be_kept(
    dev: Device, peer: Peer, policy: Policy, copy: bool | None
) -> None:
    tx = peer.dev.sender("frames", FRAME, policy=policy, max_receivers=1)
    rx, kept = dev.receiver("frames", copy=copy), []
    for value in range(24):
        peer.run(send, peer.dev, tx, value)
        kept.append(take(rx) if value % 2 else rx.recv(timeout=WAIT).data)
    in_place = sum(is_in_place(array) for array in kept)
    assert in_place == {None: 8 * lends(dev), False: 24, True: 0}[copy]
    rx.close()
    tx.close()
    assert values(dev, kept) == list(range(24))


def test_kept_frames_outlive_their_sender(dev: Device, spawn: Callable[..., Peer]) -> None:
    peer = spawn()
    tx, rx = peer.dev.sender("frames", FRAME, slots=1), dev.receiver("frames")
    kept = []
    for value in range(3):
        peer.run(send, peer.dev, tx, value)
        kept.append(take(rx))
    assert values(dev, kept) == [0, 1, 2]  # so that any copies have finished
    peer.kill()
    assert values(dev, kept) == [0, 1, 2]


@pytest.mark.asan
def test_keeping_the_previous_frame_costs_one_slot_until_it_is_idle(
    dev: Device, peer: Peer
) -> None:
    tx = dev.sender("frames", FRAME, slots=1)
    rx = peer.dev.receiver("frames", copy=None if lends(dev) else False)
    previous = peer.run(Last)
    for value in range(12):
        send(dev, tx, value)
        assert peer.run(take_in_turn, peer.dev, rx, previous) == [max(0, value - 1), value]
    assert slots_of(tx) == 2
    previous.clear()
    eventually(lambda: slots_of(tx) == 1, "the idle slot has been given back")
    eventually(lambda: peer.run(mapped_segments, rx) == 0, "the receiver has unmapped it")
    send(dev, tx, 99)
    assert peer.run(values, peer.dev, [peer.run(take, rx)]) == [99]


class Last:
    frame: Any = None

    def clear(self) -> None:
        self.frame = None


def take_in_turn(dev: Device, rx: xipc.Receiver, last: Last) -> list[int]:
    with rx.recv(timeout=WAIT) as message:
        assert is_in_place(message.data)
        both = values(dev, [last.frame or message.data, message.data])
        last.frame = message.data
    return both


def mapped_segments(rx: xipc.Receiver) -> int:
    return len(rx._checked().added)


def test_a_kept_frame_leaves_the_sender_every_slot_while_its_receiver_makes_no_call(
    dev: Device, peer: Peer
) -> None:
    tx, rx = dev.sender("frames", FRAME, slots=2), peer.dev.receiver("frames")
    send(dev, tx, 0)
    first = peer.run(take, rx)
    peer.run(finish_work, peer.dev)
    with peer.stopped():
        for value in (1, 2):
            send(dev, tx, value)
        with pytest.raises(xipc.WaitTimeoutError, match="release message 2"):
            tx.send(None, timeout=0)
    later = [peer.run(take, rx) for _ in "12"]
    assert peer.run(values, peer.dev, [first, *later]) == [0, 1, 2]


@pytest.mark.usefixtures("lasting_memory")
def test_a_slot_that_was_added_is_mapped_although_the_sender_exits_at_once(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    peer = spawn()
    tx, rx = peer.dev.sender("frames", FRAME, slots=1), dev.receiver("frames")
    peer.run(send, peer.dev, tx, 1)
    first = take(rx)
    peer.run(send, peer.dev, tx, 2)
    tx.close()
    assert peer.exit() == 0
    assert values(dev, [first, *(message.data for message in rx)]) == [1, 2]


@pytest.mark.parametrize("ends", ["with its message", "after its message", "on another stream"])
def test_a_slot_returns_only_after_the_work_on_its_last_array(
    dev: Device, peer: Peer, ends: str
) -> None:
    tx, rx = (
        peer.dev.sender("frames", FRAME, policy="latest", max_receivers=1),
        dev.receiver("frames"),
    )
    peer.run(send, peer.dev, tx, 1)
    landed, other = dev.alloc(FRAME), dev.stream()
    slow, gate = held_stream(dev)
    message = rx.recv(stream=other if ends == "on another stream" else slow, timeout=WAIT)
    dev.copy(landed, array := message.data, slow)
    if ends != "with its message":
        message.release()
    del array, message
    assert rx.poll() is None
    for value in range(2, 8):
        peer.run(send, peer.dev, tx, value)
    gate.set(1)
    assert landed.read(stream=slow) == bytes([1]) * FRAME
    eventually(lambda: peer.run(used_slots, tx) == 1, "only the newest message takes a slot")


def used_slots(tx: xipc.Sender) -> int:
    return tx.stats().used_bytes // FRAME


def overwrite(dev: Device, array: Any) -> None:
    dev.copy(array, source := filled(dev, bytes([255]) * FRAME))
    source.read()


@for_each_policy
@pytest.mark.asan
def test_one_receivers_write_reaches_no_other(
    dev: Device, peer: Peer, third: Peer, policy: Policy
) -> None:
    tx = dev.sender("frames", FRAME, policy=policy)
    writer, reader = peer.dev.receiver("frames"), third.dev.receiver("frames", copy=False)
    for value in range(5):
        send(dev, tx, value)
        peer.run(overwrite, peer.dev, ours := peer.run(take, writer))
        theirs = third.run(take, reader)
        assert (peer.run(values, peer.dev, [ours]), third.run(values, third.dev, [theirs])) == (
            [255],
            [value],
        )
        assert third.run(is_in_place, theirs)
    assert theirs.readonly == dev._context.lasting_kind.enforces_readonly


@pytest.mark.parametrize("copy", [None, False, True])
def test_a_later_joiner_gets_the_newest_unless_it_was_lent_writable(
    dev: Device, peer: Peer, copy: bool | None
) -> None:
    tx, first = dev.sender("frames", FRAME, policy="latest"), dev.receiver("frames", copy=copy)
    send(dev, tx, 1)
    array = take(first)
    if copy is not False:
        overwrite(dev, array)
    later = peer.dev.receiver("frames")
    if withheld := copy is None and lends(dev):
        assert later.poll(MOMENT / 3) is None
        send(dev, tx, 2)
    assert peer.run(values, peer.dev, [peer.run(take, later)]) == [2 if withheld else 1]


def test_a_joiner_that_takes_the_newest_first_leaves_it_whole_for_the_other(dev: Device) -> None:
    tx, first = dev.sender("frames", FRAME, policy="latest"), dev.receiver("frames")
    send(dev, tx, 1)
    overwrite(dev, take(dev.receiver("frames")))
    assert values(dev, [take(first)]) == [1]


def test_a_reservation_cannot_change_its_message_afterwards(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("frames", FRAME, slots=1), peer.dev.receiver("frames")
    aliases = []
    for value in range(5):  # past the slots that aliases may keep
        with tx.reserve(FRAME, "uint8", timeout=WAIT) as out:
            dev.copy(out, filled(dev, bytes([value]) * FRAME))
            aliases.append(xipc.Array(out._storage, 0, out._layout, out))  # type: ignore[arg-type]
        with pytest.raises(xipc.ClosedError):
            overwrite(dev, out)
        for alias in aliases:
            overwrite(dev, alias)
        assert peer.run(take_values, peer.dev, rx) == [value]
    assert slots_of(tx) == 3
    del aliases, alias
    eventually(lambda: not used_slots(tx), "the aliases' slots have come back")


def take_values(dev: Device, rx: xipc.Receiver) -> list[int]:
    with rx.recv(timeout=WAIT) as message:
        return values(dev, [message.data])


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("others", [0, 1])
def test_every_array_of_a_transfer_can_be_kept_and_written(
    dev: Device, peer: Peer, third: Peer, direct: bool, others: int
) -> None:
    tx = dev.sender("weights", 2 * FRAME)
    weights = {str(n): filled(dev, bytes([n]) * (1 + 2 * (n == 7)) * FRAME) for n in range(24)}
    weights["tied"] = weights["3"]
    sides = [(side, side.dev.receiver("weights")) for side in (peer, third)[: 1 + others]]
    for side, rx in sides:
        side.begin(keep_all, side.dev, rx)
    tx.send_all(weights, direct=direct, timeout=WAIT)
    for side, _ in sides:
        assert side.result() == [*range(3), 255, *range(4, 24), 3]
    assert values(dev, [weights["3"]]) == [3]


def keep_all(dev: Device, rx: xipc.Receiver) -> list[int]:
    kept = {}
    for name, array in rx.recv_all(timeout=WAIT):
        kept[name] = array
        if name == "3":
            overwrite(dev, array)
    return values(dev, list(kept.values()))


def fetch_one(dev: Device, name: str, wanted: str) -> Any:
    with dev.receiver(name) as rx:
        return next(array for key, array in rx.recv_all(timeout=WAIT) if key == wanted)


@pytest.mark.parametrize("wanted", ["1", "2"])
def test_an_array_outlasts_a_receiver_that_closed_in_the_middle_of_its_transfer(
    dev: Device, peer: Peer, wanted: str
) -> None:
    tx = dev.sender("weights", FRAME, slots=1, require_receiver=False)
    weights = {str(n): filled(dev, bytes([n]) * FRAME) for n in range(5)}
    peer.begin(fetch_one, peer.dev, "weights", wanted)
    tx.wait_for_receivers(1, WAIT)
    tx.send_all(weights, timeout=WAIT)
    array = peer.result()
    peer.dev.empty_cache()  # so that its lease would have ended
    for _ in range(4):
        send(dev, tx, 99)
    assert peer.run(values, peer.dev, [array]) == [int(wanted)]


def test_a_receiver_that_dies_gives_back_all_that_it_kept(
    dev: Device, spawn: Callable[..., Peer]
) -> None:
    peer = spawn()
    tx = dev.sender("frames", FRAME, slots=2)
    rx, kept = peer.dev.receiver("frames", copy=None if lends(dev) else False), []
    for value in range(5):
        send(dev, tx, value)
        kept.append(peer.run(take, rx))
    assert used_slots(tx) == 5
    peer.kill()
    eventually(lambda: (used_slots(tx), slots_of(tx)) == (0, 2), "its slots have come back")


def _out_of_memory(*args: object) -> None:
    raise xipc.DriverError("cannot allocate: out of memory")


def without_memory() -> Any:
    return mock.patch.object(Storage, "allocate", _out_of_memory)


def keep_until_memory_runs_out(dev: Device, rx: xipc.Receiver) -> list[int]:
    kept = [take(rx) for _ in range(10)]
    with without_memory(), pytest.raises(xipc.DriverError, match="keeps the arrays of"):
        while True:
            kept.append(take(rx))
    seen, kept = values(dev, kept), []
    return seen + [values(dev, [message.data])[0] for message in rx.messages(timeout=WAIT)]


def test_a_receiver_that_keeps_all_until_memory_runs_out_is_told_and_nobody_loses(
    dev: Device, peer: Peer, third: Peer
) -> None:
    size = 1 << 18
    with dev.sender("frames", size) as tx:
        peer.begin(keep_until_memory_runs_out, peer.dev, peer.dev.receiver("frames"))
        third.begin(drain, third.dev, third.dev.receiver("frames"))
        for value in range(20):
            tx.send(filled(dev, bytes([value]) * size), timeout=WAIT)
    assert peer.result() == third.result() == list(range(20))


def drain(dev: Device, rx: xipc.Receiver) -> list[int]:
    return [values(dev, [message.data])[0] for message in rx.messages(timeout=WAIT)]


def test_a_sender_without_memory_makes_do_and_then_says_who_keeps_its_slots(
    dev: Device, peer: Peer
) -> None:
    tx, rx = dev.sender("frames", FRAME, slots=2), peer.dev.receiver("frames", copy=False)
    frame = filled(dev, bytes(FRAME))
    tx.send(frame)
    kept = [peer.run(take, rx)]
    with without_memory():
        tx.send(frame, timeout=WAIT)
        with pytest.raises(xipc.WaitTimeoutError, match=r"release message 2.*keeps 1 slot"):
            tx.send(frame, timeout=0)
        kept.append(peer.run(take, rx))
        who = rf"out of memory.*receiver {rx.id} \(process {peer.process.pid}.*2048 bytes"
        with pytest.raises(xipc.DriverError, match=who):
            tx.send(frame, timeout=WAIT)
        del kept[0]
        peer.collect()
        eventually(lambda: used_slots(tx) == 1, "a slot has come back")
        assert tx.send(frame, timeout=WAIT) == 3
    assert rx.recv(timeout=WAIT).seq == 3
