"""A whole job: one process prepares 1080p frames, and another runs a ResNet-50 on them."""

import importlib
import importlib.util
import multiprocessing
import time
from collections.abc import Callable, Iterator
from functools import partial

import xipc
from xipc.cli.bench import jobs
from xipc.cli.bench.sharing import MIB, is_small
from xipc.cli.bench.timing import Skipped, Timing, rows
from xipc.cli.bench.turns import Outcome, Side, Turn, take_turns
from xipc.cli.partner import PATIENCE, receive
from xipc.runtime.hints import AnyArray, Foreign

_Prepare = Callable[[int], AnyArray]


def _preparer(side: Side, batch: int) -> _Prepare:
    """It scales and normalises one of some batches of decoded frames, which differ in level."""
    torch, dtype = side.torch, jobs.dtype_at(side.torch, side.place)
    torch.manual_seed(1)
    noise = torch.randint(32, (batch, 1080, 1920, 3), dtype=torch.uint8, device=side.place)
    decoded = [noise + 32 * number for number in range(jobs.INPUTS)]

    def prepare(number: int) -> AnyArray:
        frames = decoded[number % jobs.INPUTS].permute(0, 3, 1, 2).to(dtype)
        small = torch.nn.functional.interpolate(frames, (224, 224), mode="bilinear")
        return small.sub_(114).div_(58).contiguous()

    return prepare


def _camera(queue: Foreign, batch: int, side: Side) -> dict[str, Turn]:
    prepare, tx = _preparer(side, batch), side.dev.sender("frames")
    side.pipe.send("opened")

    def turn(send: Callable[..., object], rounds: int, filled: bool) -> Outcome:
        for number in range(rounds):
            send(prepare(number), timeout=PATIENCE)
        return Outcome([])

    return {
        jobs.XIPC: partial(turn, tx.send),
        jobs.TORCH: partial(turn, queue.put),
        jobs.ONE_PROCESS: lambda rounds, filled: Outcome([]),
    }


def _detector(queue: Foreign, batch: int, side: Side) -> dict[str, Turn]:
    transformers, prepare = importlib.import_module("transformers"), _preparer(side, batch)
    config = transformers.ResNetConfig(num_labels=1000)  # its defaults are those of ResNet-50
    build = partial(transformers.ResNetForImageClassification, config)
    model = jobs.seeded(side.torch, side.place, build)
    expected = [model(prepare(number)).logits for number in range(jobs.INPUTS)]
    receive(side.pipe)
    rx = side.dev.receiver("frames")

    def turn(take: _Prepare, rounds: int, filled: bool) -> Outcome:
        start = time.perf_counter()
        outputs = [model(take(number)).logits for number in range(rounds)]
        side.drain()
        each = (time.perf_counter() - start) / (rounds * batch)
        return Outcome([each], jobs.are_right(side.torch, outputs, expected))

    return {
        jobs.XIPC: partial(turn, lambda number: rx.recv("torch", PATIENCE).data),
        jobs.TORCH: partial(turn, lambda number: queue.get(timeout=PATIENCE)),
        jobs.ONE_PROCESS: partial(turn, prepare),
    }


def frames(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    if not importlib.util.find_spec("transformers"):
        raise Skipped("it needs transformers, for the model")
    batch, rounds = (1, 2 if quick else 8) if is_small(dev, quick) else (32, 60)
    queue = multiprocessing.get_context("spawn").Queue(3)
    sides = partial(_camera, queue, batch), partial(_detector, queue, batch)
    samples = take_turns(dev, *sides, MIB, rounds, 1 if quick else 5, filled_turn=not quick)
    return rows(f"A 1080p frame for a ResNet-50, in batches of {batch}", samples)
