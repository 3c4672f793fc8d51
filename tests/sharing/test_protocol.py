"""One number stands for every message and shared layout, and a peer with another is refused."""

import dataclasses
import hashlib
import importlib
import pkgutil
import tomllib
import types
import typing
from collections import OrderedDict
from pathlib import Path

import msgspec
import pytest

import xipc
from xipc._native import ext
from xipc.sharing.protocol import handle, transport, tree, version
from xipc.weights import pages

DIGESTS = {2: "53d3ae421e05883f"}
"""Add a line for each new protocol. Change one only while no release has that protocol."""
SHARING_LAYERS = ("sharing", "transfer", "service", "channel", "queue", "weights")


def spelled(hint):
    """A type, in words that depend neither on Python's version nor on where it is defined."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is not None:
        union = origin in (typing.Union, types.UnionType)
        return ["or" if union else origin.__name__, *map(spelled, parts)]
    return hint.__name__ if isinstance(hint, type) else repr(hint)


def every_message():
    for layer in SHARING_LAYERS:
        for _, name, _ in pkgutil.walk_packages(
            [str(Path(xipc.__file__).with_name(layer))], f"xipc.{layer}."
        ):
            for cls in vars(importlib.import_module(name)).values():
                if not (isinstance(cls, type) and cls.__module__ == name):
                    continue
                if issubclass(cls, msgspec.Struct):
                    yield cls, cls.__struct_config__.tag
                elif dataclasses.is_dataclass(cls) and name.endswith(".stats"):
                    yield cls, None


def test_a_change_to_what_is_shared_raises_the_protocol(monkeypatch):
    fields = sorted(
        repr([tag, *map(spelled, typing.get_type_hints(cls, include_extras=True).values())])
        for cls, tag in every_message()
    )
    monkeypatch.setattr(handle, "machine", lambda: b"m" * 16)
    monkeypatch.setattr(handle, "RELEASE", "any")
    samples = [
        str(handle.make_handle(handle.Address("ab" * 8, "/digest"), b"s" * 16)),
        transport.WHOLE_MESSAGE.replace(version.RELEASE.encode(), b"").rstrip(b"\0"),
        tree.flatten([(1 << 70, 2j), {"a": bytearray()}, OrderedDict(b=None)])[0],
        # A publisher's pages are laid out in Python.
        [
            at(3)
            for at in (pages.control_bytes, pages.mapped_word, pages.ticket_word, pages.pin_word)
        ],
        [pages.SEEN, pages.KEPT_VERSIONS, pages.KEPT_BYTES, pages.CHANGES_AT],
        [pages.GOT, pages.DROPPED, pages.AGE, pages._HEAD.format],
    ]
    digest = hashlib.sha256(repr([fields, samples, ext.SHARED_LAYOUTS]).encode()).hexdigest()[:16]
    assert len(fields) > 25
    assert (version.PROTOCOL, digest) == max(DIGESTS.items()), "raise PROTOCOL, and add its digest"


def pose_as(protocol, release):
    """Do it before the first export or import."""
    for module in (version, handle, transport):
        module.PROTOCOL, module.RELEASE = protocol, release
    transport.WHOLE_MESSAGE = transport._header(3)


@pytest.mark.parametrize("newer", ["exporter", "importer"])
@pytest.mark.parametrize("by", ["handle", "import_", "receiver", "subscriber", "queue"])
def test_a_peer_of_another_protocol_is_refused_and_both_releases_are_named(spawn, newer, by):
    owner, user, alike = spawn(), spawn(), spawn()
    for peer in [owner, alike] if newer == "exporter" else [user]:
        peer.run(pose_as, 99, "7.1.0")
    offers = {
        "receiver": lambda: owner.dev.sender("it", 8),
        "subscriber": lambda: owner.dev.publisher("it"),
        "queue": lambda: owner.dev.queue("it", True, 256),
    }
    made = offers.get(by, lambda: owner.dev.export(1, name="it"))()
    call, target = ("import_", str(made)) if by == "handle" else (by, "it")
    with pytest.raises(xipc.InvalidHandleError, match="Install the same release") as refusal:
        getattr(user.dev, call)(target)
    ours = f"xipc {xipc.__version__} (protocol {version.PROTOCOL})"
    assert ours in str(refusal.value)
    assert "xipc 7.1.0 (protocol 99)" in str(refusal.value)
    assert getattr(alike.dev, call)(target)
    assert owner.output() == ""


def test_releases_with_one_protocol_work_together(dev, peer):
    peer.run(pose_as, version.PROTOCOL, "7.1.0")
    assert dev.import_(peer.dev.export("theirs")) == "theirs"
    assert peer.dev.import_(dev.export("ours")) == "ours"


def test_each_backend_package_requires_the_cores_own_version():
    root = Path(xipc.__file__).parents[2]
    core, *backends = (
        tomllib.loads(path.read_text())["project"]
        for path in [root / "pyproject.toml", *root.glob("src/xipc_*/pyproject.toml")]
    )
    assert core["version"] == xipc.__version__
    assert len(backends) == 2
    for backend in backends:
        assert backend["version"] == xipc.__version__
        assert f"xipc=={xipc.__version__}" in backend["dependencies"]
