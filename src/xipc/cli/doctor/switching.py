"""What it costs that a GPU switches between two processes' kernels."""

import statistics
import time

import xipc

_ROUNDS, _NBYTES = 100, 4096


def time_turns(dev: xipc.Device, outward: str, inward: str, asks: bool, patience: float) -> float:
    """The median time to send a message and get one back, each of which a kernel has packed.

    With the same name twice, this process answers itself.
    """
    with_gaps = dev.alloc(2 * _NBYTES).view(_NBYTES, "uint8", strides=(2,))
    with dev.sender(outward, _NBYTES) as tx, dev.receiver(inward, timeout=patience) as rx:
        if not asks:
            rx.recv(timeout=patience).release()
        times = []
        for number in range(_ROUNDS, 0, -1):
            start = time.perf_counter()
            for _ in range(2 if outward == inward else 1):
                tx.send(with_gaps, timeout=patience)
                if asks or number > 1:
                    rx.recv(timeout=patience).release()
            times.append(time.perf_counter() - start)
    return statistics.median(times)
