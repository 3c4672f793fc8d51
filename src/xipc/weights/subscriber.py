"""The engine's end: taking the newest version, as a copy or as views."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, overload

from xipc._native import ext
from xipc.backend.errors import MismatchError, WaitTimeoutError
from xipc.memory import frameworks
from xipc.memory.array import Array
from xipc.memory.fleeting import copy_out, is_fleeting
from xipc.memory.views import Reader, View, stream_for
from xipc.runtime import fork, waking
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.hints import AnyArray, FrameworkName
from xipc.runtime.interrupts import despite_ctrl_c
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.line import Line
from xipc.runtime.reaper import GRACE
from xipc.service.waiting import Doorbell, Waitable, until
from xipc.sync.stream import stream_of
from xipc.transfer.copies import Moves, Packer, Run
from xipc.transfer.matching import Coming, Matcher, Select
from xipc.transfer.plan import Reading, Recall, targets_in
from xipc.transfer.staging import Staging
from xipc.weights import absences, wishes
from xipc.weights.follower import Publishers
from xipc.weights.lending import Loan, Snapshot, lend
from xipc.weights.link import Hold, Link, Mapped, Wish

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Update:
    """What `Subscriber.update` has written. The lists are empty if it was `strict`."""

    version: int
    meta: Any
    missing: list[str]
    """The subscriber's arrays that the version lacks."""
    unexpected: list[str]
    """The version's arrays that were left."""
    epoch: int
    """The `Publisher.epoch` of its publisher. A restarted trainer may use a version again."""


class _Zero(int):
    """A trainer's own numbers may start at 0, which `if sub.poll():` must not miss."""

    def __bool__(self) -> bool:
        return True


class _Plan(NamedTuple):
    moves: Moves
    written: list[int] | None
    """The indexes of the targets that it writes, or `None` for all of them."""
    missing: list[str]
    unexpected: list[str]
    staged: list[Coming]
    """What `moves` leaves out, since its targets share memory."""


def _mismatch(cause: object) -> MismatchError:
    return MismatchError(f"cannot update: {cause}. Nothing was written.")


def _run(target: View, coming: Coming) -> Run:
    return Run(target, coming.array + coming.offset, coming.layout, 0, coming.layout.nbytes)


