"""Reading named arrays. A model is moved again and again, so the work is remembered."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from operator import methodcaller
from typing import Any, TypeVar

from xipc._native import ext
from xipc.memory import copy_on_write, dtypes, frameworks, modules, tensordict_weights
from xipc.memory.copying import note_writes
from xipc.memory.frameworks.jax import refuse_as_a_target
from xipc.memory.layout import layout_of
from xipc.memory.modules import State
from xipc.memory.views import Reader, View
from xipc.runtime import readonly
from xipc.runtime.hints import AnyArray, Foreign, Tree, Weights
from xipc.runtime.lifetime import StreamRef, keep_alive, lead
from xipc.transfer import overlaps
from xipc.transfer.copies import Packer, check_packable
from xipc.transfer.movable import Storages

_Plan = TypeVar("_Plan")

_COMPLEX = 5  # DLPack's code


class Sharded(View):
    """Stands for the whole of a DTensor, its `keeper`, until that is gathered."""


def read_one(reader: Reader, name: object, array: AnyArray, sending: bool) -> View:
    if type(name) is not str or len(name) > ext.MAX_NAME_CHARS:
        raise TypeError(f"an array's name is a str of at most {ext.MAX_NAME_CHARS} characters")
    try:
        if isinstance(array, dict | list):
            raise TypeError('it is no array; weights are flat, with names such as "layer.weight"')
        if not sending:
            refuse_as_a_target(array)
        if sending and (torch := frameworks.torch()) and torch.is_sharded(array):
            stream = reader.read(array.detach().to_local()).stream
            whole = layout_of(dtypes.parse(array.dtype), tuple(array.shape), None)
            view: View = Sharded(stream, 0, whole, array)
        else:
            view = reader.read(array, sending)
        check_packable(view, reader.home)
    except (TypeError, ValueError) as error:
        cls = TypeError if isinstance(error, TypeError) else ValueError
        doing = "send" if sending else "receive into"
        raise cls(f"cannot {doing} {name!r}: {error}") from error.__cause__
    return view


def sources_in(weights: Weights) -> State | None:
    """`None` for a generator, which must not be run ahead."""
    if (state := _state_of(weights, in_place=False)) is not None:
        return state
    if not isinstance(_pairs(weights), list | tuple):
        return None
    if len(mapping := dict(weights)) < len(weights):
        raise ValueError("two of the arrays have the same name")
    return State(mapping)


def targets_in(weights: Weights) -> State:
    return _state_of(weights, in_place=True) or State(dict(_pairs(weights)))


def _state_of(weights: Weights, in_place: bool) -> State | None:
    if isinstance(weights, dict):
        is_saved = not in_place and hasattr(weights, "_metadata") and frameworks.torch()
        return modules.state_in(weights) if is_saved else State(weights)
    if tensordict_weights.is_tensordict(weights):
        return State(tensordict_weights.tensors_of(weights, in_place))
    if isinstance(weights, Mapping):
        return State(weights)
    return modules.state_of(weights, in_place) if modules.is_module(weights) else None


def _pairs(weights: Weights) -> Weights:
    named = isinstance(weights, Iterable) or hasattr(weights, "keys")
    if not named or hasattr(weights, "__dlpack__") or type(weights) is str:
        raise TypeError(
            "expected a mapping of arrays, a PyTorch module or (name, array) pairs, not a "
            f"{type(weights).__name__}"
        )
    return weights


def tie_key(view: View) -> Hashable:
    """A key that is equal for two arrays exactly if they are tied."""
    if type(view) is Sharded or not view.layout.nbytes:
        return id(view.keeper if view.layout.nbytes else view)
    return view.context, view.ptr, view.layout


class NamedArrays:
    """The views of some named arrays, and the plans made for them.

    With a `key`, it is reused for any tensors with that key, and so keeps none of them alive.
    """

    def __init__(self, views: dict[str, View], key: object) -> None:
        self.views, self.key = views, key
        self._plans: dict[object, tuple[object, list[Any]]] = {}
        self.leaders = list(views.values())
        """Views that stand for the rest: a stream ordered after these is ordered after all."""
        self._readonly: tuple[int, tuple[str, ...]] = -1, ()
        self.sharded = [view for view in self.leaders if type(view) is Sharded]
        self._on_the_cpu = [view.within is not None for view in self.leaders]
        self.movable = list(compress(self.leaders, self._on_the_cpu))
        """The views of CPU tensors."""
        self.storage_offsets: list[int] = []
        """Of those tensors. The `key` has only their addresses."""
        if copy_on_write.spares_any:
            for view in self.leaders:
                view.flagged = view.flagged or copy_on_write.is_spared(view.keeper)
        if key is not None:
            self.leaders = list({view.context: view for view in self.leaders}.values())
            for view in views.values():
                view.keeper = None

    @property
    def readonly(self) -> tuple[str, ...]:
        """Such arrays' names. A read-only import may have come to remembered addresses."""
        if self._readonly[0] != (changes := readonly.changes):
            names = (name for name, view in self.views.items() if view.readonly)
            self._readonly = changes, tuple(names)
        return self._readonly[1]

    def of_movable(self, each: Sequence[Foreign]) -> Iterable[Foreign]:
        """Out of one thing for each array, those for `movable`."""
        return compress(each, self._on_the_cpu) if self.movable else ()

    @cached_property
    def ties(self) -> dict[str, str]:
        """For each array that is the same as an earlier one, the name of the first."""
        first: dict[Hashable, str] = {}
        pairs = ((name, first.setdefault(tie_key(v), name)) for name, v in self.views.items())
        return {name: earlier for name, earlier in pairs if earlier is not name}

    @cached_property
    def overlaps(self) -> dict[str, int]:
        """The arrays that may share bytes, each with the number of its group."""
        groups = overlaps.groups_among(self.views)
        return {name: number for number, group in enumerate(groups) for name in group}

    def plans(self, cls: type[_Plan], options: object, of: int = -1) -> list[_Plan]:
        """The list in which a caller keeps its plans of that class, such as a transfer's steps.

        It is empty at first, and again when `options` differ from the last call's. A caller whose
        plans depend on a snapshot passes that one's number as `of`, and gets a list for each.
        """
        known = self._plans.get((cls, of))
        if known is None or known[0] != options:
            known = self._plans[cls, of] = options, []
        return known[1]


