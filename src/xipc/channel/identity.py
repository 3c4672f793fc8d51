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
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
"""Such a variable has no digest of its own, against which the sender could test guesses."""


def identify() -> tuple[str, frozenset[bytes]]:
    """The stage, and which copy of it this is.

    A stage is a program and its function that opens the receiver; a restart changes neither. A copy
    is its traits: a digest of each thing that a supervisor may give each its own of, and one of
    them all. A restart may change some of those.
    """
    code = frame.f_code if (frame := users_frame()) else None
    function = f"{os.path.basename(code.co_filename)} {code.co_qualname}" if code else ""
    stage = printable(f"{listing.introduce().program} {function}")
    variables = sorted(item for item in os.environ.items() if item[0] not in _NEW_AT_EACH_START)
    folder, given = os.path.realpath("/proc/self/cwd"), [*_given_by_a_parent(), *sys.argv]
    traits = [
        (variables, folder, given),
        folder,
        *enumerate(given),
        *(item for item in variables if not _SECRET.search(item[0])),
        len(given),  # these two tell of what it was not given
        [name for name, _ in variables],
    ]
    digests = (hashlib.blake2b(ascii((stage, each)).encode(), digest_size=8) for each in traits)
    return stage, frozenset(each.digest() for each in digests)


def _given_by_a_parent() -> list[object]:
    """A `multiprocessing.Process`'s name, and those of its arguments that a restart can repeat."""
    process = multiprocessing.current_process()
    arguments = *getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()
    plain = (each for each in arguments if isinstance(each, str | int | PurePath))
    return [_NUMBERED.sub("", process.name), *plain]
