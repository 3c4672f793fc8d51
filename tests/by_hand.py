"""Format 1, spoken without xipc's own code. Never edit this to fit the code."""

import base64
import socket
import struct
import uuid
import zlib
from contextlib import contextmanager
from pathlib import Path

from msgspec import msgpack

HEADER = b"xipc\x01\x00\x03\x00"
LEASE = b"sixteen bytes id"
MACHINE = uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).bytes


def read_handle(text):
    raw = base64.urlsafe_b64decode(text.removeprefix("xipc:1:") + "==")
    assert struct.unpack("<H16s", raw[:18]) == (len(raw), MACHINE)
    assert raw[-4:] == struct.pack("<I", zlib.crc32(raw[:-4]))
    return f"{raw[42:-4].decode()}/{raw[18:26].hex()}.sock", raw[26:42]


def write_handle(exporter, secret, folder=b""):
    body = struct.pack("<H16s8s16s", 46 + len(folder), MACHINE, exporter, secret) + folder
    text = base64.urlsafe_b64encode(body + struct.pack("<I", zlib.crc32(body))).decode()
    return f"xipc:1:{text.rstrip('=')}"


def new_socket():
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.settimeout(30)
    return sock


@contextmanager
def visit(handle, header=HEADER, pidfd=()):
    path, secret = read_handle(handle)
    notices, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with new_socket() as sock, notices, theirs:
        sock.connect(path)
        socket.send_fds(sock, [header + msgpack.encode(["hello"])], [theirs.fileno(), *pidfd])
        yield sock, secret


def send(sock, message, fds=()):
    socket.send_fds(sock, [HEADER + msgpack.encode(message)], fds)


def receive(sock):
    packet, fds, _, _ = socket.recv_fds(sock, 1 << 16, 250)
    assert packet[:8] == HEADER
    return msgpack.decode(packet[8:]), fds
