"""Damaged handles, messages, tables and ring headers give a typed error, quickly, and harm nothing.

The code under test runs in another process, so that a crash or a hang is a failure. Every socket
here is one that the test made.
"""

import copy
import ctypes
import gc
import itertools
import os
import socket
import struct
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from unittest import mock

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

import table_by_hand as table
import xipc
from by_hand import HEADER, LEASE, importing, new_socket, receive, send, visit, write_handle
from xipc._native import ext
from xipc.channel.ring import Segment
from xipc.contract.probes import (
    contents,
    eventually,
    filled,
    footprint,
    footprint_within,
    held_stream,
)
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.importing import warm
from xipc.sharing.protocol import names
from xipc.sharing.protocol import tree as trees
from xipc.sharing.protocol.tree import flatten
from xipc.weights import delivery, pages
from xipc.weights.absences import History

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


@st.composite
def nudged(draw, message):
    """Its MessagePack with one number a little off, which is often still valid."""
    root = copy.deepcopy(message)
    spots = [(parent, index) for parent, index in places(root) if type(parent[index]) is int]
    parent, index = spots[draw(st.integers(0, len(spots) - 1))]
    parent[index] += draw(st.sampled_from([-2, -1, 1, 2]))
    return msgpack.encode(root)


def outcome(call, *args):
    try:
        call(*args)
    except (xipc.XipcError, ValueError) as error:
        assert len(str(error)) < 4000
        assert str(error).isprintable()
        return type(error).__name__
    return "accepted"


def outcomes_of(attempt, *strategies):
    """All that `attempt` returns, over the arguments that Hypothesis draws."""
    seen = set()

    @given(st.tuples(*strategies))
    def check(arguments):
        seen.add(attempt(*arguments))

    check()
    return seen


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


@pytest.fixture(scope="module")
def with_torch(spawn_for_module):
    """One process for all of these tests, since PyTorch is slow to start."""
    peer = spawn_for_module()
    peer.run(start_torch)
    peer.patience = SECONDS
    return peer


def start_torch():
    import torch  # noqa: F401


@pytest.fixture
def reader(request, framework):
    """The subject for a test that takes `framework`."""
    peer = request.getfixturevalue("with_torch" if framework else "subject")
    before = peer.output()
    yield peer
    assert peer.output() == before


FRAMEWORKS = pytest.mark.parametrize("framework", [None, "torch"])


def test_any_text_is_a_handle_or_is_refused(dev):
    good = str(dev.export(1))
    spliced = st.builds(
        lambda at, text, skip: good[:at] + text + good[at + skip :],
        st.integers(0, len(good)),
        st.text(st.characters(), max_size=4),
        st.integers(0, 4),
    )

    @given(spliced | st.binary() | st.text(st.characters()).map(good[:13].__add__))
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
    for text in (
        dev.export(1)[:13] + "A" * (50 << 20),
        "xipc:" + "9" * (50 << 20),
        "n" * (50 << 20),
    ):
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


def header_with(flags):
    return HEADER[:6] + bytes([flags]) + HEADER[7:]


def test_an_exporter_survives_any_request(dev, subject):
    handle = subject.dev.export([subject.run(filled, subject.dev, b"intact"), subject.dev.signal()])
    subject.dev.sender("frames", 8)
    exited = os.eventfd(1)  # reads as the pidfd of a process that has gone
    with visit(handle, pidfd=[exited]) as (sock, secret):
        send(sock, importing(secret))
        (_, (regions, *_), _, [(page, offset, _)], *_), fds = receive(sock)
        for fd in fds:
            os.close(fd)
    limit, other = subject.run(footprint), b"another lease id"
    requests = [
        importing(secret, table_id=0),
        ["import", other, None, "frames", "channel", None, [0, "stage", "copy", "latest", 2]],
        ["borrow", other, LEASE, [region[1] for region in regions], [[page, offset]]],
        ["commit", LEASE],
        ["release", LEASE],
        ["evict", 1, False],
        ["list"],
        ["hello", 1, "program", "container"],
    ]
    whole = st.sampled_from(requests).flatmap(lambda r: st.just(msgpack.encode(r)) | damaged(r))
    headers = st.just(HEADER) | st.integers(0, 4).map(header_with)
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
    subject.dev.import_(handle)[1].close()
    subject.collect()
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
            sent += sock.send(header_with(not sent) + bytes(32 << 10))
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
    elif hasattr(tree, "data_ptr") and tree.numel():
        reach = sum((n - 1) * step for n, step in zip(tree.shape, tree.stride(), strict=True))
        assert in_one_mapping(tree.data_ptr(), tree.data_ptr() + (reach + 1) * tree.element_size())


