"""A stopped peer holds up nobody else, every time-out fires, and Ctrl-C ends any wait."""

import os
import random
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, eventually, filled, held_stream, is_allocated
from xipc.stress import census


class Stuck:
    """Each method is a wait that nothing will end. `stopped` is a stopped exporter's handle."""

    def __init__(self, dev: Device, stopped: str) -> None:
        self.dev, self.stopped = dev, stopped
        self.bytes = filled(dev, b"8 bytes!")
        self.tx, self.rx = dev.sender("stuck", 8, slots=1), dev.receiver("stuck")
        self.slow, self.gate = held_stream(dev)

    def fill_the_ring(self) -> None:
        self.tx.send(self.bytes)

    def signal(self, timeout: float | None) -> None:
        self.gate.wait(1, timeout)

    def event(self, timeout: float | None) -> None:
        event = self.dev.event()
        event.record(self.slow)
        event.wait(timeout)

    def stream(self, timeout: float | None) -> None:
        self.slow.synchronize(timeout)

    def import_of_a_name(self, timeout: float | None) -> None:
        self.dev.import_("nobody's", timeout=timeout)

    def import_from_a_stopped_exporter(self, timeout: float | None) -> None:
        self.dev.import_(self.stopped, timeout=timeout)

    def import_of_unfinished_work(self, timeout: float | None) -> None:
        self.dev.import_(self.dev.export(self.bytes, stream=self.slow), timeout=timeout)

    def wait_released(self, timeout: float | None) -> None:
        self.dev.wait_released(self.dev.export(self.bytes, once=True), timeout)

    def receiver(self, timeout: float | None) -> None:
        self.dev.receiver("nobody's", timeout)

    def wait_for_receivers(self, timeout: float | None) -> None:
        self.tx.wait_for_receivers(2, timeout)

    def recv(self, timeout: float | None) -> None:
        self.rx.recv(timeout=timeout)

    def recv_into(self, timeout: float | None) -> None:
        self.rx.recv_into({"a": self.bytes}, timeout=timeout)

    def recv_all(self, timeout: float | None) -> None:
        self.rx.recv_all(timeout=timeout)

    def recv_of_unfinished_work(self, timeout: float | None) -> None:
        self.tx.send(self.bytes, stream=self.slow)
        self.rx.recv(timeout=timeout, stream=self.dev.stream())

    def send(self, timeout: float | None) -> None:
        self.fill_the_ring()
        self.tx.send(self.bytes, timeout=timeout)

    def reserve(self, timeout: float | None) -> None:
        self.fill_the_ring()
        self.tx.reserve(8, "uint8", timeout=timeout).__enter__()

    def send_all(self, timeout: float | None) -> None:
        self.tx.send_all({"a": self.bytes}, timeout=timeout)

    def read(self, timeout: None) -> None:
        self.bytes.read(stream=self.slow)


WAITS = [name for name in vars(Stuck) if name[0] != "_" and name != "fill_the_ring"]


def end_wait(backend: str, stopped: str, wait: str, timeout: float | None) -> str:
    """What ends the wait. With no time-out, Ctrl-C comes."""
    with xipc.open(backend) as dev:
        stuck = Stuck(dev, stopped)
        try:
            if timeout is None:
                threading.Timer(MOMENT, os.kill, (os.getpid(), signal.SIGINT)).start()
            getattr(stuck, wait)(timeout)
        except (KeyboardInterrupt, xipc.WaitTimeoutError) as error:
            return type(error).__name__
        finally:
            stuck.gate.set(1)
    return "nothing"


@pytest.mark.parametrize(
    ("timeout", "ender"), [(0.05, "WaitTimeoutError"), (None, "KeyboardInterrupt")]
)
def test_every_wait_can_be_ended_and_leaks_nothing(
    peer: Peer, third: Peer, timeout: float | None, ender: str
) -> None:
    stopped = third.dev.export(third.dev.alloc(8))
    before = peer.run(census.at_rest, peer.dev)
    third.stop()
    waits = [wait for wait in WAITS if wait != "read" or timeout is None]
    ended_by = {wait: peer.run(end_wait, peer.backend, stopped, wait, timeout) for wait in waits}
    assert ended_by == dict.fromkeys(waits, ender)
    third.resume()
    peer.run(census.returns_to, peer.dev, before)


def import_again_and_again(dev: Device, handle: str) -> None:
    while True:
        dev.import_(handle)


def test_importers_stopped_at_any_moment_hold_up_no_other(
    dev: Device, peer: Peer, third: Peer, long: bool, chance: random.Random
) -> None:
    # More than a socket holds, so that the exporter's thread blocks in the middle of its answer.
    handle = dev.export([filled(dev, b"served"), dev.signal(), bytes(1 << 20)])
    peer.begin(import_again_and_again, peer.dev, handle)
    for _ in range(200 if long else 20):
        time.sleep(chance.uniform(0, 0.01))
        peer.stop()
        assert third.dev.import_(handle)[0].read() == b"served"
        dev.revoke(passing := dev.export(dev.alloc(8)))
        dev.wait_released(passing, DEADLINE)
        peer.resume()
    assert peer.process.poll() is None


def test_a_stopped_importer_holds_up_no_other_free(dev: Device, peer: Peer, third: Peer) -> None:
    """Its idle mapping keeps the owner from freeing that one allocation, and nothing else."""
    kind = min(dev.kinds.values(), key=lambda kind: (not kind.exportable, kind.outlives_exporter))
    with dev.alloc(8, kind.name) as first, dev.alloc(8, kind.name) as second:
        handles, ptr = [dev.export(first, once=True), dev.export(second, once=True)], second.ptr
        kept = dev.export(first)
    peer.dev.import_(handles[0]).close()
    dev.wait_released(handles[0], DEADLINE)
    peer.stop()
    dev.revoke(kept)
    third.dev.import_(handles[1]).close()
    eventually(lambda: not is_allocated(dev, ptr), "the other allocation is freed")


def test_a_stopped_exporter_holds_up_no_import_from_another(
    dev: Device, peer: Peer, third: Peer
) -> None:
    stalled, served = peer.dev.export(1), third.dev.export(2)
    peer.stop()

    def wait_in_vain() -> None:
        with suppress(xipc.StaleHandleError):
            dev.import_(stalled, timeout=DEADLINE)

    (waiter := threading.Thread(target=wait_in_vain)).start()
    time.sleep(MOMENT)
    assert (dev.import_(served), waiter.is_alive()) == (2, True)
    peer.kill()
    waiter.join(DEADLINE)
    assert not waiter.is_alive()


@pytest.mark.parametrize("other_side", ["running", "stopped"])
def test_exit_is_quick_and_silent_with_everything_open(
    peer: Peer, third: Peer, other_side: str, report: Callable[[str], None], long: bool
) -> None:
    ours, theirs = peer.dev, third.dev
    held = [
        ours.import_(theirs.export([theirs.alloc(8), theirs.signal()])),
        theirs.import_(ours.export([ours.alloc(8), ours.event()], name="open")),
        theirs.sender("in", 8),
        ours.receiver("in"),
        ours.sender("out", 8),
        theirs.receiver("out"),
    ]
    held[0][1].wait_on(stream := ours.stream(), 1)
    assert not stream.done
    if other_side == "stopped":
        third.stop()
    start = time.monotonic()
    assert (peer.exit(), peer.output()) == (0, "")
    seconds = time.monotonic() - start
    report(f"{1e3 * seconds:.0f} ms")
    assert seconds < 2 or not long
