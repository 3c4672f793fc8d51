"""The driver's own handles: between xipc processes anywhere, and with CUDA C++ on a GPU."""

import os
import socket
import struct
import subprocess
import time
from dataclasses import replace

import pytest

import standins
import xipc
from by_hand import new_socket
from in_peer import runs_in
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually, filled, held_stream

MESSAGE = struct.Struct("8sQQ64s")


def send(sock, handle):
    message = MESSAGE.pack(handle.kind.encode(), handle.offset, handle.nbytes or 0, handle.data)
    socket.send_fds(sock, [message], handle.fds) if handle.fds else sock.send(message)


def receive(sock):
    message, fds, _, _ = socket.recv_fds(sock, MESSAGE.size, 1)
    kind, offset, nbytes, data = MESSAGE.unpack(message)
    kind = kind.rstrip(b"\0").decode()
    data = data[: 8 * len(fds)] if kind in ("virtual", "pinned") else data
    return xipc.NativeHandle(kind, data, tuple(fds), offset, nbytes)


def send_to(path, handle):
    with new_socket() as sock:
        sock.connect(path)
        send(sock, handle)


def listen_at(path):
    sock = new_socket()
    sock.bind(path)
    sock.listen()
    return sock


def import_from(dev, listener, **changes):
    with listener.accept()[0] as sock:
        handle = receive(sock)
    try:
        return dev.import_native(replace(handle, **changes))
    finally:
        for fd in handle.fds:
            os.close(fd)


@pytest.fixture
def hand_over(tmp_path):
    def hand(owner, user, handle, **changes):
        path = str(tmp_path / os.urandom(2).hex())
        listener = user.run(listen_at, path)
        owner.run(send_to, path, handle)
        return user.run(import_from, user.dev, listener, **changes)

    return hand


@pytest.mark.parametrize("backend", ["cuda", "hip"])
@pytest.mark.parametrize("kind", ["device", "pool", "virtual", "pinned"])
def test_memory_goes_by_the_drivers_handle(spawn, hand_over, backend, kind):
    owner, user = (spawn(backend, **standins.hip("7.2")) for _ in "12")
    buffer = owner.run(filled, owner.dev, b"0123456789", kind)
    handle = owner.dev.export_native(buffer[3:7])
    assert (handle.kind, handle.device) == (kind, owner.dev.uuid)
    assert (handle.offset, handle.nbytes) == (3, 4)
    with pytest.raises(xipc.InvalidHandleError, match="claims"):
        hand_over(owner, user, handle, nbytes=1 << 30)
    imported = hand_over(owner, user, handle)
    imported.write(b"....")
    assert buffer.read() == b"012....789"
    with pytest.raises(xipc.NotExportableError, match="no lease"):
        user.dev.export(imported)
    with pytest.raises(ValueError, match="not a slice or import"):
        imported.grow(1 << 22)


@runs_in("cuda_peer")
def test_a_gpus_device_takes_the_handle_that_it_gave_for_host_memory(dev):
    handle = dev.export_native(filled(xipc.open("host"), b"host"))
    assert dev.import_native(handle).read() == b"host"


def test_an_event_goes_by_the_drivers_handle(spawn, hand_over):
    owner, user = (spawn("cuda") for _ in "12")
    event, (stream, gate) = owner.dev.event(), owner.run(held_stream, owner.dev)
    event.record(stream)
    imported = hand_over(owner, user, owner.dev.export_native(event))
    their_stream = user.dev.stream()
    imported.wait_on(their_stream)
    with pytest.raises(xipc.WaitTimeoutError):
        imported.wait(0.1)
    assert not their_stream.done
    gate.set(1)
    eventually(lambda: imported.done and their_stream.done, "the event is reached")
    with pytest.raises(xipc.NotExportableError, match="another program's event"):
        user.dev.export(imported)


def test_what_has_no_driver_handle_is_refused(dev, peer):
    with pytest.raises(xipc.NotExportableError, match="no driver event"):
        dev.export_native(dev.event())
    with pytest.raises(xipc.NotExportableError, match="process that allocated"):
        dev.export_native(dev.import_(peer.dev.export(peer.dev.alloc(8))))
    with pytest.raises(xipc.InvalidHandleError):
        dev.import_native(xipc.NativeHandle("virtual", b"nonsense"))
    with pytest.raises(xipc.BackendUnavailableError, match="GPU-hidden"):
        dev.import_native(xipc.NativeHandle("device", device="GPU-hidden"))


def start(program, role):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.settimeout(DEADLINE / 2)
    with theirs:
        fd = theirs.fileno()
        return ours, subprocess.Popen([program, role, str(fd)], pass_fds=[fd])


def lend_to_cpp(dev, program):
    buffers = [filled(dev, bytes(8), kind) for kind in ("device", "pool", "virtual")]
    event, source, (stream, gate) = dev.event(), filled(dev, b"AAAAAAAA"), held_stream(dev)
    dev.copy(buffers, [source] * 3, stream)
    event.record(stream)
    handles = [dev.export_native(thing) for thing in (event, *(buffer[2:5] for buffer in buffers))]
    sock, process = start(program, "import")
    with sock:
        for handle in handles:
            send(sock, handle)
    time.sleep(2)  # for a program that ignored the event to run too early
    gate.set(1)
    return process.wait(DEADLINE / 2), [buffer.read() for buffer in buffers]


def borrow_from_cpp(dev, program):
    sock, process = start(program, "export")
    with sock:
        *buffers, event = [dev.import_native(receive(sock)) for _ in range(5)]
        event.wait_on(None)
        seen = [list(buffer.read()) for buffer in buffers]
    return process.wait(DEADLINE / 2), seen


@pytest.mark.gpu
def test_a_cuda_program_imports_and_exports(spawn, tmp_path):
    peer, program = spawn("cuda"), str(tmp_path / "interop")
    source = standins.SUPPORT / "programs" / "interop.cu"
    subprocess.run(
        ["nvcc", "-arch=native", source, "-lcuda", "-o", program], check=True, timeout=120
    )
    assert peer.run(lend_to_cpp, peer.dev, program) == (0, [b"AABBBAAA"] * 3)
    expected = [[first, first + 1, first + 2] for first in (5, 6, 7, 8)]
    assert peer.run(borrow_from_cpp, peer.dev, program) == (0, expected)
