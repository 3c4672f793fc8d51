"""Which of a trainer's ranks serve one engine together, and keeping those in step.

They talk through `torch.distributed`'s store, and not by collectives. So a rank that never comes
holds up nobody, and one that fails can say why.
"""

import itertools
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from xipc.backend.errors import PeerLostError, WaitTimeoutError
from xipc.integrations.pushing.order import Source
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Foreign
from xipc.sharing.protocol.handle import machine

_PATIENCE, _NAP = 10.0, 0.005
_pushes = itertools.count()
_absent: set[int] = set()
"""The ranks that did not come in time for the last push, and are not waited for again."""


class _Rank(msgspec.Struct):
    number: int
    machine: bytes
    engine: str | None
    source: Source


class Team:
    """The ranks of this machine that name one `engine`. Those that name none join the first team.

    Its lowest rank that names the engine leads. A rank that is in no team has no `sources`.
    """

    def __init__(self, engine: str | None, source: Source, timeout: float) -> None:
        distributed = sys.modules["torch"].distributed
        self._store: Foreign = None
        self._timeout, self._steps = timeout, itertools.count()
        everyone = [me := _Rank(0, machine(), engine, source)]
        if distributed.is_available() and distributed.is_initialized():
            store, me.number = distributed.group.WORLD.get_group_store(), distributed.get_rank()
            self._store = distributed.PrefixStore(f"xipc/{next(_pushes)}", store)
            everyone = self._meet(me, distributed.get_world_size())
        self._me, self._ranks = me, _team_of(me, everyone)
        self.leads = bool(self._ranks) and self._ranks[0] == me
        self.sources = [rank.source for rank in self._ranks]

    def lead(self, call: Callable[[], object]) -> None:
        """The leader makes the call. If that raises, so does every rank."""
        self.together(call if self.leads else lambda: None)

    def together(self, call: Callable[[], object]) -> None:
        """Each rank makes its call, and waits for the others'. If one raises, so do all."""
        if len(self._ranks) <= 1:
            call()
            return
        step = next(self._steps)
        try:
            call()
        except BaseException as error:
            self._store.set(f"{step}/{self._me.number}", f"{type(error).__name__}: {error}")
            raise
        self._store.set(f"{step}/{self._me.number}", "")
        for rank in self._ranks:
            self._await([key := f"{step}/{rank.number}"], 2 * self._timeout, f"rank {rank.number}")
            if failure := self._store.get(key).decode():
                raise PeerLostError(f"the push failed on rank {rank.number}: {failure}")

    def _meet(self, me: _Rank, size: int) -> list[_Rank]:
        """Every rank gets the same list, which the first to stop waiting makes."""
        store = self._store
        store.set(str(me.number), msgspec.json.encode(me))
        with suppress(WaitTimeoutError):
            self._await([str(n) for n in range(size) if n not in _absent], _PATIENCE, "")
        present = b",".join(store.get(str(n)) for n in range(size) if store.check([str(n)]))
        agreed = store.compare_set("ranks", "", f"[{present.decode()}]")
        everyone = msgspec.json.decode(agreed, type=list[_Rank])
        _absent.clear()
        _absent.update(set(range(size)) - {rank.number for rank in everyone})
        return everyone

    def _await(self, keys: list[str], seconds: float, awaited: str) -> None:
        """The store's own wait would keep other threads from it, and NCCL needs it to connect."""
        Deadline(seconds).poll(lambda: self._store.check(keys), awaited, longest=_NAP)


def _team_of(me: _Rank, everyone: list[_Rank]) -> list[_Rank]:
    """Its leader comes first."""
    here = [rank for rank in everyone if rank.machine == me.machine]
    first = next((rank.engine for rank in here if rank.engine is not None), None)
    engine = first if me.engine is None else me.engine
    team = [rank for rank in here if engine is not None and rank.engine == engine]
    if me not in everyone:  # it came late
        return [] if team or me.engine is None else [me]
    return team + [rank for rank in here if team and rank.engine is None and engine == first]
