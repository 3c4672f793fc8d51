"""What is particular to HIP, through the real hip-python and the forwarding library."""

import os
import re
import sys
import time
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import pytest
from hip import hip

import standins
import xipc
from in_peer import runs_in
from xipc._native import ext
from xipc.contract.peer import DEADLINE, PeerDiedError
from xipc.contract.probes import (
    MOMENT,
    eventually,
    filled,
    held_stream,
    is_allocated,
    open_files,
    pattern,
    with_fewest_fds,
)
from xipc.contract.waits import on_a_fresh_thread

GPU_KINDS = ["device", "finegrained", "uncached", "pool", "virtual"]
ALL_BITS = (1 << 64) - 1


@pytest.fixture
def start(spawn):
    def process(version="7.2", under=standins.cuda, **env):
        return spawn("hip", **standins.hip(version, under), **env)

    return process


@pytest.fixture
def two_gpus(start):
    return lambda visible, **env: start(
        under=standins.standin_cuda, HIP_VISIBLE_DEVICES=visible, **env
    )


@pytest.fixture
def hip_peer(start):
    return start()


def status(name, *args):
    return getattr(hip, name)(*args)[0].name


def call(name, *args):
    error, *outputs = getattr(hip, name)(*args)
    assert not error, f"{name}: {error.name}"
    return int(outputs[0]) if outputs else None


class Foreign:
    """Another library's array."""

    def __init__(self, ptr, nbytes):
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (ptr, False)}


def export_each_kind(owner, dev):
    return dev.export([owner.run(filled, dev, b"theirs", kind) for kind in GPU_KINDS])


def test_the_runtimes_own_stream_operations_work_on_a_signal_from_both_processes(start):
    owner, user = start(), start()
    ours = owner.dev.signal()
    theirs = user.dev.import_(owner.dev.export(ours))
    streams = owner.dev.stream(), user.dev.stream()
    for side, signal, stream, value in (
        (owner, ours, streams[0], 2),
        (user, theirs, streams[1], 1),
    ):
        side.run(call, "hipStreamWaitValue64", stream.handle, signal.ptr, value, 0, ALL_BITS)
        side.run(call, "hipStreamWriteValue64", stream.handle, signal.ptr, value + 1, 0)
    time.sleep(MOMENT)
    assert ours.value == 0
    ours.set(1)
    theirs.wait(3, DEADLINE / 2)
    assert ours.value == 3


def test_native_signal_memory_is_recognised_and_refused_with_the_way_out(start):
    owner = start()
    dev, raw = owner.dev, owner.run(call, "hipExtMallocWithFlags", 8, 2)
    assert owner.run(status, "hipIpcGetMemHandle", raw) == "hipErrorInvalidValue"
    assert owner.run(status, "hipMemPoolExportPointer", raw) == "hipErrorOutOfMemory"
    buffer = dev.alloc(8, "hip-signal")
    assert buffer.read() == (1).to_bytes(8, "little")
    assert dev.inspect(raw).kind == dev.inspect(buffer).kind == "hip-signal"
    for source in (buffer, dev.signal(kind="hip-signal"), owner.run(Foreign, raw, 8)):
        with pytest.raises(xipc.NotExportableError, match=r"whole allocations.*dev\.signal\(\)"):
            dev.export(source)


@pytest.mark.parametrize("packets", ["0", "1"])
def test_a_probe_finds_whether_streams_wait_on_shared_pages(start, packets):
    signal = start(GPU_STREAMOPS_CP_WAIT=packets).dev.kinds["signal"]
    assert signal.exportable
    assert signal.stream_waits == (packets == "0")
    assert ("GPU_STREAMOPS_CP_WAIT" in (signal.reason or "")) == (packets == "1")


@pytest.mark.parametrize(("ours", "theirs"), [("7.0", "7.1"), ("7.1", "6.2"), ("6.4", "7.15")])
def test_runtimes_of_different_versions_share_every_kind(start, ours, theirs):
    owner, user = start(ours), start(theirs)
    imported = user.dev.import_(export_each_kind(owner, owner.dev))
    assert [buffer.read() for buffer in imported] == [b"theirs"] * len(GPU_KINDS)


def test_an_older_runtime_declares_less_and_says_what_it_cannot_import(start):
    old, new = start("6.1"), start()
    assert set(new.run(list, new.dev.kinds)) - set(old.run(list, old.dev.kinds)) == {"virtual"}
    with pytest.raises(xipc.BackendUnavailableError, match="cannot import 'virtual'"):
        old.dev.import_(new.dev.export(new.dev.alloc(8, "virtual")))
    with pytest.raises(xipc.BackendUnavailableError, match=r"is 5\.7.*6\.0 or later"):
        _ = start("5.7").dev


def foreign_virtual(dev):
    from xipc.backend import VirtualMemory

    return VirtualMemory.allocate(dev._context.driver._virtual, 8, 8)


