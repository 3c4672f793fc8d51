"""The folder of sockets and names is cleaned, removed and refilled under a live exporter."""

import os
import shutil
import subprocess
import threading
import time

import pytest

import xipc
from xipc.contract.needs import need_to_run
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually, open_files
from xipc.sharing.exporting.server import server_in


def test_systemd_tmpfiles_spares_a_live_exporters_files(dev, peer, folder, tmp_path):
    need_to_run("systemd-tmpfiles", "--version")
    handle = peer.dev.export({"n": 1}, name="resident")
    ours = set(os.listdir(folder))
    (folder / "litter").touch()
    peer.stop()  # so that it cannot put back what is removed
    time.sleep(0.1)
    rule = f"d {tmp_path} - - - 50ms\n"
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, timeout=DEADLINE)
    assert set(os.listdir(folder)) == ours
    peer.resume()
    assert dev.import_("resident") == dev.import_(handle) == {"n": 1}


def remove_the_socket(folder):
    next(folder.glob("*.sock")).unlink()


def remove_the_names(folder):
    for path in folder.glob("*.name"):
        path.unlink()


@pytest.mark.parametrize("remove", [shutil.rmtree, remove_the_socket, remove_the_names])
def test_an_idle_exporter_puts_back_what_was_removed(dev, peer, folder, remove):
    handle, tx = peer.dev.export({"n": 1}, name="resident"), peer.dev.sender("frames", 8)
    before = set(os.listdir(folder))
    for _ in range(2):
        remove(folder)
        eventually(lambda: folder.exists() and set(os.listdir(folder)) == before, "they are back")
    assert dev.import_("resident") == dev.import_(handle) == {"n": 1}
    rx = dev.receiver("frames")
    tx.send(None, "heard")
    assert rx.recv(timeout=DEADLINE).meta == "heard"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (peer.exit(), peer.output(), os.listdir(folder)) == (0, "", [])


def test_a_new_export_can_be_imported_at_once(dev, peer, folder):
    dev.export(1, name="first")
    theirs = peer.dev
    shutil.rmtree(folder)
    assert theirs.import_(dev.export(2)) == 2
    assert theirs.import_("first", timeout=0) == 1


def test_a_name_that_another_took_meanwhile_is_left_to_it(dev, spawn, folder):
    old, new = spawn(), spawn()
    for name in ("kept", "revoked"):
        old.dev.export("old", name=name)
    old.stop()
    shutil.rmtree(folder)
    for name in ("kept", "revoked"):
        new.dev.export("new", name=name)
    old.resume()
    eventually(lambda: "another live process holds" in old.output(), "it says so")
    with pytest.raises(xipc.NameInUseError):
        old.dev.export("again", name="kept")
    old.dev.revoke("revoked")
    assert dev.import_("kept", timeout=0) == dev.import_("revoked", timeout=0) == "new"
    new.kill()
    assert dev.import_("kept") == "old"


def test_a_folder_that_comes_back_open_to_others_is_not_used(dev, peer, folder):
    peer.dev.export(1, name="resident")
    peer.stop()
    shutil.rmtree(folder)
    folder.mkdir()
    folder.chmod(0o777)
    peer.resume()
    eventually(lambda: "other users can write" in peer.output(), "it says so")
    assert not os.listdir(folder)
    folder.chmod(0o700)
    assert dev.import_("resident") == 1
    assert len(peer.output().splitlines()) == 1


def test_an_exporter_that_can_start_no_thread_keeps_nothing_of_its_tries(dev, folder, monkeypatch):
    handle, tries = dev.export(1, name="resident"), []
    before = open_files()

    def refuse(thread):
        tries.append(thread.name)
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        remove_the_socket(folder)
        eventually(lambda: tries.count("xipc-listener") > 2, "it has tried again and again")
    server = server_in(str(folder))  # a failing try has a socket too, for a moment
    eventually(lambda: server._listener.reachable(), "the socket is back")
    eventually(lambda: open_files() <= before, "its fds are back")
    assert dev.import_(handle) == 1
