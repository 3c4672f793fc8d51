"""Choosing a backend, and this process's one `Context` for each device."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from xipc._native import ext
from xipc.backend import SIGNAL, Allocation, Backend, DeviceInfo, DriverEvent, Kind, plugins
from xipc.backend.errors import BackendUnavailableError, DriverError, WaitTimeoutError
from xipc.runtime import fork
from xipc.runtime.deadline import Deadline
from xipc.runtime.entry_points import calls_of
from xipc.runtime.faults import FaultWatch
from xipc.runtime.reaper import IDLE, the_reaper
from xipc.runtime.wording import warn

_T = TypeVar("_T")

_GPU_NODES = {"/dev/nvidiactl": ("an NVIDIA", "cuda"), "/dev/kfd": ("an AMD", "hip")}
_gpu_started_in: dict[str, int] = {}  # a backend's name: the fork generation that started it


@dataclass(frozen=True)
class BackendStatus:
    """An installed backend. `reason` says why it is not available."""

    name: str
    available: bool
    reason: str | None = None


class Context:
    def __init__(self, backend: str, info: DeviceInfo) -> None:
        self.backend = backend
        self.info = info
        self.driver = _start(backend)[0].open(info)
        self.calls = calls_of(self.driver)
        self.dlpack_device = (self.driver.dlpack_type, info.index)
        self.conventions = self.driver.conventions()
        self.reaper = the_reaper()
        self.faults = FaultWatch(self.driver)
        self.spare_events: deque[DriverEvent] = deque()
        self._trim_due = False
        self._admitted: set[Hashable] = set()

    def __str__(self) -> str:
        return f"{self.backend}:{self.info.index}"

    def kind(self, name: str) -> Kind:
        kinds = self.driver.kinds
        if name == "auto":
            return next(iter(kinds.values()))
        if not isinstance(name, str):
            raise TypeError(f"kind must be a str, not {type(name).__name__}")
        if name not in kinds:
            raise ValueError(f"{self} has no kind {name!r}; it has {', '.join(kinds)}")
        return kinds[name]

    @cached_property
    def lasting_kind(self) -> Kind:
        """For memory that others may hold after this process has gone, or map read-only."""
        kinds = self.driver.kinds.values()
        fit = (k for k in kinds if k.exportable and k.outlives_exporter and k.enforces_readonly)
        return next(fit, self.kind("auto"))

    def kind_for_messages(self, name: str) -> Kind:
        """For a channel or a queue."""
        kind = self.kind(name)
        if name == "auto":
            return self.lasting_kind
        if not kind.exportable or kind.name == SIGNAL.name or kind.max_nbytes is not None:
            raise ValueError(f"{name!r} memory cannot hold messages; use 'auto' or 'pinned'")
        return kind

    @cached_property
    def waiting_kind(self) -> Kind | None:
        """A kind of memory that streams can wait on. With none, the caller waits instead."""
        return next((kind for kind in self.driver.kinds.values() if kind.stream_waits), None)

    def admit(self, framework: Hashable) -> None:
        """Refuse to work with a framework that has brought its own copy of the driver."""
        if framework not in self._admitted:
            if conflict := self.driver.framework_conflict():
                raise BackendUnavailableError(f"{self} cannot share with a framework: {conflict}")
            self._admitted.add(framework)

    def locate(self, ptr: int, nbytes: int) -> Allocation | None:
        found = self.driver.locate(ptr, nbytes)
        if found and not found.reason and ptr + nbytes > found.base + found.nbytes:
            return found._replace(reason="it reaches past the end of its allocation")
        return found

    def take_event(self) -> DriverEvent:
        """An event to record anew. Put it back in `spare_events`."""
        try:
            return self.spare_events.pop()
        except IndexError:
            return self.driver.create_event(shared=False)

    def with_retry(self, acquire: Callable[[], _T]) -> _T:
        """Call `acquire`. If the driver refuses, wait for background frees and try once more."""
        try:
            return acquire()
        except DriverError:
            pass
        try:
            Deadline(IDLE).poll(lambda: not self.reaper.busy(), "clean-up")
        except WaitTimeoutError:
            pass  # the second attempt reports what is really wrong
        else:
            ext.unless_streams_wait(self.driver.trim)
        return acquire()

    def trim_later(self) -> None:
        if not self._trim_due:
            self._trim_due = True
            self.reaper.soon(lambda: self.reaper.when_no_stream_waits(self.trim), IDLE)

    def trim(self) -> None:
        self._trim_due = False
        self.driver.enter_background()
        self.driver.trim()


_context = fork.per_process(Context)


@fork.per_process
def _start(name: str) -> tuple[Backend, Sequence[DeviceInfo]]:
    installed = plugins.installed()
    if name not in installed:
        known = name in (backend for _, backend in _GPU_NODES.values())
        advice = f"; install the xipc-{name} package" if known else ""
        raise BackendUnavailableError(
            f"it is not installed (installed: {', '.join(installed)}){advice}"
        )
    if _gpu_started_in.get(name, fork.generation) != fork.generation:
        raise BackendUnavailableError(
            "this process was forked from one that had used the GPU, and the driver does not "
            'survive a fork; start processes with "spawn" or "forkserver"'
        )
    backend = plugins.load(installed[name])
    try:
        devices = backend.devices()
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(
            f"listing its devices failed ({type(error).__name__}: {error})"
        ) from error
    if not devices:
        raise BackendUnavailableError("it sees no device")
    if backend.gpu:
        _gpu_started_in[name] = fork.generation
    return backend, devices


def devices_of(backend: str) -> Sequence[DeviceInfo]:
    try:
        return _start(backend)[1]
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"the backend {backend!r} is unavailable: {error}"
        ) from error.__cause__


def device_with(backend: str, uuid: str) -> DeviceInfo:
    devices = devices_of(backend)
    for info in devices:
        if info.uuid == uuid:
            return info
    raise BackendUnavailableError(
        f"the memory is on the GPU {uuid!r}, which this process cannot see; it sees "
        f"{', '.join(info.uuid for info in devices)}. Make it visible (CUDA_VISIBLE_DEVICES, "
        "HIP_VISIBLE_DEVICES, or the container's settings)."
    )


@fork.per_process
def context_of(backend: str, index: int) -> Context:
    devices = devices_of(backend)
    if index >= len(devices):
        raise BackendUnavailableError(
            f"there is no device {index}: the backend {backend!r} sees {len(devices)}"
        )
    return _context(backend, devices[index])


def host() -> Context:
    return context_of("host", 0)


def status(name: str) -> BackendStatus:
    try:
        _start(name)
    except BackendUnavailableError as error:
        return BackendStatus(name, False, str(error))
    return BackendStatus(name, True)


def is_gpu(name: str) -> bool:
    return _start(name)[0].gpu


def backend_from_environment() -> str | None:
    name = os.environ.get("XIPC_BACKEND", "").strip()
    return None if name in ("", "auto") else name


def choose_backend() -> str:
    """What `backend="auto"` means here."""
    if chosen := backend_from_environment():
        return chosen
    for name, started_in in _gpu_started_in.items():
        if started_in != fork.generation:
            return name  # so that a forked child gets the error, and not quietly the host
    reasons = {}
    for name in plugins.installed():
        if reason := status(name).reason:
            reasons[name] = reason
        elif is_gpu(name):
            return name
    for vendor, name, why in unused_gpus(reasons):
        warn(
            f"xipc is using host memory although this machine has {vendor} GPU. The backend "
            f'{name!r} is unavailable: {why}. Pass backend="host" if that is what you want.',
            RuntimeWarning,
        )
    return "host"


def unused_gpus(reasons: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """When no GPU backend is usable: each vendor that has a GPU here, its backend, and why not."""
    for node, (vendor, name) in _GPU_NODES.items():
        if os.path.exists(node):
            why = reasons.get(name, f"it is not installed; install the xipc-{name} package")
            yield vendor, name, why
