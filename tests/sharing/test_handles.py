"""Handle text, names and the folder."""

import os
import stat

import pytest

import xipc
from xipc.sharing.protocol import access, names
from xipc.sharing.protocol import handle as handles


def test_every_cut_is_reported_as_one(dev):
    text = str(dev.export(1))
    for length in range(len("xipc:"), len(text)):
        with pytest.raises(xipc.InvalidHandleError, match="cut short"):
            dev.import_(text[:length])


def test_every_changed_character_is_refused(dev):
    text = str(dev.export(1))
    for at in range(len("xipc:2:"), len(text)):
        for other in {"A", "z", "0", "!"} - {text[at]}:
            cause = "altered|cut short" if text[at] == ":" else "altered"
            with pytest.raises(xipc.InvalidHandleError, match=cause):
                xipc.Handle.parse(text[:at] + other + text[at + 1 :])


def test_foreign_and_unrelated_text_are_told_apart(dev, monkeypatch):
    with pytest.raises(xipc.InvalidHandleError, match="not a handle"):
        xipc.Handle.parse("hello")
    with monkeypatch.context() as patch:
        patch.setattr(handles, "machine", lambda: b"another machine!")
        foreign = dev.export(1)
    with pytest.raises(xipc.InvalidHandleError, match="another machine"):
        dev.import_(foreign)


def test_a_wrong_secret_gets_nothing(dev, peer):
    address, _ = handles.open_handle(dev.export(1))
    with pytest.raises(xipc.StaleHandleError):
        peer.dev.import_(handles.make_handle(address, bytes(16)))


def test_only_the_exporter_controls_an_export(dev, peer):
    with pytest.raises(xipc.InvalidHandleError, match="another process"):
        dev.revoke(peer.dev.export(1))


def test_the_repr_hides_the_secret(dev):
    handle = dev.export(1)
    assert handle[-36:-16] not in repr([handle])
    assert type(str(handle)) is str


@pytest.mark.parametrize("name", ["../up", "a/b", ".", " ", "модель", "\0\x1b[2J", "n" * 255])
def test_any_name_stays_inside_the_folder(dev, peer, folder, name):
    dev.export(name, name=name)
    assert peer.dev.import_(name) == name
    assert [path.name for path in folder.parent.iterdir()] == ["xipc"]
    assert sorted(path.suffix for path in folder.iterdir()) == [".name", ".sock"]


@pytest.mark.parametrize("depth", [1, 4])
def test_a_long_folder_works(spawn, tmp_path, depth):
    folder = str(tmp_path.joinpath(*["long" * 40] * depth))
    owner, user = spawn(XIPC_DIR=folder), spawn(XIPC_DIR=folder)
    handle = owner.dev.export("far away")
    assert len(handle) < 512
    assert user.dev.import_(handle) == "far away"


def test_the_folder_and_its_files_are_private(dev, folder):
    dev.export(1, name="one")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == {stat.S_ISVTX | 0o600}  # systemd-tmpfiles spares a sticky file


def test_a_private_folder_that_is_opened_to_others_is_no_longer_used(dev, peer, folder):
    peer.dev.export(1, name="name")
    folder.chmod(0o777)
    for call in (lambda: dev.export(1), lambda: dev.import_("name")):
        with pytest.raises(xipc.XipcError, match="other users can write"):
            call()


def test_another_users_folder_is_refused(dev, folder, monkeypatch):
    folder.mkdir(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(xipc.XipcError, match="another user owns it"):
        dev.export(1)


def test_each_end_checks_the_others_user(dev, peer, monkeypatch):
    ours, theirs = dev.export(1), peer.dev.export(1)
    monkeypatch.setattr(access, "_credentials", lambda sock: (0, os.geteuid() + 1, 0))
    with pytest.raises(xipc.XipcError, match="the importer runs as another user"):
        peer.dev.import_(ours)
    with pytest.raises(xipc.XipcError, match="the exporter runs as another user"):
        dev.import_(theirs)


def test_a_sweep_may_take_a_socket_that_is_being_made(dev, peer, folder, monkeypatch):
    def sweep_first(path, mode):
        monkeypatch.setattr(os, "chmod", chmod)
        names.sweep(str(folder))
        assert not list(folder.iterdir())
        chmod(path, mode)

    chmod = os.chmod
    monkeypatch.setattr(os, "chmod", sweep_first)
    assert peer.dev.import_(dev.export("served")) == "served"
