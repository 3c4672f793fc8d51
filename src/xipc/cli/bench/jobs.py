"""What the whole jobs have in common: their methods, their random models, and checking outputs."""

from collections.abc import Callable, Sequence

from xipc.runtime.hints import AnyArray, Foreign

XIPC, TORCH, ONE_PROCESS = "xipc", "torch.multiprocessing.Queue", "the same work in one process"
INPUTS = 8
"""How many different inputs a job goes through, in turn."""


def seeded(torch: Foreign, place: str, build: Callable[[], Foreign]) -> Foreign:
    """A model for inference, with the same random weights in every process."""
    torch.manual_seed(0)
    return build().to(place, dtype_at(torch, place)).eval().requires_grad_(False)


def dtype_at(torch: Foreign, place: str) -> Foreign:
    return torch.float32 if place == "cpu" else torch.bfloat16


def are_right(torch: Foreign, outputs: Sequence[AnyArray], expected: Sequence[AnyArray]) -> bool:
    """Whether each is far nearer to its own input's result than any two of those are to each other.

    They need not be equal, as the size of a batch changes how sums are rounded.
    """
    got, wanted = (torch.stack(list(each)).flatten(1).float() for each in (outputs, expected))
    errors = got - wanted[torch.arange(len(got)) % len(wanted)]
    return bool(errors.norm(dim=1).max() < torch.pdist(wanted).min() / 4)
