"""The frameworks' own allocators on a real GPU: every producer with every consumer."""

import time

import pytest

import standins
import xipc
from tensors import describe, describe_import, layouts_of
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT

pytestmark = pytest.mark.skipif(not standins.HAS_GPU, reason="needs an NVIDIA GPU")

SMALL_JAX = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01"}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# The framework, its settings, and the name in the refusal if its memory cannot be shared.
PRODUCERS = {
    "torch": ("torch", {}, None),
    "torch-expandable": ("torch", EXPANDABLE, None),
    "torch-async": ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "MallocAsync"),
    "cupy": ("cupy", {}, None),
    "cupy-async": ("cupy-async", {}, "MallocAsync"),
    "cupy-managed": ("cupy-managed", {}, "managed"),
    "jax": ("jax", {}, None),
    "jax-on-demand": ("jax", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, None),
    "jax-platform": ("jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, None),
    "numba": ("numba", {}, None),
}
COUNT = 12 << 20  # 48 MiB of int32, which is several expandable segments


def produce(framework):
    if framework == "torch":
        import torch

        return torch.arange(COUNT, dtype=torch.int32, device="cuda")
    if framework == "jax":
        import jax.numpy

        return jax.numpy.arange(COUNT, dtype="int32")
    if framework == "numba":
        import numba.cuda
        import numpy

        return numba.cuda.to_device(numpy.arange(COUNT, dtype="int32"))
    import cupy

    if framework != "cupy":
        allocators = {
            "cupy-async": cupy.cuda.malloc_async,
            "cupy-managed": cupy.cuda.malloc_managed,
        }
        cupy.cuda.set_allocator(allocators[framework])
    return cupy.arange(COUNT, dtype="int32")


def consume(dev, handle, framework):
    array = dev.import_(handle, framework=framework)["weights"]
    values = array.cpu() if framework == "torch" else array.get() if framework == "cupy" else array
    import numpy

    return type(array).__module__, bool((numpy.asarray(values) == numpy.arange(COUNT)).all())


def stamp_last(dev, handle):
    dev.import_(handle, framework="cupy")["weights"][-1] = -1
    dev.alloc(1).read()  # waits for the default stream


def last_of(dev, array):
    landed = dev.alloc(4 * COUNT)
    dev.copy(landed, array)
    return int.from_bytes(landed.read(4 * COUNT - 4), "little", signed=True)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_every_producer_reaches_every_consumer(spawn, producer):
    framework, env, refusal = PRODUCERS[producer]
    owner, user = (spawn("cuda", **SMALL_JAX, **env) for _ in "12")
    tree = {"weights": owner.run(produce, framework)}
    if refusal:
        with pytest.raises(xipc.NotExportableError, match=rf"\['weights'\].*{refusal}.*copy=None"):
            owner.dev.export(tree)
    for copy in (True, None if refusal else False):
        handle = owner.dev.export(tree, copy=copy)
        for consumer in ("torch", "cupy", "jax"):
            module, right = user.run(consume, user.dev, handle, consumer)
            assert (module[:3], right) == (consumer[:3], True)
    user.run(stamp_last, user.dev, handle)
    assert owner.run(last_of, owner.dev, tree["weights"]) == (COUNT - 1 if refusal else -1)
    owner.dev.wait_released(handle, DEADLINE / 2)
    assert (user.exit(), owner.exit()) == (0, 0)


def awkward_tree(dev, copy):
    import torch

    tree = layouts_of(torch, lambda source: source.cuda())
    tree["on the host"] = torch.from_dlpack(dev.empty(3, "int8", "pinned")).fill_(5)
    tree["ordinary"] = torch.arange(3)
    return dev.export(tree, copy=copy), describe(tree)


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["default", "expandable"])
def test_every_layout_and_dtype_arrives_as_it_was(spawn, env):
    owner, user = spawn("cuda", **env), spawn("cuda")
    for copy in (None, True):
        handle, expected = owner.run(awkward_tree, owner.dev, copy)
        assert user.run(describe_import, user.dev, handle) == expected


def export_behind_a_slow_kernel(dev, framework):
    import cupy
    import torch

    tensor = torch.zeros(4, device="cuda").fill_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(3_000_000_000)
        tensor.fill_(7)
        if framework == "torch":
            return dev.export(tensor), stream.query()
        with cupy.cuda.ExternalStream(stream.cuda_stream):
            return dev.export(cupy.from_dlpack(tensor)), stream.query()


def values(dev, handle, framework):
    return dev.import_(handle, framework=framework).tolist()


