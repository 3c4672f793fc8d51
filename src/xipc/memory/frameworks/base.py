"""What xipc asks of a framework, and the answers that hold for most."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import ModuleType

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.memory import dlpack
from xipc.memory.dlpack import Described
from xipc.memory.layout import Layout
from xipc.memory.window import TypedWindow
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.wording import warn

_UPKEEP = {
    *("__new__", "__init__", "__array_finalize__", "__init_subclass__", "__class_getitem__"),
    *("__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__repr__", "__str__", "__hash__", "__doc__", "__dict__", "__weakref__"),
}
"""A subclass's own way to be made, copied or printed changes no result."""


class Framework:
    name: str
    array_class = ""
    """The name of its arrays' class, if `describe` is to read them."""
    plain: tuple[type, ...] = ()
    """The classes whose instances mean nothing but their elements."""
    to_plain = ""
    """How a user takes the bare elements of a subclass's instance `x`."""
    has_storages = False
    """Its arrays know which of them are views of the same memory."""
    exchange: ext.Exchange | None = None
    """DLPack's C interface to its arrays, if it has one."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def current_stream(self, context: Context) -> StreamRef:
        return StreamRef(context)

    def current_handle(self, context: Context) -> Callable[[], int] | None:
        """A quick call that gives the handle of `current_stream` on a GPU, if there is one."""
        return lambda: 0

    def only_stream(self, context: Context) -> StreamRef | None:
        """The stream of all its kernels on a GPU, if it has no current one."""

    def plain_from_dlpack(self, context: Context) -> Callable[[Foreign], AnyArray] | None:
        """Its `from_dlpack`, if what that makes on its current stream needs none of `convert`.

        It is given an `ext.Piece`. If it raises or gives `None`, `convert` is used.
        """
        return None

    def describe(self, array: AnyArray, home: Context) -> Described:
        """Where `array` lies. No stream is made to wait: the caller asks for `current_stream`."""
        return dlpack.describe(array, home.conventions.dlpack_unordered)

    def check_subclass(self, array: AnyArray) -> None:
        """Warn that a subclass's instance arrives as a plain array; raise if more would be lost."""
        name = type(array).__name__
        if more := self._beyond_its_elements(array):
            raise TypeError(
                f"a {name} is more than its elements, as it has {more}, and only the elements "
                f"would arrive. If that is what you want, pass {self.to_plain}; else put its "
                "parts in a dict."
            )
        warn(f"a {name} arrives as a plain array, without its class; {self.to_plain} says so")

    def check(self, array: TypedWindow) -> None:
        """Refuse an import that the framework would copy, change or crash on."""

    def convert(self, array: TypedWindow) -> AnyArray:
        self.check(array)
        try:
            return self.module.from_dlpack(array)
        except (RuntimeError, BufferError, TypeError) as error:
            raise self._refusal(array, str(error)) from error

    def take_back(self, array: AnyArray) -> bool | None:
        """Make a reservation's array let go of its memory, if the framework has a way to.

        Its name stays bound after the `with`. Whatever still reaches the memory then costs a copy.
        The caller must hold exactly one reference to `array`: see aliases.py. If the answer is
        true, `mark_sent` must follow.
        """

    def mark_sent(self, array: AnyArray, layout: Layout) -> None:
        """The part of `take_back` that a receiver need not wait for."""

    def check_writable(self) -> None:
        """Refuse a reservation that the framework could not fill."""

    def note_written(self, arrays: Sequence[AnyArray]) -> None:
        """Tell the framework that xipc has written `arrays`, not all of which need be its own."""

    def tie(self, views: Iterable[tuple[AnyArray, int]], whole: AnyArray) -> None:
        """Make each of `views` share the storage of `whole`, at its offset in bytes."""

    def _beyond_its_elements(self, array: AnyArray) -> str | None:
        if attributes := attributes_of(array):
            return f"the attribute {next(iter(attributes))!r}"
        own = overridden(array, self.plain)
        return f"its own {own[0]}" if own else None

    def _refusal(self, array: TypedWindow, why: str) -> ValueError:
        return ValueError(
            f"{self.name} cannot take {array!r} as it is: {why}. "
            "Take it with another framework or framework=None, or have it sent in another form."
        )


def already_sent(what: str, how_to_copy: str) -> ClosedError:
    return ClosedError(
        f"this {what} was a reservation, and its `with` has ended, so its memory belongs to the "
        f"receivers. To keep its values, {how_to_copy} it inside the `with`."
    )


def overridden(array: AnyArray, plain: tuple[type, ...]) -> tuple[str, ...]:
    """The methods and properties by which it behaves unlike the `plain` class that it extends."""
    cls: type = type(array)
    return _overridden(cls, plain)


@lru_cache(256)
def _overridden(cls: type, plain: tuple[type, ...]) -> tuple[str, ...]:
    base = next(each for each in cls.__mro__ if each in plain)
    added = [each for each in cls.__mro__ if each not in base.__mro__]
    inherited = {
        name: value for each in reversed(base.__mro__) for name, value in vars(each).items()
    }
    return tuple(
        name
        for each in added
        for name, value in vars(each).items()
        if name in inherited and name not in _UPKEEP and value is not inherited[name]
        if callable(value) or hasattr(value, "__get__") or value is None
    )


def attributes_of(array: AnyArray) -> dict[str, object]:
    """The attributes that Python code has set on `array`, in its `__dict__` or in slots."""
    state: Foreign = object.__getstate__(array)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
