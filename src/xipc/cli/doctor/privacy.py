"""Taking out of a report what says who made it, and what they would not want to publish."""

import os
import pwd
import re
import socket
import sys
from contextlib import suppress

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SHORTEST_SECRET = 6
_MOST_TEXT = 4000
# These are xipc's own words, which a user's name, such as "test" or "host", must not garble.
_VOCABULARY = {"name", "result", "backend", "case", "work", "method", "setting"}
_PATTERNS = {
    r"(?<=://)[^/\s@]+@": "",  # a URL's user and password
    r"\bxipc:\d+:[\w.=+!-]+(:[\w-]+)*": "<handle>",
    r"\b(GPU|MIG)-[0-9a-f-]{16,}": "<uuid>",
    r"(?<=/home/)[^/\s]+": "<user>",
}


def scrubbed(report: object) -> object:
    replacements = _replacements()

    def scrub(value: object) -> object:
        if isinstance(value, dict):
            return {
                key: "<uuid>" if key == "uuid" else item if key in _VOCABULARY else scrub(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return list(map(scrub, value))
        if isinstance(value, str):
            for pattern, replacement in replacements:
                value = re.sub(pattern, replacement, value, flags=re.IGNORECASE)
        return value

    return scrub(report)


def _replacements() -> list[tuple[str, str]]:
    private = {sys.prefix: "<python>", os.path.expanduser("~"): "~"}
    with suppress(OSError):
        private.setdefault(os.getcwd(), "<here>")
    private |= dict.fromkeys([host := socket.gethostname(), host.partition(".")[0]], "<host>")
    private |= dict.fromkeys(_user_names(), "<user>")
    words = [
        (rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", private[word])
        for word in sorted(private, key=len, reverse=True)
        if word.strip("/")
    ]
    secrets = [
        (re.escape(value), "<secret>")
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    return [*secrets, *words, *_PATTERNS.items()]


def _user_names() -> list[str]:
    names = [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")]
    with suppress(KeyError):
        entry = pwd.getpwuid(os.getuid())
        names += entry.pw_name, entry.pw_gecos.partition(",")[0]
    return names


def ending(text: str) -> str:
    """The end of `text`, in whole lines: half of a name or a secret would escape scrubbing."""
    return text if len(text) <= _MOST_TEXT else text[-_MOST_TEXT:].partition("\n")[2]
