from typing import Any, TypeAlias

CELL_BYTES: int
MAX_WRITERS: int

class Cell:
    """A signal's cell at `address`. `owner` keeps it mapped; `word` relocates its value."""

    def __init__(self, owner: object, address: int, word: int = 0, /) -> None: ...
    def value(self) -> int:
        """The value, or after a failure the last good one."""
    def failure(self) -> int:
        """The cause of the failure, or 0."""
    def promised(self) -> int: ...
    def ticket(self) -> int: ...
    def raise_to(self, value: int, /) -> int:
        """Raise the value, wake sleepers, and return the word as it was."""
    def promise(self, value: int, /) -> int: ...
    def set_writer(self, index: int, taken: bool, /) -> bool:
        """Set a writer's writer_id, and return what it was."""
    def wait(self, value: int, budget: float, waited: float, /) -> bool:
        """Whether `value` came within `budget` seconds. `waited` carries the back-off on."""

class Guard:
    """Fails `cell` when `fd` hangs up (with no `fd`, now) and holds it failed until dropped.

    It stands down if `writer_id` is empty by then, or if the cell has reached `until`.
    With `mirror` it fails nothing, and copies the cell's word there until that reaches `until`.
    """

    def __init__(
        self,
        cell: Cell,
        cause: int = 1,
        fd: int = -1,
        writer_id: int = -1,
        until: int = 0,
        mirror: int = 0,
    ) -> None: ...

def store_word(address: int, value: int, /) -> None: ...
def load_word(address: int, /) -> int: ...
def copy_strided(
    packed: int,
    array: int,
    nbytes: int,
    gather: bool,
    itemsize: int,
    first: int,
    shape: tuple[int, ...],
    byte_strides: tuple[int, ...],
    /,
) -> None: ...
def await_word(address: int, value: int, /) -> None: ...

_Sizes: TypeAlias = tuple[int, ...]
_DType: TypeAlias = tuple[int, int, int]
# The pointer, the device, (dtype, shape, strides in elements), and the flags.
_Tensor: TypeAlias = tuple[int, tuple[int, int], tuple[_DType, _Sizes, _Sizes | None], int]

def make_capsule(
    versioned: bool,
    owner: object,
    ptr: int,
    device: tuple[int, int],
    dtype: _DType,
    shape: _Sizes,
    strides: _Sizes,
    readonly: bool,
    /,
) -> object: ...
def read_capsule(capsule: object, /) -> _Tensor:
    """Describe a capsule without consuming it: holding the capsule holds the memory."""

def exchange_usable(api: object, /) -> bool: ...
def exchange_read(api: object, array: object, /) -> _Tensor: ...
def exchange_scan(api: object, arrays: tuple[object, ...], /) -> bytes:
    """Equal for two tuples exactly when their arrays have the same addresses and layouts."""

def exchange_make(
    api: object,
    owner: object,
    ptr: int,
    device: tuple[int, int],
    dtype: _DType,
    shape: _Sizes,
    strides: _Sizes,
    readonly: bool,
    /,
) -> Any: ...
def exchange_stream(api: object, device: tuple[int, int], /) -> int: ...
