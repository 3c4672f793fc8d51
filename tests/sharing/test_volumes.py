"""XIPC_DIR as a volume that several users can write to, some of them outsiders."""

import os
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually, filled
from xipc.sharing.protocol import entering, folders, names, socket_dir, waiters
from xipc.stress.users import ALICE, BOB, EVE, TEAM, use_as_tmp, user, volume

__all__ = ["user", "volume"]
MODEL = f"{names.stem_of('model')}.name"


def folder_of(peer):
    return Path(peer.run(folders.default_folder))


def private_folder(path, uid):
    path.mkdir(0o700)
    os.chown(path, uid, uid)
    return path


@pytest.fixture
def squatted(user, volume):
    """A setgid volume lets an outsider make the group's folder, and so have a hand in it."""
    os.chown(volume, 0, TEAM)
    volume.chmod(0o2777)
    eve, path = user(EVE), volume / f"xipc-group-{TEAM}"
    eve.run(os.umask, 0)
    eve.run(os.mkdir, path, 0o770)
    return eve, path


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o2777], ids=oct)
def test_each_user_has_names_of_its_own_in_a_volume_open_to_all(user, volume, mode):
    os.chown(volume, 0, TEAM)
    volume.chmod(mode)
    exporters = {uid: user(uid) for uid in (EVE, ALICE, 0)}
    for uid, peer in exporters.items():
        peer.dev.export(uid, name="model")
    assert [user(uid).dev.import_("model", timeout=0) for uid in exporters] == [*exporters]
    with pytest.raises(PermissionError):
        exporters[EVE].run(os.listdir, folder_of(exporters[ALICE]))


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o2777, 0o770, 0o2770, 0o3770], ids=oct)
def test_a_member_takes_the_name_of_another_that_was_killed(user, volume, mode):
    os.chown(volume, 0, TEAM)
    volume.chmod(mode)
    alice, early, bob = user(ALICE, TEAM), user(BOB, TEAM), user(BOB, TEAM)
    alice.run(os.umask, 0o077)
    alice.dev.export("hers", name="model")
    with pytest.raises(xipc.NameInUseError, match=f"process {alice.process.pid}"):
        early.dev.export("his", name="model")
    alice.kill()
    early.dev.export("his", name="model")
    assert user(ALICE, TEAM).dev.import_("model", timeout=0) == "his"
    bob.dev.export("a new exporter sweeps")
    for peer in (early, bob):
        peer.dev.close()
    eventually(lambda: not os.listdir(folder_of(bob)), "her files have gone, and his")


@pytest.mark.parametrize("given", [False, True], ids=["no XIPC_DIR", "one that is not there yet"])
def test_a_group_needs_no_folder_to_be_made_for_it(user, volume, given):
    volume.chmod(0o1777)
    setting = str(volume / "new") if given else ""
    alice, bob = (user(uid, TEAM, XIPC_DIR=setting) for uid in (ALICE, BOB))
    for peer in (alice, bob):
        peer.run(use_as_tmp, volume)
    alice.dev.export(1, name="hers")
    bob.dev.export(2, name="his")
    assert (bob.dev.import_("hers"), alice.dev.import_("his")) == (1, 2)


def test_a_name_whose_maker_died_before_opening_it_to_the_group_is_free(user):
    alice, bob = user(ALICE, TEAM), user(BOB, TEAM)
    bob.dev.export("so that no sweep is to come")
    alice.run(Path.touch, folder_of(alice) / MODEL, 0o600)
    bob.dev.export("his", name="model")
    assert alice.dev.import_("model", timeout=0) == "his"


def test_a_standby_of_another_user_takes_the_name_over(user):
    alice, bob = user(ALICE, TEAM), user(BOB, TEAM)
    alice.dev.export(alice.run(filled, alice.dev, b"weights"), name="model")
    _kept = bob.dev.import_("model", keep=True)
    alice.kill()
    assert user(EVE, TEAM).dev.import_("model", timeout=WAIT).read() == b"weights"


def await_a_call(name):
    with closing(waiters.Waiter(folders.default_folder(), name)) as waiter:
        waiter.listen()
        return waiter.sleep(WAIT)


def test_a_waiter_is_called_by_another_member(user, volume):
    alice, bob = user(ALICE, TEAM), user(BOB, TEAM)
    bob.begin(await_a_call, "model")
    eventually(lambda: list(volume.glob("*/*-*.sock")), "it listens")
    alice.dev.export(1, name="model")
    assert bob.result()


@pytest.mark.parametrize("group", [None, TEAM])
@pytest.mark.parametrize("trap", ["folder", "link", "fifo"])
def test_what_an_outsider_leaves_in_a_folders_place_is_refused(user, volume, group, trap):
    alice, eve = user(ALICE, group), user(EVE)
    path, home = folder_of(alice), private_folder(volume.parent / "home", ALICE)
    os.chown(home, -1, TEAM)
    eve.run(os.umask, 0)
    eve.run(*{"folder": [os.mkdir], "link": [os.symlink, home], "fifo": [os.mkfifo]}[trap], path)
    for call in (alice.dev.export, alice.dev.import_):
        with pytest.raises(xipc.XipcError, match=f"cannot use '{path}'"):
            call("model")
    assert not os.listdir(home)