def in_one_mapping(low, high):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line and " rw" in line]
    return any(int(start, 16) <= low < high <= int(end, 16) for start, end in spans)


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
                        if (tag := msgpack.decode(request[len(HEADER) :])[0]) == "import":
                            socket.send_fds(sock, [HEADER + self.answer], self.fds)
                        elif tag == "ping":
                            sock.send(request)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        for fd in self.fds:
            os.close(fd)


@pytest.mark.asan
def test_an_importer_survives_any_grant(dev, subject, folder):
    buffer, (stream, gate) = filled(dev, bytes(4096)), held_stream(dev)
    tree = {
        "arrays": (buffer.view((3, 5), "int16", 600, (-64, 2)), dev.empty((0, 2), "bool")),
        (1, 2j): [buffer[4000:], dev.signal(), dev.event(), 1 << 70],
    }
    with visit(dev.export(tree, stream=stream)) as (sock, secret):
        send(sock, importing(secret))
        grant, fds = receive(sock)
        gate.set(1)
        liar, handle = Liar(folder / f"{'ab' * 8}.sock", fds), write_handle(b"\xab" * 8, secret)

        def take(answer, *timeout):
            liar.answer = answer
            return subject.run(outcome, import_and_touch, subject.dev, handle, *timeout)

        assert take(msgpack.encode(grant), SECONDS) == "accepted"
        limit, refusal = subject.run(footprint), ["refusal", "limit", "\x1b[2J"]
        seen = outcomes_of(take, damaged(grant) | nudged(grant) | damaged(refusal))
        assert {"accepted", "InvalidHandleError"} <= seen
        assert "ValueError" not in seen
        eventually(lambda: subject.run(footprint_within, limit), "the importer has leaked nothing")
        liar.close()


def scribble(words, changes):
    for index, value in changes:
        words[index % len(words)] = value % (1 << 64)


_SLOT_WORDS = 8 + ext.POOL_SLOTS // 4
IN_THE_CONTROL = [*range(4), 8, *range(_SLOT_WORDS, _SLOT_WORDS + 11)]
"""A channel's own words, the order of its first messages, and the words of their slots."""


def receive_from_a_damaged_ring(dev, how, framework, header, changes):
    """`header` replaces that of the message, or of the first part of the transfer."""
    policy = "latest" if how == "latest" else "block"
    with dev.sender("frames", 512, 4, policy) as tx, dev.receiver("frames") as rx:
        arrays = {"a": dev.empty(4, "int16"), "b": dev.empty((2, 2), "int8")}
        transfer = how in ("recv_into", "recv_all")
        (tx.send_all if transfer else tx.send)(arrays)
        tx._ring_end.first.headers.write(header, ext.HEADER_BYTES * transfer)
        words = tx._ring_end.control.words
        scribble(words, [(IN_THE_CONTROL[index], value) for index, value in changes])
        if how == "recv_into":
            rx.recv_into(arrays, timeout=0.05)
        elif how == "recv_all":
            for _, array in rx.recv_all(framework, timeout=0.05):
                touch(array)
        else:
            touch(rx.recv(framework, timeout=0.05).data)


