"""Where the storage lies that tied leaves are to share."""

from collections.abc import Iterator
from typing import NamedTuple

from xipc.memory import dtypes
from xipc.memory.layout import Layout, layout_of
from xipc.sharing.protocol import messages


class Tie(NamedTuple):
    """One shared storage: the bytes `whole`, at offset `low` of a region, span all its leaves."""

    region: int
    low: int
    whole: Layout
    offsets: dict[int, int]
    """Each leaf's offset in bytes from `low`, by the leaf's number."""


def ties_of(manifest: messages.Manifest) -> Iterator[Tie]:
    """The storages that tied leaves share. The manifest's leaves must have been checked already."""
    for tied in manifest.ties:
        by_region: dict[int, dict[int, tuple[int, Layout]]] = {}  # far-apart chunks are not one
        for number in tied:
            leaf = manifest.leaves[number] if number < len(manifest.leaves) else None
            if type(leaf) is not messages.ArrayLeaf:
                raise messages.malformed("a tie with something that is no array")
            row = manifest.layouts[leaf.layout]
            layout = layout_of(row.dtype, row.shape, row.strides)
            if layout.nbytes and not leaf.offset * 8 % layout.bits:  # an offset counts elements
                by_region.setdefault(leaf.region, {})[number] = leaf.offset, layout
        for region, places in by_region.items():
            low = min(offset + layout.low for offset, layout in places.values())
            low -= low % max(1, *(layout.bits // 8 for _, layout in places.values()))
            high = max(offset + layout.high for offset, layout in places.values())
            offsets = {number: offset - low for number, (offset, _) in places.items()}
            yield Tie(region, low, layout_of(dtypes.BYTE, (high - low,), None), offsets)
