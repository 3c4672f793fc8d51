"""The frameworks' own allocators on a real GPU: every producer with every consumer."""

import gc
import os
import signal
import time
import weakref

import pytest

import xipc
from in_peer import runs_in
from tensors import describe, describe_import, layouts_of
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, filled
from xipc.memory.window import storage_of

pytestmark = pytest.mark.gpu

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


def behind_a_slow_download(dev, way):
    """Hands on pinned memory while PyTorch's current stream has yet to fill it."""
    import torch

    array = dev.empty(4, "float32", "pinned")
    own = way.startswith("torch's")
    target = torch.zeros(4, pin_memory=True) if own else torch.from_dlpack(array).zero_()
    dev = xipc.open("host") if way.endswith("host") else dev
    sevens, landed = torch.full((4,), 7.0, device="cuda"), dev.empty(4, "float32")
    tx, rx = dev.sender(way, 256), dev.receiver(way)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        target.copy_(sevens, non_blocking=True)
        if "send_all" in way:
            tx.send_all({"w": target})
            rx.recv_into({"w": landed})
        elif "send" in way:
            tx.send(target)
            dev.copy(landed, rx.recv().data)
        elif "copy" in way:
            dev.copy(landed, target)
        else:
            source = {"array": array, "numpy": target.numpy()}.get(way, target)
            return dev.export(source, copy=None)
    return dev.export(landed)


PINNED_WAYS = [
    *("export", "array", "numpy", "send", "send_all", "copy", "torch's export", "torch's send"),
    *("torch's export on host", "torch's send on host", "torch's send_all on host"),
]


def test_pinned_memory_is_handed_on_after_its_download(spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    user.run(values, user.dev, owner.dev.export(owner.dev.empty(4, "float32")), "torch")
    seen = {
        way: user.run(values, user.dev, owner.run(behind_a_slow_download, owner.dev, way), "torch")
        for way in PINNED_WAYS
    }
    assert seen == {way: [7.0] * 4 for way in PINNED_WAYS}


def upload_late_and_drop(dev, handle):
    import torch

    torch.cuda._sleep(1)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        landed, source = torch.empty(4, device="cuda"), dev.import_(handle, framework="torch")
        torch.cuda._sleep(2_000_000_000)
        landed.copy_(source, non_blocking=True)
    return stream


def test_a_pinned_import_is_leased_until_its_upload_has_finished(spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    array = owner.dev.empty(4, "float32", "pinned")
    for _ in range(2):  # the second finds it mapped
        stream = user.run(upload_late_and_drop, user.dev, handle := owner.dev.export(array))
        owner.dev.wait_released(handle, DEADLINE / 2)
        assert stream.query()


def donate(dev, handle):
    import jax

    array = dev.import_(handle, framework="jax")
    with pytest.raises(Exception, match="Donation requested"):
        jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()
    return jax.jit(lambda x: x + 1, donate_argnums=0)(array.copy()).tolist(), array.tolist()


def test_jax_cannot_donate_an_import(spawn):
    owner, user = spawn("cuda"), spawn("cuda", **SMALL_JAX)
    buffer = owner.run(filled, owner.dev, bytes(8))
    handle = owner.dev.export(buffer.view(2, "int32"))
    assert user.run(donate, user.dev, handle) == ([1, 1], [0, 0])
    assert buffer.read() == bytes(8)
    user.run(gc.collect)
    owner.dev.wait_released(handle, DEADLINE / 2)


def reversed_arrays(dev):
    import cupy

    tree = [cupy.arange(12).astype(t).reshape(3, 4)[::-1, ::-2] for t in ("u1", "f2", "f4", "f8")]
    tx, rx = dev.sender("c", 4096), dev.receiver("c")
    tx.send(tree)
    sent = [array.tolist() for array in rx.recv("cupy").data]
    return [dev.export(array) for array in tree], sent


def test_reversed_cupy_arrays_arrive(spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    handles, sent = owner.run(reversed_arrays, owner.dev)
    imported = [user.run(values, user.dev, handle, "cupy") for handle in handles]
    assert sent == imported == [[[11, 9], [7, 5], [3, 1]]] * 4


@runs_in("cuda_peer")
def test_resident_memory_lets_go_of_cupy_streams_that_were_dropped(dev):
    import cupy

    resident, source, streams = dev.empty(4, "int8"), dev.empty(4, "int8"), []
    in_use = cupy.cuda.Stream()
    dev.record_stream(resident, in_use)
    for _ in range(50):
        with cupy.cuda.Stream() as stream:
            dev.copy(cupy.from_dlpack(resident), source)
        streams.append(weakref.ref(stream))
    time.sleep(MOMENT)
    tracked = [stream.handle for stream in storage_of(resident).streams().values()]
    assert sum(ref() is not None for ref in streams) <= 3
    assert in_use.ptr in tracked


def tied_views(dev):
    import torch

    flat = torch.arange(12.0, device="cuda")
    return [dev.export([flat[:2], flat[8:], flat.view(3, 4)]) for _ in range(3)]


def ties_and_copies(dev, handles):
    import numpy
    import torch

    found = []
    for handle in handles:
        views = dev.import_(handle, framework="torch")
        storages = {view.untyped_storage().data_ptr() for view in views}
        found.append((len(storages), [view.storage_offset() for view in views], views[1].tolist()))
    array = dev.import_(handles[0])[1]
    torch.from_dlpack(array, copy=True).zero_()
    return found, numpy.from_dlpack(array, device="cpu").tolist()


def test_views_stay_tied_and_consumers_get_the_copies_that_they_ask_for(spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    found, on_the_host = user.run(ties_and_copies, user.dev, owner.run(tied_views, owner.dev))
    assert found == [(1, [0, 8, 0], [8, 9, 10, 11])] * 3
    assert on_the_host == [8, 9, 10, 11]


LARGE = 8 << 30


def free_bytes(dev):
    return dev._context.driver.free_bytes()


def export_large(dev, fork):
    import torch

    source = dev.alloc(LARGE) if fork else torch.empty(LARGE, dtype=torch.uint8, device="cuda")
    handle = dev.export(source, once=True)
    if fork and not (fork := os.fork()):  # as a DataLoader's worker
        time.sleep(DEADLINE)
        os._exit(0)
    return handle, fork


def bytes_given_back(dev, handle, before):
    import torch

    dev.wait_released(handle, DEADLINE / 2)
    dev.empty_cache()
    torch.cuda.empty_cache()
    return free_bytes(dev) - before


@pytest.mark.parametrize(
    ("env", "fork"),
    [({}, False), (EXPANDABLE, False), ({}, True)],
    ids=["default", "expandable", "with a forked worker"],
)
def test_the_gpu_has_its_memory_back_when_empty_cache_returns(spawn, env, fork):
    owner, user = spawn("cuda", **env), spawn("cuda")
    handle, worker = owner.run(export_large, owner.dev, fork)
    try:
        imported = user.dev.import_(handle)
        before = owner.run(free_bytes, owner.dev)
        imported.close()
        assert owner.run(bytes_given_back, owner.dev, handle, before) > LARGE / 2
    finally:
        if worker:
            os.kill(worker, signal.SIGKILL)
