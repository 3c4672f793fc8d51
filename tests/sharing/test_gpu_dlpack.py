"""An xipc.Array in PyTorch and CuPy, on a real GPU: the streams that they name are honoured."""

import time

import pytest

from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, filled

pytestmark = pytest.mark.gpu


def consume(dev, handle, route, ready, gate):
    """Read an import, into which a held stream has yet to copy, on another stream."""
    if route.startswith("torch"):
        import torch

        take = {"torch-dlpack": torch.from_dlpack}.get(
            route, lambda a: torch.as_tensor(a, device="cuda")
        )
        stream = torch.cuda.stream(torch.cuda.Stream())
        warm = torch.zeros(7, dtype=torch.uint8).cuda()
    else:
        import cupy

        take = cupy.from_dlpack if route == "cupy-dlpack" else cupy.asarray
        stream, warm = cupy.cuda.Stream(non_blocking=True), cupy.zeros(7, "uint8")
    (warm + 0).tolist()
    array, source, slow = dev.import_(handle), filled(dev, b"written"), dev.stream()
    gate.wait_on(slow, 1)
    dev.copy(array, source, slow)
    ready.set(1)
    with stream:
        taken = take(array)
        ptr = taken.data_ptr() if route.startswith("torch") else taken.data.ptr
        return bytes((taken + 0).tolist()), ptr == array.ptr


@pytest.mark.parametrize("route", ["torch-dlpack", "torch-cai", "cupy-dlpack", "cupy-cai"])
def test_a_consumers_stream_waits_for_a_copy_into_the_array(spawn, route):
    owner, user = spawn("cuda"), spawn("cuda")
    buffer, ready, gate = (
        owner.run(filled, owner.dev, b"not yet"),
        *(owner.dev.signal() for _ in "12"),
    )
    handle = owner.dev.export(buffer.view(7, "uint8"), once=True)
    signals = [user.dev.import_(owner.dev.export(each)) for each in (ready, gate)]
    user.begin(consume, user.dev, handle, route, *signals)
    ready.wait(1, DEADLINE * 0.9)
    time.sleep(2 * MOMENT)
    gate.set(1)
    assert user.result() == (b"written", True)
    owner.dev.wait_released(handle, DEADLINE / 2)
    assert (user.exit(), user.output()) == (0, "")


def capture_while_dropping(dev, handle):
    from concurrent.futures import ThreadPoolExecutor

    import torch

    imports = [dev.import_(handle, framework="torch")]
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        with ThreadPoolExecutor(1) as pool:
            pool.submit(imports.clear).result()
        time.sleep(1.6)
        counter += 1
    graph.replay()
    return counter.item()


def test_dropping_tensors_does_not_disturb_pytorchs_capture(spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    kinds = ["virtual", "device", "pool", "pinned"]
    handle = owner.dev.export([owner.dev.empty(8, "float32", kind) for kind in kinds])
    assert user.run(capture_while_dropping, user.dev, handle) == 2
    owner.dev.wait_released(handle, DEADLINE / 2)
