"""Builds released commits from git history, each into a virtual environment of its own.

python tests/releases.py    # builds them ahead of the tests, and prints their interpreters
"""

import fcntl
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

COMMITS = ["2284a7d4c6dd9c81d8ebc79145001c96aa559c33"]
"""Every release, oldest first. Add to it, and take nothing away."""

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "releases"


class ReleaseError(Exception):
    """A release could not be built."""


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def source(self):
        return self.folder / "source"

    @property
    def venv(self):
        return self.folder / "venv"

    @property
    def python(self):
        """The command. It ignores PYTHONPATH, the user's packages and the working folder."""
        return [str(self.venv / "bin" / "python"), "-I"]


def git(*args):
    return _run("git", "-C", ROOT, *args)


def build(commit):
    """The release, with its `cuda` backend, NumPy, and dependencies of its own."""
    try:
        git("cat-file", "-e", f"{commit}^{{commit}}")
    except ReleaseError as error:
        raise ReleaseError(
            f"release {commit} is not in this checkout's history. In a shallow clone, run "
            f"`git fetch --unshallow`; outside git, test a full clone instead.\n{error}"
        ) from None
    release = Release(BUILD / f"{commit[:12]}-{sys.implementation.cache_tag}")
    ready = release.folder / "ready"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(f"{release.folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # each step of the holder has a time limit
        if not (ready.exists() and os.path.exists(release.python[0])):
            shutil.rmtree(release.folder, ignore_errors=True)
            _install(commit, release)
            ready.touch()
    return release


def _install(commit, release):
    release.source.mkdir(parents=True)
    _run("tar", "-x", "-C", release.source, feed=git("archive", commit))
    _run(sys.executable, "-m", "venv", "--without-pip", release.venv)
    pip = [sys.executable, "-m", "pip", "--python", release.python[0]]
    _run(*pip, "install", "-q", release.source, release.source / "src" / "xipc_cuda", "numpy")


def _run(*command, feed=b""):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, input=feed, env=env, capture_output=True, timeout=600)
    if result.returncode:
        said = result.stderr.decode(errors="replace")
        raise ReleaseError(f"`{' '.join(map(str, command))}` failed:\n{said}")
    return result.stdout


if __name__ == "__main__":
    for commit in COMMITS:
        print(*build(commit).python)
