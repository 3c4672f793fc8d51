"""Where each tensor lies in a safetensors file, an index of shards, or a folder."""

from pathlib import Path

from xipc.cli.checkpoint.file import CheckpointError, Stored, read_file
from xipc.cli.checkpoint.folder import choose
from xipc.cli.checkpoint.hub import resolve
from xipc.cli.checkpoint.names import is_index
from xipc.cli.checkpoint.shards import merge, read_shards

__all__ = ["CheckpointError", "Stored", "read", "resolve"]


def read(path: Path) -> dict[str, Stored]:
    """The tensors by name, in the order of their bytes. Tied weights have equal entries."""
    folder, chosen = (path, choose(path)) if path.is_dir() else (path.parent, path)
    if isinstance(chosen, list):
        return merge(folder, chosen, {})
    return read_shards(chosen, folder) if is_index(chosen) else read_file(chosen)
