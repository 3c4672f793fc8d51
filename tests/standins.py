"""Builds the test drivers, and runs a command on them.

python tests/standins.py cuda COMMAND...
python tests/standins.py hip-VERSION COMMAND...
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "drivers"
BUILD = SOURCES.parent.parent / "build" / "drivers"
HAS_GPU = os.path.exists("/dev/nvidiactl")


def build(name, library):
    """The folder that holds `library`, compiled from drivers/NAME."""
    sources = sorted((SOURCES / name).iterdir())
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    target = BUILD / f"{name}-{digest[:12]}" / "lib" / library
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        unready = target.with_name(str(os.getpid()))
        flags = ["-shared", "-fPIC", "-O1", "-g", "-Wall", "-pthread", "-Wl,-Bsymbolic"]
        units = [source for source in sources if source.suffix == ".c"]
        command = ["cc", *flags, f"-Wl,-soname,{library}", *units, "-ldl", "-o", unready]
        subprocess.run(command, check=True, timeout=300)
        unready.rename(target)
    return target.parent


def standin_cuda():
    """The environment in which cuda-python loads the stand-in, GPU or not."""
    folders = [str(build("cuda", "libcuda.so.1")), os.environ.get("LD_LIBRARY_PATH", "")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def cuda():
    """The real driver where there is a GPU, else the stand-in."""
    return {} if HAS_GPU else standin_cuda()


def hip(version, under=cuda):
    """The environment in which hip-python loads the library that forwards to libcuda."""
    rocm = build("hip", "libamdhip64.so").parent
    return {**under(), "ROCM_PATH": str(rocm), "FORWARD_HIP_VERSION": version}


if __name__ == "__main__":
    environment = cuda() if sys.argv[1] == "cuda" else hip(sys.argv[1].removeprefix("hip-"))
    os.execvpe(sys.argv[2], sys.argv[2:], {**os.environ, **environment})
