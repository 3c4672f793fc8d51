"""Free-threaded Python is refused at install. Under gevent, xipc runs and warns of its limits."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cmake
import pytest

from standins import ROOT

CMAKE = Path(cmake.CMAKE_BIN_DIR) / "cmake"


@pytest.mark.parametrize("gil_disabled", [0, 1])
def test_the_build_refuses_a_python_whose_configuration_is_free_threaded(tmp_path, gil_disabled):
    """It runs what precedes `project`, as a script, so that it needs no compiler or download."""
    lines = (ROOT / "CMakeLists.txt").read_text().partition("\nproject(")[0].splitlines()
    (tmp_path / "check.cmake").write_text("\n".join(lines[1:]))  # any version of CMake will do
    (tmp_path / "config.py").write_text(f"build_time_vars = {{'Py_GIL_DISABLED': {gil_disabled}}}")
    result = subprocess.run(
        [CMAKE, f"-DPython_EXECUTABLE={sys.executable}", "-P", tmp_path / "check.cmake"],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "_PYTHON_SYSCONFIGDATA_NAME": "config"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    said = " ".join(result.stderr.split())
    assert result.returncode == gil_disabled, said
    for words in ("does not support free-threaded Python", "relies on the GIL", "standard build"):
        assert (words in said) == bool(gil_disabled)


EXPORTER = """
from gevent import monkey
monkey.patch_all()
import gevent, xipc

with xipc.open("host") as dev, xipc.open("host"):
    buffer, signal = dev.alloc(4), dev.signal()
    buffer.write(b"data")
    dev.export(signal, "signal")
    handle = dev.export(buffer, "buffer", once=True)
    gevent.get_hub().threadpool.apply(signal.wait, (1, 20))
    dev.wait_released(handle, 20)
    with dev.import_("reply", timeout=20) as reply:
        print(reply.read())
    signal.set(2)
    gevent.get_hub().threadpool.apply(signal.wait, (3, 20))
"""


def test_under_gevent_it_shares_both_ways_and_warns_once(dev, python):
    reply = dev.alloc(5)
    reply.write(b"reply")
    handle = dev.export(reply, "reply", once=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(python, "-W", "always::RuntimeWarning", "-c", EXPORTER, timeout=30)
        with dev.import_("signal", timeout=20) as signal:
            with dev.import_("buffer", timeout=20) as buffer:
                assert buffer.read() == b"data"
            signal.set(1)
            signal.wait(2, 20)
            dev.wait_released(handle, 10)  # while it lives, so its clean-up has run
            signal.set(3)
        result = running.result()
    assert (result.returncode, result.stdout) == (0, "b'reply'\n"), result.stderr
    assert result.stderr.count("RuntimeWarning: ") == 1
    assert "threads are greenlets" in result.stderr


@pytest.mark.parametrize(
    ("spared", "warning"),
    [
        ("thread queue", "gevent has patched select, socket, so"),
        ("thread queue select socket", ""),
    ],
)
def test_real_threads_are_warned_of_only_if_they_would_use_gevents_modules(python, spared, warning):
    options = dict.fromkeys(spared.split(), False)
    script = f"import gevent.monkey as m; m.patch_all(**{options}); import xipc; xipc.open('host')"
    result = python("-c", script, timeout=30)
    assert result.returncode == 0, result.stderr
    assert warning in result.stderr if warning else not result.stderr
