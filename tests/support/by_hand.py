"""Speaking the wire with a bare socket, to send what xipc itself never would."""

import os
import socket
from contextlib import contextmanager

from msgspec import msgpack

from xipc.sharing.protocol.handle import Address, make_handle, open_handle
from xipc.sharing.protocol.socket_dir import socket_path
from xipc.sharing.protocol.transport import WHOLE_MESSAGE as HEADER

LEASE = b"sixteen bytes id"


def read_handle(text):
    address, secret = open_handle(text)
    return socket_path(address.folder, address.socket), secret


def write_handle(exporter, secret, folder=b""):
    return str(make_handle(Address(exporter.hex(), os.fsdecode(folder)), secret))


def new_socket():
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.settimeout(30)
    return sock


@contextmanager
def visit(handle, pidfd=()):
    path, secret = read_handle(handle)
    notices, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with new_socket() as sock, notices, theirs:
        sock.connect(path)
        hello = HEADER + msgpack.encode(["hello", 0, "", ""])
        socket.send_fds(sock, [hello], [theirs.fileno(), *pidfd])
        yield sock, secret


def importing(secret, table_id=None):
    return ["import", LEASE, secret, None, "export", table_id, [0, None, [], None, 1]]


def send(sock, message, fds=()):
    socket.send_fds(sock, [HEADER + msgpack.encode(message)], fds)


def receive(sock):
    packet, fds, _, _ = socket.recv_fds(sock, 1 << 16, 250)
    assert packet.startswith(HEADER)
    return msgpack.decode(packet[len(HEADER) :]), fds
