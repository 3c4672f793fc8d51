"""Settings that break or limit sharing, each with its fix."""

import os
import resource
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xipc.backend.errors import XipcError
from xipc.cli.doctor.trials import FAILED, KERNEL, Json
from xipc.runtime.context import backend_from_environment, unused_gpus
from xipc.sharing.protocol import entering, folders

_FEW_FDS = 4096
_TORCH = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_ASYNC_ALLOCATORS = {
    **dict.fromkeys(_TORCH, "backend:cudaMallocAsync"),
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "TF_GPU_ALLOCATOR": "cuda_malloc_async",
}
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_USUAL_QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": 8, "GPU_MAX_HW_QUEUES": 4}


@dataclass(frozen=True)
class Finding:
    setting: str
    problem: str
    fix: str
    fatal: bool = False


def findings(backends: list[Json], named: bool, device: int) -> Iterator[Finding]:
    """`named` says that the user asked for these backends, and so needs them."""
    usable = {backend["name"] for backend in backends if backend["available"]}
    yield from _backends(backends, usable, named)
    if device and all(backend["tried"] != device for backend in backends):
        problem = f"no backend could try a device {device}."
        yield Finding("--device", problem, "run without it, to list the devices.", fatal=True)
    yield from _allocators(usable)
    yield from _visibility()
    yield from _queues()
    yield from _rocm(backends)
    yield from _switching(backends)
    yield from _sharing()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _FEW_FDS:
        yield Finding(
            "ulimit -n",
            f"a process may open only {soft} files. Each shared `virtual` or `pinned` allocation "
            "takes one or two, and so does every 20 MiB of PyTorch's expandable segments.",
            f"run `ulimit -n {hard}` before both programs."
            if hard >= _FEW_FDS
            else "raise the hard limit (LimitNOFILE in systemd, --ulimit nofile in Docker).",
        )


def _sharing() -> Iterator[Finding]:
    setting = "XIPC_GROUP"
    try:
        folder, setting = folders.default_folder(), "XIPC_DIR"
        entering.check_folder(folder, create=True)
    except XipcError as error:
        problem, _, fix = str(error).partition(". ")
        yield Finding(setting, f"{problem}.", fix[:1].lower() + fix[1:], fatal=True)
        return
    if (group := folders.group_of(folder)) is not None:
        for above in Path(folder).parents:
            found = above.stat()
            if not found.st_mode & (stat.S_IXGRP if found.st_gid == group else stat.S_IXOTH):
                problem = f"the other members of XIPC_GROUP cannot enter {str(above)!r}."
                yield Finding("XIPC_DIR", problem, "set it to a folder that they can reach.")
                return


def _backends(backends: list[Json], usable: set[str], named: bool) -> Iterator[Finding]:
    reasons = {found["name"]: found["reason"] for found in backends if not found["available"]}
    if named:
        for name in reasons:
            yield Finding("--backend", f"{name!r} is not usable.", "see its reason.", fatal=True)
        return
    if (chosen := backend_from_environment()) and chosen not in usable:
        fix = f"unset it, or set it to one of: {', '.join(sorted(usable))}."
        yield Finding("XIPC_BACKEND", f"it names {chosen!r}, which is not usable.", fix, fatal=True)
    for vendor, name, why in unused_gpus(reasons) if usable <= {"host"} else ():
        problem = f"this machine has {vendor} GPU, but xipc would use host memory."
        yield Finding(f"the backend {name!r}", problem, f"{why}.", fatal=True)


def _allocators(usable: set[str]) -> Iterator[Finding]:
    for variable, option in _ASYNC_ALLOCATORS.items():
        options = os.environ.get(variable, "").replace(" ", "").split(",")
        if option in options:
            yield Finding(
                variable,
                f"with {option}, arrays come from a pool that cannot be shared.",
                f"remove {option}, allocate with dev.empty(), or export with copy=None.",
            )
        if "expandable_segments:True" in options and "hip" in usable:
            yield Finding(
                variable,
                "on AMD, tensors in expandable segments cannot be shared in place.",
                "remove expandable_segments:True, or export with copy=None.",
            )


def _visibility() -> Iterator[Finding]:
    for variable in _VISIBILITY:
        if (value := os.environ.get(variable)) is not None:
            hidden = "every GPU" if value.strip() in ("", "-1") else "the GPUs that it leaves out"
            yield Finding(
                variable,
                f"{value!r} hides {hidden}, and memory on a hidden GPU cannot be imported.",
                "unset it, or list the exporter's GPU in it. The order does not matter.",
            )


def _queues() -> Iterator[Finding]:
    for variable, usual in _USUAL_QUEUES.items():
        if (value := os.environ.get(variable, "").strip()) in map(str, range(1, usual)):
            yield Finding(
                variable,
                f"it is {value}, so streams share hardware queues more often, and one that waits "
                "for a signal holds up the others in its queue.",
                "unset it, or enqueue all that a signal's write depends on before its wait_on.",
            )


def _switching(backends: list[Json]) -> Iterator[Finding]:
    for found in backends:
        turn = found["turn"] if found["versions"].get("MPS") == "off" else None
        if turn and turn["apart"] > 2 * turn["together"]:
            yield Finding(
                "MPS",
                f"it is off, and about {(turn['apart'] - turn['together']) * 1e6:,.0f} µs of each "
                "turn go to the GPU's switching between processes.",
                "if both sides run kernels for each message, start them by `xipc-mps COMMAND`. A "
                "fault or a kill of one process can then harm the others.",
            )


def _rocm(backends: list[Json]) -> Iterator[Finding]:
    variable = "HSA_ENABLE_IPC_MODE_LEGACY"
    tests = [test for found in backends if found["name"] == "hip" for test in found["tests"]]
    broken = any((test["name"], test["result"]) == ("device", FAILED) for test in tests)
    if (value := os.environ.get(variable)) is not None or broken:
        yield Finding(
            variable,
            f"it is {'unset' if value is None else repr(value)}. ROCm's legacy IPC mode fails on "
            "mainline kernels, the other needs one network namespace, and the two do not mix.",
            'give both programs the same value, 0 on a mainline kernel; or use kind="virtual".',
        )
    if any((test["name"], test["result"]) == (KERNEL, FAILED) for test in tests):
        problem = "the packing kernel fails in a way that xipc cannot catch, and so would channels."
        yield Finding("XIPC_HIP_KERNEL", problem, "set it to 0, for plain copies.")
    if os.environ.get("GPU_STREAMOPS_CP_WAIT", "0") not in ("", "0"):
        yield Finding(
            "GPU_STREAMOPS_CP_WAIT",
            "ROCm's streams cannot wait on shared signals, so a thread relays them, more slowly.",
            "unset it.",
        )
