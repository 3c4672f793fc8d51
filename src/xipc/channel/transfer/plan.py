"""Reading a transfer's arrays. A model is moved again and again, so the work is remembered."""

from collections.abc import Iterable, Iterator
from typing import Any

from xipc.channel.transfer.copies import Packer, check_packable
from xipc.memory import frameworks
from xipc.memory.views import Reader, View
from xipc.runtime import collector

MAX_NAME_CHARS = 1024
_COMPLEX = 5  # DLPack's code


def read_each(reader: Reader, pairs: Iterable[Any], sending: bool) -> Iterator[tuple[str, View]]:
    for name, array in pairs:
        if type(name) is not str or len(name) > MAX_NAME_CHARS:
            raise TypeError(f"an array's name is a str of at most {MAX_NAME_CHARS} characters")
        try:
            check_packable(view := reader.read(array, sending), reader.home)
        except (TypeError, ValueError) as error:
            cls = TypeError if isinstance(error, TypeError) else ValueError
            doing = "send" if sending else "receive into"
            raise cls(f"cannot {doing} {name!r}: {error}") from error.__cause__
        yield name, view


class NamedArrays:
    """With `key`, it stands for any tensors that have that key, and keeps none of them alive."""

    def __init__(self, views: dict[str, View], key: object) -> None:
        self.views, self.key = views, key
        self.plan: list[Any] = []
        """The steps of its last transfer, for the end that made them."""
        self.leaders = list(views.values())
        """Ordering a stream after these orders it after them all."""
        self.readonly = next((name for name, view in views.items() if view.readonly), None)
        if key is not None:
            self.leaders = list({view.context: view for view in self.leaders}.values())
            for view in views.values():
                view.keeper = None


class Recall:
    """One end's latest arrays."""

    def __init__(self, packer: Packer, sending: bool) -> None:
        self._packer, self._sending = packer, sending
        self._latest: NamedArrays | None = None

    def read(self, reader: Reader, arrays: dict[str, Any]) -> tuple[NamedArrays, list[object]]:
        """The arrays, and what must be held for as long as their memory is in use."""
        # A named stream needs each array looked up, as it may be one that xipc has to order.
        remember = reader.given is None and self._packer.settled
        key, latest, torch = None, self._latest, frameworks.torch()
        if remember and torch and (found := torch.fingerprint(tuple(arrays.values()))):
            scans, keepers = found
            key = scans, tuple(arrays), len(frameworks.on_a_gpu(reader.home))
            if latest is not None and latest.key == key:
                streams = [view.stream for view in latest.leaders]
                if all(reader.stream(old.context, torch).key == old.key for old in streams):
                    return latest, keepers
        with collector.paused_for(len(arrays)):
            views = dict(read_each(reader, arrays.items(), self._sending))
        keepers = [view.keeper for view in views.values()]
        # A fingerprint says neither whether a tensor is conjugated, nor who copies into it now.
        if any(v.layout.dtype[0] == _COMPLEX or v.pinned_for is not None for v in views.values()):
            key = None
        named = NamedArrays(views, key)
        self._latest = None if key is None else named
        return named, keepers
