"""NVIDIA's Multi-Process Service, as its control program drives it."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xipc.backend import XipcError
from xipc_cuda import CudaBackend

CONTROL = "nvidia-cuda-mps-control"
_PATIENCE = 30
_LONGEST_FOLDER = 80  # a socket's path has at most 107 bytes

# It outlives this process, however that ends. A plain `quit` waits until the clients have gone.
_KEEPER = f"""
trap '' PIPE
{CONTROL} -d </dev/null >"$CUDA_MPS_PIPE_DIRECTORY/start.log" 2>&1
echo
read options
echo quit $options | {CONTROL} >/dev/null
rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
"""


def _ask(command: str) -> list[str]:
    """The words of the answer, from the daemon that the environment names."""
    try:
        done = subprocess.run(
            CONTROL, input=f"{command}\n", capture_output=True, text=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"MPS did not answer {command!r} in {_PATIENCE} s") from None
    if done.returncode:
        raise XipcError(f"MPS refused {command!r}: {(done.stdout + done.stderr).strip()}")
    return done.stdout.split()


def _is_running() -> bool:
    with suppress(XipcError):
        _ask("get_server_list")
        return True
    return False


@contextmanager
def running() -> Iterator[None]:
    """Point the environment at the daemon that is there, or else at one for this block alone."""
    if shutil.which(CONTROL) is None:
        raise XipcError(f"{CONTROL} is not on the PATH; it comes with NVIDIA's driver")
    if _is_running():
        yield
        return
    _name_the_gpus_by_uuid()
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER - len("/xipc-mps-12345678"):
        raise XipcError("the temporary folder's path is too long for a socket; set TMPDIR")
    folder = os.environ["CUDA_MPS_PIPE_DIRECTORY"] = tempfile.mkdtemp(prefix="xipc-mps-")
    logs = os.environ.setdefault("CUDA_MPS_LOG_DIRECTORY", folder)
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    keeper = subprocess.Popen(
        ["/bin/sh", "-c", _KEEPER], stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True
    )
    options = b""
    try:
        assert keeper.stdout is not None
        keeper.stdout.readline()
        if not _is_running():
            said = _last_line(Path(folder, "start.log")) or _last_line(Path(logs, "control.log"))
            raise XipcError(f"MPS did not start: {said or 'it gave no reason'}")
        yield
        options = b"-t 10\n"  # a server whose client was killed may never end by itself
    finally:
        try:
            keeper.communicate(options, _PATIENCE)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"MPS has yet to stop; its pipes are in {folder}") from None


def end_work_of(processes: Container[int]) -> None:
    """Have MPS end the GPU work of those that are its clients. They can then be killed safely."""
    asked, failures = set[tuple[str, str]](), list[str]()
    while clients := {each for each in _clients() if int(each[1]) in processes} - asked:
        asked |= clients
        for server, client in sorted(clients):
            try:
                answer = " ".join(_ask(f"terminate_client {server} {client}"))
            except (XipcError, TimeoutError) as error:
                answer = str(error)
            if answer != "0" and (server, client) in _clients():
                failures.append(f"process {client} ({answer})")
    if failures:
        raise XipcError(f"MPS did not end the work of {' and '.join(failures)}")


def _clients() -> Iterator[tuple[str, str]]:
    for server in filter(str.isdecimal, _ask("get_server_list")):
        if not _last_line(Path(f"/proc/{server}/comm")).startswith("nvidia-cuda-mps"):
            raise XipcError("the MPS server is in another container, whose process ids differ")
        for client in filter(str.isdecimal, _ask(f"get_client_list {server}")):
            yield server, client


def _name_the_gpus_by_uuid() -> None:
    """A daemon numbers its GPUs from 0, and its clients would apply the same indexes to those."""
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    from_zero = ",".join(map(str, range(given.count(",") + 1)))
    if re.match(r"\s*\d", given) and given != from_zero:
        # The driver's threads inherit this mask, and so leave the signals to the main one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            uuids = [device.uuid for device in CudaBackend().devices()]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)


def _last_line(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip().rpartition("\n")[2]
    return ""
