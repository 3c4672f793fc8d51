"""One-way latency at 30 Hz, where the receiver goes to sleep between messages.

Each message carries the time from just before it was sent, on a clock that all processes share. The
floor is a pipe that carries that time and nothing else.
"""

import asyncio
import itertools
import multiprocessing
import os
import struct
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.sharing import MIB
from xipc.cli.bench.timing import Timing, summarise
from xipc.cli.bench.turns import Outcome, Side, Turn, holds, take_turns
from xipc.cli.partner import receive

_PERIOD = 1 / 30
_STAMP = struct.Struct("d")
_PEERS = {"recv": "a bare pipe", "recv_async": "a bare pipe, under asyncio"}

_Arrival = tuple[float, bool]
"""A message's latency, and whether it was right."""


def _producer(side: Side) -> dict[str, Turn]:
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader:
        side.pipe.send(reader)
    tx, numbers = side.sender("paced", slots=3), itertools.count(1)

    def into_the_channel(filled: bool) -> None:
        number = next(numbers)
        with tx.reserve(side.shape, side.dtype, time.perf_counter(), "torch") as out:
            if filled:
                out.fill_(number)

    def into_the_pipe(filled: bool) -> None:
        os.write(writer.fileno(), _STAMP.pack(time.perf_counter()))

    def turn(send: Callable[[bool], None], rounds: int, filled: bool) -> Outcome:
        for _ in range(rounds):
            time.sleep(0 if filled else _PERIOD)
            send(filled)
        return Outcome([])

    turns: dict[str, Turn] = {}
    for call, peer in _PEERS.items():
        turns |= {call: partial(turn, into_the_channel), peer: partial(turn, into_the_pipe)}
    return turns


def _stamp_arrived(stamp: bytes) -> _Arrival:
    latency = time.perf_counter() - _STAMP.unpack(stamp)[0]
    return latency, latency > 0


def _outcome(arrivals: list[_Arrival]) -> Outcome:
    return Outcome([latency for latency, _ in arrivals], all(right for _, right in arrivals))


async def _read_in_the_loop(fd: int, rounds: int) -> list[_Arrival]:
    """The reader stays registered, so a message costs only a read and a future."""
    loop, arrivals = asyncio.get_running_loop(), []
    stamp: asyncio.Future[bytes]
    loop.add_reader(fd, lambda: stamp.set_result(os.read(fd, _STAMP.size)))
    for _ in range(rounds):
        stamp = loop.create_future()
        arrivals.append(_stamp_arrived(await stamp))
    loop.remove_reader(fd)
    return arrivals


def _consumer(side: Side) -> dict[str, Turn]:
    reader: Connection = receive(side.pipe)
    rx, numbers = side.receiver("paced"), itertools.count(1)

    def arrived(message: xipc.Message, filled: bool) -> _Arrival:
        with message:
            frame = message.data
            latency, number = time.perf_counter() - message.meta, next(numbers)
            right = latency > 0 and frame.shape == side.shape
            return latency, right and (not filled or holds(frame, number))

    def recv(rounds: int, filled: bool) -> Outcome:
        return _outcome([arrived(rx.recv("torch"), filled) for _ in range(rounds)])

    async def recv_async(rounds: int, filled: bool) -> Outcome:
        return _outcome([arrived(await rx.recv_async("torch"), filled) for _ in range(rounds)])

    def read(rounds: int, filled: bool) -> Outcome:
        fd = reader.fileno()
        return _outcome([_stamp_arrived(os.read(fd, _STAMP.size)) for _ in range(rounds)])

    def read_async(rounds: int, filled: bool) -> Outcome:
        return _outcome(asyncio.run(_read_in_the_loop(reader.fileno(), rounds)))

    return {
        "recv": recv,
        _PEERS["recv"]: read,
        "recv_async": lambda rounds, filled: asyncio.run(recv_async(rounds, filled)),
        _PEERS["recv_async"]: read_async,
    }


def paced(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    rounds, repeats = (2, 1) if quick else (6, 15)
    samples = take_turns(dev, _producer, _consumer, 8 * MIB, rounds, repeats)
    for call, peer in _PEERS.items():
        work = f"Latency at 30 Hz, {call}"
        yield summarise(work, "xipc", samples[call])
        yield summarise(work, peer, samples[peer])
