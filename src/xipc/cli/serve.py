"""`xipc serve`: one copy of a model, which workers attach to and which outlives their restarts."""

import ctypes
import itertools
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

import xipc
from xipc.cli import checkpoint
from xipc.cli.checkpoint import CheckpointError, Stored
from xipc.cli.terminal import size
from xipc.memory.layout import aligned
from xipc.sharing.protocol import names

_STAGE_BYTES = 16 << 20


def run(dev: xipc.Device, path: Path, name: str) -> None:
    names.check_free(dev._folder, name)
    tensors = checkpoint.read(path)
    if not tensors:
        raise CheckpointError(path, "it has no tensors")
    total = sum(stored.nbytes for stored in set(tensors.values()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console(stderr=True)
    columns = "Loading", BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)
        arrays = load(dev, tensors, lambda nbytes: progress.advance(task, nbytes))
    dev.export(arrays, name, readonly=True)
    with suppress(KeyboardInterrupt):
        where = f"{dev.backend}:{dev.index} ({dev.name})"
        print(f"Serving {name!r}: {len(arrays):,} tensors, {size(total)}, on {where}.", flush=True)
        while True:
            time.sleep(0.2)  # not `pause`, which misses a signal that another thread is given


def load(
    dev: xipc.Device, tensors: Mapping[str, Stored], advance: Callable[[int], object]
) -> dict[str, xipc.Array]:
    """Into one allocation, through two small pinned buffers that take turns."""
    offsets, used = {}, 0
    for stored in dict.fromkeys(tensors.values()):
        offsets[stored] = aligned(used)
        used = offsets[stored] + stored.nbytes
    memory = dev.alloc(used, _lasting_kind(dev))
    stages = [_Stage(dev), _Stage(dev)]
    turns = itertools.cycle(stages)
    for path, group in itertools.groupby(offsets, attrgetter("file")):
        with open(path, "rb") as file:
            for stored in group:
                file.seek(stored.start)
                target = memory[offsets[stored] :][: stored.nbytes]
                for done in range(0, stored.nbytes, _STAGE_BYTES):
                    piece = target[done : done + _STAGE_BYTES]
                    if not next(turns).carry(file.readinto, piece):
                        raise CheckpointError(path, "it was cut short while it was being read")
                    advance(piece.nbytes)
    for stage in stages:
        stage.stream.synchronize()
    views = {at: memory.view(at.shape, at.dtype, offset) for at, offset in offsets.items()}
    return {name: views[stored] for name, stored in tensors.items()}


class _Stage:
    def __init__(self, dev: xipc.Device) -> None:
        self._dev, self._buffer, self.stream = dev, dev.alloc(_STAGE_BYTES, "pinned"), dev.stream()
        self._bytes = memoryview(
            (ctypes.c_char * _STAGE_BYTES).from_address(self._buffer._host_ptr or 0)
        )

    def carry(self, read_into: Callable[[memoryview], int], piece: xipc.Buffer) -> bool:
        self.stream.synchronize()
        if read_into(self._bytes[: piece.nbytes]) != piece.nbytes:
            return False
        self._dev.copy(piece, self._buffer[: piece.nbytes], self.stream)
        return True


def _lasting_kind(dev: xipc.Device) -> str:
    for kind in dev.kinds.values():
        if kind.exportable and kind.enforces_readonly and kind.outlives_exporter:
            return kind.name
    raise xipc.BackendUnavailableError(
        f"{dev.backend}:{dev.index} has no kind of memory that is read-only to workers and "
        "outlives its server; `xipc doctor` shows its kinds"
    )
