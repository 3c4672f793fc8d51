"""Only the same user or XIPC_GROUP, with the right secret, gets in. The secret is never shown."""

import ctypes
import logging
import os
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

import xipc
from by_hand import importing, read_handle, receive, send, visit
from xipc.contract.needs import need_to_run
from xipc.contract.peer import WAIT
from xipc.sharing.exporting.server import local_servers
from xipc.sharing.protocol import access, folders, messages
from xipc.sharing.protocol.handle import make_handle, open_handle
from xipc.stress.users import ALICE, BOB, EVE, TEAM, user, volume

__all__ = ["user", "volume"]
CLONE_NEWUSER, NOBODY = 0x10000000, 65534


def ask_by_hand(handle):
    with visit(handle) as (sock, secret):
        with suppress(ConnectionError):
            send(sock, importing(secret))
        try:
            return receive(sock)
        except ConnectionResetError:  # reported once, ahead of the refusal
            return receive(sock)


def trust_everyone():
    access.why_distrusted = lambda *_: None


def open_to_all(handle):
    """Leaves the kernel's credentials as the only guard."""
    path = Path(read_handle(handle)[0])
    path.parent.chmod(path.parent.stat().st_mode | 0o055)
    path.chmod(0o666)


def enter_a_user_namespace(uid, gid):
    """Only this process's own ids are mapped there, as these."""
    outside = os.geteuid(), os.getegid()
    assert ctypes.CDLL(None).unshare(CLONE_NEWUSER) == 0
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {outside[0]} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {outside[1]} 1")


@pytest.fixture
def contain():
    need_to_run("unshare", "--user", "true")
    return lambda peer, uid, gid: peer.run(enter_a_user_namespace, uid, gid)


@pytest.mark.parametrize("group", [None, TEAM])
def test_an_outsider_is_refused_although_it_has_the_handle(user, group):
    alice, eve = user(ALICE, group), user(EVE)
    handle = alice.dev.export(alice.dev.alloc(8))
    with pytest.raises(xipc.XipcError, match=f"closed to uid {EVE}.*set XIPC_GROUP on both"):
        eve.dev.import_(handle)
    with pytest.raises(PermissionError):
        eve.run(ask_by_hand, handle)
    open_to_all(handle)
    with suppress(ConnectionError):  # it may be hung up on before its hello
        reply, fds = eve.run(ask_by_hand, handle)
        assert (reply[:2], fds) == (["refusal", "access"], [])
        assert f"the importer runs as another user, uid {EVE}" in reply[2]


@pytest.mark.parametrize("group", [None, TEAM])
def test_nothing_is_imported_from_an_outsider_that_would_give_it(user, group):
    alice, eve = user(ALICE, group), user(EVE)
    eve.run(trust_everyone)
    handle = eve.dev.export("poison")
    open_to_all(handle)
    with pytest.raises(xipc.XipcError, match=f"the exporter runs as another user, uid {EVE}"):
        alice.dev.import_(handle)


@pytest.mark.parametrize(
    "ids",
    [{"gid": TEAM, "groups": []}, {"groups": [*range(1000, 1400), TEAM]}],
    ids=["gid", "many"],
)
def test_a_member_gets_in_by_any_of_its_groups(user, ids):
    alice, bob = user(ALICE, TEAM), user(BOB, TEAM, **ids)
    assert bob.dev.import_(alice.dev.export("hers")) == "hers"
    assert alice.dev.import_(bob.dev.export("his")) == "his"


def test_a_group_may_be_given_by_name(user):
    alice, bob = user(ALICE, 0, XIPC_GROUP="root"), user(BOB, 0)
    alice.dev.export(1, name="model")
    assert bob.dev.import_("model", timeout=0) == 1


def forget_peer_groups():
    access._SO_PEERGROUPS = 9999


def test_only_the_primary_group_counts_where_the_kernel_tells_no_others(user):
    alice, bob, eve = user(ALICE, TEAM), user(BOB, TEAM, gid=TEAM), user(EVE, TEAM)
    alice.run(forget_peer_groups)
    handle = alice.dev.export(1)
    assert bob.dev.import_(handle) == 1
    with pytest.raises(xipc.XipcError, match="make that the primary group"):
        eve.dev.import_(handle)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("no-such-group", "no group has that name"), (str(TEAM), "this process is not in that group")],
)
def test_an_unusable_group_is_refused_at_once(monkeypatch, setting, cause):
    monkeypatch.setenv("XIPC_GROUP", setting)
    with pytest.raises(xipc.XipcError, match=f"XIPC_GROUP is '{setting}', but {cause}"):
        xipc.open("host")


