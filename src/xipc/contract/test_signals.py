"""Signals order hosts and streams across processes, and no wait outlives its peer."""

import asyncio
import ctypes
import os
import signal as posix_signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, filled, held_stream, hold, streams_can_wait
from xipc.contract.waits import still_waiting

HIGHEST = (1 << 62) - 1


def test_a_signal_only_rises(dev: Device) -> None:
    signal = dev.signal(initial=5)
    signal.set(5)
    with pytest.raises(ValueError, match="only rises"):
        signal.set(4)
    with pytest.raises(ValueError, match="only rises"):
        signal.set_on(None, 4)
    for outside in (-1, HIGHEST + 1):
        with pytest.raises(ValueError, match="must be from 0"):
            signal.set(outside)
    assert signal.value == 5


def test_a_kind_makes_a_signal_if_streams_can_wait_on_it(dev: Device, kind: str) -> None:
    if not dev.kinds[kind].stream_waits and kind != "signal":
        with pytest.raises(ValueError, match="makes no signal"):
            dev.signal(kind=kind)
        return
    signal, stream = dev.signal(kind=kind), dev.stream()
    hold(dev, stream, signal, 1)
    signal.set_on(stream, 2)
    time.sleep(MOMENT)
    assert (signal.value, dev.inspect(signal.ptr).kind) == (0, kind)
    signal.set(1)
    signal.wait(2, DEADLINE)


def test_a_time_out_names_both_values(dev: Device) -> None:
    with pytest.raises(TimeoutError, match="reach 9; it is at 3"):
        dev.signal(3).wait(9, timeout=0.01)


@pytest.mark.parametrize("writer", ["host", "stream"])
@pytest.mark.parametrize("waiter", ["host", "stream", "asyncio"])
def test_any_writer_releases_any_waiter(dev: Device, peer: Peer, writer: str, waiter: str) -> None:
    signal, stream = dev.signal(), dev.stream()
    theirs, their_stream = peer.dev.import_(dev.export(signal)), peer.dev.stream()
    if waiter == "stream" and streams_can_wait(dev):
        signal.wait_on(stream, HIGHEST)
    wait_on_the_stream = partial(stream.synchronize, DEADLINE)
    if not streams_can_wait(dev):
        wait_on_the_stream = partial(signal.wait_on, stream, HIGHEST)
    wait: Any = {
        "host": lambda: signal.wait(HIGHEST, DEADLINE),
        "stream": wait_on_the_stream,
        "asyncio": lambda: asyncio.run(signal.wait_async(HIGHEST, DEADLINE)),
    }[waiter]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait)
        for value in (1 << 32, HIGHEST - 1, HIGHEST):
            time.sleep(MOMENT / 3)
            assert not waiting.done()
            theirs.set(value) if writer == "host" else theirs.set_on(their_stream, value)
        waiting.result()
    assert signal.value == HIGHEST


def test_a_sleeper_sees_a_write_that_xipc_was_not_told_of(dev: Device) -> None:
    signal, one = dev.signal(), filled(dev, (1).to_bytes(8, "little"))
    stream, gate = held_stream(dev)
    dev._context.driver.copy(signal.ptr, one.ptr, 8, stream.handle)  # as a kernel would
    with still_waiting(signal.wait, 1, DEADLINE) as waiting:
        gate.set(1)
        waiting.result()


def take_turns(dev: Device, shared: list[Any], first: int, turns: int) -> bytes:
    """Each turn notes what the other side left, and leaves its own number."""
    cell, signal = shared
    numbers = filled(dev, b"".join(n.to_bytes(4, "little") for n in range(turns + 1)))
    seen, stream = dev.alloc(4 * turns), dev.stream()
    for turn in range(first, turns + 1, 2):
        signal.wait_on(stream, turn - 1)
        dev.copy(seen[4 * turn - 4 : 4 * turn], cell, stream)
        dev.copy(cell, numbers[4 * turn : 4 * turn + 4], stream)
        signal.set_on(stream, turn)
    signal.wait(turns, DEADLINE)
    return seen.read(stream=stream)


