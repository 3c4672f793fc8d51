"""Which leaves of an export are views of one storage, so that they arrive as such."""

from collections.abc import Iterable, Sequence

from xipc._native import ext
from xipc.memory.views import View


def by_keeper(keepers: Sequence[object]) -> list[list[int]]:
    """For PyTorch's tensors, whose keeper is their storage."""
    if len(set(map(id, keepers))) == len(keepers):
        return []
    groups: dict[int, list[int]] = {}
    for leaf, keeper in enumerate(keepers):
        groups.setdefault(id(keeper), []).append(leaf)
    return [leaves for leaves in groups.values() if len(leaves) > 1]


ext.link(ties_by_keeper=by_keeper)


def among(arrays: Iterable[tuple[int, View]]) -> list[list[int]]:
    """Other arrays name no storage, so for them, sharing bytes is what counts.

    Sharing one of xipc's allocations does not: saving one tensor would then save a whole model.
    """
    spans: dict[int, tuple[int, int, list[int]]] = {}
    for leaf, view in arrays:
        low, high = view.ptr + view.layout.low, view.ptr + view.layout.high
        key = id(view if view.keeper is view.storage else view.keeper)
        first, last, leaves = spans.get(key) or (low, high, [])
        leaves.append(leaf)
        spans[key] = min(first, low), max(last, high), leaves
    groups: list[list[int]] = []
    reached = 0
    for low, high, leaves in sorted(spans.values()):
        if low < reached:
            groups[-1] += leaves
        else:
            groups.append(leaves)
        reached = max(reached, high)
    return [leaves for leaves in groups if len(leaves) > 1]
