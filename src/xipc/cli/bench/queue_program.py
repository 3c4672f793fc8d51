"""An ordinary `torch.multiprocessing` program, for `unchanged.py` to run with and without xipc.

Its arguments are the route, the device, and how many items to time and consumers to kill.
"""

import json
import multiprocessing
import os
import sys
import threading
import time
from typing import Any

import torch

PATIENCE = 120.0
_DEPTH, _REPEATS = 8, 5
_HELD, _ELEMENTS = 4, 1 << 22

context = multiprocessing.get_context("forkserver")


def _end_with_the_program() -> None:
    """An interrupted benchmark kills this program, and a consumer would wait for it for ever."""

    def watch() -> None:
        if program := multiprocessing.parent_process():
            program.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _consume(items: Any, verdicts: Any) -> None:
    _end_with_the_program()
    for count, filled in iter(items.get, None):
        wrong: Any = 0
        for number in range(count):
            item = items.get()
            wrong += item["n"] != number or item["ids"].shape != (1 + number % 500,)
            if filled:
                wrong += (item["pixels"] != number).sum() + (item["ids"] != number).sum()
        verdicts.put(int(wrong))


def stream_items(place: str, count: int) -> dict[str, list[float]]:
    items, verdicts = context.Queue(_DEPTH), context.Queue()
    (consumer := context.Process(target=_consume, args=(items, verdicts), daemon=True)).start()
    samples: dict[str, list[float]] = {"filled": [], "bare": []}
    for kind in [*samples] * (1 + _REPEATS):
        start, filled = time.perf_counter(), kind == "filled"
        items.put((count, filled), timeout=PATIENCE)
        for number in range(count):
            pixels = torch.empty(3, 224, 224 + number % 97, device=place)
            ids = torch.empty(1 + number % 500, dtype=torch.int64, device=place)
            if filled:
                pixels.fill_(number)
                ids.fill_(number)
            items.put({"pixels": pixels, "ids": ids, "n": number}, timeout=PATIENCE)
        if verdicts.get(timeout=PATIENCE):
            sys.exit("it delivered wrong values")
        samples[kind].append((time.perf_counter() - start) / count)
    items.put(None)
    consumer.join(PATIENCE)
    return {kind: times[1:] for kind, times in samples.items()}  # the first warms up


def _hold(items: Any, verdicts: Any) -> None:
    _end_with_the_program()
    held = [items.get() for _ in range(_HELD)]
    verdicts.put(all(bool(tensor.eq(1).all()) for tensor in held))
    time.sleep(PATIENCE)


def kill_consumers(place: str, count: int) -> tuple[list[float], int]:
    """Each dies holding some tensors, with as many unread. Gives the bytes that never come back."""
    before, samples = _in_use(), []
    for _ in range(count):
        start, items, verdicts = time.perf_counter(), context.Queue(), context.Queue()
        (consumer := context.Process(target=_hold, args=(items, verdicts), daemon=True)).start()
        for _ in range(2 * _HELD):
            items.put(torch.ones(_ELEMENTS, device=place))
        if not verdicts.get(timeout=PATIENCE):
            sys.exit("it delivered wrong values")
        consumer.kill()
        consumer.join(PATIENCE)
        items.close()
        samples.append(time.perf_counter() - start)
    time.sleep(3)
    return samples, _in_use() - before


def _in_use() -> int:
    if not torch.cuda.is_available():
        return 0
    torch.cuda.ipc_collect()
    return int(torch.cuda.memory_allocated())


if __name__ == "__main__":
    route, device, how_many, kills = sys.argv[1:]
    if route == "xipc":
        import xipc.integrations.torch

        xipc.integrations.torch.install()
    context.set_forkserver_preload(["torch", "xipc"])
    streamed = stream_items(device, int(how_many))
    time.sleep(0.5)  # for the last items to be freed
    lives, lost = kill_consumers(device, int(kills))
    print(json.dumps({**streamed, "lives": lives, "lost": lost}))