@pytest.mark.asan
@pytest.mark.relay
def test_two_streams_take_a_thousand_turns(dev: Device, peer: Peer) -> None:
    shared = [filled(dev, bytes(4)), dev.signal()]
    peer.begin(take_turns, peer.dev, peer.dev.import_(dev.export(shared)), 2, 1000)
    odd = memoryview(take_turns(dev, shared, 1, 1000)).cast("i")
    even = memoryview(peer.result()).cast("i")
    assert (list(odd[0::2]), list(even[1::2])) == (list(range(0, 1000, 2)), list(range(1, 1000, 2)))


def test_an_async_wait_leaves_the_loop_running_and_can_be_cancelled(dev: Device) -> None:
    signal = dev.signal()

    async def main() -> None:
        waits = [asyncio.create_task(signal.wait_async(value)) for value in (1, 2)]
        with pytest.raises(xipc.WaitTimeoutError):
            await signal.wait_async(1, timeout=0.05)
        signal.set(1)
        await asyncio.wait_for(waits[0], DEADLINE)
        assert waits[1].cancel()

    asyncio.run(main())


def test_ctrl_c_ends_a_wait(dev: Device, peer: Peer) -> None:
    signal = dev.signal()
    peer.begin(set_then_wait, peer.dev.import_(dev.export(signal)))
    signal.wait(1, DEADLINE)
    time.sleep(MOMENT)
    peer.process.send_signal(posix_signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        peer.result()


def set_then_wait(signal: xipc.Signal) -> None:
    signal.set(1)
    signal.wait(2)


def test_closing_ends_another_threads_wait(dev: Device) -> None:
    signal = dev.signal()
    with still_waiting(signal.wait, 1, DEADLINE) as waiting:
        signal.close()
        with pytest.raises(xipc.ClosedError):
            waiting.result()


@pytest.mark.parametrize("victim", ["exporter", "importer"])
@pytest.mark.usefixtures("stream_waits")
@pytest.mark.asan
@pytest.mark.relay
def test_a_death_releases_streams_and_is_detected(dev: Device, peer: Peer, victim: str) -> None:
    if victim == "exporter":
        theirs = peer.dev.signal()
        signal = dev.import_(peer.dev.export(theirs))
    else:
        signal = dev.signal()
        theirs = peer.dev.import_(dev.export(signal))
    theirs.set(3)
    stream = dev.stream()
    for value in range(4, 40, 2):  # each late write lowers the word under the next wait
        signal.wait_on(stream, value)
        signal.set_on(stream, value + 1)
    peer.kill()
    stream.synchronize(DEADLINE)
    signal.wait(3, timeout=0)
    assert signal.value == 3
    for call in (signal.wait, signal.set, lambda value: signal.wait_on(stream, value)):
        with pytest.raises(xipc.PeerLostError, match="failed at 3"):
            call(4)
    with pytest.raises(xipc.PeerLostError):
        asyncio.run(signal.wait_async(4, DEADLINE))
    dev.close()


def hold_the_gil() -> None:
    """As a driver call does that is stuck behind a waiting stream."""
    ctypes.PyDLL(None).sleep(int(DEADLINE))


@pytest.mark.usefixtures("stream_waits")
@pytest.mark.asan
def test_the_rescue_needs_no_gil(dev: Device, peer: Peer, third: Peer) -> None:
    handle = peer.dev.export(peer.dev.signal())
    doomed = third.dev.import_(handle)
    signal, stream = dev.import_(handle), dev.stream()
    doomed.set(1)
    signal.wait_on(stream, 2)
    peer.begin(hold_the_gil)  # and only the exporter can learn of an importer's death
    time.sleep(MOMENT)
    third.kill()
    stream.synchronize(DEADLINE / 2)
    with pytest.raises(xipc.PeerLostError):
        signal.wait(2, timeout=0)


def test_an_importer_that_closes_fails_nothing(dev: Device, peer: Peer) -> None:
    signal = dev.signal()
    handle = dev.export(signal)
    theirs = peer.dev.import_(handle)
    theirs.close()
    peer.kill()
    dev.wait_released(handle, DEADLINE)
    signal.set(1)
    assert signal.value == 1


def test_an_importer_that_exits_without_closing_fails_it_for_all(
    dev: Device, peer: Peer, third: Peer
) -> None:
    handle = dev.export(dev.signal())
    leaving, staying = peer.dev.import_(handle), third.dev.import_(handle)
    leaving.set(1)
    peer.exit()
    with pytest.raises(xipc.PeerLostError, match="without closing"):
        staying.wait(2, DEADLINE / 2)


def raise_inside(holder: Any) -> None:
    with holder:
        raise ZeroDivisionError


@pytest.mark.parametrize("block", ["device", "signal"])
def test_an_importer_that_leaves_by_an_exception_fails_it(
    dev: Device, peer: Peer, block: str
) -> None:
    signal, watched, stream = dev.signal(), dev.signal(), dev.stream()
    theirs = peer.dev.import_(dev.export(signal))
    their_watched = peer.dev.import_(dev.export(watched, readonly=True))
    theirs.set(1)
    hold(dev, stream, signal, 2)
    for holder in [peer.dev] if block == "device" else [theirs, their_watched]:
        with pytest.raises(ZeroDivisionError):
            peer.run(raise_inside, holder)
    with pytest.raises(xipc.PeerLostError, match="failed at 1"):
        signal.wait(2, DEADLINE / 4)
    stream.synchronize(DEADLINE / 2)
    watched.set(1)


def test_a_readonly_importer_cannot_write_and_its_death_is_harmless(
    dev: Device, peer: Peer
) -> None:
    signal = dev.signal()
    handle = dev.export(signal, readonly=True)
    theirs = peer.dev.import_(handle)
    with pytest.raises(ValueError, match="read-only"):
        theirs.set(1)
    peer.run(hold, peer.dev, peer.dev.stream(), theirs, 1)
    peer.kill()
    dev.wait_released(handle, DEADLINE)
    signal.set(1)
    assert signal.value == 1


def test_a_last_stream_write_lands_although_its_process_exits(dev: Device, peer: Peer) -> None:
    signal, gate = dev.signal(), dev.signal()
    theirs = peer.dev.import_(dev.export(signal))
    their_gate, stream = peer.dev.import_(dev.export(gate, readonly=True)), peer.dev.stream()
    peer.run(hold, peer.dev, stream, their_gate, 1)
    theirs.set_on(stream, 1)
    theirs.close()
    with ThreadPoolExecutor(1) as pool:
        leaving = pool.submit(peer.exit)
        time.sleep(MOMENT / 3)
        gate.set(1)
        assert leaving.result() == 0
    signal.wait(1, timeout=0)
    signal.set(2)


def test_closing_the_exporters_device_ends_waits(dev: Device, peer: Peer) -> None:
    signal = dev.import_(peer.dev.export(peer.dev.signal(7)))
    peer.dev.close()
    with pytest.raises(xipc.PeerLostError, match="failed at 7"):
        signal.wait(8, DEADLINE)


@pytest.mark.usefixtures("stream_waits")
def test_dropping_a_signal_that_nobody_can_raise_releases_its_stream(dev: Device) -> None:
    stream, gate = held_stream(dev)
    assert not stream.done
    gate.close()
    stream.synchronize(DEADLINE)


def test_a_forwarded_signal_depends_on_its_owner_alone(
    dev: Device, peer: Peer, third: Peer
) -> None:
    signal = dev.signal()
    middle = peer.dev.import_(dev.export(signal))
    far = third.dev.import_(peer.dev.export(middle))
    middle.close()
    peer.kill()
    far.set(1)
    signal.wait(1, DEADLINE)
    third.kill()
    with pytest.raises(xipc.PeerLostError):
        signal.wait(2, DEADLINE)


def fork_a_sleeper() -> int:
    if not (pid := os.fork()):
        time.sleep(DEADLINE)
        os._exit(0)
    return pid


@pytest.mark.asan
def test_a_forked_child_does_not_hide_its_parents_death(dev: Device, peer: Peer) -> None:
    signal = dev.import_(peer.dev.export(peer.dev.signal()))
    child = peer.run(fork_a_sleeper)
    try:
        peer.kill()
        with pytest.raises(xipc.PeerLostError):
            signal.wait(1, DEADLINE / 2)
    finally:
        os.kill(child, posix_signal.SIGKILL)