class Reading:
    """One call's arrays."""

    def __init__(self, named: NamedArrays, arrays: tuple[AnyArray, ...], state: State) -> None:
        self.named, self.arrays = named, arrays
        self.extras, self._takers, self._hooked = state.extras, state.takers, state.hooked
        self._keepers: list[object] | None = None
        self._storages: Storages | None = None

    def hold(self) -> list[object]:
        """What keeps the arrays' memory. Call before any wait: a tensor can get other memory."""
        if self._keepers is None:
            if self.named.key is not None and (torch := frameworks.torch()):
                self._keepers = torch.storages_of(self.arrays)
            else:
                self._keepers = [v.keeper for v in self.named.leaders if type(v) is not Sharded]
        return self._keepers

    def storages(self) -> Storages:
        """The CPU tensors' storages, for views that are remembered and so have no `keeper`."""
        if self._storages is None:
            held = self.named.of_movable(self.hold())
            self._storages = dict(zip(self.named.movable, held, strict=True))
        return self._storages

    def note_copies_into(self, stream: StreamRef, others: Sequence[StreamRef]) -> None:
        """After copies into the arrays on `stream`, keep their memory and make their users wait."""
        keep_alive(stream, self.hold())
        lead(stream, others)
        note_writes(stream, [view.storage for view in self.named.leaders if view.storage])
        modules.forget_derived_weights()

    def finish_loading(
        self,
        extras: Mapping[str, Tree],
        left: tuple[list[str], list[str]],
        named_stream: StreamRef | None,
    ) -> None:
        """After the copies. `left` is what was missing, and what was unexpected.

        Extra state that is a tensor has been written like any other.
        """
        if not (self._takers or self._hooked):
            return
        values = dict(zip(self.named.views, self.arrays, strict=True))
        if named_stream is not None and (self._hooked or values.keys() & self._takers):
            named_stream.synchronize()  # the modules will read them on PyTorch's stream
        values.update(extras)
        for key, module in self._takers.items():
            if key not in left[0]:
                module.set_extra_state(values[key])
        modules.after_loading(self._hooked, *left)


class Recall:
    """Remembers the arrays that one end last read, so that the same ones are not read again."""

    def __init__(self, packer: Packer, sending: bool) -> None:
        self._packer, self._sending = packer, sending
        self._latest: NamedArrays | None = None

    def read(self, reader: Reader, state: State, meanwhile: Callable[[], object] = bool) -> Reading:
        """`meanwhile` is called once the arrays exist and are held, and before they are read."""
        mapping = state.arrays
        if type(mapping).__module__ not in ("builtins", "collections"):
            mapping = dict(mapping)  # its values may be made on demand
        names, arrays = tuple(mapping), tuple(mapping.values())
        meanwhile()
        # A named stream needs each array looked up, as it may be one that xipc has to order.
        remember = reader.given is None and self._packer.settled
        key, latest, torch = None, self._latest, frameworks.torch()
        if remember and torch and (scan := torch.fingerprint(arrays)) is not None:
            key = scan, names, len(frameworks.on_a_gpu(reader.home))
            if latest is not None and latest.key == key:
                streams = [view.stream for view in latest.leaders]
                same = all(reader.stream(old.context, torch).key == old.key for old in streams)
                if same and _storage_offsets(latest, arrays) == latest.storage_offsets:
                    return Reading(latest, arrays, state)
        pairs = zip(names, arrays, strict=True)
        views = {name: read_one(reader, name, array, self._sending) for name, array in pairs}
        # A fingerprint says neither whether a tensor is conjugated, nor who copies into it now.
        if any(v.layout.dtype[0] == _COMPLEX or v.pinned_for is not None for v in views.values()):
            key = None
        named = NamedArrays(views, key)
        named.storage_offsets = [] if key is None else _storage_offsets(named, arrays)
        self._latest = None if key is None else named
        return Reading(named, arrays, state)


def _storage_offsets(named: NamedArrays, tensors: tuple[AnyArray, ...]) -> list[int]:
    return list(map(methodcaller("storage_offset"), named.of_movable(tensors)))
