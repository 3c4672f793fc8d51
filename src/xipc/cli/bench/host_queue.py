"""A frame's bytes to another process on the host, beside `multiprocessing.Queue`."""

import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.timing import Skipped, Timing, summarise
from xipc.cli.bench.turns import timed
from xipc.cli.partner import PATIENCE, PartnerError, partner, receive
from xipc.runtime.hints import Foreign

_FRAME = bytes(range(256)) * 4096


def _consumer(pipe: Connection, dev: xipc.Device, frames: Foreign, replies: Foreign) -> None:
    reply, landed = dev.import_(receive(pipe)), dev.alloc(len(_FRAME))
    for message in dev.receiver("queue").messages(timeout=PATIENCE):
        dev.copy(landed, message.data)
        reply.set(message.seq)
    while frame := frames.get(timeout=PATIENCE):
        last = frame
        replies.put(None)
    pipe.send(landed.read() == last == _FRAME)


def queue(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    """Both methods copy the frame in, and out again into the consumer's own memory."""
    if dev.backend != "host":
        raise Skipped("it is for the host backend")
    work, rounds = "Copy 1 MiB to another process, and a reply", 10 if quick else 2000
    frames, replies = (multiprocessing.get_context("spawn").Queue() for _ in range(2))
    source, reply = dev.alloc(len(_FRAME)), dev.signal()
    source.write(_FRAME)

    def through_the_queue() -> None:
        frames.put(_FRAME)
        replies.get(timeout=PATIENCE)

    with partner(dev, _consumer, frames, replies) as pipe:
        pipe.send(dev.export(reply, once=True))
        with dev.sender("queue", len(_FRAME)) as tx:
            tx.wait_for_receivers(1, PATIENCE)
            times = timed(lambda: reply.wait(tx.send(source), PATIENCE), rounds)
        yield summarise(work, "xipc", times)
        yield summarise(work, "multiprocessing.Queue", timed(through_the_queue, rounds))
        frames.put(None)
        if not receive(pipe):
            raise PartnerError("the frames arrived wrong")
