"""What the command's listings and its doctor find where there are several users."""

import os

import pytest

import xipc
from xipc.cli.doctor import settings
from xipc.cli.survey import survey
from xipc.stress.users import ALICE, BOB, EVE, TEAM, use_as_tmp, user, volume

__all__ = ["user", "volume"]


def listed():
    return {p.pid: p.problem or [export.name for export in p.exports] for p in survey().processes}


@pytest.mark.parametrize("given", [True, False], ids=["XIPC_DIR", "the default"])
def test_root_lists_every_user_and_others_only_whom_they_trust(user, volume, given):
    env = {} if given else {"XIPC_DIR": ""}
    ids = {"alice": (ALICE, TEAM), "bob": (BOB, TEAM), "eve": (EVE,), "root": (0,)}
    peers = {name: user(*each, **env) for name, each in ids.items()}
    for name, peer in peers.items():
        peer.run(use_as_tmp, volume)
        peer.dev.export(1, name=name)
    os.mkfifo(volume / "xipc-user-1")
    os.symlink(f"xipc-group-{TEAM}", volume / "xipc-user-2")
    for asker, seen in {"root": ids, "bob": ["alice", "bob"], "eve": ["eve"]}.items():
        assert peers[asker].run(listed) == {peers[name].process.pid: [name] for name in seen}


def test_root_lists_a_private_folder_and_imports_nothing_from_it(user, volume):
    alice, root = (user(uid, XIPC_DIR=str(volume / "hers")) for uid in (ALICE, 0))
    handle = alice.dev.export(1, name="model")
    assert root.run(listed) == {alice.process.pid: ["model"]}
    with pytest.raises(xipc.XipcError, match="cannot import: the exporter runs as another user"):
        root.dev.import_(handle)


def test_root_lists_a_group_that_it_is_not_in(user):
    alice = user(ALICE, TEAM)
    alice.dev.export(1, name="model")
    assert user(0, XIPC_GROUP=str(TEAM)).run(listed) == {alice.process.pid: ["model"]}


def test_a_stopped_process_is_listed_as_such_and_a_dead_one_not_at_all(spawn):
    stopped, dead = spawn(), spawn()
    for peer in (stopped, dead):
        peer.dev.export(1)
    dead.kill()
    with stopped.stopped():
        ((pid, problem),) = listed().items()
    assert pid == stopped.process.pid
    assert "it is stopped" in problem


def findings():
    found = settings.findings([], True, 0)
    return [(f.setting, f.fatal, f"{f.problem} {f.fix}") for f in found if "XIPC" in f.setting]


def test_the_doctor_names_the_setting_that_is_at_fault(user, volume):
    assert user(ALICE).run(findings) == user(ALICE, TEAM).run(findings) == []
    (closed := volume / "roots").mkdir(0o755)
    (private := volume / "hers").mkdir(0o700)
    os.chown(private, ALICE, ALICE)
    for peer, setting, fatal, words in [
        (user(ALICE, XIPC_GROUP="no-such"), "XIPC_GROUP", True, "give the group's number"),
        (user(ALICE, TEAM, groups=[]), "XIPC_GROUP", True, f"add gid {TEAM}"),
        (user(ALICE, XIPC_DIR=str(closed)), "XIPC_DIR", True, "another user owns it"),
        (user(ALICE, TEAM, XIPC_DIR=str(closed)), "XIPC_DIR", True, "Permission denied"),
        (user(ALICE, TEAM, XIPC_DIR=str(private)), "XIPC_DIR", False, "cannot enter"),
    ]:
        (finding,) = peer.run(findings)
        assert finding[:2] == (setting, fatal)
        assert words in finding[2]
