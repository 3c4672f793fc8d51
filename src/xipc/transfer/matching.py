"""Pairing the arrays that come with the receiver's own: by name, after its `select`."""

import os
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xipc.memory import casts, dtypes, frameworks
from xipc.memory.array import arrays_in
from xipc.memory.buffer import host_buffer
from xipc.memory.layout import Layout
from xipc.memory.storage import Storage
from xipc.memory.views import Reader, View
from xipc.memory.window import storage_of
from xipc.runtime.hints import AnyArray
from xipc.runtime.wording import some_of
from xipc.transfer.placement import place
from xipc.transfer.plan import Reading, tie_key

Select: TypeAlias = Callable[
    [dict[str, AnyArray]], Mapping[str, AnyArray] | Iterable[tuple[str, AnyArray]]
]


class Coming(NamedTuple):
    """An incoming array, or a view that starts `offset` bytes into it. `array` is its number."""

    name: str
    array: int
    offset: int
    layout: Layout


class Take(NamedTuple):
    """An incoming array and its target, which is `None` if a tied one is written instead."""

    coming: Coming
    target: View | None


class Matches(NamedTuple):
    takes: list[Take]
    unexpected: list[str]


class Matcher:
    """One call's targets and options. `theirs` is what errors call the other side."""

    def __init__(
        self, targets: Reading, select: Select | None, cast: bool, strict: bool, theirs: str
    ) -> None:
        if not (type(cast) is type(strict) is bool):
            raise TypeError("cast and strict must be True or False")
        if select is not None and not callable(select):
            raise TypeError(f"select must be callable, not {type(select).__name__}")
        if targets.named.readonly is not None:
            raise ValueError(f"cannot receive into {targets.named.readonly!r}: it is read-only")
        self.targets, self.select, self._theirs = targets, select, theirs
        self._cast, self._strict = cast, strict
        self.options = object() if select else (cast, strict)
        """The key for cached plans. With `select` it equals no other, as that may choose anew."""

    @property
    def framework(self) -> frameworks.Framework | None:
        """Whose arrays `select` gets."""
        own = self.targets.arrays
        return frameworks.owning(type(own[0])) if own else None

    def match(self, coming: Sequence[Coming]) -> Matches:
        """Of targets that are tied, the last to come is written, as by `load_state_dict`."""
        views, takes, written = self.targets.named.views, list[Take](), dict[Hashable, int]()
        for each in coming:
            if (view := views.get(each.name)) is None:
                continue
            if view.layout is not each.layout:
                self._check(each.name, each.layout, view.layout)
            if (earlier := written.get(key := tie_key(view))) is not None:
                takes[earlier] = Take(takes[earlier].coming, None)
            written[key] = len(takes)
            takes.append(Take(each, view))
        taken = {take.coming[1:] for take in takes} if len(takes) < len(coming) else None
        unexpected = (
            [each.name for each in coming if each[1:] not in taken] if taken is not None else []
        )
        if unexpected and self._strict:
            raise ValueError(
                f"{self._theirs} has {unexpected[0]!r}, and this side does not (it has "
                f"{some_of(views)}); rename it with select=, or leave it out with strict=False"
            )
        return Matches(takes, unexpected)

    def left(self, matches: Sequence[Matches]) -> tuple[list[str], list[str]]:
        """Once all has been matched: the targets that get nothing, and what has no target."""
        named = self.targets.named
        got = {take.coming.name for some in matches for take in some.takes}
        unexpected, missing = [name for some in matches for name in some.unexpected], []
        if len(got) < len(named.views):
            first = {named.ties.get(name, name) for name in got}
            missing = [name for name in named.views if named.ties.get(name, name) not in first]
        if missing and self._strict:
            raise ValueError(
                f"{self._theirs} does not have {some_of(sorted(missing))}; strict=False allows that"
            )
        if not got and (missing or unexpected):
            raise ValueError(
                f"none of the names match: {self._theirs} has {some_of(unexpected)}, and this "
                f"side {some_of(missing)}; rename them with select="
            )
        return missing, unexpected

    def choose(
        self, names: list[str], storage: Storage, offsets: list[int], layouts: list[Layout]
    ) -> dict[str, AnyArray]:
        """What `select` makes of those arrays."""
        assert self.select is not None
        arrays = arrays_in(storage, offsets, layouts, self.framework)
        chosen = self.select(dict(zip(names, arrays, strict=True)))
        if not isinstance(chosen, Iterable):
            raise TypeError(f"select must return named arrays, not a {type(chosen).__name__}")
        return dict(chosen)

    def options_for(self, chosen: dict[str, AnyArray]) -> object:
        """The cache key to use in place of `options`, once `select` has made its choice."""
        torch, arrays = frameworks.torch(), tuple(chosen.values())
        scan = torch.fingerprint(arrays) if torch else None
        return object() if scan is None else (self._cast, self._strict, scan, tuple(chosen))

    def trace(
        self,
        chosen: dict[str, AnyArray],
        coming: list[Coming],
        storage: Storage,
        offsets: list[int],
    ) -> list[Coming]:
        """Find which incoming array, at `offsets` in `storage`, each chosen one is a view of."""
        places = {at: each for at, each in zip(offsets, coming, strict=True) if each.layout.nbytes}
        starts, reader, views = sorted(places), Reader(storage.context), list[Coming]()
        for name, array in chosen.items():
            view = reader.read(array, as_source=True)
            layout, at = view.layout, view.ptr - storage.ptr
            if not layout.nbytes:
                views.append(Coming(name, coming[0].array if coming else 0, -len(views), layout))
                continue
            index = bisect_right(starts, at + layout.low) - 1
            if index < 0 or at + layout.high > starts[index] + places[starts[index]].layout.nbytes:
                raise ValueError(
                    f"select's {name!r} is not a view of one of the arrays that it was given. To "
                    "fuse arrays, receive into views of the fused one; to cast, pass cast=True"
                )
            if layout.bits % 8 and not layout.contiguous:
                raise ValueError(f"select's {name!r} has gaps, and elements narrower than a byte")
            views.append(Coming(name, places[starts[index]].array, at - starts[index], layout))
        return views

    def selected_ahead(self, coming: list[Coming]) -> list[Coming]:
        """Run `select` before the arrays arrive, on untouched host pages, which cost nothing."""
        sizes = {each.array: each.layout.nbytes for each in coming}
        places, used = place(sizes.values())
        offsets = dict(zip(sizes, places, strict=True))
        storage = storage_of(host_buffer(used))
        assert storage.block is not None
        fd = storage.block.descriptor()[1].fds[0]
        before = os.fstat(fd).st_blocks
        starts, layouts = [offsets[each.array] for each in coming], [c.layout for c in coming]
        chosen = self.choose([each.name for each in coming], storage, starts, layouts)
        views = self.trace(chosen, coming, storage, starts)
        if os.fstat(fd).st_blocks != before:
            raise ValueError("select read or wrote its arrays, which here have only their shapes")
        return views

    def _check(self, name: str, theirs: Layout, ours: Layout) -> None:
        castable = theirs.shape == ours.shape and casts.FORMATS.keys() >= {theirs.dtype, ours.dtype}
        if theirs[:2] != ours[:2] and not (castable and self._cast):
            raise ValueError(
                f"{name!r} is {dtypes.spelled(*theirs[:2])} at {self._theirs}, and "
                f"{dtypes.spelled(*ours[:2])} here{'; pass cast=True' if castable else ''}"
            )
