"""Format 1, byte by byte as docs/formats.md gives it. Never edit these to fit the code."""

import fcntl
import hashlib
import json
import mmap
import os
import select
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from msgspec import msgpack

import table_by_hand as table
import xipc
from by_hand import HEADER, LEASE, new_socket, read_handle, receive, send, visit, write_handle
from xipc.contract.probes import eventually, filled, held_stream, rewrite_export


def test_a_format_1_importer_is_served(dev):
    buffer, signal = filled(dev, b"payload!"), dev.signal(7)
    handle = dev.export({"array": buffer.view((2,), "int16", 2), "rest": (signal, buffer[1:], 1.5)})
    with visit(handle) as (sock, secret):
        send(sock, ["import", LEASE, secret, None])
        (tag, manifest, fences, writer_ids, once), fds = receive(sock)
        (memory, page), lenders, layouts, leaves, tree = manifest[:5]
        assert (tag, fences, once, lenders) == ("grant", [], False, [])
        size = mmap.PAGESIZE
        assert memory[2:9] == ["host", "host", "virtual", size, False, struct.pack("<Q", size), 1]
        assert layouts == [[[0, 16, 1], [2], [1]]]
        slot = leaves[1][2]
        assert leaves == [[0, 0, 2, 0], [3, 1, slot, False], [1, 0, 1, 7]]
        assert tree == [3, ["array", "rest"], [[0, 0], [2, [[0, 1], [0, 2], 1.5]]]]
        assert writer_ids == [[page[1], slot, 0]]
        assert os.pread(fds[0], 8, 0) == b"payload!"
        assert os.pread(fds[1], 12, 0) == b"xipcslab\x01\0\0\0"
        assert os.pread(fds[1], 16, slot) == struct.pack("<QQ", 7, 0)
        os.pwrite(fds[1], b"\x01", slot + 64)  # take the seat, and then go without leaving it
    with pytest.raises(xipc.PeerLostError):
        signal.wait(8, timeout=30)
    assert os.pread(fds[1], 16, slot) == struct.pack("<QQ", 1 << 62, 2 << 62 | 7)
    for fd in fds:
        os.close(fd)


def test_a_format_1_exporter_is_understood(peer, folder):
    folder.mkdir(0o700)
    fd = os.memfd_create("old", os.MFD_ALLOW_SEALING)
    os.write(fd, b"an old exporter".ljust(mmap.PAGESIZE))
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    size = mmap.PAGESIZE
    region = [0, 1, "host", "host", "virtual", size, True, struct.pack("<Q", size), 1]
    manifest = [[region], [], [], [[1, 0, 3, 3]], [1, [[0, 0], [5, "0x10000000000000000"]]]]
    with new_socket() as listener:
        listener.bind(str(folder / f"{'ab' * 8}.sock"))
        listener.listen()
        peer.begin(peer.dev.import_, write_handle(b"\xab" * 8, b"s" * 16))
        with listener.accept()[0] as sock:
            sock.settimeout(30)
            hello, their_fds = receive(sock)
            tag, lease, secret, name = receive(sock)[0][:4]
            assert hello == ["hello", peer.process.pid, "python"]
            assert (tag, secret, name) == ("import", b"s" * 16, None)
            send(sock, ["grant", manifest, [], [], True, "a field from the future"], [fd])
            imported, number = peer.result()
            assert (imported.read(), imported.readonly, number) == (b"old", True, 1 << 64)
            imported.close()
            assert [receive(sock)[0] for _ in "12"] == [["commit", lease], ["release", lease]]
    for each in (fd, *their_fds):
        os.close(each)


def test_a_name_is_a_locked_json_file(dev, folder):
    path, _ = read_handle(dev.export(1, name="модель"))
    digest = hashlib.sha256("модель".encode()).hexdigest()[:32]
    with open(folder / f"{digest}.name") as file:
        assert json.load(file) == {"version": 1, "socket": Path(path).stem, "name": "модель"}
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_unfinished_work_is_sent_as_a_fence(dev):
    stream, _gate = held_stream(dev)
    with visit(dev.export(dev.alloc(8), stream=stream)) as (sock, secret):
        send(sock, ["import", LEASE, secret, None])
        (_, _, [(region, offset, value)], _, _), fds = receive(sock)
        reached, _, promised = struct.unpack("<QQQ", os.pread(fds[1], 24, offset))
        assert (region[4], promised) == ("signal", value)
        assert reached < value
        for fd in fds:
            os.close(fd)


