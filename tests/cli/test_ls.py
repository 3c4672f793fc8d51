"""`xipc ls` answers "who has my GPU memory?"."""

import json
import os
import re

import pytest

import standins
from surveys import flow, lines_of, owner, survey
from xipc import PeerStats
from xipc.cli.ls import show
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually
from xipc.sharing.protocol.messages import Holder

MIB = 1 << 20


@pytest.fixture
def ls(python):
    def run(as_json=True):
        result = python("-m", "xipc", "ls", *["--json"] * as_json, COLUMNS="200")
        assert (result.returncode, result.stderr) == (0, "")
        if not as_json:
            return result.stdout
        return {process["pid"]: process for process in json.loads(result.stdout)["processes"]}

    return run


def sizes(holdings):
    return {(holding["backend"], holding["kind"]): holding["nbytes"] for holding in holdings}


def test_it_says_who_shares_what_with_whom(spawn, ls, folder):
    assert ("Nothing is shared" in ls(as_json=False), folder.exists()) == (True, False)
    owner, user = spawn("cuda", **standins.cuda()), spawn("cuda", **standins.cuda())
    buffer = owner.dev.alloc(4 * MIB)
    handle = owner.dev.export([buffer, buffer[8:]], name="[red]\x1b[2Jmodel")
    owner.dev.export(buffer)
    held = [user.dev.import_(handle), user.dev.import_(handle)]
    [(pid, process)] = ls().items()
    named, unnamed = process["exports"]
    assert (pid, named["name"], unnamed["holders"]) == (owner.process.pid, "[red]\x1b[2Jmodel", [])
    assert named["holders"] == [{"pid": user.process.pid, "program": "python", "leases": len(held)}]
    assert sizes(named["memory"]) == sizes(process["memory"]) == {("cuda", "virtual"): 4 * MIB}
    table = ls(as_json=False)
    for text in (
        r"'[red]\x1b[2Jmodel'",
        "4.0 MiB on cuda:0",
        f"{user.process.pid} python (2 times)",
    ):
        assert text in table
    assert handle[-30:] not in table + json.dumps(process)


def test_a_queues_memory_is_not_its_address_space(dev, ls):
    with dev.queue("jobs", create=True, nbytes=4 * MIB):
        (queue,) = ls()[os.getpid()]["exports"]
    assert 4 * MIB <= sum(sizes(queue["memory"]).values()) < 8 * MIB


def test_it_shows_a_channels_receivers(dev, peer, ls):
    with dev.sender("frames", MIB):
        rx = peer.dev.receiver("frames")
        [channel] = ls()[os.getpid()]["exports"]
    assert (channel["channel"], channel["holders"][0]["pid"], rx.id) == (True, peer.process.pid, 1)
    assert sizes(channel["memory"])["host", "virtual"] == 3 * MIB


def test_a_publishers_snapshots_are_in_its_row_until_it_closes(dev, peer, ls):
    pub, sub = dev.publisher("w"), peer.dev.subscriber("w")
    [idle] = ls()[os.getpid()]["exports"]
    for _ in range(2):
        pub.publish({"w": dev.alloc(8 * MIB)})
    sub.update({"w": peer.dev.alloc(8 * MIB)}, timeout=DEADLINE)
    [row] = ls()[os.getpid()]["exports"]
    grown = sum(sizes(row["memory"]).values()) - sum(sizes(idle["memory"]).values())
    assert (grown, [holder["leases"] for holder in row["holders"]]) == (16 * MIB, [1])
    peer.stop()
    pub.close()
    assert sizes(ls()[os.getpid()]["memory"])["host", "virtual"] >= 8 * MIB


def test_memory_stays_visible_after_its_exporter_has_closed_or_died(dev, peer, ls, folder):
    imported = dev.import_(peer.dev.export(peer.dev.alloc(MIB), name="model"))
    peer.dev.close()
    [export] = ls()[peer.process.pid]["exports"]
    assert (export["revoked"], export["holders"][0]["pid"]) == (True, os.getpid())
    peer.kill()
    eventually(lambda: os.getpid() in ls(), "the importer is listed")
    assert sizes(ls()[os.getpid()]["orphans"]) == {("host", "virtual"): MIB}
    assert "whose exporter has gone  1.0 MiB on host" in ls(as_json=False)
    imported.close()
    eventually(lambda: not list(folder.iterdir()), "nothing is left")


def test_a_stopped_process_is_named_and_hides_no_other(dev, peer, ls):
    dev.export(1, name="served")
    peer.dev.export(2)
    peer.stop()
    found = ls()
    assert "does not answer" in found[peer.process.pid]["problem"]
    assert found[os.getpid()]["exports"][0]["name"] == "served"


def test_each_peer_has_a_line_with_its_figures_that_are_not_zero():
    slow = PeerStats(1, 20, "detect.py", 2, got=79, dropped=152, age=0.0412, waited=3.5)
    well = [PeerStats(n, 19 + n, "record.py", 0, got=231) for n in range(2, 40)]
    lines = lines_of(show(survey(owner(flow(231, slow, *well)))), 200)
    assert lines[1].endswith(
        "20 detect.py (id 1, lag 2, dropped 152 of 231, age 41.2 ms, waited for 3.5 s)"
    )
    assert lines[2:] == [f"{peer.pid} record.py (id {peer.id})" for peer in well]


def test_a_holder_is_not_taken_for_a_peer_that_has_its_pid():
    here, gone = "python in container 7 on a", "python in container 8 on a"
    channel = flow(0, PeerStats(1, 1, here, 0))
    channel.holders = [Holder(1, here, 1), Holder(1, gone, 1)]
    _, first, second = lines_of(show(survey(owner(channel))), 200)
    assert (first.endswith(f"1 {here} (id 1)"), second) == (True, f"1 {gone}")


def test_members_in_containers_are_each_listed_once(dev, contained, ls):
    _queue = dev.queue("jobs", create=True, nbytes=MIB)
    _members = [contained().dev.queue("jobs") for _ in range(2)]
    containers = re.findall(r" 1 python in container (\d+)", ls(as_json=False))
    assert len(containers) == len(set(containers)) == 2
