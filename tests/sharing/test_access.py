"""Only the same user, with the right secret, gets in; and the secret is never shown."""

import logging
import os
import shutil
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

import xipc
from by_hand import importing, read_handle, receive, send, visit
from xipc.sharing.exporting.server import local_servers
from xipc.sharing.protocol import messages
from xipc.sharing.protocol.handle import make_handle, open_handle

NOBODY = 65533
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="this user cannot become another")


@pytest.fixture
def open_folder():
    """One that another user can reach, unlike pytest's."""
    path = Path(tempfile.mkdtemp())
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


def become(uid, folder=None):
    with xipc.open("host") as dev:  # loads what it needs while it may still read it
        dev.import_(dev.export(dev.alloc(8)))
    os.setresuid(uid, uid, 0)
    if folder:
        os.environ["XIPC_DIR"] = folder


def ask_by_hand(handle):
    with visit(handle) as (sock, secret):
        with suppress(ConnectionError):
            send(sock, importing(secret))
        try:
            return receive(sock)
        except ConnectionResetError:  # reported once, ahead of the refusal
            return receive(sock)


@as_root
def test_another_user_is_refused_although_it_has_the_handle(spawn, open_folder):
    owner, other = spawn(XIPC_DIR=str(open_folder)), spawn()
    handle = owner.dev.export(owner.dev.alloc(8), name="model")
    other.run(callable, ask_by_hand)
    other.run(become, NOBODY)
    with pytest.raises(xipc.XipcError, match="another user owns it"):
        other.dev.import_(handle)
    with pytest.raises(PermissionError):
        other.run(ask_by_hand, handle)
    os.chmod(read_handle(handle)[0], 0o666)
    try:
        reply, fds = other.run(ask_by_hand, handle)
    except ConnectionError:  # it was hung up on before its hello
        return
    assert (reply[:2], fds) == (["refusal", "access"], [])


@as_root
def test_another_users_exporter_and_folder_are_refused(spawn, open_folder):
    os.chown(open_folder, NOBODY, -1)
    other, user = spawn(), spawn(XIPC_DIR=str(open_folder))
    other.run(become, NOBODY, str(open_folder / "theirs"))
    handle = other.dev.export(1)
    for call in (lambda: user.dev.export(1), lambda: user.dev.import_(handle)):
        with pytest.raises(xipc.XipcError, match="another user owns it"):
            call()
    os.chown(open_folder / "theirs", 0, -1)
    with pytest.raises(xipc.XipcError, match="runs as another user"):
        user.dev.import_(handle)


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
