"""A handle's text: `xipc:PROTOCOL:RELEASE:ADDRESS:`, which is its stem, a secret and a checksum."""

import base64
import binascii
import os
import re
import struct
import sys
import uuid
import zlib
from functools import cache, lru_cache
from pathlib import Path
from typing import Generic, NamedTuple, Self

from xipc._native import ext
from xipc.backend.errors import InvalidHandleError, os_error
from xipc.runtime.hints import Data
from xipc.sharing.protocol.version import PROTOCOL, RELEASE, other_protocol

PREFIX = "xipc:"
MAX_CHARS = 511
_MAX_FOLDER = 300
_ADDRESS = struct.Struct("16s8s")  # the machine and the socket; the folder follows
_CHECKSUM_CHARS = 8
_TAIL_CHARS = 2 * ext.SECRET_BYTES + _CHECKSUM_CHARS
"""The secret and the checksum, in hex."""
_MARK = re.compile(r"xipc:[0-9]+:")
_ORIGIN = re.compile(r"xipc:([0-9]{1,9}):([\w.+!-]{0,24})", re.ASCII)
"""How every protocol's handles begin, so that any release can name the one that made them."""
_SO_FAR = re.compile(r"xipc:[0-9]*(:[\w.+!-]*(:[\w-]*(:[0-9a-f]{0,39})?)?)?", re.ASCII)
_WHOLE = re.compile(r"xipc:[0-9]+:[\w.+!-]+:([\w-]{32,}):[0-9a-f]{40}", re.ASCII)


class Address(NamedTuple):
    """Where an exporter listens. `folder` is its own path to that, or empty if it is too long."""

    socket: str
    folder: str


class Handle(str, Generic[Data]):
    """The right to import one export, as text. Whoever has it, and is trusted, may import.

    The exporter trusts its own user, and the members of `XIPC_GROUP`.

    It is a `str`, so it pickles and fits in JSON. Its `repr` leaves the secret out.
    """

    __slots__ = ("_text",)
    _text: str
    __module__ = "xipc"  # so that any release unpickles it, and can then refuse it by name

    def __repr__(self) -> str:
        return f"<xipc.Handle {zlib.crc32(self.encode(errors='replace')):08x}>"

    def __str__(self) -> str:
        """Always the same object, so that `text_is_held` can tell whether the program has it."""
        if not hasattr(self, "_text"):
            self._text = str.__str__(self)
        return self._text

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (str.__str__(self),)

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Check the text of a handle.

        Args:
            text: Space around it is ignored.

        Raises:
            InvalidHandleError: It is cut short, altered, or from a release with another protocol.

        Examples:
            >>> handle = dev.export(dev.alloc(8))
            >>> xipc.Handle.parse(f"{handle} ") == handle
            True
        """
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        if not isinstance(text, str):
            raise TypeError(f"a handle's text is a str, not {type(text).__name__}")
        _unpack(text)
        return cls(trimmed(text))


def text_is_held(handle: Handle) -> bool:
    return hasattr(handle, "_text") and sys.getrefcount(handle._text) > 2  # noqa: SLF001


def trimmed(text: str) -> str:
    return text.strip().removeprefix("\ufeff")


def meant_as_handle(text: str) -> bool:
    """A handle in quotes or without its start is no name: errors show names, and it is secret."""
    if text.startswith(PREFIX) or trimmed(text).startswith(PREFIX) or _MARK.search(text):
        return True
    return any(machine()) and _encode(machine()[:15]) in text


@cache
def machine() -> bytes:
    """Containers on one kernel agree on this, and a reboot changes it."""
    try:
        return uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).bytes
    except (FileNotFoundError, PermissionError, ValueError):
        return bytes(16)
    except OSError as error:
        raise os_error("identify this machine", error) from None


@lru_cache(256)
def stem_for(address: Address) -> str:
    """How all of that exporter's handles begin."""
    folder = os.fsencode(address.folder)
    place = _ADDRESS.pack(machine(), bytes.fromhex(address.socket))
    place += folder if len(folder) <= _MAX_FOLDER else b""
    return f"{PREFIX}{PROTOCOL}:{RELEASE}:{_encode(place)}:"


def stem_of(text: str) -> str:
    return text[:-_TAIL_CHARS]


def with_secret(stem: str, secret: bytes) -> Handle:
    text = stem + secret.hex()
    return Handle(text + zlib.crc32(text.encode()).to_bytes(4).hex())


def make_handle(address: Address, secret: bytes) -> Handle:
    return with_secret(stem_for(address), secret)


def secret_in(text: str) -> bytes | None:
    """`None` unless the text ends as `with_secret` ends it. This runs for every import."""
    try:
        if (
            zlib.crc32(text[:-_CHECKSUM_CHARS].encode()).to_bytes(4).hex()
            == text[-_CHECKSUM_CHARS:]
        ):
            return binascii.a2b_hex(text[-_TAIL_CHARS:-_CHECKSUM_CHARS])
    except ValueError:
        pass
    return None


def open_handle(text: str) -> tuple[Address, bytes]:
    """The exporter's address and the secret."""
    theirs, address, secret = _unpack(text)
    if theirs != machine() and any(theirs) and any(machine()):
        raise InvalidHandleError(
            "the handle is from another machine, or from before this one restarted. xipc shares "
            "memory within one machine: run both processes on one node (in Ray, with a "
            "STRICT_PACK placement group), export once on each node, or send the data itself (in "
            'Ray, tensor_transport="xipc" does that where it must).'
        )
    return address, secret


def _encode(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _damaged(how: str) -> InvalidHandleError:
    return InvalidHandleError(f"the handle {how}; pass on the whole of str(handle), unchanged")


def _unpack(text: str) -> tuple[bytes, Address, bytes]:
    """The machine, the exporter's address and the secret."""
    text = trimmed(text)
    if not text.startswith(PREFIX):
        raise InvalidHandleError(f"this is not a handle, which starts with {PREFIX!r}")
    if (origin := _ORIGIN.match(text)) and int(origin[1]) != PROTOCOL:
        raise other_protocol(int(origin[1]), origin[2])
    if len(text) <= MAX_CHARS and _SO_FAR.fullmatch(text):
        raise _damaged("is cut short")
    whole = _WHOLE.fullmatch(text) if len(text) <= MAX_CHARS else None
    if whole is None or len(whole[1]) % 4 == 1 or (secret := secret_in(text)) is None:
        raise _damaged("has been altered")
    place = base64.urlsafe_b64decode(whole[1] + "==")
    theirs, socket = _ADDRESS.unpack_from(place)
    return theirs, Address(socket.hex(), os.fsdecode(place[_ADDRESS.size :])), secret