def test_a_newer_wire_format_is_refused_by_name(dev):
    with visit(dev.export(1), header=b"xipc\x02\x00\x03\x00") as (sock, _):
        tag, code, message = receive(sock)[0]
    assert (tag, code) == ("refusal", "invalid")
    assert "wire format 2" in message


def test_a_lease_is_held_back_while_its_process_may_still_run(dev):
    handle = dev.export(dev.alloc(8))
    with visit(handle) as (sock, secret):  # sends no pidfd
        send(sock, ["import", LEASE, secret, None])
        os.close(*receive(sock)[1])
    gone = time.monotonic()
    dev.wait_released(handle, timeout=60)
    assert time.monotonic() - gone > 4.5


def test_silent_and_babbling_visitors_hold_up_nobody(dev, peer):
    handle = dev.export("served")
    with new_socket() as silent, visit(handle) as (babbling, _):
        silent.connect(read_handle(handle)[0])
        babbling.send(HEADER + b"\xc1 nonsense")
        assert receive(babbling)[0][:2] == ["refusal", "invalid"]
        assert peer.dev.import_(handle) == "served"


def test_ties_scalars_and_dtypes_have_these_forms(dev):
    buffer = dev.alloc(8)
    tree = [buffer.view(4, "int8"), buffer.view(4, "int8", 2), np.int16(3), np.dtype("f2")]
    with rewrite_export(dev.export(tree)) as (manifest, _):
        assert manifest.ties == [[0, 1]]
        assert manifest.tree[1][2:] == [[7, "<i2", b"\3\0", 3], [8, "numpy", "<f2", "float16"]]


@pytest.mark.parametrize(
    "damage",
    [
        "manifest.leaves[0].region = 9",
        "manifest.leaves[0].layout = 9",
        "manifest.layouts[0].strides = (-1,)",
        "manifest.layouts[0].strides = ()",
        "manifest.layouts[0].dtype = (0, 0, 1)",
        "manifest.leaves[1].offset += 8",
        "manifest.leaves[1].offset = 1 << 40",
        "manifest.leaves[1].region = 0",
        "manifest.tree = [0, 9]",
        "manifest.tree = [3, [[1, []]], [1]]",
        "manifest.tree = {}",
        "manifest.tree = [7, '<f4', b'short', 1.0]",
        "manifest.tree = [7, '|O8', bytes(8), 1.0][:3]",
        "manifest.tree = [8, 'os', 'system']",
        "manifest.ties = [[0, 1]]",
        "manifest.ties = [[0, 9]]",
        "manifest.regions[0].nbytes = -1",
        "fds.pop()",
    ],
)
def test_a_malformed_manifest_is_a_typed_error_and_ends_its_lease(dev, peer, damage):
    signal = dev.signal()
    handle = dev.export([dev.empty(4, "int8"), signal])
    with rewrite_export(handle) as (manifest, fds):
        exec(damage, {"manifest": manifest, "fds": fds})
    with pytest.raises(xipc.InvalidHandleError):
        peer.dev.import_(handle)
    dev.wait_released(handle, timeout=30)
    signal.set(1)


