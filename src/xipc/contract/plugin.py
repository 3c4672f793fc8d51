"""The suites' options and markers. pytest reads options before a `--pyargs` package's conftest."""

from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("xipc")
    group.addoption(
        "--xipc-backend",
        metavar="NAME",
        default="auto",
        help="the backend that xipc.contract and xipc.stress test (default: auto)",
    )
    group.addoption("--xipc-long", action="store_true", help="run xipc.stress at its full size")
    group.addoption("--xipc-seed", type=int, default=0, help="the seed of xipc.stress (default: 0)")


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "asan: run it under AddressSanitizer and UndefinedBehaviorSanitizer too",
        "tsan: run it under ThreadSanitizer too",
        "relay: run it under AddressSanitizer on a ROCm whose waits the rescue thread must relay",
        "long_only: the sanitizers run it only with --xipc-long",
    ):
        config.addinivalue_line("markers", marker)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    figures = [
        f"{report.head_line}: {text}"
        for report in reports
        for name, text in getattr(report, "user_properties", ())
        if name == "xipc"
    ]
    if figures:
        terminalreporter.section("xipc's figures")
        terminalreporter.line("\n".join(sorted(figures)))
