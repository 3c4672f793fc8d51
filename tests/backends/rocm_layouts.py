"""A ROCm, and PyTorches that are no more than the way in which they load its runtime."""

import json
import shutil
import subprocess
import sys

IMPORT = "import ctypes, os; ctypes.CDLL(os.path.dirname(__file__) + '/lib/libc10_hip.so')"

PROGRAM = """
import ctypes, json, os, sys

def environment():
    names = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    return dict(os.environ), list(iter(iter(names).__next__, None))

before = environment()
for step in sys.argv[1:]:
    if step == "xipc":
        import xipc
        [status] = [status for status in xipc.backends() if status.name == "hip"]
    elif step == "hip-python":
        from hip import hip
        hip.hipGetDeviceCount()
    else:
        import torch
files = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
found = {name: sorted(f for f in files if f"/lib{name}" in f) for name in ("amdhip64", "hsa-")}
print(json.dumps({**found, "reason": status.reason, "kept": environment() == before}))
"""


def _pytorch(site, needed, rpath):
    folder = site / "torch" / "lib"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").write_text(IMPORT)
    empty = ["cc", "-shared", "-xc", "/dev/null", "-xnone"]
    subprocess.run([*empty, "-o", site / "stub", f"-Wl,-soname,{needed}"], check=True, timeout=60)
    linking = ["-Wl,--no-as-needed", site / "stub", f"-Wl,-rpath,{rpath}"]
    subprocess.run([*empty, *linking, "-o", folder / "libc10_hip.so"], check=True, timeout=60)
    return folder


def wheel(site, rocm, libraries=("amdhip64", "hiprtc")):
    """As on PyTorch's index: its own copies, named without their versions. Gives their folder."""
    folder = _pytorch(site, "libamdhip64.so", "$ORIGIN")
    for name in libraries:
        shutil.copy(rocm / "lib" / f"lib{name}.so", folder)
    return folder


def built_against(site, runtime):
    """As in ROCm's containers, where it is linked to an installed runtime."""
    return _pytorch(site, runtime.name, runtime.parent)


def loaded(steps, env):
    """What a process has mapped after those steps, and what xipc said of `hip`."""
    command = [sys.executable, "-c", PROGRAM, *steps]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["kept"], "the environment has changed"
    return found
