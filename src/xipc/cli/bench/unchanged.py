"""One `torch.multiprocessing` program, with and without `xipc.integrations.torch.install()`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

import xipc
from xipc.cli.bench.sharing import needs_to_kill, torch_and_place
from xipc.cli.bench.timing import Skipped, Timing, summarise
from xipc.cli.partner import PATIENCE, PartnerError, on_cpu

_ROUTES = "xipc", "torch.multiprocessing"


def unchanged(dev: xipc.Device, quick: bool) -> Iterator[Timing]:
    place = torch_and_place(dev)[1]
    if on_cpu(dev):
        raise Skipped("install() leaves ordinary CPU tensors to PyTorch")
    needs_to_kill(dev)
    items, kills = (20, 1) if quick else (1000, 20)
    found = {}
    for route in _ROUTES:
        program = [sys.executable, "-m", f"{__package__}.queue_program", route, place]
        result = subprocess.run(
            [*program, str(items), str(kills)],
            env={**os.environ, "XIPC_BACKEND": dev.backend},
            capture_output=True,
            text=True,
            timeout=5 * PATIENCE,
        )
        if result.returncode:
            raise PartnerError(f"the program failed by {route}'s route: {result.stderr[-2000:]}")
        found[route] = json.loads(result.stdout)
    for kind, work in (("bare", "new tensors"), ("filled", "new tensors and kernels")):
        for route in _ROUTES:
            yield summarise(f"An unchanged queue of {work}", route, found[route][kind])
    for route in _ROUTES:
        work = f"Start and kill a consumer, {kills} times"
        yield summarise(work, route, found[route]["lives"], found[route]["lost"])
