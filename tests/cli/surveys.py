"""Surveys with chosen figures, and how they look."""

import io

from rich.console import Console

from xipc import Stats
from xipc.cli.survey import Process, Survey
from xipc.sharing.protocol.messages import Listed


def flow(count, *peers, name="frames", kind="channel", epoch=1, **figures):
    """Each of its items has 1 KiB."""
    depth = max((peer.lag for peer in peers), default=0)
    stats = Stats(count, count << 10, depth, list(peers), 1024, 4096, epoch, **figures)
    kinds = {each: each == kind for each in ("channel", "publisher", "queue")}
    return Listed(name, revoked=False, memory=[], holders=[], stats=stats, standby=False, **kinds)


def owner(*flows, pid=10, program="camera.py", problem=None):
    return Process(pid, program, "", list(flows), [], [], problem)


def survey(*processes):
    return Survey("/folder", list(processes))


def lines_of(shown, width=80):
    """With each run of spaces made one."""
    console = Console(file=io.StringIO(), width=width)
    console.print(shown)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
