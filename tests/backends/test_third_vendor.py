"""What a backend gets from the core without CUDA's conventions. `make contract` runs the rest.

The PyTorch here is the real one, with a device type of its own. It has no kernels for that.
"""

import asyncio
import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import standins
import xipc
from in_peer import runs_in
from test_hip import Foreign
from xipc.contract.peer import WAIT
from xipc.contract.probes import MOMENT, contents, filled, held_stream, then_open
from xipc.contract.waits import still_waiting


@pytest.fixture
def start(spawn, monkeypatch):
    for folder in standins.third()["PYTHONPATH"].split(":"):
        monkeypatch.syspath_prepend(folder)
    return lambda: spawn("third")


@pytest.fixture
def peer(start):
    return start()


class TorchThird:
    """`torch.third`, as a vendor's extension would register it."""

    def __init__(self):
        import torch

        self.handle, self._device = 0, torch.device
        torch.utils.backend_registration._setup_privateuseone_for_python_backend("third", self)

    def is_available(self):
        return True

    def current_stream(self, index):
        return SimpleNamespace(device=self._device("third", index), native_handle=self.handle)


@runs_in("peer")
def test_pytorchs_tensors_and_streams_are_taken_and_kept_in_order(dev):
    module = TorchThird()
    import torch

    def late(data):
        """Put a slow copy into `source` on what becomes PyTorch's current stream."""
        stream, gate = held_stream(dev)
        dev.copy(source, filled(dev, data), stream)
        module.handle = stream.handle
        return stream, gate

    source, landed = filled(dev, b"zero"), dev.alloc(4)
    tensor = dev.import_(dev.export(source.view(4, "uint8")), "torch")
    assert (str(tensor.device), tensor.data_ptr()) == ("third:0", source.ptr)
    tx, rx = dev.sender("ring", 4), dev.receiver("ring")
    for data in (b"once", b"more"):  # the second finds the first one's stream remembered
        _stream, gate = late(data)
        tx.send(tensor)
        with then_open(dev, gate), rx.recv("torch", WAIT, stream=dev.stream()) as message:
            assert ctypes.string_at(message.data.data_ptr(), 4) == data

    stream, gate = late(b"last")
    dev.copy(landed, tensor, module.current_stream(0))
    module.handle = (consumer := dev.stream()).handle
    torch.from_dlpack(landed.view(4, "uint8"))  # it names no stream to a device of this type
    time.sleep(MOMENT)
    assert not consumer.done
    gate.set(1)
    assert (landed.read(stream=consumer), stream.done) == (b"last", True)


class Produced:
    """Another library's array, which DLPack's `stream=None` orders before the default stream."""

    def __init__(self, array):
        self._array, self.streams = array, []

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self._array.__dlpack__(**options)


@runs_in("peer")
def test_a_dlpack_producer_is_given_no_cuda_number_and_is_still_followed(dev):
    source, landed, stream = filled(dev, b"old"), dev.alloc(3), dev.stream()
    array, new, gate = Produced(source.view(3, "uint8")), filled(dev, b"new"), dev.signal()
    driver = dev._context.driver
    driver.spin(0, gate.ptr, 1)
    driver.copy(source.ptr, new.ptr, 3, 0)
    dev.copy(landed, array, stream)
    time.sleep(MOMENT)
    gate.set(1)
    assert (landed.read(stream=stream), array.streams) == (b"new", [None])


@runs_in("peer")
def test_nothing_of_it_passes_for_cudas(dev):
    array, stream = dev.empty(4, "uint8"), dev.stream()
    assert array.__dlpack_device__() == (12, 0)
    assert not hasattr(array, "__cuda_array_interface__")
    assert not hasattr(stream, "__cuda_stream__")
    with pytest.raises(xipc.NotExportableError, match="does not drive"):
        dev.export(Foreign(array.ptr, 4))
    with pytest.raises(TypeError, match="stream of the backend 'third'"):
        dev.export(array, stream=SimpleNamespace(cuda_stream=stream.handle))
    for number in (1, 2):
        with pytest.raises(ValueError, match="not a stream's handle"):
            dev.export(array, stream=number)


def test_the_caller_waits_for_a_busy_peer_until_its_time_out_or_the_peers_death(start):
    owner, users = start(), [start() for _ in range(4)]
    tx, signal, event = owner.dev.sender("ring", 8), owner.dev.signal(), owner.dev.event()
    rx, source = users[0].dev.receiver("ring"), owner.dev.alloc(8)
    theirs = users[1].dev.import_(owner.dev.export(signal))
    their_event = users[2].dev.import_(owner.dev.export(event))
    stream, _gate = owner.run(held_stream, owner.dev)
    tx.send(source, stream=stream)
    event.record(stream)
    handle = owner.dev.export(source, stream=stream)
    with pytest.raises(xipc.WaitTimeoutError):
        users[3].dev.import_(handle, timeout=MOMENT)
    with pytest.raises(xipc.WaitTimeoutError):
        rx.recv(timeout=MOMENT)
    calls = [(rx.recv,), (theirs.wait_on, None, 1), (their_event.wait_on,)]
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(*call) for call in (*calls, (users[3].dev.import_, handle))]
        time.sleep(2 * MOMENT)
        assert not any(wait.done() for wait in waits)
        owner.kill()
        assert [type(wait.exception(WAIT)) for wait in waits] == [xipc.PeerLostError] * 4


def close_an_event_whose_record_waits(dev):
    event, (slow, gate) = dev.event(), held_stream(dev)
    event.record(slow)
    with still_waiting(event.record, dev.stream()) as recording:
        event.close()
        try:
            recording.result(WAIT / 3)
        finally:
            gate.set(1)


def test_closing_ends_a_record_that_waits_for_the_one_before(peer):
    with pytest.raises(xipc.ClosedError):
        peer.run(close_an_event_whose_record_waits, peer.dev)


@runs_in("peer")
def test_async_calls_leave_their_loop_free_while_they_wait_on_the_host(dev):
    """The loop itself opens the gate, so a call that blocked it would time out."""
    tx, rx, own = dev.sender("ring", 4, slots=1), dev.receiver("ring"), dev.stream()
    first, second = filled(dev, b"late"), filled(dev, b"next")

    async def meanwhile(call, gate):
        asyncio.get_running_loop().call_later(MOMENT, gate.set, 1)
        return await call

    slow, gate = held_stream(dev)
    tx.send(first, stream=slow)
    message = asyncio.run(meanwhile(rx.recv_async(timeout=WAIT / 3, stream=own), gate))
    (slow, gate), landed = held_stream(dev), dev.alloc(4)
    dev.copy(landed, message.data, slow)
    message.release()
    asyncio.run(meanwhile(tx.send_async(second, stream=dev.stream(), timeout=WAIT / 3), gate))
    assert landed.read(stream=slow) == b"late"
    assert contents(dev, rx.recv(timeout=WAIT).data) == b"next"


def test_the_demo_runs(python):
    result = python("-m", "xipc", "demo", "--backend=third", "--turns=20", **standins.third())
    assert (result.returncode, result.stderr) == (0, "")
