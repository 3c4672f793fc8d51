"""Where each tensor lies in a safetensors file, or a folder of them.

The safetensors package does not give the offsets: it maps the whole file, and needs a framework.
"""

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


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read(path: Path) -> dict[str, Stored]:
    """In the order of their bytes. Tied weights, if the file notes them, have equal entries."""
    if not path.is_dir():
        return _read_shards(path) if path.name.endswith(".index.json") else _read_file(path)
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if (usual := path / "model.safetensors").exists():
        return _read_file(usual)
    if len(indexes) == 1:
        return _read_shards(indexes[0])
    files = sorted(path.glob("*.safetensors"))
    if indexes or not files:
        found = "several indexes; name one" if indexes else "no .safetensors file"
        raise CheckpointError(path, f"it has {found}")
    return _merge(path, files)


def _read_shards(index: Path) -> dict[str, Stored]:
    try:
        shard_of = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(index, f"it is no index of shards ({error})") from None
    shards = sorted(set(shard_of.values()))
    if outside := [name for name in shards if "/" in name or "\0" in name]:
        raise CheckpointError(index, f"the shard {outside[0]!r} is not in its folder")
    tensors = _merge(index, [index.with_name(name) for name in shards])
    if lost := [name for name in shard_of if name not in tensors]:
        raise CheckpointError(index, f"it lists {lost[0]!r}, which no shard has")
    return tensors


def _merge(path: Path, files: list[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        for name, stored in _read_file(file).items():
            if (first := tensors.setdefault(name, stored)) is not stored:
                raise CheckpointError(path, f"{first.file.name} and {file.name} both have {name!r}")
    return tensors


def _read_file(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise CheckpointError(
            path, "it is not a file" if path.exists() else "there is no such file"
        )
    start, size, header = _read_header(path)
    try:
        fields = msgspec.json.decode(header, type=dict[str, object])
        notes = msgspec.convert(fields.pop("__metadata__", None) or {}, dict[str, str])
        entries = msgspec.convert(fields, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(path, f"its header is damaged ({error})") from None
    tensors, reached = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets[0] != reached:
            raise CheckpointError(path, f"{name!r} overlaps another tensor, or follows a gap")
        try:
            tensors[name] = _stored(path, start, entry)
        except ValueError as error:
            raise CheckpointError(path, f"{name!r}: {error}") from None
        reached = entry.data_offsets[1]
    if size != start + reached:
        how = "is cut short" if size < start + reached else "has more than its tensors"
        raise CheckpointError(path, f"it {how}: {size:,} bytes, and not {start + reached:,}")
    # `save_model` stores one of several tied names, and notes the others here.
    tied = {name: tensors[kept] for name, kept in notes.items() if kept in tensors}
    return tensors | {name: stored for name, stored in tied.items() if name not in tensors}


def _read_header(path: Path) -> tuple[int, int, bytes]:
    """Where the tensors start, the file's size, and the header's JSON."""
    with open(path, "rb") as file:
        size, first = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(first[:8], "little")
        if len(first) == 9 and (length > _MAX_HEADER or first[8:] != b"{"):
            hints = (hint for magic, hint in _LOOKALIKES.items() if first.startswith(magic))
            raise CheckpointError(path, next(hints, "it is not a safetensors file"))
        if size < max(9, 8 + length):
            raise CheckpointError(path, f"it is cut short: its {size:,} bytes end in the header")
        file.seek(8)
        return 8 + length, size, file.read(length)


def _stored(path: Path, start: int, entry: _Entry) -> Stored:
    dtype, shape, (low, high) = _DTYPES.get(entry.dtype), entry.shape, entry.data_offsets
    if dtype is None:
        raise ValueError(f"the dtype {entry.dtype!r} is unknown")
    if entry.dtype == "F4" and shape and shape[-1] % 2 == 0:  # frameworks take these in pairs
        dtype, shape = f"{dtype}_x2", (*shape[:-1], shape[-1] // 2)
    if (nbytes := parse_layout(shape, dtype).nbytes) != high - low:
        raise ValueError(f"its shape needs {nbytes:,} bytes, and it has {high - low:,}")
    return Stored(path, start + low, nbytes, dtype, shape)
