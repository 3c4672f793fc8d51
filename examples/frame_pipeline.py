"""Two cameras, a detector, a recorder and a viewer, under a supervisor that restarts what dies.

Every stage is killed in turn, and the frames change size. Each stage writes a line for each frame
that it has dealt with, which is how the end of this file checks them.
"""

import itertools
import multiprocessing
import signal
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import torch

import xipc

CAMERAS, SIZES, RATE = ("left", "right"), [(240, 320), (720, 1280), (480, 640)], 30


def gpu_of(dev):
    return "cpu" if dev.backend == "host" else "cuda"


def camera(name, log):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # The slots are in pinned memory, so that stages with no GPU can join.
    with xipc.open() as dev, dev.sender(name, policy="latest", kind="pinned") as tx:
        for number in itertools.count():
            shape, level = SIZES[number // 20 % len(SIZES)], number % 256
            frame = torch.full((*shape, 3), level, dtype=torch.uint8, device=gpu_of(dev))
            print(tx.epoch, tx.send(frame, meta=level), file=log)
            time.sleep(1 / RATE)


def detector(name, log):
    """Pairs each left frame with the right one that is nearest in time."""
    with xipc.open() as dev:
        left = dev.receiver("left", reconnect=True)
        right = dev.receiver("right", backlog=4, reconnect=True)
        recent = deque(maxlen=4)
        for message in left.messages("torch"):
            while right.poll():
                with right.recv("torch") as other:
                    recent.append((other.time, other.data.to(gpu_of(dev))))
            when, partner = min(recent, key=lambda r: abs(r[0] - message.time), default=(0, None))
            if abs(when - message.time) < 1 / RATE:
                brightest = max(message.data.to(gpu_of(dev)).max(), partner.max())
                print(int(brightest), file=log)


def recorder(name, log):
    """It has no GPU, and gets every frame."""
    with xipc.open("host") as dev:
        cameras = [dev.receiver(c, policy="block", reconnect=True, copy=False) for c in CAMERAS]
        while True:
            for rx in xipc.wait(cameras):
                if rx.poll():
                    with rx.recv("numpy") as message:
                        frame = message.data
                        whole = frame.min() == frame.max() == message.meta
                        print(message.epoch, message.seq, len(frame), whole, file=log)


def viewer(name, log):
    """It is slow, gets the newest frame, and holds nobody up."""
    with xipc.open("host") as dev, dev.receiver("left", reconnect=True) as rx:
        for message in rx.messages("numpy"):
            print(message.seq, file=log)
            time.sleep(3 / RATE)


STAGES = {"left": camera, "right": camera} | {f.__name__: f for f in (detector, recorder, viewer)}


def run_stage(name, folder):
    torch.set_num_threads(1)
    with open(folder / name, "a", buffering=1) as log:
        STAGES[name](name, log)


class Supervisor:
    def __init__(self, folder):
        self.folder, self.running = folder, {}
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["torch", "xipc"])

    def lines(self, name):
        (path := self.folder / name).touch()
        return [tuple(line.split()) for line in path.read_text().splitlines()]

    def until(self, done, names):
        """Keep those stages running, and start any that is not."""
        deadline = time.monotonic() + 120
        while not done():
            for name in names:
                if name not in self.running or not self.running[name].is_alive():
                    start = {"target": run_stage, "args": (name, self.folder), "daemon": True}
                    self.running[name] = self.context.Process(name=name, **start)
                    self.running[name].start()
            if time.monotonic() > deadline:
                sys.exit("the pipeline has stopped")
            time.sleep(0.05)

    def until_all_have_worked(self):
        before = {name: len(self.lines(name)) for name in STAGES}
        self.until(lambda: all(len(self.lines(n)) > before[n] + 15 for n in STAGES), STAGES)

    def end(self, name, how):
        getattr(self.running[name], how)()
        self.running[name].join()


def main(folder):
    supervisor = Supervisor(folder)
    for name in STAGES:
        supervisor.until_all_have_worked()
        supervisor.end(name, "kill")
    supervisor.until_all_have_worked()
    for name in CAMERAS:
        supervisor.end(name, "terminate")

    def recorded():
        return {line[:2] for line in supervisor.lines("recorder")}

    last = {supervisor.lines(name)[-1] for name in CAMERAS}
    supervisor.until(lambda: last <= recorded(), ["recorder"])
    got, frames, missed = recorded(), supervisor.lines("recorder"), 0
    for name in CAMERAS:  # from the frame at which the first recorder joined
        since = itertools.dropwhile(lambda sent: sent not in got, supervisor.lines(name))
        missed += sum(sent not in got for sent in since)
    sizes, torn = len({line[2] for line in frames}), sum(line[3] != "True" for line in frames)
    print(f"killed and restarted {len(STAGES)} stages")
    print(f"{len(frames)} frames of {sizes} sizes recorded, {missed} missed, {torn} torn")
    print(f"{len(supervisor.lines('detector'))} pairs, {len(supervisor.lines('viewer'))} viewed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        main(Path(logs))
