"""Types that the public signatures have in common."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

FrameworkName: TypeAlias = Literal["torch", "cupy", "jax", "numpy"]
Policy: TypeAlias = Literal["block", "latest"]

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers bring their own

    Data = TypeVar("Data", default=Any)
    """What is sent. It is `Any` unless the user or an overload says more."""
else:
    from typing import TypeVar

    Data = TypeVar("Data")
