"""`xipc metrics` serves the figures to Prometheus."""

import os
import re
import select
import signal
import socket
import urllib.request
from dataclasses import fields
from subprocess import PIPE

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from surveys import flow, owner, survey
from xipc import PeerStats, Stats
from xipc.cli import metrics
from xipc.contract.frames import send, take
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.queues import put


class Scrape:
    def __init__(self, text):
        assert text.replace("\n", "").isprintable()
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}
        assert len(series) == len(self.samples)

    def by(self, label, metric, /, **wanted):
        return {
            sample.labels.get(label): sample.value
            for sample in self.samples
            if sample.name == f"xipc_{metric}" and wanted.items() <= sample.labels.items()
        }


@pytest.fixture
def collected(monkeypatch):
    def collect(*processes):
        monkeypatch.setattr(metrics, "survey", lambda: survey(*processes))
        registry = CollectorRegistry()
        registry.register(metrics.Surveyor())
        return Scrape(generate_latest(registry).decode())

    return collect


@pytest.fixture
def server(start):
    def scrape(url):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=DEADLINE) as reply:
            return Scrape(reply.read().decode())

    def serve(*options):
        process = start("-m", "xipc", "metrics", "--port=0", *options, stdout=PIPE, stderr=PIPE)
        assert select.select([process.stdout], [], [], DEADLINE)[0]
        ready = process.stdout.readline().decode()
        url = re.fullmatch(r"Ready: serving (http://(.*):(\d+)/metrics)\n", ready)
        process.host, process.port, process.scrape = url[2], int(url[3]), lambda: scrape(url[1])
        return process

    return serve


def test_a_peers_figures_have_their_units_and_types(collected):
    peer = PeerStats(3, 20, "detect.py", 2, put=5, got=79, dropped=152, age=0.04, waited=3.5)
    families = collected(owner(flow(231, peer))).families
    ours = [family for family in families if family.name.startswith("xipc_peer_")]
    assert {s.name: (family.type, s.value) for family in ours for s in family.samples} == {
        "xipc_peer_put_total": ("counter", 5),
        "xipc_peer_got_total": ("counter", 79),
        "xipc_peer_dropped_total": ("counter", 152),
        "xipc_peer_age_seconds": ("gauge", 0.04),
        "xipc_peer_waited_seconds_total": ("counter", 3.5),
        "xipc_peer_lag": ("gauge", 2),
    }
    assert ours[0].samples[0].labels == {
        "pid": "10",
        "program": "camera.py",
        "kind": "channel",
        "name": "frames",
        "duplicate": "0",
        "peer_id": "3",
        "peer_pid": "20",
        "peer_program": "detect.py",
    }


def test_every_figure_of_stats_is_served_once(collected):
    figures = {field.name: 10 + n for n, field in enumerate(fields(Stats))}
    del figures["peers"], figures["epoch"]
    queue = flow(0, kind="queue")
    queue.stats = Stats(peers=[], epoch=1, **figures)
    values = [sample.value for sample in collected(owner(queue)).samples if "name" in sample.labels]
    assert sorted(values) == sorted(figures.values())


def test_odd_names_are_escaped_and_stay_apart(collected):
    spellings = {
        'a"} 1': 'a"} 1',
        "a\nb": r"a\nb",
        r"a\nb": r"a\\nb",
        "\x1b[2J\r": r"\x1b[2J\r",
        "\udc80": r"\udc80",
        "模型/é": "模型/é",
        "\0" * 254 + "a": r"\x00" * 254 + "a",
    }
    peer = PeerStats(1, 2, '"\udc80\n', 0)
    flows = [flow(count, peer, name=name) for count, name in enumerate(spellings)]
    scrape = collected(owner(*flows, program="\udcff\\"))
    counts = scrape.by("name", "items_total", duplicate="0", program="\\udcff\\")
    assert counts == {name: count for count, name in enumerate(spellings.values())}
    assert scrape.by("peer_program", "peer_lag") == {r'"\udc80\n': 0}


def test_what_has_the_same_labels_is_numbered_from_the_newest(collected):
    peer, silent = PeerStats(1, 2, "a", 0), owner(pid=0, program="", problem="it does not answer")
    in_two_folders = owner(flow(1, peer), flow(2, peer)), owner(flow(3, peer))
    scrape = collected(silent, silent, *in_two_folders)
    assert scrape.by("duplicate", "items_total") == {"0": 2, "1": 1, "2": 3}
    assert len(scrape.by("duplicate", "peer_lag")) == 3
    assert scrape.by("duplicate", "process_up", pid="0") == {"0": 0, "1": 0}


