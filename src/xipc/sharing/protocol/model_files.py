"""What `xipc serve` tells of a model beside its weights. See docs/formats.md."""

from collections.abc import Mapping

import msgspec

from xipc.runtime.hints import AnyArray
from xipc.sharing.protocol import messages, tree

_SUBJECT = "model"


class ModelFiles(msgspec.Struct):
    """The files are as they were stored. `dtype` is what the server cast the weights to."""

    config: bytes | None = None
    generation_config: bytes | None = None
    dtype: str | None = None

    def beside(self, weights: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        """The tree to export."""
        return tree.Noted(weights, _SUBJECT, msgspec.structs.asdict(self))


def of(skeleton: object) -> ModelFiles:
    try:
        return msgspec.convert(tree.note_in(skeleton, _SUBJECT) or {}, ModelFiles)
    except msgspec.ValidationError as error:
        raise messages.malformed(f"a model's files: {error}") from None
