"""The trainer's end: taking a snapshot of the weights for each version."""

import threading
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from xipc._native import ext
from xipc.backend.errors import ClosedError, DriverError
from xipc.memory import casts
from xipc.memory.views import stream_for
from xipc.runtime import fork
from xipc.runtime.arguments import integer
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.exiting import is_failure
from xipc.runtime.interrupts import holding
from xipc.runtime.lifetime import StreamMarker, StreamRef, keep_alive, lead
from xipc.sharing.protocol.stats import Stats
from xipc.transfer.copies import Moves, Packer, Run
from xipc.transfer.intake import Intake
from xipc.transfer.placement import place
from xipc.transfer.plan import NamedArrays, Reading, Recall, Sharded
from xipc.weights import pages
from xipc.weights.snapshot import Filling
from xipc.weights.versions import Versions


class _Plan(NamedTuple):
    catalog: bytes
    nbytes: int
    moves: Moves
    gathers: list[Run]


class Publisher:
    """The trainer's end of a weight sync, from `Device.publisher`. Threads take turns.

    A second publisher of its name in this process closes it. One that is dropped closes when it has
    no subscribers.
    """

    def __init__(self, context: Context, versions: Versions | None, dtype: casts.Choice) -> None:
        """With no `versions`, it only takes part in gathers."""
        self._context, self._versions, self._dtype = context, versions, dtype
        self._packer = Packer(context)
        self._recall = Recall(self._packer, sending=True)
        self._turn, self._publishing = threading.RLock(), False
        self._stream: StreamRef | None = None
        """The stream of the last publish. The next follows it, so that versions land in order."""
        self._count = self._version = self._last_nbytes = 0
        self._epoch = versions.epoch if versions else 0
        self._closed, self._born = False, fork.generation
        if versions is not None:
            versions.open_for(self)

    def __repr__(self) -> str:
        return f"<xipc.Publisher at version {self._version}{', closed' if self._closed else ''}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end(cleanly=not is_failure(error))

    def __reduce__(self) -> Any:
        raise TypeError("a Publisher cannot be pickled; send its name, and open a subscriber")

    @property
    def version(self) -> int:
        """What the last `publish` returned, or 0."""
        return self._version

    @property
    def epoch(self) -> int:
        """A number that differs for each publisher. `Update.epoch` repeats it."""
        return self._epoch

    @property
    def subscribers(self) -> list[int]:
        """The `Subscriber.id` of each one that is connected."""
        versions = self._checked()
        return [member.id for member in versions.subscribers()] if versions else []

    def stats(self) -> Stats:
        """Say what has been published, and how many versions each subscriber is behind.

        Examples:
            >>> version = pub.publish(model)
            >>> pub.stats().count
            1
        """
        versions = self._checked()
        return versions.stats() if versions else Stats(self._count, 0, 0, [], 0, 0, 0)

    def publish(
        self,
        weights: Any,
        meta: Any = None,
        *,
        version: int | None = None,
        stream: object = None,
        timeout: float | None = None,
    ) -> int:
        """Take a snapshot of the weights, in stream order. Later work may change them.

        Subscribers see the version when it is whole. The call waits only while no snapshot is free.

        Args:
            weights: A mapping, a PyTorch module, a TensorDict, or `(name, array)` pairs.
            meta: Plain values that go with it.
            version: Your own number for it, such as the step. It must be above the last.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for a free snapshot.

        Returns:
            The version. By default it is one above the last, and the first is 1.

        Raises:
            WaitTimeoutError: It names the subscribers that are still reading.
            DriverError: The memory has run out. It names the subscribers that keep old versions.
            ValueError: An array is on another GPU, the stream is being captured, or the version
                does not rise.

        Examples:
            >>> pub.publish(model, meta={"step": 100})
            1
        """
        fork.check(self._born)
        with (
            ext.traced("xipc.publish"),
            Intake(self._context, weights, stream, self._dtype, self._recall) as intake,
        ):
            deadline, header = Deadline(timeout), pages.header_of(meta, intake.extras)
            return holding(
                self._turn,
                deadline,
                "another thread's publish",
                lambda: self._publish(intake, version, header, stream, deadline),
            )

    def release(self, timeout: float | None = 30.0) -> None:
        """Give back every snapshot's memory. There is no version until the next `publish`.

        It waits for those who are reading. Arrays that a subscriber keeps still hold their memory.

        Args:
            timeout: Seconds to wait for the readers, and for subscribers to unmap the memory.

        Raises:
            WaitTimeoutError: It names the subscriber. If that was still reading, every version is
                still on offer.

        Examples:
            >>> version = pub.publish(model)
            >>> pub.release()
            >>> pub.stats().used_bytes
            0
        """
        deadline = Deadline(timeout)

        def release() -> None:
            if (versions := self._idle()) is not None:
                versions.release(deadline)

        fork.check(self._born)
        holding(self._turn, deadline, "another thread's publish", release)

    def close(self) -> None:
        """End it. Subscribers can still take the last version, and then get `EndOfStreamError`.

        It waits for the stream to finish that version, and up to 5 s for subscribers to map it. A
        process that exits without closing waits likewise.

        Raises:
            WaitTimeoutError: A subscriber will not get the last version: it did not answer, or the
                stream finished no version in 60 s. The Publisher is closed all the same.

        Examples:
            >>> pub.close()
        """
        self._end(cleanly=True)

    def _end(self, cleanly: bool) -> None:
        versions, self._versions, self._closed = self._versions, None, True
        if versions is not None:
            versions.end(cleanly)

    def _checked(self) -> Versions | None:
        fork.check(self._born)
        versions = self._versions
        if self._closed:
            raise ClosedError("this Publisher is closed")
        if versions is not None:
            versions.check_open()
        return versions

    def _idle(self) -> Versions | None:
        versions = self._checked()
        if self._publishing:
            raise ValueError("this thread is in the middle of another publish of this Publisher")
        return versions

    def _next_number(self, versions: Versions | None, asked: int | None) -> int:
        count, last = versions.last[:2] if versions else (self._count, self._version)
        if asked is None:
            return last + 1
        if (number := integer("version", asked, pages.NUMBER_LIMIT)) <= last and count:
            raise ValueError(f"versions must rise, and {number} is not above the last, {last}")
        return number

    def _publish(
        self,
        intake: Intake,
        version: int | None,
        header: pages.Header,
        stream: object,
        deadline: Deadline,
    ) -> int:
        versions, reading = self._idle(), intake.reading
        label = pages.Label(self._next_number(versions, version), header)
        try:
            self._publishing = True
            if versions is None:
                intake.gather_the_rest()
                self._count, self._version = self._count + 1, label.number
                return self._version
            ref = stream_for(self._context, stream, reading.named.leaders if reading else ())
            ref.check_not_capturing("publish")
            if self._stream is not None and self._stream.key != ref.key:
                StreamMarker(self._stream).wait_on(ref, deadline)
            self._stream = ref
            if reading is None:
                self._from_generator(versions, intake, label, ref, deadline)
            else:
                self._from_arrays(
                    versions, intake, reading, label, ref, stream is not None, deadline
                )
            self._version = label.number
            return self._version
        except DriverError as error:
            if versions is None or not (keepers := versions.who_keeps()):
                raise
            raise DriverError(f"cannot publish: {str(error).rstrip('.')}; {keepers}") from None
        finally:
            self._publishing = False

    def _from_generator(
        self,
        versions: Versions,
        intake: Intake,
        label: pages.Label,
        stream: StreamRef,
        deadline: Deadline,
    ) -> None:
        memory = versions.take(False, deadline, lambda: None)
        filling = Filling(memory, self._packer, stream, deadline)
        try:
            if self._last_nbytes:
                memory.reserve(stream, self._last_nbytes)
            intake.copy_into(filling, self._packer)
            memory.reserve(filling.stream, filling.used)
            self._last_nbytes = filling.used
            versions.commit(memory, filling.catalog(), label, filling.stream)
        except BaseException:
            versions.put_back(memory, filling.begun)
            raise
        finally:
            self._stream = filling.stream

    def _from_arrays(
        self,
        versions: Versions,
        intake: Intake,
        reading: Reading,
        label: pages.Label,
        stream: StreamRef,
        stream_was_named: bool,
        deadline: Deadline,
    ) -> None:
        named, others = reading.named, list[StreamRef]()
        if not (known := named.plans(_Plan, intake.casting)):
            known.append(self._plan(named, intake))
        plan = known[0]
        may_overtake = not (plan.gathers or plan.moves.holds_the_caller)
        memory = versions.take(may_overtake, deadline, reading.hold)
        base = None
        try:
            base = memory.reserve(stream, plan.nbytes)
            others = self._packer.order(stream, named.leaders, stream_was_named)
            plan.moves.enqueue(stream, base, deadline, reading.storages)
            for run in plan.gathers:
                with intake.whole(run.view, stream) as view:
                    if run.nbytes:
                        moves = self._packer.prepare([replace(run, view=view)], inward=True)
                        moves.enqueue(stream, base, deadline)
            versions.commit(memory, plan.catalog, label, stream)
        except BaseException:
            versions.put_back(memory, written=base is not None)
            raise
        finally:
            keep_alive(stream, reading.hold())
            lead(stream, others)

    def _plan(self, named: NamedArrays, intake: Intake) -> _Plan:
        layouts, ties = intake.as_sent()
        distinct = [name for name in layouts if name not in ties]
        starts, used = place(layouts[name].nbytes for name in distinct)
        offsets, runs, gathers = dict(zip(distinct, starts, strict=True)), [], []
        for name, offset in offsets.items():
            run = Run(named.views[name], offset, layouts[name], 0, layouts[name].nbytes)
            if type(run.view) is Sharded:
                gathers.append(run)
            elif run.nbytes:
                runs.append(run)
        every_offset = [offsets[ties.get(name, name)] for name in layouts]
        catalog = pages.encode_catalog(list(layouts), list(layouts.values()), every_offset)
        return _Plan(catalog, used, self._packer.prepare(runs, inward=True), gathers)