@pytest.mark.parametrize("producer", ["torch", "cupy"])
def test_the_export_follows_the_current_stream(spawn, producer):
    owner, user = spawn("cuda"), spawn("cuda", **SMALL_JAX)
    for consumer in ("torch", "cupy", "jax"):
        user.run(values, user.dev, owner.dev.export(owner.dev.empty(4, "float32")), consumer)
        handle, finished = owner.run(export_behind_a_slow_kernel, owner.dev, producer)
        assert not finished
        assert user.run(values, user.dev, handle, consumer) == [7.0] * 4


def export_and_forget(dev, value):
    import torch

    parameter = torch.nn.Parameter(torch.full((COUNT,), value, device="cuda"))
    handle = dev.export(parameter, once=True)
    parameter.data = torch.empty(0, device="cuda")
    return handle


def churn():
    import torch

    torch.cuda.empty_cache()
    for _ in range(3):
        torch.full((COUNT,), -1.0, device="cuda")
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def extremes(tensor):
    return tensor.min().item(), tensor.max().item()


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["default", "expandable"])
def test_the_allocator_reuses_memory_only_after_the_last_importer(spawn, env):
    owner, middle, far = spawn("cuda", **env), spawn("cuda"), spawn("cuda")
    for value in (1.0, 2.0, 3.0):  # at the same address, while the old mapping is still cached
        handle = owner.run(export_and_forget, owner.dev, value)
        onward = middle.dev.export(middle.dev.import_(handle, framework="torch"), once=True)
        tensor = far.dev.import_(onward, framework="torch")
        middle.collect()
        assert owner.run(churn) >= 4 * COUNT
        assert far.run(extremes, tensor) == (value, value)
        del tensor
        far.collect()
        owner.dev.wait_released(handle, DEADLINE / 2)
        assert owner.run(churn) == 0


def small_tensors(dev):
    import torch

    tensors = [torch.full((100,), i, device="cuda") for i in range(20_000)]
    found = [dev.inspect(tensor) for tensor in tensors[:2]]
    return dev.export(tensors), found, len(torch.cuda.memory_snapshot())


def count_mappings(dev, handle):
    import torch

    tensors = dev.import_(handle, framework="torch")
    right = torch.stack(tensors)[:, -1].tolist() == list(range(20_000))
    return right, len({dev.inspect(tensor).base for tensor in tensors})


def test_small_tensors_share_their_allocators_blocks(spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    handle, (first, second), blocks = owner.run(small_tensors, owner.dev)
    assert (first.base, first.nbytes, second.offset - first.offset) == (second.base, 2 << 20, 1024)
    assert user.run(count_mappings, user.dev, handle) == (True, blocks)


def cupy_reads(handle):
    import cupy

    base = cupy.cuda.runtime.ipcOpenMemHandle(handle.data)
    memory = cupy.cuda.UnownedMemory(base + handle.offset, handle.nbytes, None)
    return cupy.ndarray(handle.nbytes // 4, "int32", cupy.cuda.MemoryPointer(memory, 0)).tolist()


def torch_offers(dev):
    import torch

    tensor = torch.arange(100, dtype=torch.int32, device="cuda")[97:]
    torch.cuda.synchronize()
    return dev.export_native(tensor)


def cupy_offers():
    import cupy

    array, event = cupy.arange(4, dtype="uint8"), cupy.cuda.Event(False, True, True)
    event.record()
    runtime = cupy.cuda.runtime
    handles = runtime.ipcGetMemHandle(array.data.mem.ptr), runtime.ipcGetEventHandle(event.ptr)
    return *handles, array, event


def cupy_sees_done(data):
    import cupy

    runtime = cupy.cuda.runtime
    return runtime.eventQuery(runtime.ipcOpenEventHandle(data)) == 0


def test_cupys_own_ipc_calls_work_in_both_directions(spawn):
    ours, theirs = spawn("cuda"), spawn("cuda")
    held = ours.run(torch_offers, ours.dev)
    plain = xipc.NativeHandle(held.kind, held.data, offset=held.offset, nbytes=held.nbytes)
    assert theirs.run(cupy_reads, plain) == [97, 98, 99]
    event, gate, stream = ours.dev.event(), ours.dev.signal(), ours.dev.stream()
    gate.wait_on(stream, 1)
    event.record(stream)
    assert not theirs.run(cupy_sees_done, ours.dev.export_native(event).data)
    gate.set(1)
    time.sleep(MOMENT)
    assert theirs.run(cupy_sees_done, ours.dev.export_native(event).data)

    memory, recorded, *_kept = theirs.run(cupy_offers)
    ours.dev.import_native(xipc.NativeHandle("event", recorded)).wait(DEADLINE / 2)
    imported = ours.dev.import_native(xipc.NativeHandle("device", memory, offset=1, nbytes=3))
    assert imported.read() == b"\1\2\3"
