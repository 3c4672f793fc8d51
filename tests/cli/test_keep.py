"""`xipc keep` holds what matches, and `xipc ls` shows it standing by."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import xipc
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.probes import filled


@pytest.fixture
def keep():
    started, reading = [], ThreadPoolExecutor(1)

    def start(*patterns):
        command = [sys.executable, "-m", "xipc", "keep", *patterns]
        started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        process.line = lambda: reading.submit(process.stdout.readline).result(DEADLINE)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait(DEADLINE)
    reading.shutdown()


def offer(dev, name, data, kind="auto"):
    dev.export(filled(dev, data, kind), name)


def read(dev, name):
    return dev.import_(name, timeout=WAIT).read()


def test_it_holds_what_is_there_and_what_comes_and_nothing_else(keep, dev, peer, python, folder):
    peer.run(offer, peer.dev, "m/[a]\x1b", b"early")
    peer.run(offer, peer.dev, "other", b"other")
    keeper = keep("m/*", "x[1]")
    assert keeper.line().startswith("Keeping 'm/[a]\\x1b': 4.0 KiB on host")
    assert keeper.line() == "Ready: keeping what matches 'm/*' or 'x[1]'.\n"
    peer.run(offer, peer.dev, "x[1]", b"later")
    assert keeper.line().startswith("Keeping 'x[1]'")
    assert "stands by for 'x[1]'" in python("-m", "xipc", "ls", COLUMNS="200").stdout
    peer.kill()
    assert (read(dev, "m/[a]\x1b"), read(dev, "x[1]")) == (b"early", b"later")
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_("other", timeout=0.2)
    processes = json.loads(python("-m", "xipc", "ls", "--json").stdout)["processes"]
    [exports] = [each["exports"] for each in processes if each["pid"] == keeper.pid]
    assert [(each["name"], each["standby"]) for each in exports][1] == ("x[1]", False)
    keeper.send_signal(signal.SIGTERM)
    assert keeper.wait(DEADLINE) == 0
    assert not list(folder.glob("*.name"))


def test_it_follows_a_replacement_and_says_once_what_it_cannot_keep(keep, dev, peer):
    keeper = keep("*")
    assert keeper.line().startswith("Ready")
    _sender = peer.dev.sender("frames", 8)
    assert "cannot keep 'frames'" in keeper.line()
    for data in (b"first", b"newer"):
        peer.run(offer, peer.dev, "model", data)
        assert keeper.line().startswith("Keeping 'model'")
    peer.kill()
    assert read(dev, "model") == b"newer"


def test_it_keeps_gpu_memory_without_loading_a_driver(keep, spawn):
    owner, user = spawn("cuda"), spawn("cuda")
    owner.run(offer, owner.dev, "model", b"first", "virtual")
    keeper = keep("model")
    assert keeper.line() == "Keeping 'model': 2.0 MiB on cuda:0.\n"
    owner.kill()
    assert user.run(read, user.dev, "model") == b"first"
    assert "libcuda" not in Path(f"/proc/{keeper.pid}/maps").read_text()
