"""A small slot there and one back, with each framework; on the host, beside iceoryx2's binding.

At each of the four steps, a method gets an array over the slot. Only the untimed turn writes and
reads it: the answer is then the question, negated.
"""

import ctypes
import importlib.util
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import xipc
from xipc.cli.bench.timing import Timing, rows
from xipc.cli.bench.turns import WARM_UP, Outcome, Side, Turn, holds, take_turns, timed
from xipc.cli.partner import apart, on_cpu, receive
from xipc.runtime.hints import AnyArray, Foreign, FrameworkName

_NBYTES = 64
_SPINS = range(100_000)  # between looks at whether the other process has gone

_NAMES: dict[FrameworkName, str] = {"cupy": "CuPy", "jax": "JAX"}

_Put = Callable[[int], None]
"""Sends a slot, filled with this number unless that is 0."""
_Get = Callable[[int], bool]
"""Receives a slot and gives it back. Says whether it held this number, unless that is 0."""


def _channels(side: Side, framework: FrameworkName | None) -> tuple[_Put, _Get]:
    shape, dtype, as_tensor = side.shape, side.dtype, side.torch.from_dlpack
    there, back = f"there-{framework}", f"back-{framework}"
    if side.producer:
        tx, rx = side.sender(there, slots=2), side.receiver(back)
    else:
        rx, tx = side.receiver(there), side.sender(back, slots=2)
    filler = None if framework == "jax" else framework  # which cannot write into an array

    def put(number: int) -> None:
        with tx.reserve(shape, dtype, framework=filler) as out:
            if number:
                as_tensor(out).fill_(number)

    def get(number: int) -> bool:
        with rx.recv(framework=framework) as message:
            array = message.data
            return not number or holds(as_tensor(array), number)

    return put, get


class _Ready(list[object]):
    """A DLPack producer that takes no time, as its capsules are made beforehand."""

    def __init__(self, array: xipc.Array, count: int) -> None:
        super().__init__(array.__dlpack__() for _ in range(count))
        self._device = array.__dlpack_device__()

    def __dlpack__(self, **options: object) -> object:
        return self.pop()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


def _from_dlpack(side: Side, name: str, calls: int, rounds: int, filled: bool) -> Outcome:
    """The framework's own share of a round trip."""
    if not side.producer:
        return Outcome([])
    take = importlib.import_module("jax.dlpack" if name == "jax" else name).from_dlpack
    array = side.dev.alloc(_NBYTES).view(side.shape, side.dtype)
    ready = _Ready(array, WARM_UP + rounds)
    return Outcome([calls * seconds for seconds in timed(lambda: take(ready), rounds)])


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


def _turns(side: Side, ends: dict[str, tuple[_Put, _Get]]) -> dict[str, Turn]:
    role = _ask if side.producer else _answer
    return {method: partial(role, put, get) for method, (put, get) in ends.items()}


def _usual_methods(folder: Path, side: Side) -> dict[str, Turn]:
    ends = {"xipc": _channels(side, "torch"), "xipc, with xipc.Array": _channels(side, None)}
    if not side.on_gpu:
        ends["xipc, with NumPy"] = _channels(side, "numpy")
        if importlib.util.find_spec("iceoryx2"):
            ends["iceoryx2, spinning"] = _iceoryx2(side, folder)
    return _turns(side, ends)


def _methods_of(framework: FrameworkName, side: Side) -> dict[str, Turn]:
    name, calls = _NAMES[framework], 2 if framework == "jax" else 4
    turns = _turns(side, {f"xipc, with {name}": _channels(side, framework)})
    own = partial(_from_dlpack, side, framework, calls)
    return {**turns, f"{calls} of {name}'s own from_dlpack": own}


def _samples_of(
    dev: xipc.Device, framework: FrameworkName, rounds: int, repeats: int
) -> dict[str, list[float]]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    module = importlib.import_module(framework)
    if framework == "jax" and (module.default_backend() == "cpu") != on_cpu(dev):
        return {}
    both = partial(_methods_of, framework)
    return take_turns(dev, both, both, _NBYTES, rounds, repeats)


def echo(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    rounds, repeats = (10, 1) if quick else (2000, 5)
    with tempfile.TemporaryDirectory(prefix="xipc-bench-") as name:
        both = partial(_usual_methods, folder := Path(name))
        try:
            samples = take_turns(dev, both, both, _NBYTES, rounds, repeats)
        finally:  # iceoryx2 keeps one segment for good, and the rest if a process is killed
            for segment in Path("/dev/shm").glob(f"{folder.name}*"):
                segment.unlink(missing_ok=True)
    for framework in _NAMES:  # each in processes of its own, as importing it slows other cases
        if importlib.util.find_spec(framework) and not (framework == "cupy" and on_cpu(dev)):
            samples |= apart(dev, _samples_of, framework, rounds, repeats)
    return rows(f"A slot of {_NBYTES} bytes there, and one back", samples)