def test_a_format_1_receiver_is_served(dev):
    tx = dev.sender("frames", 300, slots=2)
    with visit(dev.export(None)) as (sock, _):
        send(sock, ["import", LEASE, None, "frames", True])
        (_, (regions, _, _, leaves, (_, keys, values)), _, _, _), fds = receive(sock)
        welcome = dict(zip(keys, values, strict=True))
        numbers = [
            welcome[key] for key in ("version", "slots", "slot_bytes", "max_held", "id", "first")
        ]
        assert numbers == [1, 2, 300, 0, 1, 1]
        assert len(regions) == len(fds)

        def read(key, offset, nbytes):
            leaf = leaves[welcome[key][1]]
            return os.pread(fds[leaf[1]], nbytes, leaf[2] + offset)

        tx.send(filled(dev, b"one"))
        tx.send(filled(dev, b"two"), meta="m")
        body = msgpack.encode([[[[1, 8, 1], [3]]], [0], [0, 0]])
        header = struct.pack("<III", 1, len(body), 2) + body + b"\xa1m"
        assert read("control", 2 * 256 * 1024, len(header)) == header
        assert (read("data", 0, 3), read("data", 512, 3)) == (b"one", b"two")
        assert read("filled", 0, 24) == struct.pack("<QQQ", 2, 0, 2)

        with pytest.raises(xipc.WaitTimeoutError):
            tx.send(None, timeout=0)
        row, done = (leaves[welcome[key][1]] for key in ("row", "done"))
        os.pwrite(fds[done[1]], struct.pack("<QQQ", 1, 0, 1), done[2])
        os.pwrite(fds[row[1]], struct.pack("<QQQ", 1, 1, 1), row[2])
        assert (tx.send(None, timeout=0), tx.receivers) == (3, [1])
        tx.close()
        assert read("control", 8, 8) == struct.pack("<Q", 4)
    for fd in fds:
        os.close(fd)


@contextmanager
def joined(dev, name, what):
    """The welcome's plain values, and a way to read and write its memory."""
    with visit(dev.export(None)) as (sock, _):
        send(sock, ["import", LEASE, None, name, True, 1, 0, True, what])
        (_, (_, _, _, leaves, (_, keys, values)), *_), fds = receive(sock)
        welcome = dict(zip(keys, values, strict=True))

        def memory(key, offset, data):
            leaf = leaves[welcome[key][1]]
            access = os.pread if isinstance(data, int) else os.pwrite
            return access(fds[leaf[1]], data, leaf[2] + offset)

        yield welcome, memory
    for fd in fds:
        os.close(fd)


def test_a_format_1_subscriber_is_served(dev):
    pub, tied = dev.publisher("weights", 2), filled(dev, b"tied")
    with joined(dev, "weights", "publisher") as (welcome, memory):
        assert [welcome[key] for key in ("version", "backend", "snapshots", "id")] == [
            1,
            "host",
            2,
            1,
        ]
        pub.publish({})
        pub.publish({"a": filled(dev, b"one"), "b": tied, "c": tied}, "m")
        assert memory("control", 0, 24) == struct.pack("<QQQ", 0, 1, 2)
        assert memory("filled", 0, 24) == struct.pack("<QQQ", 2, 0, 2)
        handle, *meta = struct.unpack("<512sI2s", memory("control", 2 * 256 * 1024, 518))
        data, catalog = dev.import_(handle.rstrip(b"\0"))
        shapes = [[[1, 8, 1], [3]], [[1, 8, 1], [4]]]
        assert msgpack.decode(catalog) == [["a", "b", "c"], shapes, [0, 1, 1], [0, 256, 256]]
        assert (meta, data.read(0, 3), data.read(256, 4)) == ([2, b"\xa1m"], b"one", b"tied")

        memory("row", 0, struct.pack("<QQQ", 1, 1, 1 << 62))
        with pytest.raises(xipc.WaitTimeoutError, match="subscriber 1"):
            pub.publish({}, timeout=0)
        memory("done", 0, struct.pack("<QQQ", 1, 0, 1))
        memory("row", 8, struct.pack("<QQ", 3, 1))
        assert (pub.publish({}, timeout=0), pub.subscribers) == (3, [1])
        pub.close()
        assert memory("control", 0, 8) + memory("filled", 8, 8) == struct.pack(
            "<QQ", 1, 3 << 62 | 3
        )


