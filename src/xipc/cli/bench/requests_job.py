"""A whole job: four clients embed their tokens, and a worker runs a transformer on batches."""

import multiprocessing
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench import jobs
from xipc.cli.bench.sharing import MIB, drain, is_small, torch_and_place
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.partner import PATIENCE, check, orders, partner, receive
from xipc.runtime.hints import AnyArray, Foreign

_BATCH, _IN_FLIGHT = 32, 16
"""The most that the worker takes at once, and that one client has asked for."""
_WORDS, _WIDTH = 1000, 384


class _Work:
    """The steps, whichever process takes them. The encoder has the shape of MiniLM-L6."""

    def __init__(self, dev: xipc.Device, tokens: int) -> None:
        self.torch, self.place = torch, place = torch_and_place(dev)
        nn = torch.nn
        layer = partial(nn.TransformerEncoderLayer, _WIDTH, 12, 4 * _WIDTH, batch_first=True)
        self._encoder = jobs.seeded(torch, place, lambda: nn.TransformerEncoder(layer(), 6))
        self._embedding = jobs.seeded(torch, place, partial(nn.Embedding, _WORDS, _WIDTH))
        self._texts = torch.randint(_WORDS, (jobs.INPUTS, tokens)).to(place).unbind()
        self._expected = self.answer([self.question(number) for number in range(jobs.INPUTS)])

    def question(self, number: int) -> AnyArray:
        return self._embedding(self._texts[number % jobs.INPUTS])

    def answer(self, questions: list[AnyArray]) -> list[AnyArray]:
        return list(self._encoder(self.torch.stack(questions))[:, 0].unbind())

    def use(self, vector: AnyArray) -> AnyArray:
        return vector.to(self.torch.float32, copy=True)

    def are_right(self, outputs: list[AnyArray]) -> bool:
        return jobs.are_right(self.torch, outputs, self._expected)


def _client(
    pipe: Connection, dev: xipc.Device, tokens: int, own: int, there: Foreign, back: Foreign
) -> None:
    work, q = _Work(dev, tokens), dev.queue("requests")

    def by_xipc(question: AnyArray) -> Callable[[], AnyArray]:
        request = q.request(question, timeout=PATIENCE)
        return lambda: request.result("torch", PATIENCE).data

    def by_torch(question: AnyArray) -> Callable[[], AnyArray]:
        there.put((own, question), timeout=PATIENCE)
        return partial(back.get, timeout=PATIENCE)

    pipe.send("ready")
    for method, count in orders(pipe):
        ask, outputs = by_xipc if method == jobs.XIPC else by_torch, []
        asked = deque[Callable[[], AnyArray]]()
        for number in range(count + _IN_FLIGHT):
            if asked and number >= min(count, _IN_FLIGHT):
                outputs.append(work.use(asked.popleft()()))
            if number < count:
                asked.append(ask(work.question(number)))
        drain(work.torch, work.place)
        pipe.send("done")
        pipe.send(work.are_right(outputs))


def _serve_by_xipc(work: _Work, q: xipc.Queue) -> int:
    with q.get_many(_BATCH, framework="torch", timeout=PATIENCE) as items:
        for item, vector in zip(items, work.answer([item.data for item in items]), strict=True):
            item.reply(vector)
        return len(items)


def _serve_by_torch(work: _Work, there: Foreign, backs: list[Foreign]) -> int:
    items = [there.get(timeout=PATIENCE)]
    with suppress(queue.Empty):
        while len(items) < _BATCH:
            items.append(there.get_nowait())
    for (client, _), vector in zip(items, work.answer([item[1] for item in items]), strict=True):
        backs[client].put(vector, timeout=PATIENCE)
    return len(items)


def _time_alone(work: _Work, count: int) -> float:
    start, outputs = time.perf_counter(), list[AnyArray]()
    for first in range(0, count, _BATCH):
        questions = list(map(work.question, range(first, min(first + _BATCH, count))))
        outputs += map(work.use, work.answer(questions))
    drain(work.torch, work.place)
    taken = time.perf_counter() - start
    check(work.are_right(outputs), jobs.ONE_PROCESS)
    return taken


def _time_served(
    method: str, serve: Callable[[], int], pipes: list[Connection], each: int
) -> float:
    start, left = time.perf_counter(), each * len(pipes)
    for pipe in pipes:
        pipe.send((method, each))
    while left:
        left -= serve()
    for pipe in pipes:
        receive(pipe)
    taken = time.perf_counter() - start
    check(all(list(map(receive, pipes))), method)
    return taken


def requests(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    tokens, each = (8, 4 if quick else 64) if is_small(dev, quick) else (128, 800)
    clients, repeats = (1, 1) if quick else (4, 5)
    work, count = _Work(dev, tokens), clients * each
    for size in () if is_small(dev, quick) else range(1, _BATCH + 1):
        work.answer([work.question(0)] * size)  # libraries choose their kernels once for each size
    there, *backs = (multiprocessing.get_context("spawn").Queue() for _ in range(1 + clients))
    with dev.queue("requests", create=True, nbytes=32 * MIB) as q, ExitStack() as stack:
        pipes = [
            stack.enter_context(partner(dev, _client, tokens, number, there, back))
            for number, back in enumerate(backs)
        ]
        for pipe in pipes:
            receive(pipe)
        servers = {
            jobs.XIPC: partial(_serve_by_xipc, work, q),
            jobs.TORCH: partial(_serve_by_torch, work, there, backs),
        }
        samples: dict[str, list[float]] = {method: [] for method in (*servers, jobs.ONE_PROCESS)}
        for _ in range(1 + repeats):
            for method, serve in servers.items():
                samples[method].append(_time_served(method, serve, pipes, each) / count)
            samples[jobs.ONE_PROCESS].append(_time_alone(work, count) / count)
        for pipe in pipes:
            pipe.send(None)
    plural = "" if quick else "s"
    return rows(f"A request for a small transformer, from {clients} client{plural}", samples, 1)
