"""Stands in for nvidia-cuda-mps-control. It notes each command in the file STANDIN_MPS_LOG.

One process is both daemon and server. A client is a live process that has a file `client-PID` in
the pipe folder. STANDIN_MPS_FAULT makes one thing go wrong.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

folder = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/nowhere"))
pid_file, fault = folder / "nvidia-cuda-mps-control.pid", os.environ.get("STANDIN_MPS_FAULT")


def note(line):
    with open(os.environ["STANDIN_MPS_LOG"], "a") as log:
        print(line, file=log)


def clients():
    for path in folder.glob("client-*"):
        with suppress(OSError):
            if Path(f"/proc/{path.name[7:]}/cmdline").read_bytes():
                yield path.name[7:]


def start():
    note(f"start {os.environ.get('CUDA_VISIBLE_DEVICES', '')}".strip())
    if fault == "start":
        sys.exit("An instance of this daemon is already running")
    pid_file.touch()
    if daemon := os.fork():
        pid_file.write_text(str(daemon))
        return
    os.setsid()
    os.closerange(0, 3)
    end = time.monotonic() + 120
    while pid_file.exists() and time.monotonic() < end:
        time.sleep(0.02)
    os._exit(0)


def obey(command, *arguments):
    if command == "get_server_list":
        print(os.getppid() + 2**22 if fault == "container" else pid_file.read_text())
    elif command == "get_client_list":
        print(*clients(), sep="\n")
    elif command == "terminate_client":
        time.sleep(0.2)  # a signal that did not wait for this would be noted first
        note(f"terminate_client {arguments[1]}")
        print(806 if fault == "terminate" else 0)
    elif command == "quit":
        while not arguments and list(clients()):
            time.sleep(0.02)
        note(f"quit, with {len(list(clients()))} clients")
        pid_file.unlink()
    else:
        note(f"unknown: {command}")


if sys.argv[1:] == ["-d"]:
    start()
elif not pid_file.exists():
    sys.exit("Cannot find MPS control daemon process")
else:
    for line in sys.stdin:
        obey(*line.split())
