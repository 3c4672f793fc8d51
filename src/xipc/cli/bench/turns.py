"""Letting methods take turns between the same two processes.

Both processes build the same methods and then play each turn together. First comes a method's
`filled_turn`, which is not timed: it warms up, and it is told to fill its tensors and check every
value, which a timed turn may be unable to do without changing what it measures.
"""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import xipc
from xipc.cli.bench.sharing import torch_and_place
from xipc.cli.partner import PATIENCE, check, orders, partner, receive
from xipc.runtime.hints import AnyArray, Tree

Step = Callable[[], AnyArray]
WARM_UP = 20
_MOST_FILLED = 100


class Side:
    """What one process needs for any method. Every frame holds ones, so a sum counts frames."""

    def __init__(self, dev: xipc.Device, pipe: Connection, producer: bool, nbytes: int) -> None:
        self.dev, self.pipe, self.producer = dev, pipe, producer
        self.torch, self.place = torch_and_place(dev)
        self.on_gpu = self.place != "cpu"
        self.shape, self.dtype = (nbytes // 4,), self.torch.int32
        self.total = self.frame().zero_()
        self.total.add_(self.frame()).zero_()  # a kernel must be loaded before any stream waits
        self.drain()

    def frame(self) -> AnyArray:
        return self.torch.ones(self.shape, dtype=self.dtype, device=self.place)

    def drain(self) -> None:
        if self.on_gpu:
            self.torch.cuda.current_stream().synchronize()

    def from_producer(self, make: Callable[[], Tree]) -> Tree:
        if not self.producer:
            return receive(self.pipe)
        self.pipe.send(made := make())
        return made

    def shared(self, make: Callable[[], Tree]) -> Tree:
        if not self.producer:
            return self.dev.import_(receive(self.pipe), framework="torch")
        self.pipe.send(self.dev.export(made := make(), once=True))
        return made

    def sender(self, name: str, slots: int) -> xipc.Sender:
        """A channel for this side's frames, once the other side has joined it."""
        tx = self.dev.sender(name, self.total.nbytes, slots)
        self.pipe.send("opened")
        tx.wait_for_receivers(1, PATIENCE)
        return tx

    def receiver(self, name: str) -> xipc.Receiver:
        receive(self.pipe)
        return self.dev.receiver(name)

    def call_and_answer(self, produce: Step, consume: Step) -> Step:
        """Steps that speak over the pipe. `produce` sends, and `consume` receives."""
        pipe = self.pipe

        def ask() -> None:
            produce()
            pipe.recv_bytes()

        def answer() -> AnyArray:
            frame = consume()
            pipe.send_bytes(b".")
            return frame

        return ask if self.producer else answer


class Outcome(NamedTuple):
    """One process's part of a turn. Either process may hold the clock, and either may check."""

    times: list[float]
    right: bool = True


Turn = Callable[[int, bool], Outcome]
"""Takes the number of rounds, and whether to fill the tensors and check their values."""
_Methods = Callable[[Side], dict[str, Turn]]


def _follow(pipe: Connection, dev: xipc.Device, methods: _Methods, nbytes: int) -> None:
    turns = methods(Side(dev, pipe, False, nbytes))
    for method, rounds, filled in orders(pipe):
        pipe.send("ready")
        pipe.send(turns[method](rounds, filled))


def take_turns(
    dev: xipc.Device,
    producer: _Methods,
    consumer: _Methods,
    nbytes: int,
    rounds: int,
    repeats: int,
    filled_turn: bool = True,
) -> dict[str, list[float]]:
    """Each method's samples, from `repeats` turns. `nbytes` is the size of a `Side`'s frame."""
    torch_and_place(dev)
    with partner(dev, _follow, consumer, nbytes) as pipe, xipc.open(dev.backend) as own:
        turns = producer(Side(own, pipe, True, nbytes))

        def play(method: str, rounds: int, filled: bool) -> list[float]:
            pipe.send((method, rounds, filled))
            receive(pipe)
            ours = turns[method](rounds, filled)
            theirs: Outcome = receive(pipe)
            check(ours.right and theirs.right, method)
            return ours.times + theirs.times

        for method in turns if filled_turn else ():
            play(method, min(rounds, _MOST_FILLED), True)
        samples: dict[str, list[float]] = {method: [] for method in turns}
        for method in list(turns) * repeats:
            samples[method] += play(method, rounds, False)
        pipe.send(None)
    return samples


def timed(step: Step, rounds: int) -> list[float]:
    times = []
    for _ in range(WARM_UP + rounds):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times[WARM_UP:]


def holds(tensor: AnyArray, value: int) -> bool:
    return bool((tensor == value).all())
