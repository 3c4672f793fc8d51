"""Letting methods take turns between the same two processes.

Both processes build the same methods and then play each turn together. A method's first turn is
not timed: it warms up, and it is told to fill its tensors and check every value, which a timed
turn may be unable to do without changing what it measures.
"""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import xipc
from xipc.cli.bench.channels import Side
from xipc.cli.bench.sharing import torch_and_place
from xipc.cli.partner import PATIENCE, PartnerError, partner, receive

_MOST_FILLED = 100


class Outcome(NamedTuple):
    """One process's part of a turn. Either process may hold the clock, and either may check."""

    times: list[float]
    right: bool = True


Turn = Callable[[int, bool], Outcome]
"""Takes the number of rounds, and whether to fill the tensors and check their values."""
Methods = Callable[[Side], dict[str, Turn]]


def _follow(pipe: Connection, backend: str, methods: Methods, nbytes: int) -> None:
    with xipc.open(backend) as dev:
        turns = methods(Side(dev, pipe, False, nbytes))
        for method, rounds, filled in iter(lambda: receive(pipe), None):
            pipe.send("ready")
            pipe.send(turns[method](rounds, filled))


def take_turns(
    dev: xipc.Device, methods: Methods, nbytes: int, rounds: int, repeats: int
) -> dict[str, list[float]]:
    """Each method's samples, from `repeats` turns. `nbytes` is the size of a `Side`'s frame."""
    torch_and_place(dev)
    with partner(_follow, dev.backend, methods, nbytes) as pipe, xipc.open(dev.backend) as own:
        turns = methods(Side(own, pipe, True, nbytes))

        def play(method: str, rounds: int, filled: bool) -> list[float]:
            pipe.send((method, rounds, filled))
            receive(pipe)
            ours = turns[method](rounds, filled)
            theirs: Outcome = receive(pipe)
            if not (ours.right and theirs.right):
                raise PartnerError(f"{method} delivered wrong values")
            return ours.times + theirs.times

        for method in turns:
            play(method, min(rounds, _MOST_FILLED), True)
        samples: dict[str, list[float]] = {method: [] for method in turns}
        for method in list(turns) * repeats:
            samples[method] += play(method, rounds, False)
        pipe.send(None)
    return samples


def sender(side: Side, name: str, slots: int) -> xipc.Sender:
    """A channel for this side's frames, once the other side has joined it."""
    tx = side.dev.sender(name, side.total.nbytes, slots)
    side.pipe.send("opened")
    tx.wait_for_receivers(1, PATIENCE)
    return tx


def receiver(side: Side, name: str) -> xipc.Receiver:
    receive(side.pipe)
    return side.dev.receiver(name)


def holds(tensor: Any, value: int) -> bool:
    return bool((tensor == value).all())
