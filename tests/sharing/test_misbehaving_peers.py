"""Peers that are silent, babble or describe their memory wrongly harm nobody."""

import os
import time

import pytest

import xipc
from by_hand import HEADER, importing, new_socket, read_handle, receive, send, visit
from xipc.contract.probes import rewrite_export


def test_a_lease_is_held_back_while_its_process_may_still_run(dev):
    handle = dev.export(dev.alloc(8))
    with visit(handle) as (sock, secret):  # sends no pidfd
        send(sock, importing(secret))
        os.close(*receive(sock)[1])
    gone = time.monotonic()
    dev.revoke(handle)
    dev.wait_released(handle, timeout=60)
    assert time.monotonic() - gone > 4.5


def test_silent_and_babbling_visitors_hold_up_nobody(dev, peer):
    handle = dev.export("served")
    with new_socket() as silent, visit(handle) as (babbling, _):
        silent.connect(read_handle(handle)[0])
        babbling.send(HEADER + b"\xc1 nonsense")
        assert receive(babbling)[0][:2] == ["refusal", "invalid"]
        assert peer.dev.import_(handle) == "served"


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
        "manifest.tree = [1, [], [2, ['no such kind', '', None]]]",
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
    dev.revoke(handle)
    dev.wait_released(handle, timeout=30)
    signal.set(1)


@pytest.mark.parametrize("skeleton", [[], [1, 7], [3, [], [[0, 0]]]])
def test_a_leaf_that_a_framework_refuses_is_reported_although_its_tree_is_damaged(
    dev, peer, skeleton
):
    handle = dev.export(dev.empty(2, "float4_e2m1fn_x2"))
    with rewrite_export(handle) as (manifest, _):
        manifest.tree = skeleton
    with pytest.raises(ValueError, match="cannot import the value: numpy cannot take"):
        peer.dev.import_(handle, "numpy")
