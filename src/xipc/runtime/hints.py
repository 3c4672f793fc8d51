"""Types that many signatures have in common."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

FrameworkName: TypeAlias = Literal["torch", "cupy", "jax", "numpy"]
Policy: TypeAlias = Literal["block", "latest"]

AnyArray: TypeAlias = Any
"""An array of xipc's or of a framework's, such as a `torch.Tensor`."""
Tree: TypeAlias = Any
"""What a user shares: arrays and plain values, in any nesting of containers."""
Weights: TypeAlias = Any
"""A mapping of arrays, a PyTorch module, or `(name, array)` pairs."""
Foreign: TypeAlias = Any
"""Any other object of a library that is untyped here: a `torch.nn.Module`, or CuPy's stream."""

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers bring their own

    Data = TypeVar("Data", default=Any)
    """What is sent. It is `Any` unless the user or an overload says more."""
else:
    from typing import TypeVar

    Data = TypeVar("Data")
