"""What an exporter says is checked against the real memory, before any access."""

import os
import struct
from collections.abc import Callable
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import eventually, filled, footprint, footprint_within, rewrite_export

MIB = 1 << 20


def test_a_leaf_beyond_its_memory_is_refused(dev: Device, peer: Peer, shared_kind: str) -> None:
    handle = dev.export(dev.alloc(8, shared_kind))
    with rewrite_export(handle) as (manifest, _):
        manifest.leaves[0].offset = manifest.regions[0].nbytes - 7
    with pytest.raises(xipc.InvalidHandleError, match="claims bytes"):
        peer.dev.import_(handle)
    dev.revoke(handle)
    dev.wait_released(handle, DEADLINE)


def test_more_bytes_than_the_mapping_has_are_refused(
    dev: Device, peer: Peer, shared_kind: str
) -> None:
    handle = dev.export(dev.alloc(8, shared_kind))
    with rewrite_export(handle) as (manifest, _):
        manifest.regions[0].nbytes = manifest.leaves[0].nbytes = 1024 * MIB
    with pytest.raises(xipc.InvalidHandleError, match=f"claims {1024 * MIB} bytes"):
        peer.dev.import_(handle)


def test_a_descriptor_cut_short_is_refused(dev: Device, peer: Peer, shared_kind: str) -> None:
    handle = dev.export(dev.alloc(8, shared_kind))
    with rewrite_export(handle) as (manifest, _):
        manifest.regions[0].data, manifest.regions[0].fds = b"?", 0
    with pytest.raises(xipc.InvalidHandleError):
        peer.dev.import_(handle)


def resize_last_chunk(change: Callable[[int], int]) -> Callable[[Any, list[int], int], None]:
    def damage(region: Any, fds: list[int], spare: int) -> None:
        (size,) = struct.unpack("<Q", region.data[-8:])
        region.data = region.data[:-8] + struct.pack("<Q", change(size))

    return damage


def replace_last_fd(region: Any, fds: list[int], spare: int) -> None:
    fds[-1] = spare


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(resize_last_chunk(lambda size: size + 1), id="off-granularity"),
        pytest.param(resize_last_chunk(lambda size: 0), id="empty"),
        pytest.param(resize_last_chunk(lambda size: (1 << 64) - size), id="overflow"),
        pytest.param(resize_last_chunk(lambda size: size + 2 * MIB), id="too-large"),
        pytest.param(replace_last_fd, id="wrong-fd"),
    ],
)
def test_a_partial_import_rolls_back(
    dev: Device, peer: Peer, growable_kind: str, damage: Callable[[Any, list[int], int], None]
) -> None:
    kept = peer.dev.import_(dev.export(filled(dev, b"kept", growable_kind)))
    limit = peer.run(footprint)
    buffer = dev.alloc(2 * MIB, growable_kind)
    for chunks in range(2, 6):
        buffer.grow(2 * MIB * chunks)
    handle = dev.export(buffer)
    with open(os.devnull) as spare:
        with rewrite_export(handle) as (manifest, fds):
            damage(manifest.regions[0], fds, spare.fileno())
        with pytest.raises(xipc.InvalidHandleError):
            peer.dev.import_(handle)
    eventually(lambda: peer.run(footprint_within, limit), "the chunks are unmapped")
    assert kept.read() == b"kept"
