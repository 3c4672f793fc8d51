"""One frame to another process and a reply, with PyTorch tensors on both sides.

A method is a step for the producer and a step for the consumer. The producer's is timed, from
before it touches the frame until it has the reply. Then the consumer checks what it was given.
"""

import importlib.util
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

import xipc
from xipc.cli.bench.sharing import MIB, needs_a_gpu, torch_and_place
from xipc.cli.bench.timing import Timing, rows, summarise
from xipc.cli.bench.turns import WARM_UP, Outcome, Side, Step, Turn, holds, take_turns, timed
from xipc.cli.partner import PATIENCE, check, orders, partner, receive
from xipc.device import context_in
from xipc.runtime.hints import AnyArray, Foreign
from xipc.sync.counter import counter_of


def _filled_once(tx: xipc.Sender, shape: tuple[int, ...], dtype: Foreign) -> Callable[[], None]:
    """A step that sends a slot of ones, with no kernel once the slot has been filled."""
    filled = set[int]()

    def send() -> None:
        with tx.reserve(shape, dtype, framework="torch") as out:
            if (address := out.data_ptr()) not in filled:
                filled.add(address)
                out.fill_(1)

    return send


def _channel(side: Side, fill: Callable[[AnyArray], AnyArray] | None, kernel: bool) -> Step:
    shape, dtype, total = side.shape, side.dtype, side.total
    reply, numbers = side.shared(side.dev.signal), itertools.count(1)

    def send_filled() -> None:
        assert fill is not None
        with tx.reserve(shape, dtype, framework="torch") as out:
            fill(out)

    def produce() -> None:
        send()
        reply.wait(next(numbers), PATIENCE)

    def consume() -> AnyArray:
        with rx.recv("torch", PATIENCE) as message:
            frame = message.data
            if kernel:
                total.add_(frame)
            reply.set_on(None, message.seq)
        return frame

    if not side.producer:
        rx = side.receiver("frames")
        return consume
    tx = side.sender("frames", slots=2)
    send = _filled_once(tx, shape, dtype) if fill is None else send_filled
    return produce


def _torch_multiprocessing(side: Side, kernels: bool) -> Step:
    frame, pipe = side.frame(), side.pipe

    def produce() -> None:
        pipe.send(frame.fill_(1) if kernels else frame)

    def consume() -> AnyArray:
        received = pipe.recv()
        if kernels:
            side.total.add_(received)
            side.drain()
        return received

    return side.call_and_answer(produce, consume)


def _pinned_staging(side: Side) -> Step:
    stage = side.shared(
        lambda: side.torch.from_dlpack(side.dev.empty(side.shape, side.dtype, "pinned"))
    )
    own = side.frame() * side.producer

    def produce() -> None:
        stage.copy_(own)
        side.pipe.send_bytes(b".")

    def consume() -> AnyArray:
        side.pipe.recv_bytes()
        return own.copy_(stage)

    return side.call_and_answer(produce, consume)


def _cuda_core(side: Side) -> Step:
    multiprocessing.set_start_method("spawn", force=True)  # or cuda.core warns of fork
    core = importlib.import_module("cuda.core")
    device = core.Device(side.dev.index)
    device.set_current()
    stream, torch = device.default_stream, side.torch
    options = core.DeviceMemoryResourceOptions(max_size=64 * MIB, ipc_enabled=True)
    pool = side.from_producer(lambda: core.DeviceMemoryResource(device, options))
    if side.producer:
        buffer = pool.allocate(4 * side.shape[0], stream=stream)
        torch.from_dlpack(buffer).view(side.dtype).fill_(1)
        side.drain()

    imported: list[AnyArray] = []

    def consume() -> AnyArray:
        descriptor = side.pipe.recv()
        if imported:
            imported.pop().close()  # it is the same pointer, so it must go before it comes again
        imported.append(core.Buffer.from_ipc_descriptor(pool, descriptor, stream=stream))
        return torch.from_dlpack(imported[0]).view(side.dtype)

    return side.call_and_answer(lambda: side.pipe.send(buffer.ipc_descriptor), consume)


def _events_and_pipe(side: Side, source: AnyArray) -> Step:
    cuda, pipe = side.torch.cuda, side.pipe
    frame = side.from_producer(lambda: side.frame().zero_())
    ours = cuda.Event(interprocess=True)
    ours.record()
    pipe.send(ours)
    theirs = receive(pipe)

    def produce() -> None:
        frame.copy_(source, non_blocking=True)
        ours.record()
        pipe.send_bytes(b".")
        pipe.recv_bytes()
        theirs.synchronize()

    def consume() -> AnyArray:
        pipe.recv_bytes()
        theirs.wait()
        side.total.add_(frame)
        ours.record()
        pipe.send_bytes(b".")
        return frame

    return produce if side.producer else consume


