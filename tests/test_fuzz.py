"""Damaged handles, messages and ring headers give a typed error, quickly, and harm nothing.

The code under test runs in another process, so that a crash or a hang is a failure. Every socket
here is one that the test made.
"""

import copy
import ctypes
import os
import socket
import struct
import threading
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

import xipc
from by_hand import HEADER, LEASE, new_socket, receive, send, visit, write_handle
from xipc.channel import ring
from xipc.contract.probes import eventually, filled, footprint, footprint_within, held_stream

SECONDS, MOST_KIB = 10, 300 << 10
"""For each case, and for the process's peak memory over all of them."""

EDGES = [n + d for n in (0, 8, 256, 448, 512, 4096, 1 << 31, 1 << 62, 1 << 63) for d in (-1, 0, 1)]
numbers = st.integers(0, 9) | st.sampled_from(EDGES) | st.integers(-(1 << 63), (1 << 64) - 1)
words = st.sampled_from(["host", "virtual", "signal", "pinned", "device", "busy", "stale", "ping"])
plain = st.none() | st.booleans() | st.floats() | words | st.text() | st.binary()
values = numbers | st.recursive(numbers | plain, st.lists, max_leaves=6)


def places(node):
    for index, child in enumerate(node):
        yield node, index
        if isinstance(child, list):
            yield from places(child)


@st.composite
def damaged(draw, message):
    """Its MessagePack, after a few changes to its values or to its bytes."""
    root = [copy.deepcopy(message)]
    for _ in range(draw(st.integers(1, 3))):
        spots = list(places(root))
        parent, index = spots[draw(st.integers(0, len(spots) - 1))]
        if type(parent[index]) is int and draw(st.booleans()):
            parent[index] = draw(numbers)
        elif parent is root or draw(st.booleans()):
            parent[index] = draw(values)
        else:
            parent[index : index + 1] = [copy.deepcopy(parent[index])] * draw(
                st.sampled_from([0, 2])
            )
    raw = msgpack.encode(root[0])
    if draw(st.integers(0, 7)):
        return raw
    at = draw(st.integers(0, len(raw)))
    return raw[:at] + draw(st.binary(max_size=5)) + raw[at + draw(st.integers(0, 3)) :]


def outcome(call, *args):
    try:
        call(*args)
    except (xipc.XipcError, ValueError) as error:
        assert len(str(error)) < 4000
        assert str(error).isprintable()
        return type(error).__name__
    return "accepted"