SHAPES = [[[0, 16, 1], [4]], [[0, 8, 1], [2, 2]]]
MESSAGE = [SHAPES, [0, 256], [3, ["a", "b"], [[0, 0], [0, 1]]]]
PART = [["a", "b", "c"], SHAPES, [0, 1, 0], False, [[0, 8], [256, 4]], True, [[2, 0]], 0]
scribbles = st.lists(st.tuples(st.integers(0, 15), numbers), max_size=4)


@pytest.mark.parametrize(
    ("how", "framework"),
    [("recv_into", None), *itertools.product(["recv", "latest", "recv_all"], [None, "torch"])],
)
def test_a_receiver_survives_any_header(reader, how, framework):
    body = PART if how.startswith("recv_") else MESSAGE
    metas = st.just(b"") | damaged([3, ["step"], [[5, "0x7"]]])

    def header(body, meta=b""):
        return struct.pack("<II", len(body), len(meta)) + body + meta

    def receive(damage):
        return reader.run(outcome, receive_from_a_damaged_ring, reader.dev, how, framework, *damage)

    assert receive((header(msgpack.encode(body)), [])) == "accepted"
    in_the_body = st.tuples(st.builds(header, damaged(body), metas), st.just([]))
    in_the_words = st.tuples(st.binary(max_size=16), scribbles)
    assert "InvalidHandleError" in outcomes_of(receive, in_the_body | in_the_words)


def follow_a_damaged_segment(dev, first, contents):
    """The sender lists a segment at slot `first`, whose export is `contents`, and sends in it."""
    with dev.sender("frames", 8, 1, require_receiver=False) as tx, dev.receiver("frames") as rx:
        parts = {"memory": dev.alloc(512), "headers": dev.alloc(ext.HEADER_BYTES)}
        tree = {
            key: parts.get(value, value) if type(value) is str else value
            for key, value in contents.items()
        }
        tx.send(dev.alloc(8))
        real = Segment(parts["memory"], parts["headers"], 1, 8)
        tx._ring_end.add_segment(real.fields(5 * ext.POOL_SLOTS + first), str(dev.export(tree)))
        kept = rx.recv(timeout=5).data
        tx.send(dev.alloc(8), timeout=5)
        touch([kept, rx.recv(timeout=5).data])


def test_a_receiver_survives_any_segment(subject):
    whole = {"data": "memory", "headers": "headers", "count": 1, "slot_bytes": 8}

    def follow(first, changes):
        return subject.run(outcome, follow_a_damaged_segment, subject.dev, first, whole | changes)

    assert follow(1, {}) == "accepted"
    values = numbers | st.sampled_from(["memory", "headers", None])
    changes = st.dictionaries(st.sampled_from([*whole, "more"]), values, max_size=2)
    firsts = st.sampled_from([1, 7, ext.POOL_SLOTS - 1])
    assert outcomes_of(follow, firsts, changes) == {"accepted", "InvalidHandleError"}


def update_from_a_damaged_publisher(dev, catalog, changes, absences=b"\x90", extras=b""):
    with dev.publisher("weights") as pub:
        pub.publish({"a": dev.alloc(512)})
        service = pub._versions
        service._histories = (History(encoded=absences),)
        header = pages.Header(b"", extras, ())
        service.commit(
            service.snapshots[0], catalog, pages.Label(2, header), StreamRef(dev._context)
        )
        with dev.subscriber("weights") as sub:
            with sub.latest(timeout=5) as snapshot:
                touch(snapshot.weights)
            scribble(service._control.words, changes)
            sub.update({"a": dev.empty(4, "int16"), "b": dev.empty((2, 2), "int8")})


