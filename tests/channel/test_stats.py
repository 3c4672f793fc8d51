"""Seeing what goes on: `stats()`, the log, time-outs that name a process, `ls` and `top`."""

import asyncio
import json
import logging
import os
import re
import threading
import time
from contextlib import suppress

import pytest

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import MOMENT, eventually, filled
from xipc.contract.queues import KIB, put, take


def lags(stats):
    return [(peer.id, peer.pid, peer.lag) for peer in stats.peers]


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_a_sender_counts_what_it_sent_and_each_receivers_lag(dev, peer, policy):
    tx = dev.sender("frames", KIB, 8, policy, max_receivers=2, require_receiver=False)
    tx.send(filled(dev, bytes(10)))
    ours, theirs = dev.receiver("frames"), peer.dev.receiver("frames")
    for _ in range(2):
        with tx.reserve(100, "uint8"):
            pass
        ours.recv(timeout=WAIT).release()
    stats = tx.stats()
    assert (stats.count, stats.nbytes, stats.depth, stats.capacity) == (3, 210, 2, 8 * KIB)
    assert lags(stats) == [(ours.id, os.getpid(), 0), (theirs.id, peer.process.pid, 2)]


def test_a_transfer_counts_once_with_the_bytes_that_it_carried(dev):
    tx, weights = dev.sender("w", KIB, require_receiver=False), dev.empty(1000, "float32")
    for _ in range(2):
        tx.send_all({"a": weights, "tied": weights}, dtype="bfloat16")
    tx.send_all(iter([("a", weights)]))
    assert (tx.stats().count, tx.stats().nbytes) == (3, 8000)


def test_a_publisher_knows_how_many_versions_each_subscriber_is_behind(dev, peer):
    pub, theirs, weights = dev.publisher("w"), peer.dev.subscriber("w"), {"w": dev.alloc(4096)}
    pub.publish(weights)
    theirs.update({"w": peer.dev.alloc(4096)}, timeout=WAIT)
    pub.publish(weights), pub.publish(weights)
    stats = pub.stats()
    assert (stats.count, stats.nbytes, stats.used_bytes, stats.capacity) == (3, 12288, 8192, 12288)
    assert (lags(stats), stats.depth) == ([(theirs.id, peer.process.pid, 2)], 2)


def test_joins_departures_and_deaths_are_logged(dev, peer, caplog):
    caplog.set_level(logging.INFO, "xipc")
    _ends = dev.sender("c", 8), dev.publisher("p"), dev.queue("q", create=True, nbytes=8)
    joins = peer.dev.receiver, peer.dev.subscriber, peer.dev.queue

    def said(event):
        pattern = rf"(\w+) '.': .*process {peer.process.pid}\b.* has {event}"
        return sorted(re.findall(pattern, caplog.text)) == ["channel", "publisher", "queue"]

    members = [join(name) for join, name in zip(joins, "cpq", strict=True)]
    assert said("joined")
    for member in members:
        member.close()
    del members, member
    peer.collect()
    eventually(lambda: said("left"), "their leaving is logged")
    _members = [join(name) for join, name in zip(joins, "cpq", strict=True)]
    peer.kill()
    eventually(lambda: said("died"), "their deaths are logged")


def test_a_time_out_names_the_process_that_it_waited_for(dev, peer):
    _theirs = peer.dev.sender("in", 8), peer.dev.publisher("w"), peer.dev.queue("q", create=True)
    rx, sub, q = dev.receiver("in"), dev.subscriber("w"), dev.queue("q")
    tx, _slow = dev.sender("out", 8, slots=1, require_receiver=False), peer.dev.receiver("out")
    tx.send(None)
    peer.stop()
    for call in (
        lambda: rx.recv(timeout=0),
        lambda: rx.recv_into({}, timeout=0),
        lambda: sub.latest(timeout=0).__enter__(),
        lambda: tx.send(None, timeout=0),
        lambda: q.get(timeout=0),
        lambda: dev.receiver("in", timeout=0),
    ):
        with pytest.raises(xipc.WaitTimeoutError, match=rf"process {peer.process.pid}\b"):
            call()


def test_a_wait_for_a_name_says_what_it_was_to_be(dev):
    calls = dev.import_, dev.receiver, dev.subscriber, dev.queue
    for call, what in zip(calls, ["an export", "a channel", "a publisher", "a queue"], strict=True):
        with pytest.raises(xipc.WaitTimeoutError, match=f"{what} named 'typo'"):
            call("typo", timeout=0)


