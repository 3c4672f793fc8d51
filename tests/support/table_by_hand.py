"""Reading and writing an export table directly, to damage it or to play a peer that dies."""

import fcntl
import mmap
import os
import struct
from contextlib import contextmanager

from by_hand import LEASE, importing, receive, send, visit

PAGE, ENTRIES, COLUMNS = 4096, 4096, 64
NBYTES = PAGE * (1 + ENTRIES)
START = b"xipctabl"
USED, ASLEEP, EPOCHS, CHANGED = 8, 12, 64, 320
"""Offsets in the first page."""
STATE, NAME, EXPIRES, SIZE, ONCE, IMPORTS, LEASES, GRANT = 0, 8, 16, 24, 28, 32, 64, 128
"""Offsets in an entry."""
OPEN = 1
"""An entry's state, below its tag."""


def index_of(secret):
    return int.from_bytes(secret[:2], "little")


def entry_of(secret):
    return PAGE * (1 + index_of(secret))


def tag_of(secret):
    (low, high), mix = struct.unpack("<QQ", secret), 0x9E3779B97F4A7C15
    return ((low * mix ^ high) * mix) % (1 << 64) & ~1023


def word(pages, offset, form="<Q"):
    return struct.unpack_from(form, pages, offset)[0]


def new_table():
    fd = os.memfd_create("table", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, NBYTES)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    pages = mmap.mmap(fd, NBYTES)
    pages[: len(START)] = START
    return fd, pages


def enter(pages, secret, grant, name=0):
    at = entry_of(secret)
    pages[at + GRANT : at + GRANT + len(grant)] = grant
    struct.pack_into("<QQII", pages, at + NAME, name, 0, len(grant), 0)
    struct.pack_into("<I", pages, USED, max(word(pages, USED, "<I"), index_of(secret) + 1))
    struct.pack_into("<Q", pages, at + STATE, tag_of(secret) | OPEN)


@contextmanager
def seated(handle):
    """A connection that has asked for the table: its socket, the pages, its column and its epoch.

    All but the socket are `None` if it was given no column. When it ends, its process seems dead.
    """
    exited = os.eventfd(1)  # reads as the pidfd of a process that has gone
    with visit(handle, pidfd=[exited]) as (sock, secret):
        os.close(exited)
        send(sock, importing(secret, table_id=0))
        grant, fds = receive(sock)
        pages = mmap.mmap(fds[-1], NBYTES) if grant[4] else None
        for fd in fds:
            os.close(fd)
        send(sock, ["release", LEASE])
        send(sock, ["ping", LEASE])
        assert receive(sock)[0] == ["ping", LEASE]
        yield sock, pages, *(grant[4][1:] if pages else (None, None))
