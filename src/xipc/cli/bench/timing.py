"""One row of the report."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass


class Skipped(Exception):
    """Why a case cannot run here."""


@dataclass(frozen=True)
class Timing:
    work: str
    method: str
    seconds: float
    """The median."""
    p99_seconds: float | None
    samples: int
    extra_gpu_bytes: int | None
    busy_share: float | None = None
    """For work that is meant to keep a stream busy: how often a probe found that it did."""


def summarise(
    work: str, method: str, samples: Sequence[float], extra_gpu_bytes: int | None = None
) -> Timing:
    p99 = statistics.quantiles(samples, n=100)[-1] if len(samples) >= 1000 else None
    return Timing(work, method, statistics.median(samples), p99, len(samples), extra_gpu_bytes)


def rows(work: str, samples: Mapping[str, Sequence[float]], warm_up: int = 0) -> Iterator[Timing]:
    """A row for each method, less its first `warm_up` samples."""
    return (summarise(work, method, times[warm_up:]) for method, times in samples.items())


def spelled(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:,.1f} ms" if seconds >= 2e-3 else f"{seconds * 1e6:,.1f} µs"
