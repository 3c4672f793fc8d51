"""Keeping a process to one HIP runtime.

PyTorch's ROCm wheel brings its own, and hip-python would open the one in /opt/rocm by its path.
Each would take the other's memory and streams for a stranger's, and order would be lost silently.
"""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rocm.bindings.util import paths


def mapped() -> list[str]:
    """The runtimes that are in this process."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    files = (os.fsdecode(line.split(maxsplit=5)[5]) for line in lines if b"/libamdhip64" in line)
    return list(dict.fromkeys(files))


def conflict() -> str | None:
    if len(runtimes := mapped()) < 2:
        return None
    return (
        f"this process has loaded more than one HIP runtime, {' and '.join(runtimes)}, and "
        "neither knows the other's memory or streams. Import the framework before anything else "
        "that uses HIP, or install builds that use one ROCm"
    )


def runtime_to_use() -> str | None:
    """The runtime to load. With `None`, hip-python tries ROCm's wheels, ROCM_PATH and so on."""
    return next(iter(mapped()), None) or _pytorchs()


def compiler() -> tuple[str, str]:
    """The runtime, and the hiprtc that came with it."""
    runtime = mapped()[0]
    return runtime, _first_in(Path(runtime).parent, "libhiprtc.so*") or "libhiprtc.so"


@contextmanager
def loading(library: str | None) -> Iterator[None]:
    """Make hip-python open `library`, if a call within the block makes it load one."""
    usual = paths.get_library_path
    if library is not None:
        paths.get_library_path = lambda name: os.fsencode(library)
    try:
        yield
    finally:
        paths.get_library_path = usual


def _pytorchs() -> str | None:
    """The runtime that `import torch` would load, found without importing it."""
    # An imported PyTorch has already loaded any runtime that it will use.
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent / "lib"
    if bundled := _first_in(folder, "libamdhip64*.so*"):
        return bundled
    # With ROCm's own wheels, PyTorch loads their runtime first, and so does hip-python.
    if not (user := folder / "libc10_hip.so").exists() or importlib.util.find_spec("rocm_sdk"):
        return None
    # It was built against an installed ROCm. With this setting the loader lists what it would load.
    env = {**os.environ, "LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": f"./{user.name}"}
    listing = subprocess.run([sys.executable], env=env, cwd=folder, capture_output=True).stdout
    found = re.search(rb"libamdhip64\S* => (.+) \(0x", listing)
    return str(folder / os.fsdecode(found[1])) if found else None


def _first_in(folder: Path, pattern: str) -> str | None:
    return min(map(str, folder.glob(pattern)), default=None)
