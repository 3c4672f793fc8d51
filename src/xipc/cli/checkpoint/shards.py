"""Several files as one checkpoint, with or without an index."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from xipc.cli.checkpoint.file import CheckpointError, Stored, check_is_file, lookalike, read_file


class _IndexFile(msgspec.Struct):
    weight_map: dict[str, str]


def read_shards(index: Path, folder: Path) -> dict[str, Stored]:
    shard_of = read_index(index, folder)
    shards = sorted(set(shard_of.values()))
    if lost := [str(shard.relative_to(folder)) for shard in shards if not os.path.lexists(shard)]:
        raise CheckpointError(index, f"its folder lacks the shard {lost[0]!r}")
    tensors = merge(index, shards, shard_of)
    if lost := [name for name in shard_of if name not in tensors]:
        raise CheckpointError(index, f"it lists {lost[0]!r}, which no shard has")
    return tensors


def read_index(index: Path, folder: Path) -> dict[str, Path]:
    """Each tensor's shard, which may be missing."""
    check_is_file(index)
    text = index.read_bytes()
    try:
        shard_of = msgspec.convert(json.loads(text), _IndexFile).weight_map
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        why = lookalike(text) or f"it is no index of shards ({error})"
        raise CheckpointError(index, why) from None
    paths = {name: file_named(name, folder, index) for name in sorted(set(shard_of.values()))}
    return {tensor: paths[name] for tensor, name in shard_of.items()}


def file_named(name: str, folder: Path, source: Path) -> Path:
    """The file that `source` names. A link may leave the folder, as in Hugging Face's cache."""
    relative = Path(name)
    if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\0" in name:
        raise CheckpointError(source, f"{name!r} is not in its folder")
    path = folder / relative
    if not os.path.lexists(path) and os.path.isdir(path.parent):
        # It may come from a file system that ignores case.
        alike = [file for file in path.parent.iterdir() if file.name.lower() == path.name.lower()]
        if len(alike) == 1:
            return alike[0]
    return path


def merge(source: Path, files: Iterable[Path], shard_of: Mapping[str, Path]) -> dict[str, Stored]:
    """A name may be in several files only if `shard_of` picks one of them."""
    contents = {file: read_file(file) for file in files}
    tensors: dict[str, Stored] = {}
    for file, content in contents.items():
        for name, stored in content.items():
            picked = shard_of.get(name, file)
            if picked != file and name in contents[picked]:
                continue
            if (first := tensors.setdefault(name, stored)) is not stored:
                both = f"{first.file.name!r} and {file.name!r} both have {name!r}"
                raise CheckpointError(source, f"it is ambiguous: {both}")
    return tensors
