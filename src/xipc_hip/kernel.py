"""The packing kernel, compiled by hiprtc for this GPU at its first use, and kept in a cache."""

import hashlib
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from hip import hip

from xipc.backend import DriverError, PackingKernel
from xipc_hip import libraries
from xipc_hip.calls import Gpu, address_of, check, invoke

TABLE_WORDS = 500  # no argument above 4 KiB is known to launch
_PATIENCE = 60.0


def code_for(gpu: Gpu) -> bytes:
    if os.environ.get("XIPC_HIP_KERNEL", "").strip() == "0":
        raise DriverError("XIPC_HIP_KERNEL is 0")
    return _cached(gpu.architecture)


def load(gpu: Gpu, code: bytes) -> PackingKernel:
    module = gpu.call("load the kernel", hip.hipModuleLoadData, code)
    find = partial(gpu.call, "find the kernel", hip.hipModuleGetFunction, module)
    return PackingKernel(
        batch_copy=int(find(b"batch_copy")),
        few_copies=int(find(b"few_copies")),
        table_words=TABLE_WORDS,
        launch=partial(gpu.call, "launch the packing kernel", hip.hipModuleLaunchKernel),
        launch_address=address_of("hipModuleLaunchKernel"),
    )


def compile_for(architecture: str) -> bytes:
    program, action = Path(__file__).with_name("compiler.py"), f"compile it for {architecture}"
    command = [sys.executable, "-IS", str(program), *libraries.compiler(), *_options(architecture)]
    try:
        ran = subprocess.run(
            command, input=PackingKernel.source(), capture_output=True, timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(f"cannot run hiprtc to {action}: {error}") from None
    if ran.returncode or not ran.stdout:
        said = " ".join(ran.stderr.decode(errors="replace").split())[:500]
        raise DriverError(f"hiprtc cannot {action} (status {ran.returncode}): {said}")
    return ran.stdout


def _options(architecture: str) -> list[str]:
    # Without an architecture, hiprtc would open a runtime by its name to ask for one.
    options = f"--offload-arch={architecture} -O3 -DTABLE_WORDS={TABLE_WORDS} -D__grid_constant__="
    return options.split()


def _cached(architecture: str) -> bytes:
    """The kernel's code, cached on disk behind a digest, as the runtime crashes on damaged code."""
    version = check(invoke(hip.hipRuntimeGetVersion), "ask HIP's version")
    inputs = PackingKernel.source(), _options(architecture), version, libraries.mapped()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"packing-{_digest(repr(inputs).encode()).hex()}"
    path = Path(home, "xipc", name)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _digest(stored[32:]):
            return stored[32:]
    code = compile_for(architecture)
    with suppress(OSError):  # the next process then compiles it again
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as unready:
            Path(unready, name).write_bytes(_digest(code) + code)
            Path(unready, name).replace(path)
    return code


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