@pytest.mark.parametrize("version", ["6.4", "7.11"])
def test_another_allocators_memory_is_told_apart_before_any_export(start, version):
    owner, user = start(version), start(version)
    dev, virtual = owner.dev, owner.run(foreign_virtual, owner.dev)
    with pytest.raises(xipc.NotExportableError, match=r"virtual memory.*copy=None"):
        dev.export(owner.run(Foreign, virtual.ptr, 8))
    for kind, flags in {"device": 0, "finegrained": 1, "uncached": 3}.items():
        array = owner.run(Foreign, owner.run(call, "hipExtMallocWithFlags", 4096, flags) + 99, 5)
        dev.copy(array, owner.run(filled, dev, b"inner"))
        found, landed = dev.inspect(array), user.dev.alloc(5)
        user.dev.copy(landed, user.dev.import_(dev.export(array)))
        assert (found.kind, found.offset, landed.read()) == (kind, 99, b"inner")
    assert owner.run(status, "hipGetLastError") == "hipSuccess"  # the probes left no error behind


def beside_virtual_memory(dev):
    """A range is reserved below what was mapped last, and so may end where that begins."""
    pairs = [(call("hipMalloc", 2 << 20), dev.alloc(2 << 20, "virtual")) for _ in range(8)]
    return [dev.inspect(ptr).kind for ptr, _ in pairs]


def test_memory_that_begins_where_a_mapping_ends_is_not_taken_for_virtual(start):
    owner = start("6.4", standins.standin_cuda)
    assert owner.run(beside_virtual_memory, owner.dev) == ["device"] * 8


def grown_by_pages(dev):
    """Its chunks are as small as ROCm allows, as another program's may be."""
    calls = dev._context.driver._virtual
    calls.step = calls.granularity
    buffer = dev.alloc(1, "virtual", max_nbytes=8 * 4096)
    for pages in (3, 4, 8, 13):
        buffer.grow(pages * 4096)
    buffer.write(pattern(buffer.nbytes))
    return buffer, len(dev.export_native(buffer).fds)


@pytest.mark.parametrize("version", ["6.4", "7.2", "7.15"])
def test_chunks_of_unequal_numbers_of_pages_grow_and_import(start, version):
    owner, user = (start(version, standins.standin_cuda) for _ in "12")
    buffer, chunks = owner.run(grown_by_pages, owner.dev)
    assert chunks == 5
    for readonly in (False, True):
        imported = user.dev.import_(owner.dev.export(buffer, readonly=readonly))
        assert imported.read() == pattern(13 * 4096)


@runs_in("hip_peer")
def test_a_map_that_lacks_an_fd_says_so_and_spoils_nothing(dev):
    buffer = dev.alloc(8, "virtual", max_nbytes=64 << 20)
    ptr, (_, refusals) = buffer.ptr, with_fewest_fds(lambda: buffer.grow(5 << 20))
    buffer.grow(12 << 20)
    buffer.write(b"end", buffer.nbytes - 3)
    assert refusals > 0
    assert buffer.ptr == ptr


def export_and_free(dev):
    dev.revoke(dev.export(dev.alloc(8, "virtual")))
    dev.empty_cache()
    return open_files()


@pytest.mark.parametrize("version", ["7.2", "7.14"])
def test_an_exported_fd_is_closed_once_whoever_owns_it(start, version):
    owner = start(version)
    assert len({owner.run(export_and_free, owner.dev) for _ in range(3)}) == 1


def test_arrays_are_rocm_to_dlpack(start):
    owner = start()
    assert owner.run(xipc.Array.__dlpack_device__, owner.dev.empty(1, "int8")) == (10, 0)


@runs_in("hip_peer")
def test_pinned_memory_reaches_cupy_by_dlpack_at_the_gpus_address(dev):
    """Such a CuPy takes nothing by the CUDA array interface, so it needs no `asarray` here."""

    def from_dlpack(array):
        return array.__dlpack_device__(), ext.read_capsule(array.__dlpack__(stream=0))[:2]

    cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda index=0: 0)
    sys.modules["cupy"] = SimpleNamespace(ndarray=Foreign, cuda=cuda, from_dlpack=from_dlpack)
    pinned = dev.empty(4, "uint8", "pinned")
    assert dev.import_(dev.export(pinned), "cupy") == ((10, 0), (pinned.ptr, (10, 0)))


@pytest.mark.parametrize("env", [{}, {"FORWARD_HIP_NO_UUID": "1"}], ids=["uuid", "pci"])
def test_an_import_finds_its_gpu_or_names_it(two_gpus, env):
    owner, user, blind = two_gpus("1", **env), two_gpus("0,1", **env), two_gpus("0", **env)
    handle = export_each_kind(owner, owner.dev)
    found = {(buffer.device, buffer.read()) for buffer in user.dev.import_(handle)}
    assert found == {(1, b"theirs")}
    assert {buffer.read() for buffer in user.dev.import_(handle, device=0)} == {b"theirs"}
    with pytest.raises(xipc.BackendUnavailableError, match=re.escape(owner.dev.uuid)):
        blind.dev.import_(handle)


def test_a_stream_of_another_gpu_is_refused_by_name(two_gpus):
    process = two_gpus("0,1")
    with pytest.raises(ValueError, match="belongs to hip:1, but this is on hip:0"):
        process.dev.alloc(8, stream=process.run(xipc.open, "hip", 1).stream())


