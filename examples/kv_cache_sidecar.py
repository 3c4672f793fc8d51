"""An engine lends its KV cache to a sidecar, which offloads each block as soon as it is filled."""

import multiprocessing

import torch

import xipc

LAYERS, BLOCKS = 4, 8


def sidecar():
    with xipc.open() as dev:
        lent = dev.import_("kv-cache", framework="torch")
        offloaded = []
        for block in range(BLOCKS):
            lent["filled"].wait(block + 1, timeout=60)  # PeerLostError if the engine dies
            offloaded.append([layer[block].to("cpu", copy=True) for layer in lent["layers"]])
        right = all((part == n).all() for n, parts in enumerate(offloaded) for part in parts)
        print(f"{len(offloaded)} blocks offloaded, {'all right' if right else 'some WRONG'}")


def engine():
    with xipc.open() as dev:
        shape = BLOCKS, 2, 16, 8, 64  # blocks, key or value, tokens, heads, width
        layers = [torch.from_dlpack(dev.empty(shape, torch.float16)) for _ in range(LAYERS)]
        filled = dev.signal()
        # Read-only, so the sidecar can neither damage the cache nor, by dying, fail the signal.
        lent = {"layers": layers, "filled": filled}
        handle = dev.export(lent, name="kv-cache", readonly=True, once=True)
        for block in range(BLOCKS):
            for layer in layers:
                layer[block] = block
            filled.set_on(None, block + 1)  # after the kernels on the default stream
        dev.wait_released(handle, timeout=60)


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=sidecar)
    process.start()
    engine()
    process.join()