def test_a_subscriber_survives_any_catalog(subject):
    catalog = [["a", "b"], SHAPES, [0, 1], [0, 256]]

    def update(*damage):
        return subject.run(outcome, update_from_a_damaged_publisher, subject.dev, *damage)

    assert update(msgpack.encode(catalog), []) == "accepted"
    changes = st.lists(st.tuples(st.integers(0, 1), numbers), max_size=1)
    assert "InvalidHandleError" in outcomes_of(update, damaged(catalog), changes)
    whole = st.just(msgpack.encode(catalog)), st.just([])
    absences, extras = damaged([{"c": 1}, 0]), damaged(flatten({"_extra_state": 1})[0])
    assert "InvalidHandleError" in outcomes_of(update, *whole, absences)
    assert "InvalidHandleError" in outcomes_of(update, *whole, st.just(b"\x90"), extras)


def publish_to_a_damaged_subscriber(dev, in_its_row, in_the_cell):
    """Another subscriber keeps version 1, which must come to no harm."""
    with mock.patch.object(delivery, "GRACE", 0.01), dev.publisher("weights", 1) as pub:
        pub.publish({"a": filled(dev, b"one")})
        with dev.subscriber("weights") as sub, dev.subscriber("weights") as honest:
            with honest.latest(timeout=5) as snapshot:
                kept = snapshot.weights
            sub.update({"a": dev.alloc(3)}, timeout=5)
            scribble(pub._versions.members[0].row.words, in_its_row)
            scribble(pub._versions._control.words[pages.CHANGES_AT // 8 :], in_the_cell)
            try:
                pub.publish({"a": filled(dev, b"two")}, timeout=0.01)
            finally:
                assert pub.stats().count and pub._versions.who_keeps().isprintable()
                assert contents(dev, kept["a"]) == b"one"


def test_a_publisher_survives_whatever_a_subscriber_writes(subject):
    def publish(*damage):
        return subject.run(outcome, publish_to_a_damaged_subscriber, subject.dev, *damage)

    assert publish([], []) == "accepted"
    assert publish([(pages.ticket_word(0), 9)], [(1, 1 << 62)]) == "WaitTimeoutError"
    changes = st.lists(st.tuples(st.integers(0, pages.pin_word(0)), numbers), max_size=3)
    assert outcomes_of(publish, changes, changes) <= {"accepted", "WaitTimeoutError"}


def send_past_a_damaged_receiver(dev, policy, changes):
    with (
        dev.sender("frames", 8, 3, policy, require_receiver=False) as tx,
        dev.receiver("frames") as rx,
    ):
        for _ in range(5):
            scribble(rx._ring_end.row.words, changes)
            tx.send(None, timeout=0.02)
        assert tx.stats().capacity <= 8 * ext.ALIGNMENT


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_a_sender_survives_any_row(subject, policy):
    @given(
        st.lists(
            st.tuples(st.sampled_from([0, 1, 2, 3, 8, 9, 10, 11]), numbers | st.integers(0, 24)),
            max_size=8,
        )
    )
    def check(changes):
        result = subject.run(outcome, send_past_a_damaged_receiver, subject.dev, policy, changes)
        assert result == "accepted" or (policy, result) == ("block", "WaitTimeoutError")

    check()


IN_THE_HEAD = [table.USED, table.ASLEEP, table.EPOCHS, table.CHANGED, table.CHANGED + 504]
IN_AN_ENTRY = [table.STATE, table.NAME, table.EXPIRES, table.SIZE, table.ONCE, table.LEASES]
IN_AN_ENTRY += [table.IMPORTS]
IN_A_GRANT = range(table.GRANT, table.GRANT + 96, 3)
table_scribbles = st.lists(
    st.tuples(
        st.sampled_from(IN_THE_HEAD)
        | st.builds(
            lambda page, offset: table.PAGE * page + offset,
            st.integers(1, 4),
            st.sampled_from(IN_AN_ENTRY) | st.sampled_from(IN_A_GRANT),
        ),
        st.booleans(),
        numbers,
    ),
    min_size=1,
    max_size=6,
)


def scribble_on_table(pages, changes):
    """A change either replaces a word or flips some of its bits, which can leave a tag whole."""
    for offset, flips, value in changes:
        struct.pack_into(
            "<Q", pages, offset, (flips * table.word(pages, offset) ^ value) % (1 << 64)
        )


def export_three(dev, buffer):
    return [dev.export(buffer, **how) for how in ({"once": True}, {"name": "a"}, {"ttl": 100})]


def use_and_revoke(dev, handles):
    for handle in handles:
        with suppress(xipc.StaleHandleError, xipc.WaitTimeoutError), dev.import_(handle) as own:
            assert own.read() == b"intact"
        dev.revoke(handle)
        with suppress(xipc.WaitTimeoutError):
            dev.wait_released(handle, 0)


def test_an_exporter_survives_any_table(dev, subject):
    """The damage may cost it an export, and none of it outlasts the importer that did it."""
    buffer = subject.run(filled, subject.dev, b"intact")
    door = subject.dev.export([buffer, subject.dev.signal()])  # this has no entry to damage
    subject.dev.revoke(subject.dev.export(buffer))

    @given(table_scribbles, table_scribbles)
    def check(before, after):
        with table.seated(door) as (sock, pages, _, _):
            scribble_on_table(pages, before)
            handles = subject.run(export_three, subject.dev, buffer)
            scribble_on_table(pages, after)
            send(sock, ["list"])
            assert receive(sock)[0][0] == "listing"
            subject.run(use_and_revoke, subject.dev, handles)
        for handle in handles:
            subject.dev.wait_released(handle, SECONDS / 2)

    check()
    with dev.import_(handle := subject.dev.export(buffer)) as first:
        assert first.read() == dev.import_(handle).read() == b"intact"


class TableLiar(Liar):
    """It has a table too. Each secret is an entry's, and any import by the socket is refused."""

    PRIMER, SECRET = b"\0\0" + b"p" * 14, b"\1\0" + b"s" * 14

    def __init__(self, dev, folder):
        buffer, (stream, gate) = filled(dev, bytes(4096)), held_stream(dev)
        arrays = buffer.view((3, 5), "int16", 600, (64, 2)), buffer.view((96,), "uint8", 4000)
        self.kept = dev.export({"arrays": arrays, (1, 2j): 1 << 70}, stream=stream)
        with visit(self.kept, pidfd=[exited := os.eventfd(1)]) as (sock, secret):
            send(sock, importing(secret))
            self.grant, fds = receive(sock)
        os.close(exited)
        gate.set(1)
        stream.synchronize(SECONDS)
        table_fd, self.pages = table.new_table()
        self.exporter, self.folder = os.urandom(8), folder
        super().__init__(folder / f"{self.exporter.hex()}.sock", [*fds, table_fd])
        self.answer = msgpack.encode([*self.grant[:4], [1, 0, 0], False])

    def handle(self, secret):
        return write_handle(self.exporter, secret, bytes(self.folder))

    def meet(self, reader, framework):
        self.anchor = reader.run(import_to_keep, reader.dev, self.handle(self.PRIMER), framework)
        self.answer = msgpack.encode(["refusal", "stale", "not by the socket"])

    def offer(self, grant):
        """Its lease counts are left as they are."""
        self.pages[table.USED : table.PAGE] = bytes(table.PAGE - table.USED)
        table.enter(self.pages, self.SECRET, grant[: table.PAGE - table.GRANT])
        return self.handle(self.SECRET)

    def leases(self):
        return self.pages[table.entry_of(self.SECRET) + table.LEASES]


@pytest.fixture
def liar(dev, folder):
    yield (made := TableLiar(dev, folder))
    made.close()


def import_to_keep(dev, handle, framework):
    warm.IDLE = 3600  # C keeps its mappings
    return dev.import_(handle, framework)


def import_and_use(dev, handle, framework, only_in_c=False):
    """Whatever is accepted can be used: a damaged import must not surface in a later call."""
    if only_in_c:
        with mock.patch("xipc.device.import_tree", side_effect=AssertionError):
            found = dev.import_(handle, framework)
    else:
        found = dev.import_(handle, framework, timeout=0.05)
    touch(found)
    if framework:
        own = dev.import_(dev.export(dev.empty(4, "int8"), once=True), framework)
        assert outcome(dev.record_stream, own, dev.stream()) == "accepted"


@FRAMEWORKS
@pytest.mark.asan
def test_an_importer_survives_any_entry(reader, liar, framework):
    liar.meet(reader, framework)

    def take(grant, *args):
        return reader.run(outcome, import_and_use, reader.dev, liar.offer(grant), framework, *args)

    assert take(msgpack.encode(liar.grant), bool(framework)) == "accepted"
    seen = outcomes_of(take, damaged(liar.grant))
    assert {"accepted", "InvalidHandleError"} <= seen
    assert "ValueError" not in seen or framework  # PyTorch lacks some dtypes and strides
    eventually(lambda: not liar.leases(), "every lease has ended")


@FRAMEWORKS
@pytest.mark.parametrize(
    "damage",
    [
        "leaves[1][2] += 1",
        "leaves[1][2] = 1 << 62",
        "leaves[1][1] = 1",
        "leaves[1][3] = 2",
        "layouts[1][1] = [97]",
        "layouts[1][0][1] = 16",
        "layouts[0][2] = [2048, 1]",
        "layouts[0][2] = [-151, 1]",
        "regions[0][5] *= 2; leaves[1][2] += 4096",
        "regions[0][1] += 1000",
        "fences[0][1] += 8",
        "fences[0][1] = 1 << 40",
        "fences[0][1] = fences[0][0][5]",
        "fences[0][2] += 1",  # its stream never gets there
        "grant[1][4] = [0, 2]",
        # C can make tensors of these, but Python could not look those up later.
        "regions[0][2] = 'no backend'",
        "regions[0][3] = 'no device'",
        "grant[3] = [[1, 512, 0]]",
        "del grant[4]",
        "grant[4] = [1, 0, 0]",
    ],
)
def test_an_entry_that_is_just_wrong_is_refused(reader, liar, framework, damage):
    liar.meet(reader, framework)
    grant = copy.deepcopy(liar.grant)
    _, (regions, _, layouts, leaves, *_), fences, *_ = grant
    exec(damage, locals())
    handle = liar.offer(msgpack.encode(grant))
    with pytest.raises(xipc.XipcError):
        reader.run(import_and_use, reader.dev, handle, framework)
    eventually(lambda: not liar.leases(), "its lease has ended")


@FRAMEWORKS
def test_an_importer_survives_any_table(reader, liar, framework):
    liar.meet(reader, framework)

    def take(changes):
        handle = liar.offer(msgpack.encode(liar.grant))
        scribble_on_table(liar.pages, changes)
        return reader.run(outcome, import_and_use, reader.dev, handle, framework)

    assert {"accepted", "StaleHandleError"} <= outcomes_of(take, table_scribbles)


@pytest.mark.asan
def test_a_search_by_name_stays_inside_the_table(subject, liar, folder):
    liar.meet(subject, None)
    claim = names.Lock(str(folder), "listed", liar.exporter.hex())
    last = struct.pack("<H", ext.TABLE_ENTRIES - 1) + bytes(14)
    struct.pack_into("<I", liar.pages, table.USED, (1 << 32) - 1)
    assert subject.run(outcome, import_and_touch, subject.dev, "listed") == "WaitTimeoutError"
    table.enter(liar.pages, last, msgpack.encode(liar.grant), name=names.digest("listed"))
    assert subject.run(outcome, import_and_touch, subject.dev, "listed") == "accepted"
    struct.pack_into("<I", liar.pages, table.entry_of(last) + table.SIZE, table.PAGE - 127)
    assert subject.run(outcome, import_and_touch, subject.dev, "listed") == "WaitTimeoutError"
    claim.release()


def test_an_importer_survives_any_seat(subject, liar):
    """The last fd is the table, one that is short or has no table in it, or something else."""
    *memory, whole = fds = liar.fds
    (blank, pages), short = table.new_table(), os.memfd_create("short")
    pages[0] = 0
    os.write(short, table.START)
    others = [blank, short, memory[0], bell := os.eventfd(0)]
    handle, seen = liar.offer(msgpack.encode(liar.grant)), set()

    def take(seat, last, has_bell=False):
        liar.answer = msgpack.encode([*liar.grant[:4], msgspec.Raw(seat), has_bell])
        liar.fds = memory + last
        result = subject.run(outcome, import_and_touch, subject.dev, liar.handle(liar.PRIMER))
        seen.add(subject.run(outcome, import_and_touch, subject.dev, handle))
        return result

    good = msgpack.encode([1, 0, 0])
    assert take(good, [whole]) == "accepted"
    limit = subject.run(footprint)
    for last in ([], *([fd] for fd in others)):
        assert take(good, last) == "InvalidHandleError"
    assert take(msgpack.encode([1, ext.TABLE_COLUMNS, 0]), [whole]) == "InvalidHandleError"
    seats = st.just(good) | damaged([1, 0, 0])
    lasts = st.lists(st.sampled_from([whole, *others]), max_size=3)
    seen.update(outcomes_of(take, seats, lasts, st.booleans() | values))
    assert seen == {"accepted", "InvalidHandleError"}
    eventually(lambda: subject.run(footprint_within, limit), "the importer has leaked nothing")
    liar.fds = [*fds, blank, short, bell]


scalars = plain.filter(lambda value: value == value) | st.integers() | numbers | st.just(1 - 2j)
keys = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4)
any_tree = st.recursive(
    scalars | st.builds(bytearray, st.binary(max_size=2)),  # a bytearray is a leaf
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=4).map(OrderedDict)
        | inner.map(lambda child: [child, child])
    ),
    max_leaves=20,
)


