"""Every public call, failures included, round after round, as a server makes them."""

import asyncio
import itertools
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import contents, filled
from xipc.contract.queues import alias_of
from xipc.runtime.reaper import IDLE
from xipc.stress import census

_SAMPLE = 30  # rounds whose cost is measured


class Foreign:
    """Another library's array over the same memory, which xipc has to look up."""

    def __init__(self, array: xipc.Array) -> None:
        self._array = array

    def __dlpack__(self, **arguments: Any) -> object:
        return self._array.__dlpack__(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class Server:
    """Each process has one, and uses the other's resident export and channel for its whole life."""

    def __init__(self, dev: Device, name: str) -> None:
        self.dev, self.name, self.numbers = dev, name, itertools.count(1)
        self.kinds = [kind.name for kind in dev.kinds.values() if kind.exportable]
        self.weights, self.tick = filled(dev, bytes(range(256))), dev.signal()
        self.landed, self.loop = dev.alloc(8), asyncio.new_event_loop()
        dev.export({"weights": self.weights, "tick": self.tick}, name)
        self.tx = dev.sender(f"{name} stream", 512, slots=8)
        self.pub = dev.publisher(f"{name} weights", snapshots=2)
        self.pinned: dict[str, xipc.Array] = {}
        self.inbox = dev.queue(f"{name} jobs", create=True, nbytes=4096, copy=False)
        self.kept: deque[tuple[object, ...]] = deque(maxlen=2)

    def meet(self, other: str) -> None:
        self.other, self.rx = other, self.dev.receiver(f"{other} stream")
        self.sub = self.dev.subscriber(f"{other} weights")
        self.outbox = self.dev.queue(f"{other} jobs")
        self.resident = self.dev.import_(other)["weights"]

    def run(self, rounds: int) -> None:
        for _ in range(rounds):
            self.round()

    def cost(self) -> tuple[float, float]:
        """A round's CPU time on this thread, and its calls of xipc's Python functions.

        The time is over that of some fixed work, since a machine's speed changes as well.
        """
        seconds, calls = [], []
        for _ in range(_SAMPLE):
            start = time.thread_time()
            self.round()
            middle = time.thread_time()
            sorted(map(str, range(5000)))
            seconds.append((middle - start) / (time.thread_time() - middle))
        for _ in range(_SAMPLE):
            counter = itertools.count()
            sys.setprofile(lambda frame, event, _, c=counter: event == "call" and next(c))  # type: ignore[misc]
            self.round()
            sys.setprofile(None)
            calls.append(next(counter))
        return statistics.median(seconds), min(calls)  # a wait that polls adds calls

    def round(self) -> None:
        number = next(self.numbers)
        kind = self.kinds[number % len(self.kinds)]
        self._use_memory(number, kind)
        self._swap_exports(number, kind)
        self._swap_versions(number)
        self._swap_transfers(number)
        self._swap_requests(number)
        self._fail(number)
        if number % 10 == 0:
            self._live_a_short_life(number)

    def _use_memory(self, number: int, kind: str) -> None:
        dev, at = self.dev, number % 248
        with dev.stream() as stream, dev.event() as event:
            part = self.resident.view(8, "uint8", at)
            again = dev.import_(self.other, on_lost=print)
            dev.record_stream([Foreign(part), again], stream)
            dev.copy(self.landed, Foreign(part), stream)
            self.tick.set_on(stream, number)
            event.record(stream)
            event.wait_on()
            event.wait(DEADLINE)
            stream.synchronize()
            again["tick"].close()
        self.loop.run_until_complete(self.tick.wait_async(number, DEADLINE))
        assert self.landed.read() == bytes(range(at, at + 8))
        assert dev.inspect(dev.empty(2, "int8", kind)).kind == kind
        part.__dlpack__(copy=True)
        dev.export_native(self.weights)

    def _swap_exports(self, number: int, kind: str) -> None:
        dev, data = self.dev, number.to_bytes(4, "little")
        with dev.signal() as done:
            tree = {"new": filled(dev, data, kind), "passed on": self.resident[:4], "done": done}
            handle = dev.export(tree, f"{self.name} {number}", once=True, ttl=3600)
            with self.tx.reserve(4, "uint8", meta=handle, timeout=DEADLINE) as slot:
                dev.copy(slot, tree["new"])
            assert xipc.wait([self.rx], DEADLINE) == [self.rx]
            with self.loop.run_until_complete(self.rx.recv_async(timeout=DEADLINE)) as message:
                theirs = dev.import_(xipc.Handle.parse(message.meta))
                message.confirm(DEADLINE)
                assert theirs["new"].read() == contents(dev, message.data) == data
                if number % 8 == 4:  # a copy, whose export is left to revoke itself
                    assert contents(dev, dev.import_(dev.export(message.data))) == data
            with theirs.pop("done") as signal:
                signal.set(1)
            del theirs, signal
            done.wait(1, DEADLINE)
        dev.wait_released(handle, DEADLINE)
        dev.revoke(dev.export(self.weights[:8], ttl=3600, copy=number % 8 == 0))

    def _swap_versions(self, number: int) -> None:
        """The transfers that follow keep either side from getting a version ahead."""
        name = f"layer {number // 4}"
        own = {name: self.weights[:8], "the rest": self.weights}
        self.pub.publish(own if number % 2 else iter(own.items()), number, timeout=DEADLINE)
        new = self.sub.update({name: self.landed}, dict, strict=False, timeout=DEADLINE)
        with self.sub.latest(timeout=DEADLINE) as snapshot:
            assert new and new.meta == snapshot.meta == number
            moved = snapshot.weights[name]
            if number % 10 == 1:
                self.pinned = snapshot.weights
            elif number % 10 == 5:
                self.pinned = {}
        assert contents(self.dev, moved) == bytes(range(8))

    def _swap_transfers(self, number: int) -> None:
        self.tx.send_all({f"layer {number}": self.weights[:8]}, number, timeout=DEADLINE)
        if number % 2:
            assert self.rx.recv_into({f"layer {number}": self.landed}, timeout=DEADLINE) == number
        else:
            assert len(list(self.rx.recv_all(timeout=DEADLINE))) == 1
        self.tx.send_all({"unknown": self.weights[:8]}, timeout=DEADLINE)
        with pytest.raises(ValueError):
            self.rx.recv_into({"expected": self.landed}, timeout=DEADLINE)

    def _swap_requests(self, number: int) -> None:
        self.outbox.put(self.weights[: 16 * (number % 16)], timeout=DEADLINE)
        request = self.outbox.request(self.weights[:8], number, timeout=DEADLINE)
        with suppress(KeyError):
            for unfinished in self.inbox.items(timeout=DEADLINE):
                read = unfinished.data
                raise KeyError
        self.loop.run_until_complete(self.inbox.get_async(timeout=DEADLINE)).release()
        with (
            suppress(KeyError),
            self.inbox.get(timeout=DEADLINE) as item,
            item.reserve_reply(8, "uint8", item.meta, timeout=DEADLINE) as out,
        ):
            self.kept.append((read, alias_of(out)))
            self.dev.copy(out, {0: item.data}[number % 2])
        with suppress(xipc.RequestFailedError), request.result(timeout=DEADLINE) as reply:
            assert reply.meta == number

    def _fail(self, number: int) -> None:
        dev = self.dev
        dev.revoke(stale := dev.export(None))
        failures: list[tuple[type[Exception], Callable[[], object]]] = [
            (xipc.StaleHandleError, lambda: dev.import_(stale)),
            (xipc.InvalidHandleError, lambda: dev.import_(stale[:-3])),
            (xipc.InvalidHandleError, lambda: dev.receiver(self.other)),
            (xipc.WaitTimeoutError, lambda: dev.import_(f"nobody {number}", timeout=0)),
            (xipc.InvalidHandleError, lambda: dev.wait_released(f"nobody {number}")),
            (xipc.WaitTimeoutError, lambda: self.tick.wait(1 << 60, 0)),
            (TypeError, lambda: dev.export([dev.alloc(8), object()])),
            (ValueError, lambda: self.tx.send(self.weights.view((4, 256), "int8", 0, (0, 1)))),
            (TypeError, lambda: dev.attach(object(), self.other)),
            (ValueError, lambda: dev.copy(self.landed, self.weights)),
            (xipc.InvalidHandleError, lambda: dev.import_native(xipc.NativeHandle("pinned"))),
        ]
        for error, call in failures:
            with pytest.raises(error):
                call()
        with pytest.raises(KeyError), self.tx.reserve(4, "uint8", timeout=DEADLINE):
            raise KeyError

    def _live_a_short_life(self, number: int) -> None:
        with xipc.open(self.dev.backend) as dev:
            tx = dev.sender(name := f"{self.name} latest {number}", 8, policy="latest")
            rx = dev.receiver(name)
            tx.wait_for_receivers(1, DEADLINE)
            self.loop.run_until_complete(tx.send_async(self.landed))
            assert rx.fileno() >= 0 and rx.poll(DEADLINE) == "message"
            rx.recv(timeout=DEADLINE).release()
            tx.send(None)
            next(iter(rx.messages(timeout=DEADLINE))).release()
            tx.disconnect(rx.id)
            keeper = dev.sender(name := f"{self.name} kept {number}", 8, slots=1)
            keeper.send(self.landed)  # for the first receiver
            kept = [(alone := dev.receiver(name)).recv(timeout=DEADLINE).data]
            keeper.send(self.landed, timeout=DEADLINE)  # in a slot that it adds
            kept.append(alone.recv(timeout=DEADLINE).data)
            second = dev.receiver(name, copy=False)
            keeper.send(self.landed, timeout=DEADLINE)
            kept += [each.recv(timeout=DEADLINE).data for each in (alone, second)]
            lender = dev.sender(name := f"{self.name} direct {number}", 8)
            own, borrower = {"w": self.landed}, dev.receiver(name)
            with ThreadPoolExecutor(1) as pool:
                sending = pool.submit(lender.send_all, own, direct=True, timeout=DEADLINE)
                borrower.recv_into({"w": dev.alloc(8)}, timeout=DEADLINE)
                sending.result()
            with dev.publisher(name := f"{self.name} published {number}") as pub:
                pub.publish(own)
                assert dev.subscriber(name).poll(DEADLINE) == 1
            if growable := [kind.name for kind in dev.kinds.values() if kind.growable]:
                dev.alloc(8, growable[0]).grow(3 << 20)
        self.dev.sender(f"{self.name} dropped", 8)
        if number % 100 == 0:
            self.dev.empty_cache()
            assert self.dev.backend in [backend.name for backend in xipc.backends()]
            with pytest.raises(xipc.NameInUseError):
                self.dev.export(self.dev.alloc(8), self.other)


def test_a_server_holds_and_spends_no_more_late_in_its_life_than_early(
    dev: Device, peer: Peer, long: bool, report: Callable[[str], None]
) -> None:
    early, late = (1000, 10_000) if long else (200, 600)
    ours, theirs = Server(dev, "ours"), peer.run(Server, peer.dev, "theirs")
    ours.meet("theirs")
    theirs.meet("ours")
    peer.patience = 20 * DEADLINE

    def live(rounds: int) -> list[tuple[float, float]]:
        peer.begin(Server.run, theirs, rounds - 2 * _SAMPLE)
        ours.run(rounds - 2 * _SAMPLE)
        peer.result()
        peer.begin(Server.cost, theirs)
        return [ours.cost(), peer.result()]

    costs_before = live(early)
    held = census.at_rest(dev), peer.run(census.at_rest, peer.dev)
    now, limit = (census.heap(), peer.run(census.heap)), min(late - early, 2000)
    # What is made once, as by an import, falls in only one stretch. In the second, caches are full.
    for most_blocks in (limit, limit // 2):
        heaps, costs = now, live(late - early)
        census.returns_to(dev, held[0])
        peer.run(census.returns_to, peer.dev, held[1])
        time.sleep(IDLE)
        now = census.heap(), peer.run(census.heap)
        blocks, nbytes = (max(now[side][i] - heaps[side][i] for side in (0, 1)) for i in (0, 1))
        if blocks < most_blocks:
            break
    slower, calls = (max(costs[side][i] / costs_before[side][i] for side in (0, 1)) for i in (0, 1))
    report(
        f"over {late - early:,} rounds: {blocks} Python blocks, {nbytes >> 10} KiB, "
        f"{slower:.2f} times the CPU time of a round, and {calls:.2f} times its calls"
    )
    assert blocks < most_blocks, "some table keeps something of every round"
    assert nbytes < 8 << 20
    assert calls < 1.2
    assert slower < 2 or not long  # a short run's times say more of the machine
