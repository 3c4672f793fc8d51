"""What a file's name says: which weights it belongs to, and which of their shards it is.

A label is a name in lower case, less its extensions and its shard's number. These all have the
label `model.fp16`, which is the variant `fp16` of the stem `model`:

    model.fp16.safetensors                   model.safetensors.index.fp16.json
    model.fp16-00001-of-00002.safetensors    model.safetensors.fp16.index.json
    model-00001-of-00002.fp16.safetensors    model.fp16.safetensors.index.json
"""

import re
from pathlib import Path
from typing import NamedTuple

USUAL = "model.safetensors", "model.safetensors.index.json"

_FLAGS = re.IGNORECASE | re.DOTALL
_INDEX = re.compile(r"(.*)\.safetensors(\.[^.]+)?\.index(\.[^.]+)?\.json", _FLAGS)
_ANY_INDEX = re.compile(r".*\.index(\.[^.]+)?\.json", _FLAGS)
# `fold_1_of_5` is no shard, but `00001_of_00005` is. A browser adds " (1)" to a second download.
_NUMBER = re.compile(r"[-_.]?(\d+)(?:-of-|_of_(?=0))(\d+)( [^.]*)?", _FLAGS)
_VARIANT = re.compile(r"\.((fp|bf|b?float|int|nf)(4|8|16|32|64)(_\w+)?|non?_ema)(?=\.|$)")


class Weights(NamedTuple):
    path: Path
    label: str
    number: int | None
    total: int | None

    def name_of_shard(self, number: int) -> str:
        def renumber(found: re.Match[str]) -> str:
            return found[0].replace(found[1], str(number).zfill(len(found[1])), 1)

        return _NUMBER.sub(renumber, self.path.name, count=1)


class Index(NamedTuple):
    path: Path
    label: str
    stem: str


def is_index(path: Path) -> bool:
    return bool(_ANY_INDEX.fullmatch(path.name))


def as_weights(path: Path) -> Weights | None:
    if not path.name.lower().endswith(".safetensors"):
        return None
    label = path.name.lower().replace(".safetensors", "")
    if found := _NUMBER.search(label):
        return Weights(path, _NUMBER.sub("", label, count=1), int(found[1]), int(found[2]))
    return Weights(path, label, None, None)


def as_index(path: Path) -> Index | None:
    if found := _INDEX.fullmatch(path.name.lower()):
        return Index(path, "".join(found.groups("")), stem_of(found[1]))
    return None


def stem_of(label: str) -> str:
    """Only a well-known variant is cut off, as `layer.0` and `flux.1` are no variants."""
    return _VARIANT.sub("", label)


def extends(label: str, other: str) -> bool:
    return label.startswith(f"{other}.")
