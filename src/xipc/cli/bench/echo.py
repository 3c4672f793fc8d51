"""On the host, a small slot there and one back, beside iceoryx2's Python binding.

At each of the four steps, both methods get a PyTorch tensor over the slot. Only the untimed turn
writes and reads it: the answer is then the question, negated.
"""

import ctypes
import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import xipc
from xipc.cli.bench.timing import Skipped, Timing, rows
from xipc.cli.bench.turns import WARM_UP, Outcome, Side, Turn, holds, take_turns, timed
from xipc.cli.partner import receive
from xipc.runtime.hints import AnyArray, Foreign

_NBYTES = 64
_SPINS = range(100_000)  # between looks at whether the other process has gone

_Put = Callable[[int], None]
"""Sends a slot, filled with this number unless that is 0."""
_Get = Callable[[int], bool]
"""Receives a slot and gives it back. Says whether it held this number, unless that is 0."""


def _channels(side: Side) -> tuple[_Put, _Get]:
    shape, dtype = side.shape, side.dtype
    if side.producer:
        tx, rx = side.sender("there", slots=2), side.receiver("back")
    else:
        rx, tx = side.receiver("there"), side.sender("back", slots=2)

    def put(number: int) -> None:
        with tx.reserve(shape, dtype, framework="torch") as out:
            if number:
                out.fill_(number)

    def get(number: int) -> bool:
        with rx.recv(framework="torch") as message:
            tensor = message.data
            return not number or holds(tensor, number)

    return put, get


class _Tensors(dict[int, AnyArray]):
    """A tensor for each of iceoryx2's slots, by its address, made once."""

    def __init__(self, side: Side) -> None:
        self._side = side

    def __missing__(self, address: int) -> AnyArray:
        memory = (ctypes.c_uint8 * _NBYTES).from_address(address)
        return self.setdefault(address, self._side.torch.frombuffer(memory, dtype=self._side.dtype))


def _iceoryx2_ports(side: Side, folder: Path) -> tuple[Foreign, Foreign]:
    iox2 = importlib.import_module("iceoryx2")
    iox2.set_log_level(iox2.LogLevel.Fatal)
    config = iox2.config.default()
    config.global_cfg.root_path = iox2.Path.new(str(folder))
    config.global_cfg.prefix = iox2.FileName.new(folder.name)
    builder = iox2.NodeBuilder.new().signal_handling_mode(iox2.SignalHandlingMode.Disabled)
    if not side.producer:
        receive(side.pipe)  # one process at a time, so that they do not race to create things
    node, payload = builder.config(config).create(iox2.ServiceType.Ipc), ctypes.c_uint8 * _NBYTES
    outward, inward = (
        node.service_builder(iox2.ServiceName.new(name)).publish_subscribe(payload).open_or_create()
        for name in (("there", "back") if side.producer else ("back", "there"))
    )
    ports = outward.publisher_builder().create(), inward.subscriber_builder().create()
    if side.producer:
        side.pipe.send("created")
    return ports


def _iceoryx2(side: Side, folder: Path) -> tuple[_Put, _Get]:
    publisher, subscriber = _iceoryx2_ports(side, folder)
    loan, take, tensors = publisher.loan_uninit, subscriber.receive, _Tensors(side)

    def put(number: int) -> None:
        sample = loan()
        out = tensors[sample.payload_ptr]
        if number:
            out.fill_(number)
        sample.assume_init().send()

    def get(number: int) -> bool:
        while True:
            for _ in _SPINS:
                if (sample := take()) is not None:
                    tensor = tensors[sample.payload_ptr]
                    return not number or holds(tensor, number)
            if side.pipe.poll() and not subscriber.has_samples():
                raise EOFError

    return put, get


def _ask(put: _Put, get: _Get, rounds: int, filled: bool) -> Outcome:
    numbers, verdicts = itertools.count(1), []

    def checked() -> None:
        put(number := next(numbers))
        verdicts.append(get(-number))

    def plain() -> None:
        put(0)
        get(0)

    return Outcome(timed(checked if filled else plain, rounds), all(verdicts))


def _answer(put: _Put, get: _Get, rounds: int, filled: bool) -> Outcome:
    right, total = True, WARM_UP + rounds
    for number in range(1, total + 1) if filled else [0] * total:
        right &= get(number)
        put(-number)
    return Outcome([], right)


def _methods(folder: Path, side: Side) -> dict[str, Turn]:
    ends = {"xipc": _channels(side)}
    if importlib.util.find_spec("iceoryx2"):
        ends["iceoryx2, spinning"] = _iceoryx2(side, folder)
    role = _ask if side.producer else _answer
    return {method: partial(role, put, get) for method, (put, get) in ends.items()}


def echo(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    if dev.backend != "host":
        raise Skipped("it is for the host backend")
    rounds, repeats = (10, 1) if quick else (2000, 5)
    with tempfile.TemporaryDirectory(prefix="xipc-bench-") as name:
        both = partial(_methods, folder := Path(name))
        try:
            samples = take_turns(dev, both, both, _NBYTES, rounds, repeats)
        finally:  # iceoryx2 keeps one segment for good, and the rest if a process is killed
            for segment in Path("/dev/shm").glob(f"{folder.name}*"):
                segment.unlink(missing_ok=True)
    return rows(f"A slot of {_NBYTES} bytes there, and one back", samples)
