"""Recorders that differ only in what `multiprocessing.Process` was given."""

import multiprocessing
from pathlib import Path

import pytest

import xipc
from xipc.contract.frames import FRAME, send, take
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually


def record(pipe, disk):
    with xipc.open("host") as dev, dev.receiver("camera", policy="block", reconnect=True) as rx:
        pipe.send("joined")
        pipe.send((take(dev, rx, pipe.recv()), rx.dropped))
        pipe.recv()


def answer_from(pipe):
    assert pipe.poll(DEADLINE)
    return pipe.recv()


@pytest.fixture
def start():
    context, processes = multiprocessing.get_context("spawn"), []

    def started(*args, **kwargs):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=record, args=(theirs, *args), kwargs=kwargs))
        processes[-1].start()
        assert answer_from(ours) == "joined"
        return processes[-1], ours

    yield started
    for process in processes:
        process.kill()
        process.join(DEADLINE)


@pytest.mark.parametrize("disks", ["ab", (0, 1), (Path("a"), Path("b"))], ids=str)
def test_a_new_recorder_leaves_the_place_of_one_with_other_arguments(dev, start, disks):
    def start_on(disk):
        return start(disk=disk) if isinstance(disk, Path) else start(disk)

    tx = dev.sender("camera", FRAME, policy="latest")
    killed, _pipe = start_on(disks[0])
    killed.kill()
    eventually(lambda: not tx.receivers, "it has gone")
    send(dev, tx, range(1, 11))
    pipes = []
    for disk in reversed(disks):
        pipes.append(pipe := start_on(disk)[1])
        pipe.send(10)
        assert answer_from(pipe) == (list(range(1, 11)), 0)
    eventually(lambda: tx.stats().used_bytes <= FRAME, "the place has ended")
