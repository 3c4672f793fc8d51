"""`xipc top` says what lags, and why."""

import re

import pytest

from surveys import flow, lines_of, owner, survey
from xipc import PeerStats
from xipc.cli import top
from xipc.contract.peer import DEADLINE, WAIT


def shown(before, now, width=80):
    """Two seconds pass between these owners."""
    return lines_of(top.show(survey(*before), survey(*now), 2.0), width)


def detector(got, dropped=0, waited=0.0, id_=1, pid=20):
    return PeerStats(id_, pid, "detect.py", 0, got=got, dropped=dropped, waited=waited)


def test_each_peer_has_a_row_that_fits_80_columns():
    def camera(count, got, dropped, waited):
        skips = PeerStats(1, 4194301, "detect.py", 1, got=got, dropped=dropped, age=0.0412)
        blocks = PeerStats(2, 4194302, "record.py", 3, got=count, age=1.5, waited=waited)
        return [owner(flow(count, skips, blocks), pid=4194300)]

    assert shown(camera(171, 59, 112, 7.0), camera(231, 79, 152, 8.5)) == [
        "Process What Items/s Bytes/s Depth Full",
        "4194300 camera.py channel 'frames' 30.0 30.0 KiB 3 25%",
        "",
        "Peer Got/s Drops/s Dropped Age Waited Lag",
        "channel 'frames' of 4194300",
        "camera.py",
        "4194301 detect.py (id 1) 10.0 20.0 152 41.2 ms 0% 1",
        "4194302 record.py (id 2) 30.0 0.0 0 1.5 s 75% 3",
    ]


def test_long_names_and_large_figures_are_not_cut():
    def busy(count):
        peer = PeerStats(1, 1, "w" * 99, 1000, got=count, dropped=9 * count, age=0.9999)
        return [owner(flow(10 * count, peer, name="n" * 200), program="p" * 99)]

    text = "\n".join(shown(busy(0), busy(200_000_000)))
    assert "100,000,000.0 900,000,000.0 1,800,000,000 999.9 ms 0% 1000" in text
    assert ("…" in text, text.count("w")) == (False, 99)


def test_owners_that_have_one_pid_keep_their_own_figures():
    def both(first, second):
        counts = {"a in container 7": first, "a in container 8": second}
        return [
            owner(flow(count, epoch=name), pid=0, program=name) for name, count in counts.items()
        ]

    assert shown(both(10, 1000)[::-1], both(12, 1100), 100)[1:] == [
        "0 a in container 7 channel 'frames' 1.0 1.0 KiB 0 25%",
        "0 a in container 8 channel 'frames' 50.0 50.0 KiB 0 25%",
    ]


def test_channels_of_one_name_keep_their_own_figures():
    lines = shown([owner(flow(1000, epoch=2), flow(10))], [owner(flow(12), flow(1100, epoch=2))])
    assert [line.split()[4] for line in lines[1:]] == ["1.0", "50.0"]


@pytest.mark.parametrize(
    "before",
    [
        pytest.param(owner(flow(5, detector(5), epoch=2)), id="it was restarted"),
        pytest.param(owner(program="", problem="it does not answer"), id="it did not answer"),
    ],
)
def test_there_is_no_rate_without_the_same_owners_earlier_figures(before):
    lines = shown([before], [owner(flow(100, detector(60, 40, 1.0)))])
    assert lines[1] == "10 camera.py channel 'frames' - - 0 25%"
    assert lines[-1] == "20 detect.py (id 1) - - 40 - - 0"


def test_a_peer_that_joins_again_starts_from_nothing():
    before, now = flow(90, detector(90)), flow(100, detector(6, 4, 0.5, id_=2))
    assert shown([owner(before)], [owner(now)])[-1] == "20 detect.py (id 2) 3.0 2.0 4 - 25% 0"


def test_a_long_wait_takes_no_more_than_the_whole_interval():
    before, now = flow(1, detector(1)), flow(1, detector(1, waited=60.0))
    assert shown([owner(before)], [owner(now)])[-1].endswith(" 100% 0")


def test_names_stay_text():
    odd = [owner(flow(1, PeerStats(1, 2, "[b]\n\x1b[2J", 0), name="[red]\x1b\n"))]
    text = "\n".join(shown(odd, odd, 200))
    assert text.count(r"channel '[red]\x1b\n'") == 2 and r"2 [b]\n\x1b[2J (id 1)" in text


def test_it_shows_real_peers_and_a_process_that_is_stopped(dev, spawn, contained, python):
    tx, stopped = dev.sender("frames", 8, max_receivers=2), spawn()
    quick, _slow = (contained().dev.receiver("frames") for _ in range(2))
    for _ in range(2):
        tx.send(None)
        quick.recv(timeout=WAIT).release()
    stopped.dev.export(1)
    stopped.stop()
    options = "--interval=0.05", "--updates=1"
    result = python("-m", "xipc", "top", *options, COLUMNS="200", timeout=DEADLINE)
    assert (result.returncode, result.stderr) == (0, "")
    rows = re.findall(r"  1 python in container .* \(id (\d)\) +0.0 .* (\d)\n", result.stdout)
    assert rows == [("1", "0"), ("2", "2")], result.stdout
    assert re.search(rf"{stopped.process.pid} +it does not answer", result.stdout)
