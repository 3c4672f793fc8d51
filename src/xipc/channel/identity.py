"""How a sender knows a receiver again, when a supervisor has restarted its process."""

import hashlib
import multiprocessing
import os
import re
import sys
from pathlib import PurePath

from xipc.service.failures import users_frame
from xipc.sharing.exporting import listing
from xipc.sharing.protocol.messages import printable

_NEW_AT_EACH_START = {"INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID", "WATCHDOG_PID"}
"""systemd's variables."""
_NUMBERED = re.compile(r"^\w*(Process|PoolWorker)-[\d:]+$")
"""What `multiprocessing` calls a process that was given no name."""


def identify() -> tuple[str, str]:
    """The stage, and which copy of it this is.

    A stage is a program and its function that opens the receiver; a restart changes neither. A copy
    is a digest of all that a supervisor may give each its own of. A restart may change that too.
    """
    code = frame.f_code if (frame := users_frame()) else None
    function = f"{os.path.basename(code.co_filename)} {code.co_qualname}" if code else ""
    stage = printable(f"{listing.introduce().program} {function}")
    variables = sorted(item for item in os.environ.items() if item[0] not in _NEW_AT_EACH_START)
    given = stage, sys.argv, variables, os.path.realpath("/proc/self/cwd"), _given_by_a_parent()
    return stage, hashlib.sha256(ascii(given).encode()).hexdigest()


def _given_by_a_parent() -> list[object]:
    """A `multiprocessing.Process`'s name, and those of its arguments that a restart can repeat."""
    process = multiprocessing.current_process()
    arguments = *getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()
    plain = (each for each in arguments if isinstance(each, str | int | PurePath))
    return [_NUMBERED.sub("", process.name), *plain]
