"""Giving a subscriber's user the arrays of a version, for as long as anything refers to them."""

from typing import Any, Generic

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.memory import fleeting
from xipc.memory.array import arrays_in
from xipc.memory.frameworks import Framework
from xipc.memory.held import Held
from xipc.runtime.hints import AnyArray, Data
from xipc.runtime.lifetime import StreamRef
from xipc.weights import survivors
from xipc.weights.link import Hold, Keeper, Mapped


class Snapshot(Generic[Data]):
    """A version, from `Subscriber.latest`."""

    __slots__ = ("_epoch", "_meta", "_version", "_weights")

    def __init__(self, weights: dict[str, Data], version: int, meta: Any, epoch: int) -> None:
        self._weights: dict[str, Data] | None = weights
        self._version, self._meta, self._epoch = version, meta, epoch

    def __repr__(self) -> str:
        return f"Snapshot(version={self._version}, meta={self._meta!r})"

    @property
    def weights(self) -> dict[str, Data]:
        """Its read-only arrays, by name. Ask within the block; what you take stays yours."""
        if self._weights is None:
            raise ClosedError(
                "this Snapshot's block has ended. To keep its arrays, take them inside the block: "
                "weights = snapshot.weights"
            )
        return self._weights

    @property
    def version(self) -> int:
        """What `Publisher.publish` returned."""
        return self._version

    @property
    def meta(self) -> Any:
        """The plain values that were published with it."""
        return self._meta

    @property
    def epoch(self) -> int:
        """The `Publisher.epoch` of its publisher."""
        return self._epoch


def lend(hold: Hold, stream: StreamRef, maker: Framework | None) -> Mapped:
    """The held version, in a storage that `hold.holding` owns.

    That is the shared snapshot if nobody can write it, and it outlives its publisher. Otherwise it
    is a copy.
    """
    mapped = hold.mapped
    if mapped.lendable is not None:
        hold.keeper = Keeper()
        hold.holding = ext.Holding(mapped.lendable, 0, mapped.nbytes, stream, hold.keeper)
        return mapped._replace(storage=Held(hold.holding))
    copy = fleeting.copy_out(mapped.storage, mapped.storage.ptr, mapped.nbytes, stream)
    held = Held(copy)
    held.readonly = True
    if maker is not None:
        held.hand_to(maker.current_stream(held.context) if held.host_ptr is None else None)
    return mapped._replace(storage=held, offsets=[copy.offset + at for at in mapped.offsets])


class Loan:
    """What one `with` of `latest` has. After `end`, it refers to none of the version's memory."""

    def __init__(
        self,
        hold: Hold,
        stream: StreamRef,
        maker: Framework | None,
        meta: Any,
        extras: dict[str, Any],
    ) -> None:
        lent = lend(hold, stream, maker)
        self._arrays: list[AnyArray] = arrays_in(lent.storage, lent.offsets, lent.layouts, maker)
        self._lent: Mapped | None = lent
        self._maker = maker
        weights = dict(zip(lent.names, self._arrays, strict=True), **extras)
        self.snapshot: Snapshot[Any] = Snapshot(weights, hold.number, meta, hold.epoch)

    def end(self, move: bool) -> None:
        """The snapshot's name stays bound after its block, so that alone must keep nothing."""
        self.snapshot._weights = None  # noqa: SLF001
        try:
            if move and self._lent is not None:
                survivors.move(self._arrays, self._lent, self._maker)
        finally:
            self._arrays.clear()
            self._lent = None