def test_a_member_without_the_setting_is_told_what_to_set(user):
    alice, bob = user(ALICE, TEAM), user(BOB, groups=[TEAM])
    hers, his = alice.dev.export(1, name="hers"), bob.dev.export(2, name="his")
    for peer, target, remedy in [
        (bob, hers, "this process has no XIPC_GROUP"),
        (bob, "hers", f"A process with XIPC_GROUP={TEAM} has that name"),
        (alice, his, "set XIPC_GROUP on both sides"),
        (alice, "his", f"that process needs XIPC_GROUP={TEAM} too"),
        (user(ALICE), "his", f"only uid {ALICE} offers names.*set XIPC_GROUP on both"),
        (user(BOB, TEAM), "his", "A process with no XIPC_GROUP has that name"),
    ]:
        with pytest.raises(xipc.XipcError, match=remedy):
            peer.dev.import_(target, timeout=0)
    for join in (bob.dev.receiver, bob.dev.subscriber, bob.dev.queue):
        with pytest.raises(xipc.WaitTimeoutError, match=f"XIPC_GROUP={TEAM}"):
            join("hers", timeout=0)


def test_naming_a_groups_folder_brings_no_trust(user):
    alice = user(ALICE, TEAM)
    alice.dev.export(1, name="model")
    bob = user(BOB, groups=[TEAM], XIPC_DIR=alice.run(folders.default_folder))
    with pytest.raises(xipc.XipcError, match="another user owns"):
        bob.dev.import_("model", timeout=0)


def test_root_imports_only_as_a_member(user):
    alice, root = user(ALICE, TEAM), user(0)
    handle = alice.dev.export(alice.dev.alloc(8))
    with pytest.raises(xipc.XipcError, match="runs as another user"):
        root.dev.import_(handle)
    reply, fds = root.run(ask_by_hand, handle)
    assert (reply[:2], fds) == (["refusal", "access"], [])
    assert user(0, TEAM).dev.import_(handle).nbytes == 8


def test_user_namespaces_with_other_maps_meet_and_keep_users_apart(user, contain):
    alice, inside, eve = user(ALICE), user(ALICE), user(EVE)
    for peer in (inside, eve):
        contain(peer, 0, 0)
    inside.dev.export("hers", name="model")
    eve.dev.export("another", name="model")
    assert alice.dev.import_("model", timeout=WAIT) == "hers"


def test_a_member_whose_uid_is_not_mapped_gets_in_by_its_group(user, contain):
    alice, bob = user(ALICE, TEAM, gid=TEAM, XIPC_GROUP="7"), user(BOB, TEAM)
    contain(alice, 0, 7)
    alice.dev.export("hers", name="hers")
    bob.dev.export("his", name="his")
    assert (bob.dev.import_("hers"), alice.dev.import_("his")) == ("hers", "his")


def test_the_ids_that_stand_for_everyone_unmapped_let_nobody_in(user, contain):
    alice, eve = user(ALICE, TEAM, gid=TEAM, XIPC_GROUP="7"), user(EVE)
    contain(alice, NOBODY, 7)
    handle = alice.dev.export(alice.dev.alloc(8))
    open_to_all(handle)
    with suppress(ConnectionError):
        reply, fds = eve.run(ask_by_hand, handle)
        assert (reply[:2], fds) == (["refusal", "access"], [])
        assert "not mapped" in reply[2]
    for group, cause in [(None, "stands for every user"), (NOBODY, "stands for every group")]:
        contain(bob := user(BOB, group), NOBODY, NOBODY)
        with pytest.raises(xipc.XipcError, match=cause):
            bob.dev.export(1)


def test_nobody_is_a_user_like_any_other_where_all_ids_are_mapped(user):
    if access.is_unmapped("uid", NOBODY):
        pytest.skip("the tests run in a user namespace")
    assert user(NOBODY).dev.import_(user(NOBODY).dev.export(1)) == 1


def test_the_secret_is_in_no_repr_log_or_error(dev, peer, caplog):
    caplog.set_level(logging.DEBUG)
    handle = peer.dev.export([peer.dev.alloc(8), peer.dev.signal()])
    own = dev.export(1)
    address, secret = open_handle(handle)
    shown = [repr(dev.import_(handle, on_lost=lambda error: 1 / 0)), repr([handle, own])]
    shown.append(repr(messages.Import(bytes(16), secret, None, "export", 0, messages.NO_TERMS)))
    shown.append(repr(local_servers()[open_handle(own)[0].socket].exports.named(None)))
    peer.dev.revoke(handle)
    text = str(handle)
    for call, argument in [
        (dev.import_, text),
        (dev.import_, text[:-3]),
        (dev.import_, text + "A"),
        (dev.import_, text[1:]),
        (dev.import_, f'"{text}"'),
        (dev.import_, [text]),
        (dev.import_, make_handle(address._replace(socket="0" * 16), secret)),
        (xipc.Handle.parse, text[2:]),
        (dev.revoke, text),
        (dev.wait_released, text),
        (dev.receiver, text),
        (lambda name: dev.export(1, name), text),
    ]:
        with pytest.raises((xipc.XipcError, TypeError, ValueError)) as caught:
            call(argument, timeout=0) if call == dev.import_ else call(argument)
        shown += traceback.format_exception(caught.value)
    everything = "\n".join([*shown, caplog.text, peer.output()])
    assert secret.hex() in text
    for form in (secret.hex()[4:24], repr(secret)[2:-1]):
        assert form not in everything
