"""An array of a message, an item, a reply or a snapshot keeps its values when it is passed on."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import pytest

from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import contents, filled, pattern
from xipc.memory.window import storage_of

SIZE = 256


def frame(dev: Device, number: int) -> Any:
    return filled(dev, pattern(SIZE, number)).view(SIZE, "uint8")


def first_of_several(dev: Device, what: str, send_on: Callable[[Any], Any]) -> Any:
    """Sends on the first array, and then has its memory used again."""
    if what == "message":
        tx, rx = dev.sender("frames", SIZE, slots=1), dev.receiver("frames")
    elif what == "snapshot":
        pub, sub = dev.publisher("weights", snapshots=1), dev.subscriber("weights")
    else:
        q = dev.queue("jobs", create=True, nbytes=4 * SIZE, retries=0)
    for number in range(6):
        held: Any
        if what == "message":
            tx.send(frame(dev, number), timeout=WAIT)
            held = rx.recv(timeout=WAIT)
        elif what == "snapshot":
            pub.publish({"w": frame(dev, number)}, timeout=WAIT)
            assert sub.poll(WAIT)
            held = sub.latest(timeout=WAIT)
        elif what == "item":
            q.put(frame(dev, number), timeout=WAIT)
            held = q.get(timeout=WAIT)
        else:
            request = q.request([], timeout=WAIT)
            with q.get(timeout=WAIT) as item:
                item.reply(frame(dev, number))
            held = request.result(timeout=WAIT)
        with held as lent:
            if not number:
                sent = send_on(lent.weights["w"] if what == "snapshot" else lent.data)
    return sent


def pickled(array: Any) -> bytes:
    return bytes(ForkingPickler.dumps(array))


@pytest.mark.parametrize("what", ["message", "item", "reply", "snapshot"])
@pytest.mark.parametrize("road", ["export", "multiprocessing"])
def test_it_outlasts_its_release_and_the_process_that_passed_it_on(
    dev: Device, peer: Peer, what: str, road: str
) -> None:
    by_export = road == "export"
    sent = peer.run(first_of_several, peer.dev, what, peer.dev.export if by_export else pickled)
    arrived = dev.import_(sent) if by_export else pickle.loads(sent)
    assert contents(dev, arrived) == pattern(SIZE, 0)
    if storage_of(arrived).context.driver.kinds[arrived.kind].outlives_exporter:
        peer.kill()
        assert contents(dev, arrived) == pattern(SIZE, 0)
    else:
        assert not dev._context.lasting_kind.outlives_exporter
    arrived.close()
