"""The time and extra memory of a restart and of a push, beside vLLM's own load, in one run.

Memory is the whole machine's anonymous and shared pages, so keep it otherwise idle.
"""

import os
import re
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import xipc
from servers import RESIDENT, SMALL_MODEL, TRANSFER, Vllm, check_runs

MIB, REPEATS = 1 << 20, 5
SETTLE = 2.5  # for what came before to have given its memory back


def used():
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(lines[key].split()[0]) << 10 for key in ("AnonPages", "Shmem"))


def row(work, seconds, nbytes, more=""):
    print(f"| {work} | {seconds:.2f} s{more} | {nbytes / MIB:,.0f} MiB |", flush=True)


def start(stack, work, *flags):
    time.sleep(SETTLE)
    before, engine = used(), Vllm(SMALL_MODEL, *TRANSFER, *flags)
    stack.callback(engine.kill)
    whole = engine.ready() and time.monotonic() - engine.started
    load = float(re.search(r"Model loading took .* and (\S+) seconds", engine.log())[1])
    row(work, load, used() - before, f", of a start of {whole:.0f} s")
    return engine


def repeat(work, call):
    times, peaks = [], []
    for _ in range(REPEATS):
        time.sleep(SETTLE)
        samples, done = [used()], threading.Event()

        def watch(samples=samples, done=done):
            while not done.wait(0.005):
                samples.append(used())

        (watcher := threading.Thread(target=watch)).start()
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
        done.set()
        watcher.join()
        peaks.append(max(samples) - samples[0])
    row(work, statistics.median(times), statistics.median(peaks))


def main():
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    nbytes = sum(each.nbytes for each in model.parameters())
    print(
        f"{SMALL_MODEL}, {nbytes / MIB:.0f} MiB\n\n| Work | Time | Extra memory |\n|---|---:|---:|"
    )
    with ExitStack() as stack:
        engine = start(stack, "vLLM's own load")
        reload = partial(engine.http.post, "collective_rpc", method="reload_weights")
        repeat("vLLM's own reload, from the page cache", reload)
        with torch.no_grad():
            model.model.norm.weight.mul_(0.9)
        for work, lock_step in (("A push by version", False), ("A push in lock-step", True)):
            repeat(
                work, partial(xipc.integrations.vllm.push, model, engine.url, lock_step=lock_step)
            )
            check_runs(engine, model)
    with ExitStack() as stack:
        first = start(stack, "`--load-format xipc`, the first engine", *RESIDENT)
        later = start(stack, "`--load-format xipc`, a later one", *RESIDENT)
        assert later.next_token() == first.next_token()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XIPC_DIR=folder, XIPC_BACKEND="host")
        main()
