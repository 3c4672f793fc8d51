"""Reading a transfer's arrays. A model is moved again and again, so the work is remembered."""

from collections.abc import Iterable, Iterator
from typing import Any

from xipc.channel.transfer.copies import Packer, check_packable
from xipc.memory.views import Reader, View, fingerprint
from xipc.runtime import collector

MAX_NAME_CHARS = 1024
_COMPLEX = 5  # DLPack's code. Such a tensor's fingerprint does not say whether it is conjugated.


def read_each(reader: Reader, pairs: Iterable[Any], doing: str) -> Iterator[tuple[str, View]]:
    for name, array in pairs:
        if type(name) is not str or len(name) > MAX_NAME_CHARS:
            raise TypeError(f"an array's name is a str of at most {MAX_NAME_CHARS} characters")
        try:
            check_packable(view := reader.read(array), reader.home)
        except (TypeError, ValueError) as error:
            cls = TypeError if isinstance(error, TypeError) else ValueError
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

    def __init__(self, packer: Packer, doing: str) -> None:
        self._packer, self._doing = packer, doing
        self._latest: NamedArrays | None = None

    def read(self, reader: Reader, arrays: dict[str, Any]) -> tuple[NamedArrays, list[object]]:
        """The arrays, and what must be held for as long as their memory is in use."""
        # A named stream needs each array looked up, as it may be one that xipc has to order.
        remember = reader.given is None and self._packer.settled
        key, latest = None, self._latest
        if remember and (found := fingerprint(tuple(arrays.values()))):
            scans, keepers = found
            key = scans, tuple(arrays)
            if latest is not None and latest.key == key:
                streams = [view.stream for view in latest.leaders]
                if all(
                    reader.stream(stream.context, "torch").key == stream.key for stream in streams
                ):
                    return latest, keepers
        with collector.paused_for(len(arrays)):
            views = dict(read_each(reader, arrays.items(), self._doing))
        keepers = [view.keeper for view in views.values()]
        if any(view.layout.dtype[0] == _COMPLEX for view in views.values()):
            key = None
        named = NamedArrays(views, key)
        self._latest = None if key is None else named
        return named, keepers
