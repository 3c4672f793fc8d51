"""A camera streams to a slow detector, which always gets the newest frame, and gets it whole."""

import multiprocessing
import time

import torch

import xipc

SHAPE, FRAMES = (480, 640, 3), 200


def detector():
    with xipc.open() as dev, dev.receiver("camera") as rx:
        seen = torn = 0
        for message in rx.messages(framework="torch", timeout=60):
            torn += bool((message.data != message.meta["level"]).any())
            seen += 1
            time.sleep(0.01)
        print(f"{seen} frames seen, {rx.dropped} dropped, {torn} torn")


def camera():
    with xipc.open() as dev, dev.sender("camera", slot_bytes=1 << 20, policy="latest") as tx:
        tx.wait_for_receivers(1, timeout=60)
        for level in range(FRAMES):
            with tx.reserve(SHAPE, torch.uint8, {"level": level}, framework="torch") as frame:
                frame.fill_(level)
            time.sleep(0.001)


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=detector)
    process.start()
    camera()
    process.join()
