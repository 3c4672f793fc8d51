"""Opening a channel and joining it, when the disk or the driver is in trouble."""

import resource
import signal
import threading

import pytest

import xipc
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import filled

WAIT = DEADLINE / 6


def take_a_name_after_a_failed_write(dev, call, room):
    def take():
        return dev.sender("name", 8) if call == "sender" else dev.export("kept", name="name")

    dev.export("so that it listens")
    real_open, limits = xipc.sharing.protocol.names._lock, resource.getrlimit(resource.RLIMIT_FSIZE)

    def open_on_a_full_disk(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        return real_open(*args)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xipc.sharing.protocol.names, "_lock", open_on_a_full_disk)
        try:
            take()
            failure = None
        except xipc.XipcError as error:
            failure = error  # with its traceback, which holds the frames of the failed call
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(failure), take()


@pytest.mark.parametrize("room", [0, 10])
@pytest.mark.parametrize("call", ["sender", "export"])
def test_a_name_can_be_taken_after_its_file_could_not_be_written(dev, peer, call, room):
    failure, _kept = peer.run(take_a_name_after_a_failed_write, peer.dev, call, room)
    assert "take the name 'name'" in failure
    if call == "sender":
        assert dev.receiver("name", WAIT).poll() is None
    else:
        assert dev.import_("name", timeout=WAIT) == "kept"


@pytest.mark.parametrize("method", ["enter_background", "register_host"])
def test_a_joiner_that_is_stuck_in_the_driver_does_not_hold_up_the_sender(
    dev, peer, monkeypatch, method
):
    tx, rx = dev.sender("ring", 64, slots=8), dev.receiver("ring")
    source, landed, driver = filled(dev, b"data"), dev.alloc(4), dev._context.driver
    real, stuck, freed, gave_up = getattr(driver, method), threading.Event(), threading.Event(), []

    def stick(*args):
        if threading.current_thread().name == "xipc-session":
            stuck.set()
            gave_up.append(not freed.wait(WAIT))
        return real(*args)

    monkeypatch.setattr(driver, method, stick)
    peer.begin(peer.dev.receiver, "ring")
    try:
        assert stuck.wait(DEADLINE)
        tx.send(source)
        with tx.reserve(4, "uint8"):
            pass
        tx.send_all({"w": source})
        for _ in range(2):
            rx.recv(timeout=WAIT).release()
        rx.recv_into({"w": landed}, timeout=WAIT)
        assert (landed.read(), tx.receivers) == (b"data", [rx.id])
        tx.disconnect(rx.id)
    finally:
        freed.set()
    late = peer.result()
    assert not any(gave_up)
    tx.send(None, "the first since it joined")
    assert late.recv(timeout=WAIT).meta == "the first since it joined"
