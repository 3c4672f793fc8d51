"""The sending end of a channel."""

import itertools
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from xipc._native import ext
from xipc.backend.errors import ClosedError
from xipc.channel.loans import Recheck
from xipc.channel.owner import Channel
from xipc.channel.parts.writer import TransferWriter
from xipc.channel.sender_ring import SenderRing
from xipc.memory import casts
from xipc.memory.array import Array
from xipc.runtime import fork, waking
from xipc.runtime.arguments import flag, integer
from xipc.runtime.deadline import Deadline
from xipc.runtime.exiting import is_failure
from xipc.runtime.hints import FrameworkName, Tree
from xipc.runtime.line import Line
from xipc.sharing import caches
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.stats import Stats
from xipc.transfer import headers
from xipc.transfer.copies import Packer
from xipc.transfer.intake import Intake
from xipc.transfer.outgoing import Outgoing
from xipc.transfer.plan import Recall

if TYPE_CHECKING:
    import torch

_MESSAGE = int(ext.Form.MESSAGE)


class Sender:
    """The sending end of a channel, from `Device.sender`. Threads take turns, a message at a time.

    One that is dropped, or whose name was taken over, is closed when its last receiver has left.
    """

    def __init__(self, channel: Channel) -> None:
        end = channel.ring
        self._ring_end: SenderRing | None = end
        self._channel: Channel | None = channel
        self._policy, self._epoch, self._replaced = end.policy, channel.epoch, False
        self._slots, self._slot_bytes = end.slots, end.slot_bytes
        self._context, self._packer = end.context, Packer(end.context)
        self._line, self._ranks = Line(), itertools.count()
        self._recall = Recall(self._packer, sending=True)
        self._born = fork.generation
        self._reserved: tuple[object, object, Any] = object(), None, None
        """The last reservation's shape, dtype and plan. A loop passes the very same objects."""
        channel.open_for(self, self._let_go)

    def __repr__(self) -> str:
        state = "" if self._ring_end else ", closed"
        return f"<xipc.Sender of {self._slots} x {self.slot_bytes} bytes, {self._policy}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end(cleanly=not is_failure(error))

    def __reduce__(self) -> Any:
        raise TypeError("a Sender cannot be pickled; send its name, and open a receiver")

    @property
    def slots(self) -> int:
        """How many slots are in rotation. It adds others for those that receivers hold on to."""
        return self._slots

    @property
    def slot_bytes(self) -> int:
        """The size of each. Unless that was given, it follows the messages."""
        return end.slot_bytes if (end := self._ring_end) else self._slot_bytes

    @property
    def epoch(self) -> int:
        """A number that differs for each sender. `Message.epoch` repeats it."""
        return self._epoch

    @property
    def receivers(self) -> list[int]:
        """The `Receiver.id` of each one that is connected."""
        return [member.id for member in self._checked().members if member.ready]

    def stats(self) -> Stats:
        """Say what has been sent, and how far behind each receiver is.

        Examples:
            >>> seq = tx.send(torch.ones(2))
            >>> tx.stats().depth
            1
        """
        channel = self._channel
        self._checked()
        assert channel is not None
        return channel.stats()

    def wait_for_receivers(self, n: int, timeout: float | None = None) -> None:
        """Block until enough receivers are connected.

        Args:
            n: How many.
            timeout: Seconds to wait. `None` waits for ever.

        Raises:
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> tx.wait_for_receivers(1, timeout=10)
        """
        n = integer("n", n)
        Deadline(timeout).poll(lambda: len(self.receivers) >= n, f"{n} receiver(s)", longest=0.02)

    def disconnect(self, receiver: int) -> None:
        """Stop waiting for a receiver, whose next receive raises `PeerLostError`.

        What it holds stays valid. Another thread may call this while one is blocked in a send.

        Args:
            receiver: Its id, from `receivers`.

        Examples:
            >>> tx.disconnect(rx.id)
        """
        end, number = self._checked(), integer("receiver", receiver)
        for member in end.members:
            if member.id == number and not member.ignored:
                end.disconnect(member)

    @overload
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> AbstractContextManager[Array]: ...
    @overload
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: Literal["torch"] = ...,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> "AbstractContextManager[torch.Tensor]": ...
    @overload
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = ...,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> AbstractContextManager[Any]: ...
    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: FrameworkName | None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> AbstractContextManager[Any]:
        """Lend a slot to fill in place, in a `with` block. It is sent unless the block raises.

        The array ends with the block. If a view of it is kept for longer, a copy is sent.

        Args:
            shape: An int, or a tuple of them.
            dtype: A name such as `"bfloat16"`, or a framework's dtype.
            meta: Plain values that go with it.
            framework: Whose arrays to give. `None` gives `xipc.Array`.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for a free slot.

        Raises:
            ValueError: The array is larger than the `slot_bytes` that were given.
            DriverError: There is no memory for a slot of its size.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> with tx.reserve((2, 2), "uint8", framework="torch") as out:
            ...     out[:] = 7
        """
        end, (last_shape, last_dtype, plan) = self._ring_end or self._checked(), self._reserved
        if shape is not last_shape or dtype is not last_dtype:
            shape = tuple(shape) if type(shape) is list else shape
            plan = headers.one_array(shape, dtype)
            if (nbytes := plan[0][0].nbytes) > end.most_bytes:
                raise end.too_large(nbytes)
            self._reserved = shape, dtype, plan
        return end.reserve(plan, meta, framework, stream, timeout)

    def send(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> int:
        """Copy an array, or a small tree of them, into a slot.

        Arrays arrive contiguous, on the ring's device. For a framework's CPU array, the call waits
        for the copy. It is quickest for up to 16 contiguous arrays of one framework, on its
        current stream.

        Args:
            obj: What to send.
            meta: Plain values that go with it.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds to wait for a free slot.

        Returns:
            The message's number, counted from 1.

        Raises:
            ValueError: It is larger than the `slot_bytes` that were given.
            DriverError: There is no memory for a slot of its size.
            PeerLostError: There is no receiver, and the channel requires one.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> tx.send({"pixels": torch.ones(4)}, meta={"camera": 2})
            1
        """
        flat, end = tree.flatten(obj), self._ring_end or self._checked()
        if stream is None and (seq := end.send(*flat, meta, timeout, True)):
            return seq
        with ext.traced("xipc.send"):
            return self._deliver(self._read(flat, meta, stream), Deadline(timeout), True)

    async def send_async(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> int:
        """As `send`, without blocking the event loop while the ring is full.

        Examples:
            >>> asyncio.run(tx.send_async(torch.ones(4)))
            1
        """
        end, deadline, flat = self._checked(), Deadline(timeout), tree.flatten(obj)
        at_once = stream is None and self._line.is_empty() and not ext.driver_may_stall()
        if at_once and (seq := end.send(*flat, meta, timeout, False)):
            return seq
        try:
            with ext.traced("xipc.send"):
                message = self._read(flat, meta, stream)  # now: tasks may change the current stream
                return await self._deliver_async(end, message, deadline)
        finally:
            end.stop_waiting()

    def send_all(
        self,
        named_arrays: Any,
        meta: Any = None,
        dtype: Any = None,
        direct: bool = False,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> None:
        """Send weights of any total size, to `Receiver.recv_into` or `Receiver.recv_all`.

        Args:
            named_arrays: A mapping, a PyTorch module, a TensorDict, or `(name, array)` pairs.
            meta: Plain values that go with it.
            dtype: Casts the arrays that are float32, bfloat16 or float16 to this one of the three.
                Or a function of a name and an array, as for `Device.publisher`.
            direct: Receivers copy straight from these arrays. The call returns when all have
                finished.
            stream: The stream to work in. By default, the current one of the framework in use.
            timeout: Seconds for the whole transfer.

        Raises:
            ValueError: The policy of the channel, or of a receiver, is not `"block"`.
            PeerLostError: The last receiver went in the middle of it.
            WaitTimeoutError: The time-out passed.

        Examples:
            >>> tx.send_all(model, meta={"step": 9})
            >>> rx.recv_into(engine)
            {'step': 9}
        """
        fork.check(self._born)
        recheck = Recheck() if direct is True else None

        def look_ahead() -> None:
            if recheck and (end := self._ring_end):
                end.lender.look_ahead(recheck)

        choice = casts.parse_choice(dtype)
        with Intake(
            self._context, named_arrays, stream, choice, self._recall, look_ahead
        ) as intake:
            end = self._checked()
            flag("direct", direct)
            deadline, encoded = Deadline(timeout), headers.encode_meta(meta, 0)
            extras = headers.encode_extras(intake.extras, len(encoded))
            if intake.reading is not None and (not direct or end.would_wait()):
                intake.reading.hold()
            with ext.traced("xipc.send_all"), end.turn(deadline):
                writer = TransferWriter(end, self._packer, intake, stream, deadline)
                writer.send(encoded, extras, recheck)

    def release_mappings(self, timeout: float | None = 30.0) -> None:
        """Have receivers unmap the arrays of `send_all(direct=True)`, and wait until they have.

        A framework can then give that memory back. The next direct transfer maps it again.

        Args:
            timeout: Seconds to wait. `None` waits for ever.

        Raises:
            WaitTimeoutError: It names the receiver that did not answer.

        Examples:
            >>> tx.release_mappings()
        """
        end, deadline = self._checked(), Deadline(timeout)
        with end.turn(deadline):
            end.lender.forget()
        caches.empty(end.context, deadline)

    def close(self) -> None:
        """End the channel. Receivers get what was sent, and then their iteration ends.

        It waits for its stream to finish the messages. Leaving a `with` by an exception other than
        `sys.exit(0)` breaks the channel instead, and receivers get `PeerLostError`.

        Raises:
            PeerLostError: Some messages were taken by nobody, and no receiver joined within 5 s.
            WaitTimeoutError: Its stream made no progress for 60 s.

        Examples:
            >>> tx.close()
            >>> list(rx)
            []
        """
        self._end(cleanly=True)

    def _read(self, flat: tree.Flat, meta: Tree, stream: object) -> Outgoing:
        end = self._checked()
        message = Outgoing(end.context, self._packer, flat, stream, "send")
        if message.nbytes > end.most_bytes:
            raise end.too_large(message.nbytes)
        message.meta = headers.encode_meta(meta, len(message.body))
        return message

    def _deliver(self, message: Outgoing, whole: Deadline, patient: bool) -> int:
        """Returns the message's number; or 0, if it would have to wait and is not `patient`."""
        end, stream = self._checked(), message.stream
        deadline = whole if patient else Deadline(whole.timeout)
        with end.turn(deadline, patient, not patient and message.holds_the_caller) as ours:
            if not ours:
                return 0
            slot, address = end.acquire(message.nbytes, stream, deadline, patient)
            if not patient and end.awaits_mappings(whole):
                return 0
            message.copy_to(address, deadline)
            seq = end.publish(slot, stream, _MESSAGE, message.body, message.meta)
            end.sent_bytes += message.nbytes
            return seq

    async def _deliver_async(self, end: SenderRing, message: Outgoing, deadline: Deadline) -> int:
        on_the_cpu, rank = message.holds_the_caller, next(self._ranks)
        step = partial(end.blockers, on_the_cpu)
        while True:
            await self._line.until(step, deadline, end.awaited, rank=rank)
            if end.awaits_mappings(deadline) or not self._line.is_empty():
                await self._line.in_turn(partial(end.until_mapped, deadline), deadline, rank)
            if on_the_cpu and (abandoned := end.abandoned()):
                stream_of_last, attempt = abandoned
                await waking.until_callable(stream_of_last, True, deadline)
                end.settle(attempt)
            await waking.until_callable(message.stream, on_the_cpu, deadline)
            if seq := self._deliver(message, deadline, False):
                return seq

    def _end(self, cleanly: bool) -> None:
        if (channel := self._channel) is not None:
            channel.end(cleanly)
        self._let_go()

    def _let_go(self) -> None:
        if (channel := self._channel) is not None:
            self._replaced, self._slot_bytes = channel.replaced, channel.ring.slot_bytes
        self._ring_end = None
        self._channel = None

    def _checked(self) -> SenderRing:
        end = self._ring_end
        if end is None:
            why = ": its name was exported again, and its last receiver has left"
            raise ClosedError(f"this Sender is closed{why if self._replaced else ''}")
        if self._born != fork.generation:
            raise fork.inherited()
        return end
