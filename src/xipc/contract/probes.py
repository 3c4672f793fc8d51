"""Helpers for the tests. They run in the test's process, or through `Peer.run` in another."""

import operator
import os
import random
import resource
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xipc
from xipc.contract.peer import DEADLINE
from xipc.memory.storage import CPU
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.exporting.server import local_servers
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.handle import open_handle

MOMENT = 0.15
"""How long something that must not happen is given to happen."""
_CUDA, _ROCM = 2, 10  # DLPack's device types


class CannotHoldError(Exception):
    """The backend has no way to keep a stream busy."""


def pattern(nbytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(nbytes)


def filled(dev: Any, data: bytes, kind: str = "auto") -> Any:
    buffer = dev.alloc(len(data), kind)
    buffer.write(data)
    return buffer


def contents(dev: xipc.Device, array: Any) -> bytes:
    """Of a contiguous array, by way of the default stream."""
    with dev.alloc(array.nbytes) as landed:
        dev.copy(landed, array)
        return landed.read()


def finish_work(dev: xipc.Device) -> None:
    """Wait for the default stream. It ends with its process, and may also stop with it."""
    StreamRef(dev._context).synchronize(Deadline(DEADLINE))


def eventually(condition: Callable[[], object], what: str, within: float = DEADLINE / 4) -> None:
    deadline = time.monotonic() + within
    while not condition():
        assert time.monotonic() < deadline, f"waited {within} s, in vain, until {what}"
        time.sleep(0.01)


def streams_can_wait(dev: xipc.Device) -> bool:
    return any(kind.stream_waits for kind in dev.kinds.values())


def torch_device(dev: xipc.Device) -> str | None:
    """PyTorch's name for this device; `None` unless it is installed and can compute there."""
    try:
        import torch
    except ImportError:
        return None
    context = dev._context
    if context.dlpack_device == CPU:
        return "cpu"
    # PyTorch calls both vendors' GPUs "cuda", but a build of it drives only one's.
    builds = {_CUDA: torch.version.cuda, _ROCM: torch.version.hip}
    name = context.conventions.torch_device or ""
    usable = builds.get(context.driver.dlpack_type, True) and hasattr(torch, name)
    return f"{name}:{dev.index}" if usable and getattr(torch, name).is_available() else None


def hold(dev: xipc.Device, stream: Any, gate: xipc.Signal, value: int) -> None:
    """Keep a stream busy, as a slow kernel would, until `gate` reaches `value`."""
    if streams_can_wait(dev):
        gate.wait_on(stream, value)
        return
    dev.record_stream(gate, stream)
    try:
        dev._context.driver.spin(0 if stream is None else stream.handle, gate.ptr, value)
    except NotImplementedError:
        raise CannotHoldError from None


@contextmanager
def then_open(dev: xipc.Device, gate: Any, value: int = 1, after: float = MOMENT) -> Iterator[None]:
    """Open the gate `after` the block, whose calls must not wait for it.

    Where streams cannot wait, those calls do, so there it opens while the block runs.
    """
    if streams_can_wait(dev):
        yield
        time.sleep(after)
        gate.set(value)
        return
    (timer := threading.Timer(after, gate.set, [value])).start()
    try:
        yield
    finally:
        timer.join(DEADLINE)


def held_stream(dev: Any) -> tuple[Any, Any]:
    """A stream that stands for a slow kernel: it runs on when the gate is set to 1.

    Until then it may hold up the process's other streams, so wait for none of them.
    """
    stream, gate = dev.stream(), dev.signal()
    hold(dev, stream, gate, 1)
    time.sleep(MOMENT / 5)
    assert not stream.done, "the stream does not wait for its signal"
    return stream, gate


def is_allocated(dev: xipc.Device, ptr: int) -> bool:
    """Whether xipc, the driver or the kernel still has shared memory at `ptr`."""
    if dev.inspect(ptr).kind != "pageable":
        return True
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= ptr < end:
            return "memfd:" in line
    return False


def open_files() -> int:
    return len(os.listdir("/proc/self/fd"))


def footprint() -> tuple[int, int]:
    """Open files, and mappings of shared memory."""
    return open_files(), Path("/proc/self/maps").read_text().count("memfd:")


def footprint_within(limit: tuple[int, int]) -> bool:
    return all(now <= most for now, most in zip(footprint(), limit, strict=True))


def _leave_free_fds(count: int) -> list[int]:
    """Use up all but `count` file descriptors. `_give_back_fds` undoes it."""
    highest = max(map(int, os.listdir("/proc/self/fd")))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, hard))
    taken: list[int] = []
    with suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    return taken


def _give_back_fds(taken: list[int]) -> None:
    """Fails if xipc has closed one of them, as closing an fd twice would."""
    for fd in taken:
        os.close(fd)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))


def with_fewest_fds(
    call: Callable[[], Any], run: Callable[..., Any] = operator.call
) -> tuple[Any, int]:
    """Repeat `call`, with one more fd free each time in the process that `run` runs things in.

    Returns its result, and how many times it was refused.
    """
    for free in range(40):
        taken = run(_leave_free_fds, free)
        try:
            return call(), free
        except xipc.DriverError as error:
            assert "RLIMIT_NOFILE" in str(error), f"with {free} free fds: {error}"
        finally:
            run(_give_back_fds, taken)
    raise AssertionError("40 free fds were not enough")


@contextmanager
def rewrite_export(handle: str) -> Iterator[tuple[Any, list[int]]]:
    """Edit the manifest and fds that one of this process's exports will send."""
    address, secret = open_handle(handle)
    export = local_servers()[address.socket].exports.find(secret)
    assert export
    assert export.offer
    manifest = messages.MANIFEST.decode(export.offer.manifest)
    yield manifest, export.offer.fds
    export.offer.manifest = messages.encode(manifest)


class Inbox:
    """An `on_lost` callback that remembers."""

    def __init__(self) -> None:
        self.errors: list[Exception] = []

    def __call__(self, error: Exception) -> None:
        self.errors.append(error)


def driver_exports(dev: xipc.Device, kind: str) -> bool:
    """Whether the driver gives a handle for this kind, whatever the backend declares."""
    memory = dev._context.driver.allocate(kind, 8, 8, 0)
    try:
        memory.export()
    except (xipc.XipcError, NotImplementedError):
        return False
    finally:
        memory.free()
    return True
