"""The receiving end of a channel."""

import sys
import weakref
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, overload

from xipc._native import ext
from xipc.backend.errors import (
    ClosedError,
    WaitTimeoutError,
    XipcError,
)
from xipc.channel.parts.reader import Arrival, TransferReader
from xipc.channel.parts.unpack import Unpacker
from xipc.channel.parts.views import Transfer, Views, end_soon_if_left, give_way
from xipc.channel.receiver_ring import ReceiverRing
from xipc.memory import frameworks
from xipc.memory.array import Array
from xipc.memory.views import Reader, stream_for
from xipc.runtime import fork, waking
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, FrameworkName, Tree, Weights
from xipc.runtime.line import Line
from xipc.service.failures import text_of
from xipc.service.iteration import Messages
from xipc.service.waiting import Doorbell, Waitable, until
from xipc.sharing.protocol.messages import malformed
from xipc.transfer import headers
from xipc.transfer.copies import Packer
from xipc.transfer.matching import Matcher, Select
from xipc.transfer.plan import Recall, targets_in

if TYPE_CHECKING:
    import torch

Message = ext.Message


class Receiver(Waitable, Generic[Data]):
    """The receiving end of a channel, from `Device.receiver`. Each message goes to one thread.

    `for msg in rx` and `async for msg in rx` stand for `rx.messages()`. To have `msg.data` checked,
    say what is sent: `rx: xipc.Receiver[torch.Tensor] = dev.receiver(name)`.
    """

    def __init__(self, end: ReceiverRing) -> None:
        self._ring_end: ReceiverRing | None = end
        self._id = end.id
        ask = partial(end.row.store, ext.ROW_ARMED, 1)
        self._doorbell: Doorbell | None = Doorbell(end.peek, end.bell, end.filled.cell, ask)
        # Its arrays can keep the lease alive, but once it is gone it must not hold the sender up.
        self._leaving = end.context.reaper.retirer.when_dropped(self, {}, end.leave)
        self._packer = Packer(end.context)
        end.watch_for_failure(self)
        self._recall = Recall(self._packer, sending=False)
        self._born = fork.generation
        self._line = Line()
        self._in_a_with = False
        self._selected = False
        """Whether someone has its `fileno`, which must then be kept up to date."""
        self._transfer: weakref.ref[Transfer] | None = None
        self._paused: tuple[Tree, dict[str, Tree], list[bytes]] = None, {}, []
        """The meta, extra state and preamble of a `recv_into` that timed out before any write."""
        self._left: tuple[list[str], list[str]] = [], []

    def __repr__(self) -> str:
        return f"<xipc.Receiver {self._id}{'' if self._ring_end else ', closed'}>"

    def __enter__(self) -> Self:
        self._in_a_with = True
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)

    def __reduce__(self) -> Any:
        raise TypeError("a Receiver cannot be pickled; open one in each process")

    def __iter__(self) -> Iterator[ext.Message[Data]]:
        return iter(self.messages())

    def __aiter__(self) -> AsyncIterator[ext.Message[Data]]:
        return aiter(self.messages())

    @property
    def id(self) -> int:
        """Its number in `Sender.receivers`."""
        return self._id

    @property
    def dropped(self) -> int:
        """How many messages it has skipped under `latest`, or were no longer kept for it."""
        return self._checked().dropped

    @property
    def missing(self) -> list[str]:
        """The arrays for which the last `recv_into` that succeeded had nothing."""
        return self._left[0][:]

    @property
    def unexpected(self) -> list[str]:
        """The sender's arrays that the last `recv_into` that succeeded did not take."""
        return self._left[1][:]

    def fileno(self) -> int:
        """Give a file descriptor for `select` and event loops, readable when there may be news.

        That includes the channel's end or failure. Call `poll` to find out; do not read from it.

        Examples:
            >>> seq = tx.send(torch.ones(2))
            >>> select.select([rx], [], [], 10)[0] == [rx]
            True
        """
        end = self._checked()
        self._selected = True
        self._update_fd()
        return end.bell.fileno()

    def poll(self, timeout: float | None = 0) -> Literal["message", "transfer"] | None:
        """Say what comes next, without taking it.

        Args:
            timeout: Seconds to wait. `None` waits for ever.

        Returns:
            `"message"`, `"transfer"`, or `None` if nothing has come in time.

        Raises:
            EndOfStreamError: The channel has ended.
            PeerLostError: The sender has died or failed.

        Examples:
            >>> seq = tx.send(torch.ones(2))
            >>> rx.poll(timeout=10)
            'message'
        """
        end, deadline = self._checked(), Deadline(timeout)
        self._hurry_transfer()
        try:
            form = until(end.peek, deadline, str)
        except WaitTimeoutError:
            self._update_fd()
            return None
        if form not in (ext.Form.MESSAGE, ext.Form.BEGIN):
            raise end.wrong_form(form)
        return "message" if form == ext.Form.MESSAGE else "transfer"

    def recv(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> ext.Message[Data]:
        """Take the next message, once its sender's stream has finished it.

        Use it in a `with`, or release it. Several may be held, and released in any order and on any
        thread.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait. `None` waits for ever.
            stream: The stream to work in. By default, the current one of the framework in use.

        Raises:
            EndOfStreamError: The sender has closed, and every message has been taken.
            PeerLostError: The sender has died, failed or disconnected this receiver.
            ValueError: The framework refuses the message, which is then still the next; or the
                caller itself holds the messages that keep the next from coming.
            DriverError: There is no memory left, because of the arrays that this receiver keeps.
                The message is then still the next.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> seq = tx.send(torch.arange(3))
            >>> with rx.recv("torch") as msg:
            ...     msg.data.tolist()
            [0, 1, 2]
        """
        end = self._ring_end or self._checked()
        end.user, message = None if self._in_a_with else ext.run_at(1), None
        try:
            if self._transfer is None and not self._selected:
                return end.recv(framework, timeout, stream)
            self._give_up_transfer()
            message = end.recv(framework, timeout, stream)
            self._update_fd()
            return message
        except BaseException:
            end.user = None
            end.put_back(message)
            raise

    async def recv_async(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> ext.Message[Data]:
        """As `recv`, without blocking the event loop. It can be cancelled.

        Examples:
            >>> seq = tx.send(torch.ones(2))
            >>> asyncio.run(rx.recv_async("torch")).release()
        """
        end, deadline, task = self._checked(), Deadline(timeout), id(waking.running_task())
        route, doorbell = end.route(framework, stream), self._doorbell
        assert doorbell is not None
        got: ext.Message[Data] | None = None

        def step() -> "ext.Message[Data] | list[waking.Blocker]":
            self._give_up_transfer()
            return end.try_recv(route, deadline, task)

        try:
            with ext.traced("xipc.recv"):
                if (end.on_host and not route.stream.inline) or ext.driver_may_stall():
                    drained = end.on_host and bool(framework)
                    await waking.until_callable(route.stream, drained, deadline)
                got = await self._line.until(step, deadline, end.awaited, doorbell.sleep)
            end.user = ext.run_at(1) or end.user
            self._update_fd()
            return got
        except BaseException:
            end.put_back(got)
            raise

    def messages(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Messages[ext.Message[Data]]:
        """Iterate with `for` or `async for`, until the sender closes.

        Each message is released when the next is asked for. Other errors are those of `recv`.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds to wait for each message.
            stream: The stream to work in. By default, the current one of the framework in use.

        Examples:
            >>> seq = tx.send(torch.ones(2), meta="only")
            >>> tx.close()
            >>> [msg.meta for msg in rx.messages("torch")]
            ['only']
        """
        return Messages(self.recv, self.recv_async, framework, timeout, stream)

    def recv_into(
        self,
        named_arrays: Any,
        cast: bool = False,
        strict: bool = True,
        *,
        select: Select | None = None,
        stream: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Copy the next `Sender.send_all` into your own arrays, in place.

        An error has `.written` and `.damaged`, the names of those arrays. After a time-out with
        neither, the same transfer is still to come.

        Args:
            named_arrays: A mapping, a PyTorch module or a TensorDict.
            cast: Accept any of float32, bfloat16 and float16 into any other, unless that widens
                what the sender narrowed.
            strict: If false, a name may be on one side only, and is then listed in `missing` or
                `unexpected`.
            select: Gets stand-ins for the sender's named arrays, and returns named views of them to
                take in their place.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds for the whole transfer.

        Returns:
            The transfer's `meta`.

        Raises:
            MismatchError: A name, shape or dtype differs, or arrays that share memory would get
                different values.
            PeerLostError: The sender died or failed.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> tx.send_all(model)
            >>> rx.recv_into(engine)
            >>> engine.weight.equal(model.weight)
            True
        """
        try:
            with ext.traced("xipc.recv_into"):
                deadline = Deadline(timeout)
                return self._recv_into(named_arrays, select, cast, strict, stream, deadline)
        except (ValueError, XipcError) as error:
            for names in ("written", "damaged"):
                vars(error).setdefault(names, [])
            raise

    @overload
    def recv_all(
        self, framework: None = None, timeout: float | None = None, *, stream: object = None
    ) -> Transfer[Array]: ...
    @overload
    def recv_all(
        self,
        framework: Literal["torch"] = ...,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> "Transfer[torch.Tensor]": ...
    @overload
    def recv_all(
        self,
        framework: FrameworkName | None = ...,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Transfer[Any]: ...
    def recv_all(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Transfer[Any]:
        """Take the next `Sender.send_all` as `(name, array)` pairs. The result also has `.meta`.

        Args:
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            timeout: Seconds for the whole transfer.
            stream: The stream to work in. By default, the current one of the framework in use.

        Raises:
            PeerLostError: The sender died or failed.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> tx.send_all(model)
            >>> [name for name, array in rx.recv_all("torch")]
            ['weight', 'bias']
        """
        end, deadline = self._checked(), Deadline(timeout)
        route = end.route(framework, stream)
        turn = self._begin_transfer(end, route, deadline)
        try:
            meta, reader = self._read_beginning(end, route, deadline, [])
            arrays = iter(Views(reader, self._packer))
            transfer = Transfer(meta, reader, arrays, turn, self._update_fd)
            self._transfer, end.user = weakref.ref(transfer), ext.run_at(1)
        except BaseException:
            turn.end()
            raise
        return transfer

    def close(self) -> None:
        """Leave the channel. Messages and arrays that it has given out stay valid.

        It declines what it has not read, unless an exception is being handled.

        Examples:
            >>> rx.close()
        """
        self._end(sys.exception())

    def _end(self, error: BaseException | None) -> None:
        if (end := self._ring_end) is not None and self._born == fork.generation:
            end.user_failed = text_of(error) is not None
            if not end.user_failed:
                end.row.store(ext.ROW_RETIRED, 1)
            end.leave()  # first, so that after Ctrl-C another close, or dropping it, still does
            self._leaving.release = None
            end.context.reaper.retirer.start(self._leaving)
        self._ring_end = self._doorbell = None

    def _checked(self) -> ReceiverRing:
        fork.check(self._born)
        if (end := self._ring_end) is None:
            raise ClosedError("this Receiver is closed")
        return end

    def _ringer(self) -> Doorbell | None:
        fork.check(self._born)
        self._hurry_transfer()
        return self._doorbell

    def _update_fd(self) -> None:
        if self._selected and (doorbell := self._doorbell):
            doorbell.set_bell()

    def _recv_into(
        self,
        weights: Weights,
        select: Select | None,
        cast: bool,
        strict: bool,
        stream: object,
        deadline: Deadline,
    ) -> Tree:
        end = self._checked()
        targets = self._recall.read(Reader(end.context, stream), targets_in(weights))
        matcher, named = Matcher(targets, select, cast, strict, "the sender"), targets.named
        targets.hold()
        ref = stream_for(end.context, stream, named.leaders)
        route = ext.Route(None, ref)
        with self._begin_transfer(end, route, deadline):
            plan = named.plans(Arrival, matcher.options)
            meta, reader = self._read_beginning(end, route, deadline, plan)
            others = self._packer.order(ref, named.leaders, stream is not None)
            unpacker = Unpacker(reader, matcher, self._packer)
            try:
                unpacker.run(partial(frameworks.note_written, targets.arrays, bool(named.key)))
            except WaitTimeoutError:
                if reader.preamble is not None:
                    self._paused, end.paused = (meta, reader.extras, reader.preamble), True
                raise
            finally:
                targets.note_copies_into(ref, others)
            self._left, end.user = unpacker.left, ext.run_at(2)
        self._update_fd()
        targets.finish_loading(reader.extras, unpacker.left, None if stream is None else ref)
        return meta

    def _give_up_transfer(self) -> None:
        """End this thread's unfinished `recv_all`. Another thread's ends once it lies unused."""
        ref = self._transfer
        transfer = None if ref is None else ref()
        if (transfer is None or give_way(transfer)) and self._transfer is ref:
            self._transfer = None

    def _hurry_transfer(self) -> None:
        """As `_give_up_transfer`, but for `poll` and `wait`, which spare this thread's own."""
        ref = self._transfer
        if ref is not None and (transfer := ref()) is not None:
            end_soon_if_left(transfer)

    def _begin_transfer(self, end: ReceiverRing, route: ext.Route, deadline: Deadline) -> ext.Turn:
        if end.backlog:
            raise ValueError('this receiver has policy="latest", which carries no transfers')
        self._give_up_transfer()
        return end.begin_transfer(route, deadline)

    def _read_beginning(
        self, end: ReceiverRing, route: ext.Route, deadline: Deadline, plan: list[Arrival]
    ) -> tuple[Tree, TransferReader]:
        if end.paused:
            (meta, extras, preamble), self._paused, end.paused = self._paused, (None, {}, []), False
        else:
            if (taken := end.take_part(route, deadline, ext.Form.BEGIN)) is None:
                raise malformed("a transfer's beginning that changed")
            end.tidy()
            meta, extras = headers.decode_meta(taken[3]), headers.decode_extras(taken[2])
            preamble = []
        return meta, TransferReader(end, route, deadline, plan, preamble, extras)