def test_a_format_1_receiver_is_lent_arrays(dev):
    tx, tied = dev.sender("weights", 8, slots=8), filled(dev, b"..tied")[2:]
    with joined(dev, "weights", "channel") as (_, memory), ThreadPoolExecutor(1) as pool:

        def part(seq):
            eventually(lambda: memory("filled", 16, 8) == struct.pack("<Q", seq), "it is published")
            form, *sizes = struct.unpack("<III", memory("control", seq * 256 * 1024, 12))
            text = memory("control", seq * 256 * 1024 + 12, sum(sizes))
            return form, text[: sizes[0]], msgpack.decode(text[sizes[0] :])

        def release(seq):
            memory("row", 8 + 16 * (seq - 1), struct.pack("<QQ", seq, seq))
            memory("done", 0, struct.pack("<QQQ", seq, 0, seq))

        memory("row", 0, struct.pack("<Q", 2))
        sending = pool.submit(tx.send_all, {"a": tied, "b": tied}, direct=True, timeout=30)
        form, body, (number, handle) = part(2)
        (buffer,), places = dev.import_(handle)
        assert (form, body, buffer.read(2, 4)) == (3, b"", b"tied")
        assert msgpack.decode(places) == [[0, 2, [1, 8, 1]]]
        memory("row", 0, struct.pack("<Q", 4 * number + 2))
        release(2)
        form, body, notice = part(3)
        announced = [["a", "b"], [[[1, 8, 1], [4]]], [0, 0], True, [], False, [[1, 0]], 1]
        assert (form, msgpack.decode(body), notice) == (3, announced, [number, handle])
        release(3)
        sending.result()


def test_an_export_is_an_entry_of_a_format_1_table(dev):
    buffer = filled(dev, b"payload!")
    with table.seated(first := dev.export(buffer)) as (sock, pages, column, epoch):
        began = time.monotonic_ns()
        secret = read_handle(dev.export(buffer[1:], name="модель", once=True, ttl=100))[1]
        assert (column, epoch, secret[:2]) == (0, 0, b"\x01\x00")
        assert pages[:16] == b"xipctabl" + struct.pack("<II", 1, 2)
        entry = pages[2 * 4096 : 3 * 4096]
        state, name, expires, size, once = struct.unpack_from("<QQQII", entry)
        digest = struct.unpack_from("<Q", hashlib.sha256("модель".encode()).digest())[0]
        assert (state, name, once) == (table.tag_of(secret) | 1, digest | 1, 1)
        assert began <= expires - 100 * 10**9 <= time.monotonic_ns()
        assert entry[32:128] == bytes(96)
        assert pages.find(secret[2:], 0, 3 * 4096) < 0
        assert pages[4096 + 8 : 4096 + 24] + pages[4096 + 28 : 4096 + 32] == bytes(20)
        send(sock, ["import", LEASE, secret, None])
        grant, fds = receive(sock)
        os.close(*fds)
        assert msgpack.decode(entry[128 : 128 + size]) == grant
        assert table.word(pages, 2 * 4096) == table.tag_of(secret) | 255 << 2 | 2
        dev.revoke(first)
        assert table.word(pages, 4096) == table.tag_of(read_handle(first)[1])
    assert read_handle(dev.export(dev.signal()))[1][:2] == b"\xff\xff"


def test_a_format_1_claim_is_honoured(dev):
    buffer = filled(dev, b"payload!")
    first, handle = dev.export(buffer), dev.export(buffer, once=True)
    secret = read_handle(handle)[1]
    at, tag = table.entry_of(secret), table.tag_of(secret)

    def claim(pages, column):
        assert table.word(pages, at) == tag | 1
        pages[at + 64 + column] = 1
        struct.pack_into("<Q", pages, at, tag | column << 2 | 2)
        with pytest.raises(xipc.WaitTimeoutError, match="under way"):
            dev.import_(handle, timeout=0)

    with table.seated(first) as (sock, pages, column, _):
        with table.seated(first) as (_, _, dying, _):
            claim(pages, dying)
        eventually(lambda: not pages[at + 64 + dying], "the dead importer's column is cleared")
        assert (column, dying, pages[64:72]) == (0, 1, struct.pack("<II", 0, 1))
        claim(pages, column)
        struct.pack_into("<Q", pages, at, tag)  # the commit
        table.report_change(pages, secret)
        eventually(lambda: not any(pages[320 : 320 + 512]), "the exporter has taken note")
        with pytest.raises(xipc.StaleHandleError):
            dev.import_(handle)
        with pytest.raises(xipc.WaitTimeoutError):
            dev.wait_released(handle, 0)
        send(sock, ["borrow", LEASE, secret[:2] + b"\0table" + struct.pack("<Q", tag), [], []])
        assert receive(sock)[0][0] == "grant"
        send(sock, ["release", LEASE])
        pages[at + 64 + column] = 0
        table.report_change(pages, secret)
        dev.wait_released(handle, 30)