def use_gpu_1_from_a_fresh_thread():
    def work():
        dev = xipc.open("hip", 1)
        buffers = [filled(dev, b"data", kind) for kind in GPU_KINDS]
        peers = dev.import_(dev.export(buffers), device=0)
        dev.signal().set_on(None, 1)
        owners = {hip.hipPointerGetAttributes(buffer.ptr)[1].device for buffer in buffers}
        return list(owners), [peer.read() for peer in peers], call("hipGetDevice")

    return on_a_fresh_thread(work)


def test_a_thread_keeps_its_current_device(two_gpus):
    assert two_gpus("0,1").run(use_gpu_1_from_a_fresh_thread) == ([1], [b"data"] * 5, 0)


def test_nothing_is_freed_behind_a_waiting_stream(start):
    owner, user = start(), start(FORWARD_HIP_PATIENCE_MS="100")
    imported = user.dev.import_(export_each_kind(owner, owner.dev))
    own = [user.dev.alloc(8, kind) for kind in user.run(list, user.dev.kinds)]
    ptr, (stream, gate) = own[0].ptr, user.run(held_stream, user.dev)
    gate.wait_on(None, 1)
    for thing in (*imported, *own, stream):
        thing.close()
    time.sleep(1.6)
    gate.set(1)
    eventually(lambda: not user.run(is_allocated, user.dev, ptr), "it is freed")


def signal_during_capture(dev):
    stream, signal, doomed = dev.stream(), dev.signal(), [dev.alloc(8), dev.alloc(8, "pinned")]
    call(
        "hipStreamBeginCapture", stream.handle, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal
    )
    doomed.clear()
    time.sleep(2 * MOMENT)
    try:
        signal.set_on(stream, 1)
        signal.wait_on(stream, 1)
    finally:
        call("hipStreamEndCapture", stream.handle)
    return signal.value


def test_stream_operations_are_captured_or_refused(start):
    new, old = start("7.15"), start("7.2")
    assert new.run(signal_during_capture, new.dev) == 0
    with pytest.raises(xipc.DriverError, match=r"HIP 7\.2 cannot capture"):
        old.run(signal_during_capture, old.dev)


def mark_after_an_interrupted_record(dev):
    """Ctrl-C lands just as the record's write has been enqueued."""
    (first, gate), (second, _later) = held_stream(dev), held_stream(dev)
    event, gpu = dev._context.driver.create_event(False), dev._context.driver._gpu

    def interrupted(action, function, *args):
        type(gpu).call(gpu, action, function, *args)
        if function is hip.hipStreamWriteValue64:
            raise KeyboardInterrupt

    gpu.call = interrupted
    with pytest.raises(KeyboardInterrupt):
        event.record(first.handle)
    del gpu.call
    event.record(second.handle)
    gate.set(1)
    first.synchronize(DEADLINE / 4)
    return event.done()


def test_an_interrupted_record_does_not_complete_the_next(start):
    process = start(under=standins.standin_cuda)
    assert not process.run(mark_after_an_interrupted_record, process.dev)


@runs_in("hip_peer")
def test_a_stub_in_pytorchs_place_is_no_obstacle():
    sys.modules["torch"] = ModuleType("torch")
    assert xipc.open("hip").backend == "hip"


def misuse(dev, how):
    device, virtual = dev.alloc(8, "device"), dev.alloc(8, "virtual")
    fd = hip.hipMemAllocationHandleType.hipMemHandleTypePosixFileDescriptor
    _held = held_stream(dev) if how == "free behind a wait" else None
    {
        "IPC handle of VMM": lambda: hip.hipIpcGetMemHandle(virtual.ptr),
        "retain hipMalloc": lambda: hip.hipMemRetainAllocationHandle(device.ptr),
        "fd by value": lambda: hip.hipMemImportFromShareableHandle(5, fd),
        "free behind a wait": lambda: hip.hipFree(device.ptr),
    }[how]()


@pytest.mark.parametrize(
    "how", ["IPC handle of VMM", "retain hipMalloc", "fd by value", "free behind a wait"]
)
def test_the_forwarding_library_aborts_where_rocm_would_crash_or_hang(start, how):
    process = start("6.4", standins.standin_cuda, FORWARD_HIP_PATIENCE_MS="100")
    with pytest.raises(PeerDiedError, match="ROCm would"):
        process.run(misuse, process.dev, how)


REPORT = "import xipc; print(xipc.open().backend, *(b for b in xipc.backends() if b.name == 'hip'))"


def test_auto_takes_the_backend_that_has_a_device(python):
    env = standins.hip("7.2", standins.standin_cuda)
    assert python("-c", REPORT, **env, HIP_VISIBLE_DEVICES="").stdout.startswith("cuda ")
    amd_only = python("-c", REPORT, **env, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="0")
    assert amd_only.stdout.startswith("hip ")


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_without_a_usable_runtime_auto_moves_on(python):
    report = python("-c", REPORT, CUDA_VISIBLE_DEVICES="").stdout
    assert report.startswith("host ")
    assert re.search("runtime cannot be loaded.*install ROCm|finds no AMD GPU", report)
