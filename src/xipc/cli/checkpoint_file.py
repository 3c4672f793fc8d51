"""Where each tensor lies in one safetensors file."""

import os
from pathlib import Path

from safetensors import SafetensorError, safe_open

from xipc.cli.checkpoint_header import CheckpointError, Header, Stored, place, read_by_hand


def check_is_file(path: Path) -> None:
    if path.is_file():
        return
    if path.exists():
        raise CheckpointError(path, "it is not a file")
    if path.is_symlink():  # as in a snapshot that was copied out of Hugging Face's cache
        raise CheckpointError(path, f"it is a link to {os.readlink(path)!r}, which is missing")
    raise CheckpointError(path, "there is no such file")


def read_file(path: Path) -> dict[str, Stored]:
    check_is_file(path)
    try:
        tensors, notes = _ask_safetensors(path)
    except (SafetensorError, ImportError, OSError, MemoryError):
        # The package's errors give no sizes, and seldom the tensor. It also fails on files that
        # can be served: if NumPy is absent, if it cannot map the file, or if a tensor of 4 or 6
        # bits ends inside a byte.
        tensors, notes = read_by_hand(path)
    # `save_model` stores one of several tied names, and notes the others in the metadata.
    tied = {name: tensors[kept] for name, kept in sorted(notes.items()) if kept in tensors}
    return tensors | {name: stored for name, stored in tied.items() if name not in tensors}


def _ask_safetensors(path: Path) -> Header:
    """It maps the file, and touches only the header's pages."""
    with open(path, "rb") as raw:
        start = 8 + int.from_bytes(raw.read(8), "little")
    tensors = {}
    with safe_open(path, "numpy") as file:
        # It gives no offsets, but has checked that the tensors follow each other without a gap.
        for name in file.offset_keys():
            entry = file.get_slice(name)
            tensors[name] = place(path, name, start, entry.get_dtype(), tuple(entry.get_shape()))
            start += tensors[name].nbytes
        return tensors, file.metadata() or {}