def peak_kib():
    with open("/proc/self/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0])


@pytest.fixture
def subject(peer):
    peer.collect()
    peer.patience = SECONDS
    yield peer
    assert peer.output() == ""
    assert peer.run(peak_kib) < MOST_KIB or "ASAN_OPTIONS" in os.environ


def test_any_text_is_a_handle_or_is_refused(dev):
    good = str(dev.export(1))
    spliced = st.builds(
        lambda at, text, skip: good[:at] + text + good[at + skip :],
        st.integers(0, len(good)),
        st.text(st.characters(), max_size=4),
        st.integers(0, 4),
    )

    @given(spliced | st.binary() | st.text(st.characters()).map("xipc:1:".__add__))
    def check(text):
        with suppress(xipc.InvalidHandleError):
            assert xipc.Handle.parse(text) == good

    check()


@pytest.mark.parametrize("around", ["{}\n", "{}\r\n", "  {}  ", "\t{}\n\n", "\ufeff{}\r\n"])
def test_space_around_a_handle_is_ignored(dev, around):
    text = around.format(handle := dev.export("found"))
    assert dev.import_(text) == dev.import_(text.encode()) == "found"
    assert xipc.Handle.parse(text) == xipc.Handle.parse(text.encode()) == handle


def test_a_huge_text_is_refused_without_being_repeated(dev):
    for text in ("xipc:1:" + "A" * (50 << 20), "xipc:" + "9" * (50 << 20), "n" * (50 << 20)):
        assert outcome(dev.import_, text) in ("InvalidHandleError", "ValueError")


def test_a_handle_with_any_folder_is_stale(dev, tmp_path):
    @given(st.binary(max_size=300 - len(bytes(tmp_path)) - 2))
    def check(name):
        folder = bytes(tmp_path) + b"/_" + name.replace(b"/", b"_")
        with pytest.raises(xipc.StaleHandleError):
            dev.import_(write_handle(bytes(8), bytes(16), folder))

    check()


def test_any_name_works_or_is_refused(dev, folder):
    @given(st.text(st.characters(), max_size=300))
    def check(name):
        if outcome(dev.export, "found", name) == "accepted":
            assert dev.import_(name) == "found"
            dev.revoke(name)

    check()
    assert [path.suffix for path in folder.parent.rglob("*.*")] == [".sock"]


def test_an_exporter_survives_any_request(dev, subject):
    handle = subject.dev.export([subject.run(filled, subject.dev, b"intact"), subject.dev.signal()])
    subject.dev.sender("frames", 8)
    exited = os.eventfd(1)  # reads as the pidfd of a process that has gone
    with visit(handle, pidfd=[exited]) as (sock, secret):
        send(sock, ["import", LEASE, secret, None])
        (_, (regions, *_), _, [(page, offset, _)], _), fds = receive(sock)
        for fd in fds:
            os.close(fd)
    limit, other = subject.run(footprint), b"another lease id"
    requests = [
        ["import", LEASE, secret, None, False],
        ["import", other, None, "frames", True],
        ["borrow", other, LEASE, [region[1] for region in regions], [[page, offset]]],
        ["commit", LEASE],
        ["release", LEASE],
        ["evict", 1],
        ["list"],
        ["hello", 1, "program"],
    ]
    whole = st.sampled_from(requests).flatmap(lambda r: st.just(msgpack.encode(r)) | damaged(r))
    headers = st.just(HEADER) | st.integers(0, 4).map(lambda flags: HEADER[:6] + bytes([flags, 0]))
    packets = st.builds(bytes.__add__, headers, whole) | st.binary(min_size=1)

    @given(st.lists(packets, min_size=1, max_size=6))
    def check(packets):
        with visit(handle, pidfd=[exited]) as (sock, _), suppress(ConnectionError):
            sock.settimeout(SECONDS)
            for packet in packets:
                sock.send(packet)
            send(sock, ["ping", b"the last packet."])
            while (reply := sock.recv(1 << 16)) and b"the last packet." not in reply:
                assert reply.startswith(HEADER)

    check()
    os.close(exited)
    subject.dev.wait_released(handle, SECONDS)
    buffer, signal = dev.import_(handle)
    signal.set(1)
    assert buffer.read() == b"intact"
    limit = limit[0] + 8, limit[1] + 1  # our connection, and a new page of signals
    eventually(lambda: subject.run(footprint_within, limit), "the exporter has leaked nothing")


def test_an_endless_message_is_cut_off(dev, peer):
    handle, sent = peer.dev.export("served"), 0
    with visit(handle) as (sock, _), pytest.raises(ConnectionError):
        while sent < 64 << 20:
            sent += sock.send(HEADER[:6] + bytes([not sent, 0]) + bytes(32 << 10))
    assert dev.import_(handle) == "served"


def touch(tree):
    """Use every byte that the import claims to reach."""
    if isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            touch(child)
    elif isinstance(tree, xipc.Buffer):
        tree.read()
    elif isinstance(tree, xipc.Array) and tree.nbytes:
        tree.__dlpack__()
        for end in (tree._layout.low, tree._layout.high - 1):
            ctypes.string_at(tree.ptr + end, 1)
    elif isinstance(tree, xipc.Signal | xipc.Event):
        repr(tree)
        tree.close()


def import_and_touch(dev, handle, timeout=0.3):
    touch(dev.import_(handle, timeout=timeout))


class Liar(threading.Thread):
    """An exporter that answers each import with `answer`."""

    def __init__(self, path, fds):
        super().__init__(daemon=True)
        self.listener, self.fds, self.answer = new_socket(), fds, b""
        self.listener.bind(str(path))
        self.listener.listen()
        self.listener.settimeout(None)
        self.start()

    def run(self):
        with suppress(OSError):
            while True:
                with self.listener.accept()[0] as sock, suppress(ConnectionError):
                    while request := sock.recv(1 << 16):
                        if (tag := msgpack.decode(request[8:])[0]) == "import":
                            socket.send_fds(sock, [HEADER + self.answer], self.fds)
                        elif tag == "ping":
                            sock.send(request)


def test_an_importer_survives_any_grant(dev, subject, folder):
    buffer, (stream, gate) = filled(dev, bytes(4096)), held_stream(dev)
    tree = {
        "arrays": (buffer.view((3, 5), "int16", 600, (-64, 2)), dev.empty((0, 2), "bool")),
        (1, 2j): [buffer[4000:], dev.signal(), dev.event(), 1 << 70],
    }
    with visit(dev.export(tree, stream=stream)) as (sock, secret):
        send(sock, ["import", LEASE, secret, None])
        grant, fds = receive(sock)
        gate.set(1)
        liar, handle = Liar(folder / f"{'ab' * 8}.sock", fds), write_handle(b"\xab" * 8, secret)
        liar.answer = msgpack.encode(grant)
        assert subject.run(outcome, import_and_touch, subject.dev, handle, SECONDS) == "accepted"
        limit, seen = subject.run(footprint), set()

        @given(damaged(grant) | damaged(["refusal", "limit", "\x1b[2J"]))
        def check(answer):
            liar.answer = answer
            seen.add(subject.run(outcome, import_and_touch, subject.dev, handle))

        check()
        assert {"accepted", "InvalidHandleError"} <= seen
        assert "ValueError" not in seen
        eventually(lambda: subject.run(footprint_within, limit), "the importer has leaked nothing")
        liar.listener.shutdown(socket.SHUT_RDWR)
    liar.listener.close()
    for fd in fds:
        os.close(fd)


def scribble(words, changes):
    for index, value in changes:
        words[index % len(words)] = value % (1 << 64)


def receive_from_a_damaged_ring(dev, how, header, changes):
    """`header` replaces that of the message, or of the first part of the transfer."""
    policy = "latest" if how == "latest" else "block"
    with dev.sender("frames", 512, 4, policy) as tx, dev.receiver("frames") as rx:
        arrays = {"a": dev.empty(4, "int16"), "b": dev.empty((2, 2), "int8")}
        transfer = how in ("recv_into", "recv_all")
        (tx.send_all if transfer else tx.send)(arrays)
        control, start = tx._ring_end.control, ring.HEADER_BYTES * (1 + transfer)
        control.bytes[start : start + len(header)] = header
        scribble(control.words[:8], changes)
        if how == "recv_into":
            rx.recv_into(arrays, timeout=0.05)
        elif how == "recv_all":
            for _, array in rx.recv_all(timeout=0.05):
                touch(array)
        else:
            touch(rx.recv(timeout=0.05).data)


SHAPES = [[[0, 16, 1], [4]], [[0, 8, 1], [2, 2]]]
MESSAGE = [SHAPES, [0, 256], [3, ["a", "b"], [[0, 0], [0, 1]]]]
PART = [["a", "b"], SHAPES, [0, 1], False, [[0, 8], [256, 4]], True]
scribbles = st.lists(st.tuples(st.integers(0, 15), numbers), max_size=4)


@pytest.mark.parametrize("how", ["recv", "latest", "recv_into", "recv_all"])
def test_a_receiver_survives_any_header(subject, how):
    form, body = (3, PART) if how.startswith("recv_") else (1, MESSAGE)
    metas = st.just(b"") | damaged([3, ["step"], [[5, "0x7"]]])

    def header(body, meta=b""):
        return struct.pack("<III", form, len(body), len(meta)) + body + meta

    def receive(*damage):
        return subject.run(outcome, receive_from_a_damaged_ring, subject.dev, how, *damage)

    good, seen = header(msgpack.encode(body)), set()
    assert receive(good, []) == "accepted"

    @given(
        st.tuples(st.builds(header, damaged(body), metas), st.just([]))
        | st.tuples(st.binary(max_size=16), scribbles)
    )
    def check(damage):
        seen.add(receive(*damage))

    check()
    assert "InvalidHandleError" in seen


def send_past_a_damaged_receiver(dev, policy, changes):
    with dev.sender("frames", 8, 3, policy) as tx, dev.receiver("frames") as rx:
        for _ in range(5):
            scribble(rx._ring_end._row.words, changes)
            tx.send(None, timeout=0.02)
        tx.receivers.sort()


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_a_sender_survives_any_row(subject, policy):
    @given(st.lists(st.tuples(st.integers(0, 6), numbers), max_size=8))
    def check(changes):
        result = subject.run(outcome, send_past_a_damaged_receiver, subject.dev, policy, changes)
        assert result == "accepted" or (policy, result) == ("block", "WaitTimeoutError")

    check()
