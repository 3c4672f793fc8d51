"""Helpers for numbered frames. They work on local objects, and through `Peer.run` on a peer's."""

from collections.abc import Iterable
from typing import Any

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import contents, filled

FRAME = 4096


def send(dev: xipc.Device, tx: Any, numbers: Iterable[int], nbytes: int = FRAME) -> None:
    """A frame is its number's low byte, repeated, and has the number as its meta."""
    for number in numbers:
        with filled(dev, bytes([number % 256]) * nbytes) as frame:
            tx.send(frame, number, timeout=WAIT)


def number_in(dev: xipc.Device, message: Any) -> int:
    assert set(contents(dev, message.data)) == {message.meta % 256}
    return int(message.meta)


def take(dev: xipc.Device, rx: Any, count: int) -> list[int]:
    numbers = []
    for _ in range(count):
        with rx.recv(timeout=WAIT) as message:
            numbers.append(number_in(dev, message))
    return numbers
