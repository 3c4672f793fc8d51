"""Two processes take turns on one array. Only a signal on their streams keeps them in order."""

import array
import os
import time
from multiprocessing.connection import Connection
from types import ModuleType

import xipc
from xipc.cli.partner import PATIENCE, partner, receive, torch_on
from xipc.runtime.hints import AnyArray

ELEMENTS = 1 << 18


class _Kernels:
    """Element i holds i + the number of turns taken. PyTorch checks that, and adds one."""

    description = "PyTorch kernels"

    def __init__(self, torch: ModuleType, shared: xipc.Array) -> None:
        torch.set_num_threads(1)  # on the CPU, idle workers would spin through the other's turn
        self._data = data = torch.from_dlpack(shared)
        if data.data_ptr() != shared.ptr:
            raise xipc.XipcError("PyTorch copied the array")
        self._indices = torch.arange(ELEMENTS, dtype=data.dtype, device=data.device)
        self._wrong = torch.zeros((), dtype=torch.int64, device=data.device)
        # A kernel's first launch would stall behind a waiting stream, so launch each one now.
        self._step(self._indices.clone(), 0)

    def fill(self) -> None:
        self._data.fill_(0).add_(self._indices)

    def take_turn(self, taken: int) -> None:
        self._step(self._data, taken)

    def wrong_values(self) -> int:
        return int(self._wrong)

    def _step(self, data: AnyArray, taken: int) -> None:
        self._wrong += (data != self._indices + taken).sum()
        data += 1


class _Copies:
    """Without PyTorch: each turn notes the first element, and copies the next number over it."""

    description = "device copies, as there is no PyTorch for this device"

    def __init__(self, dev: xipc.Device, shared: xipc.Array, turns: int) -> None:
        self._dev, self._cell = dev, shared
        self._taken: list[int] = []
        self._numbers, self._seen = dev.alloc(8 * turns + 4), dev.alloc(8 * turns)
        self._numbers.write(array.array("i", range(2 * turns + 1)))

    def fill(self) -> None:
        self._dev.copy(self._cell, self._numbers[:4])

    def take_turn(self, taken: int) -> None:
        self._taken.append(taken)
        self._dev.copy(self._seen[4 * taken :][:4], self._cell)
        self._dev.copy(self._cell, self._numbers[4 * taken + 4 :][:4])

    def wrong_values(self) -> int:
        seen = array.array("i", self._seen.read())
        return sum(seen[taken] != taken for taken in self._taken)


def _player(dev: xipc.Device, shared: xipc.Array, turns: int) -> _Kernels | _Copies:
    torch = torch_on(dev)
    return _Kernels(torch, shared) if torch else _Copies(dev, shared, turns)


def _play(player: _Kernels | _Copies, signal: xipc.Signal, first: int, turns: int) -> int:
    for taken in range(first, 2 * turns, 2):
        signal.wait_on(None, taken)
        player.take_turn(taken)
        signal.set_on(None, taken + 1)
    signal.wait(2 * turns, PATIENCE)
    return player.wrong_values()


def _second_process(pipe: Connection, dev: xipc.Device, text: str, turns: int) -> None:
    shared, signal = dev.import_(text)
    player = _player(dev, shared, turns)
    pipe.send(os.getpid())
    pipe.send(_play(player, signal, 1, turns))


def run(dev: xipc.Device, turns: int) -> bool:
    """Run the demo, and return whether every value was right."""
    shared, signal = dev.empty(ELEMENTS if torch_on(dev) else 1, "int32"), dev.signal()
    player = _player(dev, shared, turns)
    player.fill()
    handle = dev.export((shared, signal), once=True)
    print(f"Backend {dev.backend} ({dev.name}), with {player.description}.")
    print(f"Process {os.getpid()} exported {shared.nbytes:,} bytes and a signal.")
    with partner(dev, _second_process, str(handle), turns) as pipe:
        print(f"Process {receive(pipe)} imported them from {len(handle)} characters of text.")
        start = time.perf_counter()
        wrong = _play(player, signal, 0, turns)
        seconds = time.perf_counter() - start
        wrong += receive(pipe)
    verdict = f"{wrong:,} values were WRONG" if wrong else "every value was right"
    print(f"Each took {turns:,} turn{'s' * (turns > 1)}, in {seconds:.2f} s, and {verdict}.")
    return not wrong
