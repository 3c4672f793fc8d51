"""A safetensors header's entries, and a reader for the files that the package does not open."""

import os
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from xipc.memory.layout import parse_layout
from xipc.sharing.protocol.messages import printable

_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
_LOOKALIKES = {
    b"version ": "it is a Git LFS pointer; run `git lfs pull`",
    b"PK\x03\x04": "it is a zip file, as torch.save writes; save it with safetensors instead",
    b"GGUF": "it is a GGUF file",
}
_Count = Annotated[int, msgspec.Meta(ge=0)]


class CheckpointError(Exception):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"cannot load {str(path)!r}: {printable(why)}")


class Stored(NamedTuple):
    file: Path
    start: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


Header = tuple[dict[str, Stored], dict[str, str]]
"""The tensors in the order of their bytes, and the metadata."""


def place(path: Path, name: str, start: int, code: str, shape: tuple[int, ...]) -> Stored:
    """`code` is the format's name for the dtype."""
    if (dtype := _DTYPES.get(code)) is None:
        raise CheckpointError(path, f"{name!r}: the dtype {code!r} is unknown")
    if code == "F4" and shape and shape[-1] % 2 == 0:  # frameworks take these in pairs
        dtype, shape = f"{dtype}_x2", (*shape[:-1], shape[-1] // 2)
    try:
        return Stored(path, start, parse_layout(shape, dtype).nbytes, dtype, shape)
    except ValueError as error:
        raise CheckpointError(path, f"{name!r}: {error}") from None


def lookalike(data: bytes) -> str | None:
    """What a file that starts so is, if people often have it in place of a checkpoint."""
    return next((hint for magic, hint in _LOOKALIKES.items() if data.startswith(magic)), None)


def read_by_hand(path: Path) -> Header:
    start, size, text = _read_text(path)
    try:
        fields = msgspec.json.decode(text, type=dict[str, object])
        notes = msgspec.convert(fields.pop("__metadata__", None) or {}, dict[str, str])
        entries = msgspec.convert(fields, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(path, f"its header is damaged ({error})") from None
    tensors, reached = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        low, high = entry.data_offsets
        if low != reached:
            raise CheckpointError(path, f"{name!r} overlaps another tensor, or follows a gap")
        tensors[name] = place(path, name, start + low, entry.dtype, entry.shape)
        if (nbytes := tensors[name].nbytes) != high - low:
            raise CheckpointError(
                path, f"{name!r}: its shape needs {nbytes:,} bytes, and it has {high - low:,}"
            )
        reached = high
    if size != start + reached:
        how = "is cut short" if size < start + reached else "has more than its tensors"
        raise CheckpointError(path, f"it {how}: {size:,} bytes, and not {start + reached:,}")
    return tensors, notes


def _read_text(path: Path) -> tuple[int, int, bytes]:
    """Where the tensors start, the file's size, and the header's JSON."""
    with open(path, "rb") as file:
        size, first = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(first[:8], "little")
        if len(first) == 9 and (length > _MAX_HEADER or first[8] not in b"{ \t\r\n"):
            raise CheckpointError(path, lookalike(first) or "it is not a safetensors file")
        if size < max(9, 8 + length):
            raise CheckpointError(path, f"it is cut short: its {size:,} bytes end in the header")
        file.seek(8)
        return 8 + length, size, file.read(length)