@pytest.mark.parametrize("policy", ["block", "latest"])
def test_a_sender_may_refuse_to_send_to_nobody(dev, peer, policy):
    tx = dev.sender("frames", 8, policy=policy, require_receiver=True)
    calls = [lambda: tx.send(None), tx.reserve(1, "uint8").__enter__, lambda: tx.send(dev.alloc(1))]
    for call in calls + [lambda: tx.send_all({})] * (policy == "block"):
        with pytest.raises(xipc.PeerLostError, match="'frames' has no receiver"):
            call()
    rx = peer.dev.receiver("frames")
    assert (tx.send(None), rx.recv(timeout=WAIT).seq) == (1, 1)
    peer.kill()
    with pytest.raises(xipc.PeerLostError, match="no receiver"):
        eventually(lambda: not tx.send(None, timeout=WAIT), "it has noticed")
    with suppress(xipc.PeerLostError):  # if one was sent before it had
        tx.close()


def test_ls_shows_a_queues_figures_and_members(dev, peer, python):
    q = dev.queue("[b]jobs", create=True, nbytes=1 << 20)
    put(dev, q, 1), put(dev, q, 2)
    _item = peer.dev.queue("[b]jobs").get(timeout=WAIT)
    [process] = json.loads(python("-m", "xipc", "ls", "--json").stdout)["processes"]
    [queue] = process["exports"]
    assert (queue["queue"], queue["stats"]["depth"], queue["stats"]["peers"][1]["lag"]) == (1, 1, 1)
    table = python("-m", "xipc", "ls", COLUMNS="250").stdout
    assert "queue '[b]jobs': 2 put (2.0 KiB), depth 1, 1 held" in table
    assert f"{peer.process.pid} python (id 2, lag 1, age " in table
    assert take(dev, q) == 2


def test_top_shows_rates(dev, python):
    def top():
        options = "--interval=0.3", "--updates=2"
        result = python("-m", "xipc", "top", *options, COLUMNS="200", timeout=WAIT * 4)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def churn():
        while not stop.wait(0.005):
            put(dev, q, 1)
            q.get(timeout=WAIT).release()

    assert top().count("No channel, publisher or queue") == 2
    q, tx, stop = (
        dev.queue("busy", True, KIB),
        dev.sender("[i]idle", 8, policy="latest"),
        threading.Event(),
    )
    tx.send(None)
    (thread := threading.Thread(target=churn)).start()
    try:
        shown = top()
    finally:
        stop.set()
        thread.join(WAIT)
    rates = [float(rate) for rate in re.findall(r"queue 'busy' +([\d.]+) +[\d.]+ KiB", shown)]
    assert len(rates) == 2 and all(0 < rate <= 220 for rate in rates), shown
    assert re.search(r"channel '\[i\]idle' +0.0 +0 bytes", shown)


def test_a_publisher_knows_what_a_subscriber_skipped_and_how_long_it_waited_for_it(dev, peer):
    pub, ours, weights = dev.publisher("w", 1), dev.subscriber("w"), {"w": dev.alloc(8)}
    _idle = peer.dev.subscriber("w")
    for _ in range(3):
        pub.publish(weights)
    time.sleep(MOMENT)
    with ours.latest(timeout=WAIT), pytest.raises(xipc.WaitTimeoutError):
        pub.publish(weights, timeout=MOMENT)
    reader, idle = pub.stats().peers
    assert (reader.got, reader.dropped, idle.got, idle.waited) == (1, 2, 0, 0)
    assert MOMENT <= reader.age < WAIT
    assert MOMENT / 2 <= reader.waited < WAIT


def test_a_queue_knows_how_long_a_members_last_item_had_waited(dev, peer):
    q, theirs = dev.queue("q", create=True, nbytes=KIB), peer.dev.queue("q")
    put(dev, q, 1)
    time.sleep(MOMENT)
    peer.run(take, peer.dev, theirs)
    owner, member = q.stats().peers
    assert owner.age == 0
    assert MOMENT <= member.age < WAIT


def test_the_wait_of_a_task_that_gave_up_is_not_counted_on(dev):
    tx, _rx, frame = dev.sender("frames", 8, slots=1), dev.receiver("frames"), dev.alloc(8)
    tx.send(frame)
    with pytest.raises(xipc.WaitTimeoutError):
        asyncio.run(tx.send_async(frame, timeout=MOMENT))
    waited = tx.stats().peers[0].waited
    time.sleep(MOMENT)
    _rx.recv().release()
    tx.send(frame)
    assert tx.stats().peers[0].waited == waited >= MOMENT / 2