def _left(
    follower: Publishers, hold: Hold, plan: _Plan, matcher: Matcher, extras: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """What is missing, and what is unexpected. A `select` hides which array a target would get."""
    try:
        missing, unexpected = matcher.left_of_extras(extras)
    except ValueError as error:
        raise _mismatch(error) from None
    if missing := plan.missing + missing:
        wanted = None if matcher.select else missing
        if lost := follower.lost_before(hold, wanted):
            raise _mismatch(f"{lost}. {absences.ADVICE}; or pass only the arrays that it has")
    return missing, plan.unexpected + unexpected


class Subscriber(Waitable):
    """Made by `Device.subscriber`. Any thread may use it, and a version goes to one `update`.

    When its publisher ends, one call raises `PeerLostError`, or `EndOfStreamError` after a clean
    close. It then follows the next publisher of that name, whose versions all count as newer.
    """

    def __init__(self, follower: Publishers) -> None:
        self._follower, self._context = follower, follower.context
        self._born = fork.generation
        self._context.reaper.retirer.when_dropped(self, {}, follower.close)
        self._packer = Packer(self._context)
        self._recall = Recall(self._packer, sending=False)
        self._turn, self._line = threading.RLock(), Line()

    def __repr__(self) -> str:
        return f"<xipc.Subscriber {self.id}{', closed' if self._follower.closed else ''}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Subscriber cannot be pickled; open one in each process")

    @property
    def id(self) -> int:
        """Its number in `Publisher.subscribers`."""
        return self._follower.id

    def fileno(self) -> int:
        """Give a file descriptor for `select` and event loops, readable when `poll` may have news.

        Examples:
            >>> version = pub.publish(model)
            >>> select.select([sub], [], [], 10)[0] == [sub]
            True
        """
        follower = self._checked()
        doorbell = follower.doorbell()
        follower.refresh()
        return doorbell.bell.fileno()

    def poll(self, timeout: float | None = 0) -> int | None:
        """Say whether there is a new version, without taking it.

        Args:
            timeout: Seconds to wait. `None` waits for ever.

        Returns:
            The newest version, if neither `update` nor `latest` has given it yet; else `None`.
            It is true even if it is 0.

        Raises:
            PeerLostError: The publisher has died or failed.
            EndOfStreamError: The publisher has closed.

        Examples:
            >>> version = pub.publish(model)
            >>> sub.poll(timeout=10)
            1
        """
        follower, deadline = self._checked(), Deadline(timeout)
        while version := self._until(partial(follower.offer, wishes.unseen, False), deadline):
            if (link := follower.link) and (number := link.number_of(version)) is not None:
                return number or _Zero()
        return None

    def update(
        self,
        weights: Any,
        select: Select | None = None,
        cast: bool = False,
        strict: bool = True,
        timeout: float | EllipsisType | None = ...,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> Update | None:
        """Copy the newest version into your own arrays, in place, and skip those between.

        It checks every name, shape and dtype first, and writes all or nothing. With nothing new it
        takes under a microsecond, so call it between batches.

        Args:
            weights: A mapping, a PyTorch module or a TensorDict.
            select: Gets the version's named arrays, and returns named views of them to take.
            cast: Accept any of float32, bfloat16 and float16 into any other, unless that widens
                what the publisher narrowed.
            strict: If false, a name may be on one side only.
            timeout: Seconds to wait for a new version. By default it waits only for a `version`.
            version: Take exactly this one, even if it is not the newest or was taken before.
            stream: The stream to work in. By default, the current one of the framework in use.

        Returns:
            What was written, or `None` if there is no new version.

        Raises:
            MismatchError: A name, shape or dtype differs; arrays that share memory would get
                different values; or an array was only in a version that was skipped.
            StaleHandleError: The `version` has gone.
            WaitTimeoutError: The `version` did not come in time.
            PeerLostError: The publisher has died or failed. Later calls follow its successor.
            EndOfStreamError: The publisher has closed. Later calls follow its successor.

        Examples:
            >>> version = pub.publish(model)
            >>> sub.update(engine, timeout=10).version
            1
        """
        follower = self._follower
        link = follower.link
        if timeout is ...:
            timeout = 0 if version is None else None
        if link is not None and timeout == 0 and link.cell.value() <= link.applied:
            usual = version is None and not (link.cell.failure() or follower.endings)
            if usual and self._born == fork.generation:
                return None
        deadline, wish = Deadline(timeout), wishes.exactly(version, wishes.unapplied)

        @cache
        def read() -> tuple[Reading, Matcher]:
            targets = self._recall.read(Reader(self._context, stream), targets_in(weights))
            targets.hold()
            return targets, Matcher(targets, select, cast, strict, "the publisher")

        while self._await(wish, deadline, read):
            with ext.traced("xipc.update"), self._turn:
                if new := self._update(wish, *read(), stream):
                    return new
        if version is not None:
            raise deadline.error(follower.awaited(wish))
        return None

    async def update_async(
        self,
        weights: Any,
        select: Select | None = None,
        cast: bool = False,
        strict: bool = True,
        timeout: float | None = None,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> Update | None:
        """As `update`, without blocking the event loop. By default it waits for a version.

        Examples:
            >>> version = pub.publish(model)
            >>> asyncio.run(sub.update_async(engine)).version
            1
        """
        follower, deadline = self._checked(), Deadline(timeout)
        wish = wishes.exactly(version, wishes.unapplied)
        step, awaited = partial(follower.offer, wish, True), partial(follower.awaited, wish)
        while True:
            try:
                await self._line.until(step, deadline, awaited, rank=version or 0)
            except WaitTimeoutError:
                follower.refresh()
                if version is not None:
                    raise
                return None
            ref = stream_for(self._context, stream, ())
            await waking.until_callable(ref, False, deadline.at_least(GRACE))
            if new := self.update(weights, select, cast, strict, 0, version=version, stream=stream):
                return new

    @overload
    def latest(
        self,
        framework: None = None,
        timeout: float | None = None,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> AbstractContextManager[Snapshot[Array]]: ...
    @overload
    def latest(
        self,
        framework: Literal["torch"] = ...,
        timeout: float | None = None,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> "AbstractContextManager[Snapshot[torch.Tensor]]": ...
    @overload
    def latest(
        self,
        framework: FrameworkName | None = ...,
        timeout: float | None = None,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> AbstractContextManager[Snapshot[Any]]: ...
    def latest(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> AbstractContextManager[Snapshot[Any]]:
        """Lend the newest version, with no copy, in a `with`. It waits until there is one.

        Its arrays are read-only. One that you keep after the block keeps its values.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait. `None` waits for ever.
            version: Lend exactly this one.
            stream: The stream to work in. By default, the current one of the framework in use.

        Raises:
            MismatchError: An array was only in a version that was skipped. It is raised once.
            StaleHandleError: The `version` has gone.
            PeerLostError: The publisher has died or failed.
            EndOfStreamError: The publisher has closed.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> version = pub.publish(model)
            >>> with sub.latest("torch") as snapshot:
            ...     list(snapshot.weights)
            ['weight', 'bias']
        """
        self._checked()
        maker = None if framework is None else frameworks.named(framework)
        return self._lend(
            wishes.exactly(version, wishes.newest), maker, stream, Deadline(timeout).timeout
        )

    def close(self) -> None:
        """Leave. A `latest` that is under way keeps its version until its block ends.

        Examples:
            >>> sub.close()
        """
        if self._born == fork.generation:
            self._follower.close()

    def _checked(self) -> Publishers:
        fork.check(self._born)
        self._follower.check_open()
        return self._follower

    def _ringer(self) -> Doorbell | None:
        fork.check(self._born)
        return None if self._follower.closed else self._follower.doorbell()

    def _until(self, step: Callable[[], int | list[waking.Blocker]], deadline: Deadline) -> int:
        """The step's version, or 0 if the time is up."""
        if not isinstance(version := step(), list):
            return version
        if deadline.left():
            with suppress(WaitTimeoutError):
                return until(step, deadline, str)
        self._follower.refresh()
        return 0

    def _await(self, wish: Wish, deadline: Deadline, meanwhile: Callable[[], object]) -> int:
        """Until such a version is whole and mapped. `meanwhile` runs while it is being filled."""
        follower = self._checked()

        def step() -> int | list[waking.Blocker]:
            offered = follower.offer(wish, mapped=True)
            if isinstance(offered, list) and offered[-1][2] == ext.STREAM_WORD and deadline.left():
                meanwhile()
            return offered

        return self._until(step, deadline) or self._await_mapping(wish)

    def _await_mapping(self, wish: Wish) -> int:
        """Give the follower `GRACE` more to map a whole version, or `timeout=0` would miss it.

        That needs the publisher to answer. A stopped one costs this only once for each version.
        """
        follower, link = self._follower, self._follower.link
        if link is None or (version := link.offers(wish)) <= link.waited_for:
            return 0

        def step() -> int | list[waking.Blocker]:
            return follower.offer(wish, mapped=True) if link.offers(wish) else 0

        if not (mapped := self._until(step, Deadline(GRACE))) and link.offers(wish):
            link.waited_for = version
        return mapped

    def _claim(self, hold: Hold, wish: Wish, stream: StreamRef) -> Link | None:
        """Follow it with `_release` in two `finally`s: Ctrl-C can cut one short, but not both."""
        link = self._checked().current(wish)
        if link is None or not link.claim(hold, wish):
            return None
        stream.check_not_capturing("read a version")
        hold.mapped.storage.track(stream)
        hold.stream = stream
        return link

    def _release(self, hold: Hold) -> None:
        if hold.link is not None and self._born == fork.generation:
            hold.link.release(hold)
            hold.link = None

    def _update(
        self, wish: Wish, targets: Reading, matcher: Matcher, stream: object
    ) -> Update | None:
        ref, hold = stream_for(self._context, stream, targets.named.leaders), Hold()
        try:
            try:
                if (link := self._claim(hold, wish, ref)) is None:
                    return None
                meta, extras = link.plain_values(hold)
                missing, unexpected = self._copy(hold, extras, matcher, ref, stream is not None)
            finally:
                self._release(hold)
        finally:
            self._release(hold)
        targets.finish_loading(extras, (missing, unexpected), None if stream is None else ref)
        new = Update(hold.number, meta, missing, unexpected, hold.epoch)
        self._follower.note_applied(link, hold.version)
        link.note_seen(hold)
        self._follower.refresh()
        return new

    def _copy(
        self,
        hold: Hold,
        extras: dict[str, Any],
        matcher: Matcher,
        stream: StreamRef,
        stream_was_named: bool,
    ) -> tuple[list[str], list[str]]:
        """Returns what was missing, and what was unexpected."""
        targets = matcher.targets
        source = lend(hold, stream, matcher.framework) if matcher.select else hold.mapped
        plan, base = self._plan_for(targets, matcher, source, hold.snapshot), source.storage.ptr
        left = _left(self._follower, hold, plan, matcher, extras)
        if is_fleeting(source.storage):  # or a kill could leave the targets with half a version
            copy = copy_out(source.storage, base, source.nbytes, stream)
            base = copy.memory.ptr + copy.offset
        named, arrays = targets.named, targets.arrays
        staging = self._staged(plan.staged, matcher, stream, base) if plan.staged else None
        others = self._packer.order(stream, named.leaders, stream_was_named)

        def write() -> None:
            plan.moves.enqueue(stream, base, FOREVER, targets.storages)
            if staging is not None:
                staging.write()

        try:
            despite_ctrl_c(write)
        finally:
            written = arrays if plan.written is None else [arrays[n] for n in plan.written]
            frameworks.note_written(written, bool(named.key))
            targets.note_copies_into(stream, others)
        return left

    def _staged(
        self, coming: list[Coming], matcher: Matcher, stream: StreamRef, base: int
    ) -> Staging:
        staging = Staging(matcher, self._packer, stream)
        runs = [_run(staging.stand_in(each.name), each) for each in coming]
        self._packer.prepare(runs, inward=False).enqueue(stream, base, FOREVER)
        try:
            staging.check(FOREVER)
        except ValueError as error:
            raise _mismatch(error) from None
        return staging

    def _plan_for(self, targets: Reading, matcher: Matcher, source: Mapped, snapshot: int) -> _Plan:
        storage, catalog, names, layouts, offsets = source[:5]
        if matcher.select is None:
            chosen, known = None, targets.named.plans(_Plan, (catalog, matcher.options))
        else:  # its views are known by their addresses
            chosen = matcher.choose(names, storage, offsets, layouts)
            options = catalog, storage.ptr, matcher.options_for(chosen)
            known = targets.named.plans(_Plan, options, of=snapshot)
        if not known:
            known.append(self._plan(matcher, targets, source, chosen))
        return known[0]

    def _plan(
        self, matcher: Matcher, targets: Reading, mapped: Mapped, chosen: dict[str, AnyArray] | None
    ) -> _Plan:
        """Each array's offset serves as its `Coming.array`, so tied arrays count as one."""
        places = zip(mapped.names, mapped.offsets, mapped.layouts, strict=True)
        coming = [
            Coming(name, at, 0 if layout.nbytes else -1 - number, layout)
            for number, (name, at, layout) in enumerate(places)
        ]
        if chosen is not None:
            coming = matcher.trace(chosen, coming, mapped.storage, mapped.offsets)
        try:
            matches = matcher.match(coming, mapped.narrowed, whole=True)
            missing, unexpected = matcher.left([matches])
        except ValueError as error:
            raise _mismatch(error) from None
        runs = [
            _run(take.target, take.coming)
            for take in matches.takes
            if take.target is not None and take.coming.layout.nbytes and not take.staged
        ]
        staged = [take.coming for take in matches.takes if take.staged]
        left = set(missing)
        written = [n for n, name in enumerate(targets.named.views) if name not in left]
        moves = self._packer.prepare(runs, inward=False)
        return _Plan(moves, written if left else None, missing, unexpected, staged)

    @contextmanager
    def _lend(
        self, wish: Wish, maker: frameworks.Framework | None, stream: object, timeout: float
    ) -> Iterator[Snapshot]:
        context, deadline = self._context, Deadline(timeout)
        if maker is not None:
            context.admit(maker.name)
        current = None if maker is None else maker.current_stream(context)
        ref = current if stream is None and current else stream_of(context, stream)
        hold = Hold()
        try:
            try:
                link = None
                while link is None:
                    if not self._await(wish, deadline, lambda: None):
                        raise deadline.error(self._follower.awaited(wish))
                    link = self._claim(hold, wish, ref)
                link.check_nothing_was_skipped(hold)
                loan, finished = Loan(hold, ref, maker, *link.plain_values(hold)), False
                try:
                    link.note_seen(hold)
                    self._follower.refresh()
                    yield loan.snapshot
                    finished = self._born == fork.generation
                finally:
                    loan.end(move=finished)
            finally:
                self._release(hold)
        finally:
            self._release(hold)
