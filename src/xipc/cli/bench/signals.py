"""A hop: one process's stream releases the other's, with no kernels.

Each sample is a rally of many hops, timed from the first call until the last hop has landed, so
the cost of enqueueing is included. The methods take turns, sample by sample.
"""

import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.partner import PATIENCE, PartnerError, orders, partner, receive
from xipc.device import context_in
from xipc.sync.counter import counter_of

Rally = Callable[[int], None]


def _rallies(dev: xipc.Device, pipe: Connection, side: int) -> dict[str, Rally]:
    """Side 0 serves, and side 1 returns."""
    driver, stream, fd = context_in(dev).driver, dev.stream(), pipe.fileno()
    handle = stream.handle
    if side:
        signal, bare = dev.import_(receive(pipe))
    else:
        signal, bare = dev.signal(), dev.signal()
        pipe.send(dev.export((signal, bare), once=True))
    played = {signal: 0, bare: 0}

    def values(timeline: xipc.Signal, rounds: int) -> range:
        played[timeline] += 2 * rounds
        return range(played[timeline] - 2 * rounds + side, played[timeline], 2)

    def finish(timeline: xipc.Signal) -> None:
        timeline.wait(played[timeline], PATIENCE)
        if timeline.value > played[timeline] + 1:
            raise PartnerError("a stream ran ahead of its signal")

    def with_xipc(rounds: int) -> None:
        for value in values(signal, rounds):
            signal.wait_on(stream, value)
            signal.set_on(stream, value + 1)
        finish(signal)

    def with_bare_calls(rounds: int) -> None:
        ptr = bare.ptr
        counter_of(bare).timeline.cell.promise(played[bare] + 2 * rounds)  # the same close polling
        for value in values(bare, rounds):
            driver.wait_value(handle, ptr, value)
            driver.write_value(handle, ptr, value + 1)
        finish(bare)

    def hear() -> None:
        if not os.read(fd, 1):
            raise EOFError

    def with_pipe(rounds: int) -> None:
        for _ in range(rounds):
            if side:
                hear()
            os.write(fd, b".")
            if not side:
                hear()

    rallies = {"xipc": with_xipc}
    if dev.kinds["signal"].stream_waits:
        rallies["the backend's bare calls"] = with_bare_calls
    if not driver.ipc_events:
        return {**rallies, "a pipe alone, with no streams": with_pipe}
    ours = driver.create_event(shared=True)
    pipe.send(ours.export())
    theirs = driver.import_event(receive(pipe))

    def with_events(rounds: int) -> None:
        for _ in range(rounds):
            if side:
                hear()
                theirs.wait_on(handle)
            ours.record(handle)
            os.write(fd, b".")
            if not side:
                hear()
                theirs.wait_on(handle)
        stream.synchronize(PATIENCE)

    return {**rallies, "an IPC event and a pipe": with_events}


def _returner(pipe: Connection, dev: xipc.Device) -> None:
    rallies = _rallies(dev, pipe, side=1)
    for method, rounds in orders(pipe):
        pipe.send("ready")
        rallies[method](rounds)
        pipe.send("done")


def hop(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    rounds, repeats = (50, 3) if quick else (1000, 11)
    with partner(dev, _returner) as pipe:
        rallies = _rallies(dev, pipe, side=0)
        samples: dict[str, list[float]] = {method: [] for method in rallies}
        for _ in range(1 + repeats):
            for method, rally in rallies.items():
                pipe.send((method, rounds))
                receive(pipe)
                start = time.perf_counter()
                rally(rounds)
                samples[method].append((time.perf_counter() - start) / (2 * rounds))
                receive(pipe)
        pipe.send(None)
    return rows("Stream-to-stream hop", samples, warm_up=1)