def test_a_format_1_table_is_understood(peer, folder):
    folder.mkdir(0o700)
    size, (table_fd, pages) = mmap.PAGESIZE, table.new_table()
    fd = os.memfd_create("old", os.MFD_ALLOW_SEALING)
    os.write(fd, b"an old exporter".ljust(size))
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    region = [0, 1, "host", "host", "virtual", size, False, struct.pack("<Q", size), 1]
    grant = ["grant", [[region], [], [], [[1, 0, 3, 3]], [0, 0]], [], [], True]
    secret = b"\x09\x00" + b"s" * 14
    table.enter(pages, secret, msgpack.encode(grant), once=True)
    struct.pack_into("<I", pages, 64 + 4 * 5, 7)
    with new_socket() as listener:
        listener.bind(str(folder / f"{'ab' * 8}.sock"))
        listener.listen()
        peer.begin(peer.dev.import_, write_handle(b"\xab" * 8, b"\xff" * 16))
        with listener.accept()[0] as sock:
            sock.settimeout(30)
            their_fds = receive(sock)[1]
            assert receive(sock)[0][2:7] == [b"\xff" * 16, None, False, 1, 0]
            send(sock, [*grant, {"table": [3, 5, 7], "from the future": 1}], [fd, table_fd])
            first = peer.result()
            imported = peer.dev.import_(write_handle(b"\xab" * 8, secret))  # it gets no answer
            assert imported.read() == first.read() == b"old"
            at = 10 * 4096
            assert table.word(pages, at) == table.tag_of(secret)
            assert pages[at + 64 : at + 128] == bytes(5) + b"\x01" + bytes(58)
            assert pages[320:328] == struct.pack("<Q", 1 << 9)
            pages[320:328], pages[16:20] = bytes(8), struct.pack("<I", 1)
            imported.close()
            eventually(lambda: pages[16:20] == bytes(4), "it has woken the exporter")
            assert (pages[at + 64 + 5], table.word(pages, 320)) == (0, 1 << 9)
    for each in (fd, table_fd, *their_fds):
        os.close(each)


def test_a_receiver_that_asks_for_the_bell_is_rung_once_for_each_asking(dev):
    tx = dev.sender("frames", 8, slots=4)
    with visit(dev.export(None)) as (sock, _):
        send(sock, ["import", LEASE, None, "frames", True, 1, 0, True])
        (_, (regions, _, _, leaves, (_, keys, values)), _, _, _, extras), fds = receive(sock)
        assert (extras, len(fds)) == ({"bell": True}, len(regions) + 1)
        assert os.readlink(f"/proc/self/fd/{fds[-1]}") == "anon_inode:[eventfd]"
        _, region, offset, nbytes = leaves[values[keys.index("row")][1]]
        assert nbytes == 8 * (1 + 2 * 4 + 1)
        row, last = fds[region], offset + nbytes - 8
        os.pwrite(row, struct.pack("<Q", 1), offset)

        def rings(call, *args):
            call(*args)
            return os.eventfd_read(fds[-1]) if select.select(fds[-1:], [], [], 0)[0] else 0

        assert rings(tx.send, None) == 0
        os.pwrite(row, struct.pack("<Q", 1), last)
        assert (rings(tx.send, None), os.pread(row, 8, last)) == (1, bytes(8))
        assert rings(tx.send, None) == 0
        os.pwrite(row, struct.pack("<Q", 1), last)
        assert rings(tx.close) == 1
    for fd in fds:
        os.close(fd)
