"""Which of a trainer's ranks serve one engine together, and keeping those in step.

They talk through `torch.distributed`'s store, and not by collectives. So a rank that never comes
holds up nobody, and one that fails can say why. The store also numbers the *rounds*, since ranks
may have pushed different numbers of times.
"""

import itertools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import msgspec

from xipc.backend.errors import PeerLostError, WaitTimeoutError
from xipc.integrations.pushing.order import Source
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Foreign
from xipc.sharing.protocol.handle import machine

_PATIENCE, _NAP = 10.0, 0.005


class _Rank(msgspec.Struct):
    number: int
    machine: bytes
    engine: str | None
    source: Source


class Team:
    """The ranks of this machine that name one `engine`. Those that name none join the first team.

    Its lowest rank that names the engine leads. A rank that is in no team has no `sources`. Nor has
    one that comes when its team is at work already, and its `with` ends with that team's outcome.
    """

    def __init__(self, engine: str | None, source: Source, timeout: float) -> None:
        distributed = sys.modules["torch"].distributed
        self._store: Foreign = None
        self._timeout, self._steps, self._round = timeout, itertools.count(), 0
        everyone = [me := _Rank(0, machine(), engine, source)]
        if distributed.is_available() and distributed.is_initialized():
            store, me.number = distributed.group.WORLD.get_group_store(), distributed.get_rank()
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives those
            self._store = distributed.PrefixStore(f"xipc/{attempt}", store)
            everyone = self._meet(me, distributed.get_world_size())
        team = _team_of(me, everyone) or ([] if engine is None else [me])
        self._me, self._ranks = me, team if me in team else []
        self._followed = team[0] if team and me not in team else None
        self.leads = self._ranks[:1] == [me]
        self.sources = [rank.source for rank in self._ranks]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._store is not None and self.leads:
            self._tell("end", error)
        elif self._followed is not None and error is None:
            self._hear("end", self._followed)

    def lead(self, call: Callable[[], object]) -> None:
        """The leader makes the call. If that raises, so does every rank."""
        self.together(call if self.leads else lambda: None)

    def together(self, call: Callable[[], object]) -> None:
        """Each rank makes its call, and waits for the others'. If one raises, so do all."""
        if len(self._ranks) <= 1:
            call()
            return
        step = f"step {next(self._steps)}"
        try:
            call()
        except BaseException as error:
            self._tell(step, error)
            raise
        self._tell(step, None)
        for rank in self._ranks:
            self._hear(step, rank)

    def _tell(self, step: str, error: BaseException | None) -> None:
        outcome = "" if error is None else f"{type(error).__name__}: {error}"
        self._store.set(f"{self._round}/{step}/{self._me.number}", outcome)

    def _hear(self, step: str, rank: _Rank) -> None:
        key = f"{self._round}/{step}/{rank.number}"
        self._await([key], 2 * self._timeout, f"rank {rank.number} to go on with the push")
        if failure := self._store.get(key).decode():
            raise PeerLostError(f"the push failed on rank {rank.number}: {failure}")

    def _meet(self, me: _Rank, size: int) -> list[_Rank]:
        """Every rank gets the same list, which the first to stop waiting makes."""
        store, last = self._store, int(self._store.compare_set("open", "", "0")) - 1
        is_late = last >= 0 and not store.check([f"{last}/{me.number}"]) and self._goes_on(last, me)
        self._round = number = last if is_late else last + 1
        store.set(f"{number}/{me.number}", msgspec.json.encode(me))
        if not is_late:
            keys = [f"{number}/{rank}" for rank in range(size)]
            usual = [key for n, key in enumerate(keys) if last < 0 or store.check([f"{last}/{n}"])]
            with suppress(WaitTimeoutError):
                self._await(usual, _PATIENCE, "")
            present = b",".join(store.get(key) for key in keys if store.check([key]))
            store.compare_set(f"{number}/ranks", "", f"[{present.decode()}]")
            store.compare_set("open", str(number), str(number + 1))
        return self._ranks_of(number)

    def _ranks_of(self, number: int) -> list[_Rank]:
        return msgspec.json.decode(self._store.get(f"{number}/ranks"), type=list[_Rank])

    def _goes_on(self, number: int, me: _Rank) -> bool:
        """Whether this rank's team is still at work in that round; or any team, if it has none."""
        everyone = self._ranks_of(number)
        teams = (
            [ours]
            if (ours := _team_of(me, everyone))
            else [_team_of(r, everyone) for r in everyone]
        )
        return not self._store.check([f"{number}/end/{team[0].number}" for team in teams if team])

    def _await(self, keys: list[str], seconds: float, awaited: str) -> None:
        """The store's own wait would keep other threads from it, and NCCL needs it to connect."""
        Deadline(seconds).poll(lambda: self._store.check(keys), awaited, longest=_NAP)


def _team_of(me: _Rank, everyone: list[_Rank]) -> list[_Rank]:
    """Its leader comes first."""
    here = [rank for rank in everyone if rank.machine == me.machine]
    first = next((rank.engine for rank in here if rank.engine is not None), None)
    engine = first if me.engine is None else me.engine
    team = [rank for rank in here if engine is not None and rank.engine == engine]
    return team + [rank for rank in here if team and rank.engine is None and engine == first]
