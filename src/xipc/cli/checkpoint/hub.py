"""A model on the Hugging Face Hub, as a folder in huggingface_hub's cache."""

import glob
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from xipc.cli.checkpoint.file import CheckpointError

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MAIN, _INDEX = "model.safetensors", "model.safetensors.index.json"


def resolve(target: str, revision: str | None) -> Path:
    """A path comes first. `org/model` is a hub id unless it looks like a mistyped path."""
    path = Path(target)
    if os.path.lexists(path):
        if revision is not None:
            raise CheckpointError(path, "it is a local path, which has no --revision")
        return path
    is_file = target.lower().endswith((".safetensors", ".json"))
    return path if is_file or not _ID.fullmatch(target) else _download(target, revision)


def _download(model: str, revision: str | None) -> Path:
    """Only the weights that will be served: a repository may have them in several forms."""
    folder = _fetch(model, revision, ["config.json", "generation_config.json"])
    if isinstance(named := _field(folder / "config.json", "transformers_weights"), str):
        choices = [named]
    else:
        choices = [_MAIN, _INDEX]
    for choice in choices:  # the folder's name is its commit, which keeps the files together
        if (_fetch(model, folder.name, [glob.escape(choice)]) / choice).exists():
            shards = _field(folder / choice, "weight_map") if choice.endswith(".json") else None
            if isinstance(shards, dict):
                _fetch(model, folder.name, [glob.escape(str(each)) for each in {*shards.values()}])
            return folder
    return _fetch(model, folder.name, ["*.safetensors", "*.index*.json"], ignore=["*/*"])


def _field(file: Path, key: str) -> object:
    """Reading the checkpoint reports whatever is wrong with the file."""
    with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
        return json.loads(file.read_bytes())[key]
    return None


def _fetch(
    model: str, revision: str | None, patterns: list[str], ignore: list[str] | None = None
) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars
    except ImportError:
        why = "there is no such path, and a hub id needs `pip install huggingface_hub`"
        raise CheckpointError(Path(model), why) from None
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        options = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": ignore}
        return Path(snapshot_download(model, **options))
    except Exception as error:  # its own, and those of whichever HTTP library it uses
        said = " ".join(str(error).split())
        why = f"there is no such path, and the Hugging Face Hub did not give it: {said}"
        raise CheckpointError(Path(model), why) from None