def swap_after_each_check(home):
    """What an outsider may do in a volume that is not sticky, at the worst moment."""
    enter, folder = entering._enter, folders.default_folder()

    def enter_and_swap(*args):
        if os.path.islink(folder):
            os.unlink(folder)
            os.rename(f"{folder}.moved", folder)
        route = enter(*args)
        os.rename(folder, f"{folder}.moved")
        os.symlink(home, folder)
        return route

    entering._enter = enter_and_swap


@pytest.mark.parametrize("inner", [False, True], ids=["the volume", "a private folder in it"])
def test_a_folder_that_is_swapped_for_a_link_after_its_check_leads_nowhere(user, volume, inner):
    alice = user(ALICE, XIPC_DIR=str(volume / "mine" if inner else volume))
    home, folder = private_folder(volume.parent / "home", ALICE), str(folder_of(alice))
    (home / MODEL).write_text("precious")
    os.chown(home / MODEL, ALICE, ALICE)
    alice.run(swap_after_each_check, home)
    _socket = alice.run(socket_dir.listen, folder, "0" * 16)
    lock = alice.run(names.Lock, folder, "model", "0" * 16)
    assert alice.run(names.look_up, folder, "model") == "0" * 16
    lock.release()
    alice.run(names.sweep, folder)
    assert {path.name: path.read_text() for path in home.iterdir()} == {MODEL: "precious"}


def test_an_exporter_whose_folder_is_renamed_makes_another(user, volume):
    alice = user(ALICE)
    alice.dev.export(1, name="model")
    user(EVE).run(os.rename, folder_of(alice), volume / "elsewhere")
    assert user(ALICE).dev.import_("model", timeout=WAIT) == 1


@pytest.mark.parametrize("trap", ["link", "hard link", "fifo"])
def test_what_an_outsider_leaves_in_a_names_place_is_not_used(user, volume, squatted, trap):
    (eve, path), alice, diary = squatted, user(ALICE, TEAM), volume.parent / "diary"
    diary.write_text(text := '{"version": 1, "socket": "0000000000000000", "name": "secret"}')
    os.chown(diary, ALICE, ALICE)
    diary.chmod(0o600)
    alice.dev.export("so that no sweep is to come")
    if trap == "hard link":
        os.link(diary, path / MODEL)  # as anyone may, without fs.protected_hardlinks
    else:
        eve.run(*{"link": [os.symlink, diary], "fifo": [os.mkfifo]}[trap], path / MODEL)
        assert alice.run(names.offered_in, str(path)) == []
    with pytest.raises(xipc.WaitTimeoutError):
        alice.dev.import_("model", timeout=0)
    alice.dev.export(1, name="model")
    assert user(BOB, TEAM).dev.import_("model", timeout=0) == 1
    assert (diary.read_text(), stat.S_IMODE(diary.stat().st_mode)) == (text, 0o600)


def listen_at(path):
    listener = socket_dir._new_socket()
    with socket_dir._short(str(path)) as short:
        listener.bind(short)
    listener.listen()
    return listener


def test_an_outsider_in_the_groups_folder_offers_no_name_and_holds_up_no_sender(user, squatted):
    (eve, path), alice = squatted, user(ALICE, TEAM)
    sockets = ["0" * 16, f"{names.stem_of('frames')}-{'0' * 16}"]
    _listeners = [eve.run(listen_at, path / f"{name}.sock") for name in sockets]
    record = f'{{"version": 1, "socket": "{sockets[0]}", "name": "model"}}'
    eve.run(Path.write_text, path / MODEL, record)
    with pytest.raises(xipc.XipcError, match=f"uid {EVE}, and is not in gid {TEAM}"):
        alice.dev.import_("model", timeout=WAIT)
    start = time.monotonic()
    alice.run(waiters.call, str(path), "frames", WAIT)
    assert time.monotonic() - start < WAIT / 2


def test_a_link_in_a_sockets_place_is_not_dialled(user, volume, squatted):
    (eve, path), alice = squatted, user(ALICE, TEAM)
    other = alice.run(listen_at, volume / "another service")
    eve.run(os.symlink, volume / "another service", path / f"{'0' * 16}.sock")
    assert alice.run(socket_dir.dial, str(folder_of(alice)), "0" * 16) is None
    with pytest.raises(BlockingIOError):
        other.accept()


def test_a_volume_that_an_outsider_owns_is_refused(user, volume):
    os.chown(volume, EVE, EVE)
    for peer in (user(ALICE), user(ALICE, TEAM)):
        with pytest.raises(xipc.XipcError, match=f"another user owns '{volume}'"):
            peer.dev.export(1)
    assert not os.listdir(volume)


def test_only_a_link_of_the_users_own_or_of_roots_may_lead_to_the_folder(user, volume):
    link, home = volume / "link", private_folder(volume.parent / "home", ALICE)
    link.symlink_to("../home")
    for owner in (ALICE, 0):
        os.lchown(link, owner, owner)
        user(ALICE, XIPC_DIR=str(link)).dev.export(owner, name=str(owner))
        assert user(ALICE, XIPC_DIR=str(home)).dev.import_(str(owner), timeout=0) == owner
    os.lchown(link, EVE, EVE)
    with pytest.raises(xipc.XipcError, match="is a link, and another user owns it"):
        user(ALICE, XIPC_DIR=str(link)).dev.export(1)