def test_each_scrape_has_what_real_processes_do_then(server, dev, peer):
    scrape, name = server().scrape, 'a "b"\n'
    assert [(sample.name, sample.value) for sample in scrape().samples] == [("xipc_up", 1)]
    tx, q, pub = dev.sender(name, 8), dev.queue("q", True, 1 << 20), dev.publisher("w")
    rx = peer.dev.receiver(name)
    tx.send(None), tx.send(None), put(dev, q, 1), pub.publish({"w": dev.alloc(8)})
    counts = scrape().by("kind", "items_total", pid=str(os.getpid()))
    assert counts == {"channel": 2, "queue": 1, "publisher": 1}
    theirs = {"peer_pid": str(peer.process.pid), "peer_id": str(rx.id)}
    for lag in (2, 1):
        assert scrape().by("name", "peer_lag", **theirs) == {r'a "b"\n': lag}
        rx.recv(timeout=WAIT).release()
    q.get(timeout=WAIT).release()


def test_owners_that_are_each_pid_1_have_series_of_their_own(server, contained):
    _senders = [contained().dev.sender(name, 8) for name in "ab"]
    assert len(server().scrape().by("program", "items_total", duplicate="0")) == 2


def test_a_process_that_does_not_answer_is_down_and_hides_no_other(server, dev, peer):
    _senders, scrape = (dev.sender("ours", 8), peer.dev.sender("theirs", 8)), server().scrape
    with peer.stopped():
        found = scrape()
    assert found.by("pid", "process_up") == {str(os.getpid()): 1, str(peer.process.pid): 0}
    assert set(found.by("name", "items_total")) == {"ours"}
    assert set(scrape().by("pid", "process_up").values()) == {1}


def test_a_folder_that_becomes_unusable_is_reported_until_it_is_mended(server, folder):
    process = server()
    folder.touch()
    assert process.scrape().by(None, "up") == {None: 0}
    folder.unlink()
    assert process.scrape().by(None, "up") == {None: 1}
    process.terminate()
    [line] = process.communicate(timeout=DEADLINE)[1].decode().splitlines()
    assert "it is not a folder" in line


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_listens_on_loopback_and_ends_quietly(server, number):
    process = server()
    assert process.host == "127.0.0.1"
    with socket.create_connection((process.host, process.port), DEADLINE):  # an idle client
        process.scrape()
        process.send_signal(number)
        assert (process.communicate(timeout=DEADLINE), process.returncode) == ((b"", b""), 0)


def test_it_listens_where_it_is_told_to(server):
    process = server("--host=127.0.0.2")
    assert (process.host, process.scrape().by(None, "up")) == ("127.0.0.2", {None: 1})


def test_what_keeps_it_from_serving_is_one_line(server, python, folder):
    def refusal(*options):
        result = python("-m", "xipc", "metrics", *options, timeout=DEADLINE)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        return result.stderr

    port = server().port
    assert f"port {port} of '127.0.0.1': Address already in use" in refusal(f"--port={port}")
    assert r"'\x1b..a': it is not a valid address" in refusal("--port=0", "--host=\x1b..a")
    assert "cannot listen on port 0 of ''" in refusal("--port=0", "--host=")
    folder.touch()
    assert "it is not a folder" in refusal("--port=0")


def test_no_other_command_imports_prometheus_client(python):
    imports = python("-X", "importtime", "-m", "xipc", "ls").stderr
    assert "xipc.cli.top" in imports and "prometheus_client" not in imports


def test_a_stage_that_drops_frames_shows_in_ls_top_and_the_metrics(dev, peer, python):
    tx, viewer = dev.sender("camera"), peer.dev.receiver("camera", policy="latest")
    send(dev, tx, range(231))
    assert peer.run(take, peer.dev, viewer, 1) == [230]
    registry = CollectorRegistry()
    registry.register(metrics.Surveyor())
    scrape, pid = Scrape(generate_latest(registry).decode()), str(peer.process.pid)
    assert scrape.by("peer_pid", "peer_dropped_total") == {pid: 230}
    assert 0 < scrape.by("peer_pid", "peer_age_seconds")[pid] < WAIT
    assert "dropped 230 of 231, age" in python("-m", "xipc", "ls", COLUMNS="200").stdout
    top = python("-m", "xipc", "top", "--updates=1", "--interval=0.05").stdout
    assert re.search(rf"{pid} python \(id 1\) +0\.0 +0\.0 +230 ", top)
