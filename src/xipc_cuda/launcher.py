"""`xipc-mps`: a command and all its descendants under MPS, and the signals that are for them."""

import argparse
import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xipc.backend import XipcError
from xipc_cuda import mps

_SET_CHILD_SUBREAPER = 36
_ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FOR_THE_COMMAND = {signal.SIGUSR1, signal.SIGUSR2}
_FOR_ALL = {signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH}
_FAILED, _CANNOT_RUN, _NOT_FOUND = 125, 126, 127  # as `env` has them


class _Job:
    """This process's descendants, but for the children that it has already, and theirs.

    Those are the daemon's keeper, what a shell has left it, and as process 1 the daemon.
    """

    def __init__(self) -> None:
        self._others = set(_children()[os.getpid()])

    def __contains__(self, pid: object) -> bool:
        return pid in list(self)

    def __iter__(self) -> Iterator[int]:
        children = _children()
        found = [pid for pid in children[os.getpid()] if pid not in self._others]
        for pid in found:
            found += children[pid]
        return iter(found)

    def run(self, command: list[str]) -> int:
        """The command's exit status, once the last of them has ended."""
        wanted = _ENDINGS | _FOR_THE_COMMAND | _FOR_ALL
        awaited = {number for number in wanted if signal.getsignal(number) != signal.SIG_IGN}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited := awaited | {signal.SIGCHLD})
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            # In a session of its own, Ctrl-C reaches it only from here.
            first = os.posix_spawnp(
                command[0],
                command,
                os.environ,
                setsid=True,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            _say(f"cannot run {command[0]!r}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        status = None
        while status is None or list(self):
            if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
                self._pass_on(number, [first] if status is None else [])
            status = dict(_reap()).get(first, status)
        return status

    def _pass_on(self, number: int, command: list[int]) -> None:
        if number in _ENDINGS:
            try:
                mps.end_work_of(self)
            except (XipcError, OSError) as error:
                _say(f"{error}, so the signal may harm its other clients")
        for pid in command if number in _FOR_THE_COMMAND else self:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGSTOP if number == signal.SIGTSTP else number)
        if number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)


def _children() -> defaultdict[int, list[int]]:
    children = defaultdict[int, list[int]](list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # it has just gone
            parent = stat.read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(stat.parent.name))
    return children


def _reap() -> Iterator[tuple[int, int]]:
    """The children that have ended, with the status that a shell would give."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            yield ended[0], code if code >= 0 else 128 - code


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may have hung up
        print(f"xipc-mps: {text}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="xipc-mps",
        usage="%(prog)s COMMAND [ARGUMENT ...]",
        description="Run a command and its children under NVIDIA's MPS, so that their kernels "
        "share the GPU without taking turns. A fault or a kill of one can then harm them all.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args().command
    if not (command := given[given[:1] == ["--"] :]):
        parser.error("name a command")
    try:
        with mps.running():
            status = _Job().run(command)
    except (XipcError, OSError) as error:
        _say(str(error))
        status = _FAILED
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)
