"""Skipping a test for what this machine lacks, except where it must lack nothing."""

import os
import subprocess
from typing import NoReturn

import pytest

from xipc.contract.peer import DEADLINE


def lacking(reason: str) -> NoReturn:
    """CI sets the variable, so that a program which goes missing there takes no test with it."""
    if os.environ.get("XIPC_TESTS_LACK_NOTHING"):
        pytest.fail(reason)
    pytest.skip(reason)


def need_to_run(*command: str) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    except FileNotFoundError:
        lacking(f"{command[0]} is not installed")
    if result.returncode:
        lacking(f"{command[0]} does not work here: {result.stderr.strip()}")
