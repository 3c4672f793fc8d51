"""Stages that reconnect, while their senders, their owners or they themselves are being killed."""

import itertools
import os
import random
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

import xipc
from xipc import Device
from xipc.contract import frames, queues
from xipc.contract.peer import DEADLINE, WAIT, Peer
from xipc.contract.probes import eventually
from xipc.stress import census
from xipc.stress.victim import TIMER, Victim

_MOMENTS = ("at any step", "mid-handshake", TIMER)
_SIZES = (100, 100_000, 100, 1 << 20)


def _warm_up(dev: Device) -> None:
    """Or on a GPU, each would be killed while it makes its context."""
    with dev.sender("warm") as tx, dev.receiver("warm") as rx:
        frames.send(dev, tx, [1])
        frames.take(dev, rx, 1)


@pytest.fixture
def kill_in_turn(
    dev: Device, long: bool, chance: random.Random, tmp_path: Path, spawn: Callable[..., Peer]
) -> Iterator[Callable[..., int]]:
    """Starts one process after another in a role. Afterwards, this one must hold no more."""
    before, kills = census.at_rest(dev), (150 if dev.backend == "host" else 20) if long else 9

    def kill(role: Callable[..., None], *args: object) -> int:
        for moment in itertools.islice(itertools.cycle(_MOMENTS), kills):
            with closing(Victim(Peer(dev.backend), moment, chance, tmp_path / "note")) as victim:
                victim.peer.run(_warm_up, victim.peer.dev)
                victim.play(role, *args)
                victim.death()
        return kills

    yield kill
    (sweeper := spawn()).dev.export(None, name="sweeper")
    sweeper.exit()
    sweeper.close()
    census.returns_to(dev, before)


@contextmanager
def _repeating(*steps: Callable[[], object]) -> Iterator[None]:
    """Each on a thread of its own, until the block ends. A step may time out."""
    stop = threading.Event()

    def repeat(step: Callable[[], object]) -> None:
        while not stop.is_set():
            with suppress(xipc.WaitTimeoutError):
                step()

    with ThreadPoolExecutor(len(steps)) as pool:
        threads: list[Future[None]] = [pool.submit(repeat, step) for step in steps]
        try:
            yield
        finally:
            stop.set()
        for thread in threads:
            thread.result(DEADLINE)


def film(dev: Device) -> None:
    tx = dev.sender("camera", policy="latest")
    for number in itertools.count(1):
        frames.send(dev, tx, [number], _SIZES[number // 3 % len(_SIZES)])


def test_receivers_outlive_their_senders(
    dev: Device, kill_in_turn: Callable[..., int], report: Callable[[str], None]
) -> None:
    with dev.sender("camera"):
        recorder = dev.receiver("camera", policy="block", reconnect=True)
        viewer = dev.receiver("camera", policy="latest", backlog=2, reconnect=True)
    seen = {rx: defaultdict[int, list[int]](list) for rx in (recorder, viewer)}

    def take(rx: xipc.Receiver) -> None:
        with rx.recv(timeout=0.05) as message:
            assert frames.number_in(dev, message) == message.seq
            seen[rx][message.epoch].append(message.seq)

    with recorder, viewer, _repeating(lambda: take(recorder), lambda: take(viewer)):
        kills = kill_in_turn(film)
        with dev.sender("camera") as last:
            frames.send(dev, last, [1])
            eventually(lambda: all(last.epoch in got for got in seen.values()), "both follow")
        lost = recorder.dropped
    assert all(seqs == list(range(1, len(seqs) + 1)) for seqs in seen[recorder].values())
    assert all(seqs == sorted(set(seqs)) for seqs in seen[viewer].values())
    assert lost <= (0 if dev.backend == "host" else 3 * kills)  # which their streams had in hand
    assert len(seen[recorder]) > 1, "no victim lived to send"
    report(f"{kills} kills; {sum(map(len, seen[recorder].values()))} frames, and {lost} lost")


def recorder_of(dev: Device) -> xipc.Receiver:
    return dev.receiver("camera", policy="block", reconnect=True)


def record(dev: Device, path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_APPEND)
    for message in recorder_of(dev):
        os.write(log, b"%d\n" % frames.number_in(dev, message))


def test_a_recorder_misses_only_what_it_had_in_hand(
    dev: Device, kill_in_turn: Callable[..., int], report: Callable[[str], None], tmp_path: Path
) -> None:
    (path := tmp_path / "frames").touch()
    with dev.sender("camera", policy="latest") as tx, dev.receiver("camera") as viewer:
        with closing(first := Peer(dev.backend)):  # so that there is a place from the start
            _recorder = first.run(recorder_of, first.dev)
        numbers, pause = itertools.count(1), threading.Event().wait

        def send() -> None:
            frames.send(dev, tx, [next(numbers)])
            frames.take(dev, viewer, 1)
            pause(0.02)

        with _repeating(send):
            kills = kill_in_turn(record, path)
        with closing(side := Peer(dev.backend)):
            last, recorded = side.run(recorder_of, side.dev), [*map(int, path.read_text().split())]
            while last.poll(0.2):
                recorded += side.run(frames.take, side.dev, last, 1)
            assert last.dropped == 0
            last.close()
    missed = next(numbers) - 1 - len(recorded)
    assert recorded == sorted(set(recorded))
    assert 0 <= missed <= kills < len(recorded)
    report(f"{kills} kills; {len(recorded)} frames, and {missed} missed")


def own(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=1 << 20)
    while True:
        q.stats()


def test_no_request_is_done_twice_or_left_waiting_when_owners_die(
    dev: Device, kill_in_turn: Callable[..., int], report: Callable[[str], None]
) -> None:
    with dev.queue("q", create=True, nbytes=1 << 20):
        client, worker = (dev.queue("q", reconnect=True) for _ in range(2))
    numbers, done, outcomes = itertools.count(), Counter[int](), Counter[bool]()

    def ask() -> None:
        number = next(numbers)
        request = client.request(queues.payload(dev, number % 256), number, timeout=0.05)
        try:
            with request.result(timeout=WAIT) as reply:
                outcomes[frames.number_in(dev, reply) == number] += 1
        except (xipc.PeerLostError, xipc.EndOfStreamError):
            outcomes[False] += 1
        except xipc.WaitTimeoutError as error:
            raise AssertionError from error

    def answer() -> None:
        with worker.get(timeout=0.05) as item:
            done[frames.number_in(dev, item)] += 1
            item.reply(item.data, item.meta)

    with client, worker, _repeating(answer), _repeating(ask):
        kills = kill_in_turn(own)
        with dev.queue("q", create=True, nbytes=1 << 20) as last:
            eventually(lambda: last.stats().done, "both follow")
    assert set(done.values()) == {1}
    assert outcomes[False] <= kills + 2
    report(f"{kills} kills; {outcomes[True]} replies, and {outcomes[False]} requests failed")
