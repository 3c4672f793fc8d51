"""Following CPU tensors that move while a call waits.

Holding a tensor's storage does not hold its address: `share_memory_`, and so a PyTorch queue, gives
the storage new memory and frees the old. So a copy asks the storage just before it is made.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from xipc.memory.views import View
from xipc.runtime.context import host
from xipc.runtime.hints import Foreign
from xipc.runtime.lifetime import StreamRef

Storages: TypeAlias = Mapping[View, Foreign]


class Movable:
    """Views of CPU tensors, and where their storages were when they were read."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self._starts = [view.ptr - (view.within or 0) for view in views]
        self._remembered = all(view.keeper is None for view in views)

    def moved(self, storages: Callable[[], Storages]) -> dict[View, View]:
        """A new view for each that has moved. `storages` has those of views with no `keeper`."""
        views = self._views
        if self._remembered:
            held = list(map(storages().__getitem__, views))
        else:
            held = [storages()[view] if view.keeper is None else view.keeper for view in views]
        if list(map(type(held[0]).data_ptr, held)) == self._starts:
            return {}
        return {
            view: _view_in(storage, view)
            for view, storage, start in zip(views, held, self._starts, strict=True)
            if storage.data_ptr() != start
        }


def _view_in(storage: Foreign, old: View) -> View:
    within = old.within or 0
    if within + old.layout.high > storage.nbytes():
        raise ValueError("a tensor's storage was shrunk or freed while the call waited")
    view = View(StreamRef(host()), storage.data_ptr() + within, old.layout, storage)
    view.within = within
    return view