def there_and_back(root):
    skeleton, leaves = trees.flatten(root)
    return repr(trees.rebuild(msgpack.decode(msgpack.encode(skeleton)), leaves))


def test_any_tree_is_rebuilt_as_it_was(subject):
    @given(any_tree)
    def check(root):
        assert subject.run(there_and_back, root) == repr(root)

    check()


def rebuild_skeleton(raw):
    try:
        skeleton = msgpack.decode(raw)
    except (ValueError, TypeError, msgspec.DecodeError):
        return "undecodable"
    leaves = [object(), object()]
    result = outcome(trees.rebuild, skeleton, leaves)
    gc.collect(0)
    assert [sys.getrefcount(leaves[n]) for n in (0, 1)] == [2, 2]
    return result


@pytest.mark.asan
def test_any_skeleton_is_a_tree_or_is_refused(subject):
    ordered = [4, ["a", [2, [1, None]]], [[0, 0], [5, "0x7"]], [3, [""], [[6, 1.0, 2.0]]]]
    skeleton = [1, [ordered, [2, [[0, 1], b"x"]], [3, [], []]]]
    rebuild = partial(subject.run, rebuild_skeleton)
    assert rebuild(msgpack.encode(skeleton)) == "accepted"
    for nested in (b"\x92\1\x91", b"\x94\4\x90\x90"):  # lists, and metadata in metadata
        assert rebuild(nested * 65 + b"\0") == "InvalidHandleError"
    seen = outcomes_of(rebuild, damaged(skeleton) | values.map(msgpack.encode))
    assert seen - {"undecodable"} == {"accepted", "InvalidHandleError"}