def _bare_calls(side: Side) -> Step:
    dev, driver, count = side.dev, context_in(side.dev).driver, 0
    frame, sent, reply = side.shared(
        lambda: (
            side.torch.from_dlpack(dev.empty(side.shape, side.dtype)),
            dev.signal(),
            dev.signal(),
        )
    )
    sent_ptr, reply_ptr, promises = sent.ptr, reply.ptr, counter_of(reply).timeline.cell

    def step() -> AnyArray:
        nonlocal count
        count += 1
        if side.producer:
            frame.fill_(1)
            driver.write_value(0, sent_ptr, count)
            promises.promise(count)  # so that the host polls as closely as xipc's does
        else:
            driver.wait_value(0, sent_ptr, count)
            side.total.add_(frame)
            driver.write_value(0, reply_ptr, count)
        reply.wait(count, PATIENCE)
        return frame, sent

    return step if side.producer else lambda: step()[0]


def _hand_over(side: Side) -> dict[str, Step]:
    steps = {
        "xipc": _channel(side, None, False),
        "torch.multiprocessing": _torch_multiprocessing(side, False),
    }
    if side.dev.backend == "cuda" and importlib.util.find_spec("cuda.core"):
        steps["cuda.core, pool sent once"] = _cuda_core(side)
    if side.on_gpu:
        steps["through pinned host memory"] = _pinned_staging(side)
    return steps


def _upload(side: Side) -> dict[str, Step]:
    source = side.frame().cpu().pin_memory()
    return {
        "xipc": _channel(side, lambda out: out.copy_(source, non_blocking=True), True),
        "IPC events and a pipe": _events_and_pipe(side, source),
    }


def _kernels(side: Side) -> dict[str, Step]:
    return {
        "xipc": _channel(side, lambda out: out.fill_(1), True),
        "the backend's bare calls": _bare_calls(side),
        "torch.multiprocessing": _torch_multiprocessing(side, True),
    }


def _turns(methods: Callable[[Side], dict[str, Step]], side: Side) -> dict[str, Turn]:
    def lead(step: Step, rounds: int, filled: bool) -> Outcome:
        receive(side.pipe)
        return Outcome(timed(step, rounds))

    def follow(step: Step, rounds: int, filled: bool) -> Outcome:
        side.total.zero_()
        side.drain()
        side.pipe.send("zeroed")
        for _ in range(WARM_UP + rounds):
            frame = step()
        expected = 0 if methods is _hand_over else WARM_UP + rounds
        return Outcome([], bool((frame == 1).all() and (side.total == expected).all()))

    role = lead if side.producer else follow
    return {method: partial(role, step) for method, step in methods(side).items()}


def _duel(
    dev: xipc.Device,
    quick: bool,
    work: str,
    methods: Callable[[Side], dict[str, Step]],
    nbytes: int,
) -> Iterator[Timing]:
    rounds, repeats = (10, 1) if quick else (400, 5)
    both = partial(_turns, methods)
    return rows(work, take_turns(dev, both, both, nbytes, rounds, repeats, filled_turn=False))


def slot(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    return _duel(dev, quick, "A 24 MiB slot and a reply, no kernels", _hand_over, 24 * MIB)


def upload(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    needs_a_gpu(dev)
    return _duel(dev, quick, "Upload 256 KiB, a kernel on it, a reply", _upload, MIB // 4)


def kernels(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    needs_a_gpu(dev)
    return _duel(dev, quick, "A kernel on each side and a reply", _kernels, 24 * MIB)


def _listener(pipe: Connection, dev: xipc.Device) -> None:
    torch_and_place(dev)
    for reply_handle, copy in orders(pipe):
        reply = dev.import_(reply_handle)
        for message in dev.receiver("fan", PATIENCE, copy=copy).messages("torch", PATIENCE):
            frame = message.data
            reply.set_on(None, message.seq)
        pipe.send(holds(frame, 1))


def _fan_out(
    dev: xipc.Device, pipes: list[Connection], copy: bool | None, rounds: int
) -> list[float]:
    torch, replies = torch_and_place(dev)[0], [dev.signal() for _ in pipes]
    numbers = itertools.count(1)
    with dev.sender("fan", 24 * MIB, slots=2) as tx:
        for pipe, reply in zip(pipes, replies, strict=True):
            pipe.send((dev.export(reply, once=True), copy))
        tx.wait_for_receivers(len(pipes), PATIENCE)
        send = _filled_once(tx, (6 * MIB,), torch.int32)

        def step() -> None:
            send()
            number = next(numbers)
            for reply in replies:
                reply.wait(number, PATIENCE)

        times = timed(step, rounds)
    for pipe in pipes:
        check(receive(pipe), "xipc")
    return times


def fan_out(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    """By default each of several receivers gets a copy of its own."""
    counts, rounds = ((1, 2), 10) if quick else ((1, 4, 8), 2000)
    torch_and_place(dev)
    with ExitStack() as stack:
        pipes = [stack.enter_context(partner(dev, _listener)) for _ in range(counts[-1])]
        for count in counts:
            whom = "1 receiver, and a reply" if count == 1 else f"{count} receivers, and replies"
            work = f"A 24 MiB slot to {whom}"
            yield summarise(work, "xipc", _fan_out(dev, pipes[:count], None, rounds))
            if count > 1:
                times = _fan_out(dev, pipes[:count], False, rounds)
                yield summarise(work, "xipc, with copy=False", times)
        for pipe in pipes:
            pipe.send(None)
