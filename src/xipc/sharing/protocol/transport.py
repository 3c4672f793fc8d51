"""Messages and fds over a packet socket. A long message, or one with many fds, is split."""

import array
import errno
import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from xipc.backend.errors import fd_limit_error
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import interruptible
from xipc.runtime.reaper import Job, the_reaper
from xipc.sharing.protocol.access import peer_name
from xipc.sharing.protocol.messages import malformed, printable
from xipc.sharing.protocol.version import PROTOCOL, RELEASE, other_protocol

MAX_MESSAGE_BYTES = 256 << 20
MAX_REQUEST_BYTES = 32 << 20
MAX_FDS = 1 << 16
_HEADER = struct.Struct("<4sHH24s")
"""`xipc`, protocol, flags and release. It never changes, so that any release can name another."""
_FIRST, _LAST = 1, 2
_PACKET_BYTES = 32 * 1024
_PACKET_FDS = 250  # the kernel takes 253
_CONTROL_BYTES = socket.CMSG_SPACE(4 * 253)
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)
_POST_FLAGS = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_FDS_CUT, _DATA_CUT = int(socket.MSG_CTRUNC), int(socket.MSG_TRUNC)


def _header(flags: int) -> bytes:
    return _HEADER.pack(b"xipc", PROTOCOL, flags, RELEASE.encode())


WHOLE_MESSAGE = _header(_FIRST | _LAST)


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def fds_in(control: list[tuple[int, int, bytes]]) -> Iterable[int]:
    """Those that `recvmsg` has received."""
    for level, kind, data in control:
        if level == socket.SOL_SOCKET and kind == socket.SCM_RIGHTS:
            yield from array.array("i", data[: len(data) // 4 * 4])


def _packets(payload: bytes, fds: Sequence[int]) -> Iterable[tuple[bytes, Sequence[int]]]:
    if len(payload) <= _PACKET_BYTES and len(fds) <= _PACKET_FDS:
        yield WHOLE_MESSAGE + payload, fds
        return
    count = max(-(-len(payload) // _PACKET_BYTES), -(-len(fds) // _PACKET_FDS))
    for i in range(count):
        header = _header(_FIRST * (i == 0) | _LAST * (i == count - 1))
        part = payload[i * _PACKET_BYTES : (i + 1) * _PACKET_BYTES]
        yield header + part, fds[i * _PACKET_FDS : (i + 1) * _PACKET_FDS]


class Transport:
    """One thread at a time receives. A direction uses either `send` or `post`."""

    def __init__(self, sock: socket.socket, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        sock.setblocking(True)
        self._max_bytes = max_bytes
        self.socket = sock
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._outbox: deque[bytes] = deque()
        self._posting = threading.RLock()
        self._flushing = False

    def send(self, payload: bytes, fds: Sequence[int] = ()) -> None:
        """Blocks while the peer does not read. Raises `OSError` if it has gone."""
        for packet, batch in _packets(payload, fds):
            if not batch:
                self.socket.send(packet, _SEND_FLAGS)
                continue
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", batch))]
            while True:
                try:
                    self.socket.sendmsg([packet], rights, _SEND_FLAGS)
                    break
                except OSError as error:
                    if error.errno != errno.ETOOMANYREFS:
                        raise
                    time.sleep(1e-3)  # too many fds in flight, until some receiver catches up

    def post(self, payload: bytes) -> None:
        """Never blocks or fails: what a stalled peer cannot take yet is sent later."""
        packets = [packet for packet, _ in _packets(payload, ())]
        with self._posting:
            self._outbox.extend(packets)
            if not self._flush() and not self._flushing:
                self._flushing = True
                the_reaper().start(self._flush_later())

    def receive(
        self, deadline: Deadline | None = None, max_fds: int = MAX_FDS
    ) -> tuple[bytes | bytearray, list[int]]:
        """The next whole message; the caller owns its fds. Raises `EOFError` at the end."""
        fds: list[int] = []
        message: bytearray | None = None
        starved = False
        try:
            while True:
                packet, cut = self._next_packet(deadline, fds)
                flags = _flags(packet)
                starved = starved or cut
                if len(fds) > max_fds:
                    raise malformed(f"more than {max_fds} fds")
                if flags == _FIRST | _LAST and not starved:
                    return packet[_HEADER.size :], fds
                if flags & _FIRST:
                    message = bytearray()
                if message is None:  # the rest of a message whose reader was interrupted
                    close_all(fds)
                    continue
                message += memoryview(packet)[_HEADER.size :]
                if len(message) > self._max_bytes:
                    raise malformed(f"more than {self._max_bytes} bytes")
                if flags & _LAST:
                    if starved:
                        raise fd_limit_error("receive the peer's file descriptors")
                    return message, fds
        except BaseException:
            close_all(fds)
            raise

    def hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def shut_down(self) -> None:
        """Wake every thread that waits on it, here and in the peer."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._posting:
            self.socket.close()

    def _next_packet(self, deadline: Deadline | None, fds: list[int]) -> tuple[bytes, bool]:
        while deadline is not None and not interruptible(
            self._poller.poll, 1e3 * deadline.left(0.25)
        ):
            if not deadline.left():
                who = peer_name(self.socket)
                raise deadline.error(f"the peer to answer: {who} is stopped, or holds its GIL")
        size = _HEADER.size + _PACKET_BYTES
        try:
            packet, control, flags, _ = self.socket.recvmsg(size, _CONTROL_BYTES, _RECEIVE_FLAGS)
        except ConnectionResetError:  # reported once, ahead of what the peer last sent
            return self._next_packet(deadline, fds)
        fds.extend(fds_in(control))
        if not packet:
            raise EOFError
        if flags & _DATA_CUT:
            raise malformed(f"a packet of more than {size} bytes")
        return packet, bool(flags & _FDS_CUT)

    def _flush(self) -> bool:
        while self._outbox:
            packet = self._outbox.popleft()
            try:
                self.socket.send(packet, _POST_FLAGS)
            except BlockingIOError:
                self._outbox.appendleft(packet)
                return False
            except OSError:
                self._outbox.clear()  # the receiving side reports the loss
        return True

    def _flush_later(self) -> Job:
        while True:
            yield None
            with self._posting:
                if self._flush():
                    self._flushing = False
                    return


def _flags(packet: bytes) -> int:
    """Refuses a peer of another protocol. It does the same on reading the refusal's header."""
    magic, protocol, flags, release = _HEADER.unpack_from(packet.ljust(_HEADER.size, b"\0"))
    if magic == b"xipc" and protocol != PROTOCOL:
        raise other_protocol(protocol, printable(release.rstrip(b"\0").decode(errors="replace")))
    if magic != b"xipc" or len(packet) < _HEADER.size:
        raise malformed("a packet without xipc's header")
    return int(flags)
