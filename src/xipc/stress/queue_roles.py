"""Both sides of each crash in a queue, as in roles.py. The survivor accounts for every item."""

import itertools
import random
import time
from collections import Counter, deque
from contextlib import nullcontext, suppress
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually
from xipc.contract.queues import alias_of, is_accounted_for, is_empty
from xipc.stress.roles import FRAME, GLANCE, KINDS_OF_FRAME, check_frame, new_frames
from xipc.stress.victim import Victim, holding_a_slot, streams_waiting


class _Hands:
    """One process's frames and stream. Item n holds frame n, and its reply frame n + 1."""

    def __init__(self, dev: Device) -> None:
        self.dev, self.stream = dev, dev.stream()
        self._frames, self._landed = new_frames(dev), dev.alloc(FRAME)
        self.on: dict[str, Any] = {"stream": self.stream, "timeout": DEADLINE}

    def frame(self, number: int) -> xipc.Buffer:
        return self._frames[number % KINDS_OF_FRAME]

    def check(self, held: xipc.Reply) -> int:
        return self.check_array(held.data, held.meta)

    def check_array(self, array: xipc.Array, number: int) -> int:
        self.dev.copy(self._landed, array, self.stream)
        check_frame(self._landed.read(stream=self.stream), number)
        return number

    def serve(self, item: xipc.Item) -> int:
        with item:
            holding_a_slot()
            number = self.check(item)
            if item.is_request:
                item.reply(self.frame(number + 1), number + 1, **self.on)
                streams_waiting()
        return number


def _create(dev: Device, name: str, chance: random.Random, retries: int = 2) -> xipc.Queue:
    nbytes = chance.randint(2, 6) * FRAME + 512
    return dev.queue(name, create=True, nbytes=nbytes, max_items=12, retries=retries)


def _settled(q: xipc.Queue, hands: _Hands) -> xipc.Stats:
    """No byte or record is lost: the largest item fits again, and so do the most."""
    eventually(lambda: len(q.stats().peers) == 1 and is_empty(q), "it is empty")
    stats = q.stats()
    assert is_accounted_for(stats), stats
    with q.reserve(q.nbytes, "uint8", **hands.on):
        pass
    for _ in range(q.max_items - 1):
        q.put(None, **hands.on)
    return stats


def _is_over(q: xipc.Queue, victim: Victim) -> bool:
    return victim.dead and len(q._checked().control.members()) == 1


def producer(dev: Device) -> None:
    q, hands = dev.queue("survivor"), _Hands(dev)
    for number in itertools.count(0, 4):
        q.put(hands.frame(number), number, **hands.on)
        streams_waiting()
        with q.reserve(FRAME, "uint8", number + 1, **hands.on) as out:
            dev.copy(out, hands.frame(number + 1), hands.stream)
            holding_a_slot()
            _alias = alias_of(out) if number % 8 else None  # which makes it send a copy
        requests = [q.request(hands.frame(number + n), number + n, **hands.on) for n in (2, 3)]
        for n, request in enumerate(requests, 3):
            with request.result(**hands.on) as reply:
                assert hands.check(reply) == number + n
                holding_a_slot()


