"""A handle's text. The format is released: see docs/formats.md."""

import binascii
import os
import re
import struct
import uuid
import zlib
from functools import cache, lru_cache
from pathlib import Path
from typing import Generic, NamedTuple, Self, cast

from xipc._native import ext
from xipc.backend.errors import InvalidHandleError, os_error
from xipc.runtime.hints import Data

PREFIX = "xipc:"
HANDLE_VERSION = 1
_MAX_TEXT = 511
_MAX_FOLDER = 300
_HEAD = struct.Struct("<H16s8s16s")  # the length of the whole, machine, socket, secret
_CHECKSUM = struct.Struct("<I")
_MARK = re.compile(r"xipc:[0-9]+:")
_TO_URL_SAFE, _FROM_URL_SAFE = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")


class Address(NamedTuple):
    """Where an exporter listens. `folder` is its own `XIPC_DIR`, or empty if that is too long."""

    socket: str
    folder: str


class Handle(str, Generic[Data]):
    """The right to import one export, as text. Whoever has it, and is the same user, may import.

    It is a `str`, so it pickles and fits in JSON. Its `repr` leaves the secret out.
    """

    __slots__ = ()
    __module__ = "xipc"  # for pickles, as every release has it there

    def __repr__(self) -> str:
        return f"<xipc.Handle {zlib.crc32(self.encode(errors='replace')):08x}>"

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Check the text of a handle.

        Args:
            text: Space around it is ignored.

        Raises:
            InvalidHandleError: It is cut short, altered, or from a newer release.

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
        return cls(_trimmed(text))


ext.link(handle=Handle)


def _trimmed(text: str) -> str:
    return text.strip().removeprefix("\ufeff")


def meant_as_handle(text: str) -> bool:
    """A handle in quotes or without its start is no name: errors show names, and it is secret."""
    if text.startswith(PREFIX) or _trimmed(text).startswith(PREFIX) or _MARK.search(text):
        return True
    return any(machine()) and _encode(machine()[1:]) in text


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
def fields_of(address: Address) -> tuple[bytes, bytes]:
    """What comes before the secret, and after it."""
    folder = os.fsencode(address.folder)
    if len(folder) > _MAX_FOLDER:
        folder = b""
    length = _HEAD.size + len(folder) + _CHECKSUM.size
    return _HEAD.pack(length, machine(), bytes.fromhex(address.socket), b"")[:-16], folder


def make_handle(address: Address, secret: bytes) -> Handle:
    return cast(Handle, ext.handle_of(fields_of(address), secret))


def start_of(address: Address) -> bytes:
    """The characters with which all of that exporter's handles begin."""
    return make_handle(address, bytes(16))[:41].encode()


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
    return binascii.b2a_base64(raw).translate(_TO_URL_SAFE, b"=\n").decode()


def _damaged(how: str) -> InvalidHandleError:
    return InvalidHandleError(f"the handle {how}; pass on the whole of str(handle), unchanged")


_SHAPE = re.compile(r"xipc:(?:([0-9]{1,9})(?::(.*))?)?", re.DOTALL)
_ALPHABET = re.compile(r"[A-Za-z0-9_-]*")


def _unpack(text: str) -> tuple[bytes, Address, bytes]:
    match = _SHAPE.fullmatch(_trimmed(text))
    if not match:
        raise InvalidHandleError(f"this is not a handle, which starts with '{PREFIX}1:'")
    version, encoded = int(match[1] or HANDLE_VERSION), match[2] or ""
    if version > HANDLE_VERSION:
        raise InvalidHandleError(
            f"the handle is from a newer xipc: it has format {version}, and this one knows "
            f"format {HANDLE_VERSION}. Upgrade xipc here."
        )
    if not version or len(encoded) > _MAX_TEXT or not _ALPHABET.fullmatch(encoded):
        raise _damaged("has been altered")
    try:
        raw = binascii.a2b_base64(encoded.encode().translate(_FROM_URL_SAFE) + b"==")
    except binascii.Error:
        raise _damaged("is cut short") from None
    if len(raw) < _HEAD.size + _CHECKSUM.size:
        raise _damaged("is cut short")
    length, theirs, socket, secret = _HEAD.unpack_from(raw)
    if len(raw) < length <= _HEAD.size + _MAX_FOLDER + _CHECKSUM.size:
        raise _damaged("is cut short")
    body, checksum = raw[: -_CHECKSUM.size], raw[-_CHECKSUM.size :]
    if (
        length != len(raw)
        or _CHECKSUM.pack(zlib.crc32(body)) != checksum
        or _encode(raw) != encoded
    ):
        raise _damaged("has been altered")
    return theirs, Address(socket.hex(), os.fsdecode(body[_HEAD.size :])), secret
