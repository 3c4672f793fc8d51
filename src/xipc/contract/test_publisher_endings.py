"""A publisher that ends cleanly delivers its last version, or says that it has not."""

import sys
import threading
import time
from pathlib import Path

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import MOMENT, eventually, filled, held_stream, hold
from xipc.sharing.protocol import names
from xipc.sync import timeline
from xipc.weights import delivery, versions


def be_impatient(patience: float | None) -> None:
    """Shorten the waits that would hide a publisher which does not wait for its stream."""
    timeline._EXIT_PATIENCE = 0
    vars(delivery)["GRACE"] = 2 * MOMENT
    if patience is not None:
        vars(delivery).update(PATIENCE=patience)


def publish_behind(dev: Device, pub: xipc.Publisher, gate: xipc.Signal) -> None:
    weights, stream = {"w": filled(dev, b"last")}, dev.stream()
    for _ in range(2):  # so that nothing is allocated or mapped beside the held stream
        pub.publish(weights, stream=stream)
        stream.synchronize()
    weights["w"].write(b"LAST")
    time.sleep(MOMENT)
    hold(dev, stream, gate, 1)
    pub.publish(weights, stream=stream)


class Job:
    """The trainer's stream has yet to copy version 3, and does when `gate` is set."""

    def __init__(self, dev: Device, trainer: Peer, patience: float | None = None) -> None:
        self.gate, self.own = dev.signal(), {"w": dev.alloc(4)}
        trainer.run(be_impatient, patience)
        self.pub = trainer.dev.publisher("w")
        self.sub = dev.subscriber("w")
        self.theirs = trainer.dev.import_(dev.export(self.gate, readonly=True))
        trainer.run(publish_behind, trainer.dev, self.pub, self.theirs)
        assert (new := self.sub.update(self.own, timeout=WAIT)) and new.version == 2


@pytest.mark.usefixtures("lasting_memory")
@pytest.mark.parametrize("how", ["close", "exit"])
def test_an_end_waits_for_the_last_version(dev: Device, peer: Peer, how: str) -> None:
    job = Job(dev, peer)
    threading.Timer(4 * MOMENT, job.gate.set, [1]).start()
    if how == "close":
        job.pub.close()
    assert peer.exit() == 0
    assert job.sub.update(job.own, timeout=WAIT)
    assert job.own["w"].read() == b"LAST"


@pytest.mark.usefixtures("lasting_memory")
def test_an_exit_waits_for_subscribers_to_map_the_last_version(
    dev: Device, peer: Peer, third: Peer
) -> None:
    pub, sub, own = peer.dev.publisher("w"), third.dev.subscriber("w"), {"w": third.dev.alloc(3)}
    third.stop()
    pub.publish({"w": filled(peer.dev, b"one")})
    threading.Timer(2 * MOMENT, third.resume).start()
    assert peer.exit() == 0
    assert (sub.update(own, timeout=WAIT).version, own["w"].read()) == (1, b"one")


@pytest.mark.parametrize("how", ["close", "exit"])
def test_a_stream_that_never_finishes_is_an_error_on_both_sides(
    dev: Device, peer: Peer, how: str
) -> None:
    job, lost = Job(dev, peer, patience=MOMENT), "version 3 of the publisher 'w' is lost"
    if how == "close":
        with pytest.raises(xipc.WaitTimeoutError, match=lost):
            job.pub.close()
    else:
        assert peer.exit() != 0
        assert lost in peer.output()
    with pytest.raises(xipc.PeerLostError, match="after version 2"):
        job.sub.update(job.own, timeout=WAIT)
    job.gate.set(1)


def fail_as_a_program_does() -> None:
    sys.last_value = ZeroDivisionError()


def test_a_program_that_has_failed_does_not_wait(dev: Device, peer: Peer) -> None:
    _job = Job(dev, peer, patience=DEADLINE)
    peer.run(fail_as_a_program_does)
    peer.exit()
    assert "is lost" not in peer.output()


def test_a_subscriber_that_cannot_get_the_last_version_is_named(
    dev: Device, peer: Peer, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(delivery, "GRACE", MOMENT)
    pub, sub = dev.publisher("w"), peer.dev.subscriber("w")
    who = rf"subscriber 1 .process {peer.process.pid}\b.* to map the last version"
    with peer.stopped():
        pub.publish({"w": dev.alloc(4)})
        with pytest.raises(xipc.WaitTimeoutError, match=who):
            pub.close()
    with pytest.raises(xipc.PeerLostError, match="before this subscriber could take its last"):
        sub.poll(WAIT)


@pytest.mark.usefixtures("lasting_memory")
def test_a_stopped_subscriber_that_has_the_memory_holds_up_no_close(
    dev: Device, peer: Peer
) -> None:
    pub, sub, own = dev.publisher("w", 1), peer.dev.subscriber("w"), {"w": peer.dev.alloc(3)}
    pub.publish({"w": filled(dev, b"one")})
    assert sub.update(own, timeout=WAIT) and own["w"].read() == b"one"
    with peer.stopped():
        pub.publish({"w": filled(dev, b"two")}, timeout=WAIT)
        pub.close()
    assert (sub.update(own, timeout=WAIT).version, own["w"].read()) == (2, b"two")


def test_a_time_out_says_that_the_publishers_stream_is_behind(dev: Device, peer: Peer) -> None:
    pub, sub = peer.dev.publisher("w", 1), dev.subscriber("w")
    pub.publish(weights := {"w": peer.dev.alloc(4)})
    stream, gate = peer.run(held_stream, peer.dev)
    pub.publish(weights, stream=stream)
    whom = rf"stream of .*process {peer.process.pid}\b.* to finish version 2"
    with pytest.raises(xipc.WaitTimeoutError, match=whom), sub.latest(timeout=MOMENT):
        pass
    gate.set(1)


def wait_for_a_version(dev: Device) -> bytes:
    with dev.subscriber("policy", WAIT) as sub:
        sub.update({"w": (target := dev.alloc(4))}, timeout=WAIT)
    return target.read()


@pytest.mark.usefixtures("lasting_memory")
def test_a_subscriber_that_waits_gets_the_version_of_a_publisher_that_closes_at_once(
    dev: Device, peer: Peer, folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    patience = WAIT * versions.Versions.patience_with_waiters  # the machine may be slow
    monkeypatch.setattr(versions.Versions, "patience_with_waiters", patience)
    monkeypatch.setattr(versions, "IDLE", patience)
    weights = {"w": filled(dev, b"once")}
    peer.begin(wait_for_a_version, peer.dev)
    eventually(lambda: list(folder.rglob(f"{names.stem_of('policy')}-*")), "it waits")
    with dev.publisher("policy") as pub:
        assert len(pub.subscribers) == 1
        pub.publish(weights)
    assert peer.result() == b"once"