def outlive_producer(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    """Its items come whole and in order, and only its last ones may be missing."""
    hands, taken = _Hands(dev), []
    with _create(dev, "survivor", chance) as q:
        victim.play(producer)
        while not _is_over(q, victim) or q.stats().depth:
            with suppress(xipc.WaitTimeoutError):
                taken.append(hands.serve(q.get(timeout=GLANCE, stream=hands.stream)))
        noticed, stats = time.monotonic(), _settled(q, hands)
        assert taken == list(range(len(taken))), "an item was lost, doubled or out of order"
        assert stats.count == len(taken) + stats.unfinished + stats.cancelled, stats
        assert (stats.done, stats.failed, stats.lost) == (len(taken), 0, 0), stats
        q.get_many(q.max_items)
    return noticed


def consumer(dev: Device) -> None:
    q, hands = dev.queue("survivor"), _Hands(dev)
    while True:
        for item in reversed(q.get_many(3, **hands.on)):
            hands.serve(item)


def outlive_consumer(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    """Every request gets its right answer, and every item is done by exactly one of the two."""
    hands, retries = _Hands(dev), chance.choice([0, 2, 2])
    requests: dict[int, xipc.Request] = {}
    ours, numbers, failed = Counter[int](), itertools.count(), 0

    def collect() -> int:
        """Returns how many requests are left."""
        nonlocal failed
        for number in [number for number, request in requests.items() if request.done()]:
            try:
                with requests.pop(number).result(**hands.on) as reply:
                    assert hands.check(reply) == number + 1
            except xipc.RequestFailedError as error:
                assert not retries and "died" in str(error), error
                failed += 1
        return len(requests)

    with _create(dev, "survivor", chance, retries) as q:
        victim.play(consumer)
        while not _is_over(q, victim):
            collect()
            frame, on = hands.frame(number := next(numbers)), {**hands.on, "timeout": GLANCE}
            with suppress(xipc.WaitTimeoutError):
                if chance.random() < 0.5:
                    requests[number] = q.request(frame, number, **on)
                else:
                    q.put(frame, number, **on)
        noticed, left, attempts = time.monotonic(), q.stats(), Counter[int]()
        for _ in range(left.depth):
            eventually(lambda: (collect(), q.stats().reply_bytes)[1] < FRAME, "replies have room")
            attempts[(item := q.get(**hands.on)).attempt] += 1
            ours[hands.serve(item)] += 1
        eventually(lambda: not collect(), "every request has ended")
        stats = _settled(q, hands)
        assert set(ours.values()) <= {1} and set(attempts) <= {1, 2}
        assert (attempts[2], stats.failed, stats.cancelled) == (stats.redelivered, 0, 0), stats
        assert stats.done == left.done + len(ours) == stats.count - stats.lost, stats
        assert failed <= stats.lost <= (0 if retries else 12), stats
        q.get_many(q.max_items)
        with pytest.raises(xipc.PeerLostError) if stats.lost > failed else nullcontext():
            q.close()
    return noticed


def keeper(dev: Device) -> None:
    """It keeps the arrays of its last items, and gives up every third item the first time."""
    q, hands = dev.queue("survivor", copy=False), _Hands(dev)
    kept = deque[tuple[xipc.Array, int]](maxlen=3)
    while True:
        with suppress(KeyError):
            for item in q.items(**hands.on):
                kept.append((item.data, item.meta))
                holding_a_slot()
                for array, number in kept:
                    hands.check_array(array, number)
                streams_waiting()
                if item.meta % 3 == 0 and item.attempt == 1:
                    raise KeyError


def outlive_keeper(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    """Its arrays' room comes back, and of its items at most the one that it was working on."""
    hands, count = _Hands(dev), 0
    with _create(dev, "survivor", chance) as q:
        victim.play(keeper)
        while not _is_over(q, victim):
            with suppress(xipc.WaitTimeoutError):
                q.put(hands.frame(count), count, **{**hands.on, "timeout": GLANCE})
                count += 1
        noticed, left = time.monotonic(), q.stats()
        numbers = [hands.serve(q.get(**hands.on)) for _ in range(left.depth)]
        assert numbers == list(range(left.done, count)), "an item was lost or doubled"
        assert _settled(q, hands).done == count
        q.get_many(q.max_items)
    return noticed


def owner(dev: Device, seed: int) -> None:
    q, hands = _create(dev, "victim", random.Random(seed)), _Hands(dev)
    while True:
        hands.serve(q.get(**hands.on))


def outlive_owner(dev: Device, victim: Victim, chance: random.Random) -> float | None:
    hands = _Hands(dev)
    victim.play(owner, chance.getrandbits(32))
    if (q := victim.meet(lambda: dev.queue("victim", timeout=GLANCE))) is None:
        return None
    with q, suppress(xipc.PeerLostError):
        if not q._checked().lasting:  # such memory may not be touched once its owner has gone
            q.poll(DEADLINE)
        for number in itertools.count(0, 2):
            q.put(hands.frame(number), number, **hands.on)
            with q.request(hands.frame(number + 1), number + 1, **hands.on).result(**hands.on) as r:
                assert hands.check(r) == number + 2
    hands.stream.synchronize(DEADLINE)
    return time.monotonic()
