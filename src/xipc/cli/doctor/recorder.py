"""A pytest plugin that writes a line for each event at once, so that a crash loses none."""

import json
import os

import pytest

from xipc.cli.doctor.privacy import ending


def _write(**event: object) -> None:
    with open(os.environ["XIPC_RECORD"], "a", encoding="utf-8") as record:
        print(json.dumps(event), file=record)


def _name(node: str) -> str:
    return node.rpartition("::")[2]


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        _write(test=_name(item.nodeid), result="not run")


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(test=_name(nodeid), result="unfinished")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        _write(test=_name(report.nodeid), result="failed", detail=ending(report.longreprtext))
    elif report.skipped and isinstance(report.longrepr, tuple):
        _write(test=_name(report.nodeid), result="skipped", detail=report.longrepr[2])
    elif report.when == "call":
        _write(test=_name(report.nodeid), result="passed")
