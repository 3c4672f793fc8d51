"""Transfers: named arrays of any total size, through a ring of fixed size."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, contents, eventually, filled, held_stream, hold, pattern
from xipc.contract.waits import still_waiting

SLOT = 100_000
SHAPES = {
    "odd": (3, "float16"),
    "empty": ((0, 4), "int8"),
    "scalar": ((), "float64"),
    "several slots": ((301, 257), "int32"),
    "one slot": (SLOT, "uint8"),
    "last, empty": (0, "bool"),
}


def model(dev: Device, seed: int) -> dict[str, Any]:
    arrays = {name: dev.empty(*spec) for name, spec in SHAPES.items()}
    for array in arrays.values():
        dev.copy(array, filled(dev, pattern(array.nbytes, seed)))
    return arrays


def snapshot(dev: Device, arrays: dict[str, Any]) -> dict[str, bytes]:
    return {name: contents(dev, array) for name, array in arrays.items()}


@pytest.mark.parametrize("as_generator", [False, True])
def test_every_receiver_gets_every_array(
    dev: Device, peer: Peer, third: Peer, as_generator: bool
) -> None:
    tx = dev.sender("weights", SLOT, slots=2)
    sides = [
        (side, side.dev.receiver("weights"), side.run(model, side.dev, 0)) for side in (peer, third)
    ]
    for step in (1, 2):
        arrays = model(dev, step)
        for side, rx, targets in sides:
            side.begin(rx.recv_into, dict(reversed(targets.items())), timeout=DEADLINE / 2)
        tx.send_all(
            iter(arrays.items()) if as_generator else arrays, {"step": step}, timeout=DEADLINE
        )
        for side, _, targets in sides:
            assert side.result() == {"step": step}
            assert side.run(snapshot, side.dev, targets) == snapshot(dev, arrays)


@pytest.mark.asan
def test_arrays_with_gaps_are_gathered_and_scattered(dev: Device, peer: Peer) -> None:
    rows, columns = 203, 150  # more than a slot
    data, backdrop = pattern(4 * rows * columns), pattern(8 * rows * columns, 1)
    tx, rx = dev.sender("weights", SLOT), peer.dev.receiver("weights")
    turned = filled(dev, data).view((rows, columns), "int32", 0, (4, 4 * rows))
    target = peer.run(filled, peer.dev, backdrop)
    backwards = target.view((rows, columns), "int32", 8 * columns * (rows - 1), (-8 * columns, 8))
    peer.begin(rx.recv_into, {"w": backwards})
    tx.send_all({"w": turned}, timeout=DEADLINE)
    peer.result()
    source, expected = memoryview(data).cast("i"), memoryview(bytearray(backdrop)).cast("i")
    for row in range(rows):
        start = 2 * columns * (rows - 1 - row)
        expected[start : start + 2 * columns : 2] = source[row::rows]
    assert target.read() == expected.tobytes()


def pieces_of(buffer: Any, count: int, size: int, step: int) -> dict[str, Any]:
    return {
        f"{'layer.' * 9}{i}": buffer.view(size, "uint8", i * size * step, [step])
        for i in range(count)
    }


def receive_pieces(dev: Device, rx: xipc.Receiver, count: int, size: int) -> bytes:
    buffer = dev.alloc(count * size)
    rx.recv_into(pieces_of(buffer, count, size, 1), timeout=DEADLINE)
    return buffer.read()


@pytest.mark.parametrize(("count", "step"), [(4000, 1), (600, 2)])
def test_many_small_unaligned_arrays_arrive(dev: Device, peer: Peer, count: int, step: int) -> None:
    data, tx = pattern(count * 3 * step), dev.sender("weights", 1 << 20)
    peer.begin(receive_pieces, peer.dev, peer.dev.receiver("weights"), count, 3)
    tx.send_all(pieces_of(filled(dev, data), count, 3, step), timeout=DEADLINE)
    assert peer.result() == data[::step]


def test_a_generator_may_reuse_one_array(dev: Device, peer: Peer) -> None:
    tx, rx, scratch = dev.sender("weights", SLOT), peer.dev.receiver("weights"), dev.alloc(4)

    def gathered() -> Iterator[tuple[str, Any]]:
        for name in ("aaaa", "bbbb"):
            scratch.write(name.encode())
            yield name, scratch

    tx.send_all(gathered(), timeout=DEADLINE)
    targets = {name: peer.dev.alloc(4) for name in ("aaaa", "bbbb")}
    rx.recv_into(targets)
    assert [target.read() for target in targets.values()] == [b"aaaa", b"bbbb"]


def load(dev: Device, rx: xipc.Receiver, at_most: int) -> tuple[Any, list[tuple[str, bytes]]]:
    transfer = rx.recv_all(timeout=DEADLINE / 2)
    arrays = zip(range(at_most), transfer, strict=False)
    return transfer.meta, [(name, contents(dev, array)) for _, (name, array) in arrays]


def test_a_loader_iterates_over_the_named_views_and_may_stop_early(dev: Device, peer: Peer) -> None:
    tx = dev.sender("weights", SLOT, slots=2)
    rx = peer.dev.receiver("weights")
    arrays = model(dev, 1)
    with ThreadPoolExecutor(1) as pool:
        sending = [pool.submit(tx.send_all, arrays, n, timeout=DEADLINE) for n in (1, 2)]
        expected = list(snapshot(dev, arrays).items())
        assert peer.run(load, peer.dev, rx, 2) == (1, expected[:2])
        assert peer.run(load, peer.dev, rx, 99) == (2, expected)
        assert [transfer.result() for transfer in sending] == [None, None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"one slot": None}, "has 'one slot', and this side does not"),
        ({"extra": (1, "int8")}, "does not have 'extra'"),
        ({"one slot": (SLOT, "int8")}, r"uint8\[100000\] at the sender, and int8"),
        ({"one slot": ((2, SLOT // 2), "uint8")}, r"uint8\[2, 50000\] here"),
    ],
)
def test_a_mismatch_is_found_before_any_write(
    dev: Device, peer: Peer, change: dict[str, Any], cause: str
) -> None:
    tx, rx = dev.sender("weights", SLOT, slots=2), peer.dev.receiver("weights")
    targets = peer.run(model, peer.dev, 0)
    before = peer.run(snapshot, peer.dev, targets)
    wrong = {**targets, **{name: spec and peer.dev.empty(*spec) for name, spec in change.items()}}
    peer.begin(rx.recv_into, {name: array for name, array in wrong.items() if array is not None})
    tx.send_all(model(dev, 1), timeout=DEADLINE)  # and it is not left blocked
    with pytest.raises(ValueError, match=f"{cause}.*Written: nothing"):
        peer.result()
    assert peer.run(snapshot, peer.dev, targets) == before


def test_a_sender_that_gives_up_is_reported_with_what_was_written(dev: Device, peer: Peer) -> None:
    tx, rx = dev.sender("weights", SLOT, slots=2), peer.dev.receiver("weights")
    arrays, targets = model(dev, 1), peer.run(model, peer.dev, 0)

    def a_joiner_is_told_why_it_waits() -> bool:
        """On a busy machine, one try may time out before the sender has answered at all."""
        with pytest.raises(xipc.WaitTimeoutError) as caught:
            dev.receiver("weights", timeout=0.05)
        return "between transfers" in str(caught.value)

    def failing() -> Iterator[tuple[str, Any]]:
        yield from list(arrays.items())[:4]
        eventually(a_joiner_is_told_why_it_waits, "a joiner hears that it must wait its turn")
        raise ZeroDivisionError

    peer.begin(rx.recv_into, targets, timeout=DEADLINE / 2)
    with pytest.raises(ZeroDivisionError):
        tx.send_all(failing(), timeout=DEADLINE)
    with pytest.raises(xipc.PeerLostError, match=r"gave up.*Written: 'odd'") as caught:
        peer.result()
    assert vars(caught.value) == {
        "written": ["odd", "empty", "scalar"],
        "damaged": ["several slots"],
    }
    peer.begin(rx.recv_into, targets, timeout=DEADLINE / 2)
    tx.send_all(arrays, timeout=DEADLINE)
    peer.result()
    assert peer.run(snapshot, peer.dev, targets) == snapshot(dev, arrays)


def test_a_sender_that_dies_before_its_copies_ran_has_written_nothing(
    dev: Device, peer: Peer
) -> None:
    tx, rx, target = peer.dev.sender("weights", SLOT), dev.receiver("weights"), filled(dev, b"old")
    source, (their_stream, _gate) = (
        peer.run(filled, peer.dev, b"new"),
        peer.run(held_stream, peer.dev),
    )
    tx.send_all({"w": source}, stream=their_stream)
    with still_waiting(rx.recv_into, {"w": target}, timeout=DEADLINE) as receiving:
        peer.kill()
        with pytest.raises(xipc.PeerLostError) as caught:
            receiving.result()
    assert (vars(caught.value), target.read()) == ({"written": [], "damaged": []}, b"old")


def test_transfers_and_messages_are_told_apart(dev: Device) -> None:
    with pytest.raises(ValueError, match="latest"):
        dev.sender("frames", SLOT, policy="latest").send_all({})
    tx, rx = dev.sender("weights", SLOT, slots=4), dev.receiver("weights")
    tx.send(None, meta="message")
    tx.send_all({}, meta="transfer")
    with pytest.raises(ValueError, match="take it with recv"):
        rx.recv_into({})
    with rx.recv() as message:
        assert (message.data, message.meta) == (None, "message")
    with pytest.raises(ValueError, match="recv_into"):
        rx.recv()
    assert rx.recv_into({}) == "transfer"


@pytest.mark.usefixtures("lasting_memory")
def test_an_array_that_was_received_into_is_handed_on_in_order(dev: Device) -> None:
    tx, rx, target = dev.sender("weights", SLOT), dev.receiver("weights"), filled(dev, b"old")
    tx.send_all({"w": filled(dev, b"new")})
    (slow, gate), consumer = held_stream(dev), dev.stream()
    rx.recv_into({"w": target}, stream=slow)
    dev.record_stream(target, consumer)
    time.sleep(MOMENT)
    assert not consumer.done
    gate.set(1)
    assert target.read(stream=consumer) == b"new"


def send_three_and_stall_in_the_last(dev: Device, tx: xipc.Sender) -> xipc.Signal:
    """A slot is published when the next array comes, so the second is held back too."""
    source, stream, gate = filled(dev, b"new"), dev.stream(), dev.signal()

    def arrays() -> Iterator[tuple[str, Any]]:
        yield from (("a", source), ("b", source))
        stream.synchronize(DEADLINE)
        hold(dev, stream, gate, 1)
        yield "c", source

    tx.send_all(arrays(), stream=stream, timeout=DEADLINE)
    return gate


def test_a_time_out_counts_as_written_only_what_the_sender_has_finished(
    dev: Device, peer: Peer
) -> None:
    tx, rx = peer.dev.sender("weights", 3, slots=4), dev.receiver("weights")
    targets = {name: filled(dev, b"old") for name in "abc"}
    gate = peer.run(send_three_and_stall_in_the_last, peer.dev, tx)
    with pytest.raises(xipc.WaitTimeoutError, match=r"sender's stream.*skips the rest") as caught:
        rx.recv_into(targets, timeout=2 * MOMENT)
    gate.set(1)
    assert vars(caught.value) == {"written": ["a"], "damaged": []}
    assert [target.read() for target in targets.values()] == [b"new", b"old", b"old"]


def test_a_time_out_before_the_first_write_loses_nothing(dev: Device) -> None:
    tx, rx = dev.sender("weights", SLOT, slots=4), dev.receiver("weights")
    source, target = filled(dev, b"new"), filled(dev, b"old")

    def poll_in_vain() -> None:
        with pytest.raises(xipc.WaitTimeoutError) as caught:
            rx.recv_into({"w": target}, timeout=0)
        assert vars(caught.value) == {"written": [], "damaged": []}

    def slow_to_start() -> Iterator[tuple[str, Any]]:
        poll_in_vain()
        poll_in_vain()
        with pytest.raises(ValueError, match="a transfer comes next"):
            rx.recv(timeout=DEADLINE / 4)
        yield "w", source

    poll_in_vain()
    tx.send_all(slow_to_start(), "meta")
    assert (rx.recv_into({"w": target}, timeout=DEADLINE / 4), target.read()) == ("meta", b"new")


def test_a_transfer_passes_a_message_that_is_still_held(dev: Device) -> None:
    tx, rx = dev.sender("weights", SLOT, slots=4), dev.receiver("weights")
    target = filled(dev, b"old")
    tx.send(None)
    tx.send_all({"w": filled(dev, b"new")})
    with rx.recv():
        rx.recv_into({"w": target}, timeout=DEADLINE)
    assert target.read() == b"new"


def test_a_view_lasts_until_the_next_is_asked_for_although_its_loop_is_left(dev: Device) -> None:
    tx, rx = dev.sender("weights", 8, slots=3), dev.receiver("weights")
    arrays = {name: filled(dev, name.encode() * 8) for name in "abcdef"}
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(tx.send_all, arrays, stream=dev.stream(), timeout=DEADLINE / 4)
        transfer = rx.recv_all(timeout=DEADLINE / 4)
        _, first = next(iter(transfer))
        time.sleep(MOMENT)
        assert contents(dev, first) == b"a" * 8
        assert [name for name, _ in transfer] == list("bcdef")
        sending.result()
