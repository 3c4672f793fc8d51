"""The receiving end of a channel."""

from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from xipc.backend.errors import (
    ClosedError,
    EndOfStreamError,
    InvalidHandleError,
    WaitTimeoutError,
    XipcError,
)
from xipc.channel import headers
from xipc.channel.receiver_ring import ReceiverRing
from xipc.channel.ring import Form, catching_up
from xipc.channel.transfer.copies import Packer
from xipc.channel.transfer.plan import Recall
from xipc.channel.transfer.receive import TransferReader
from xipc.memory import frameworks
from xipc.memory.copying import note_writes
from xipc.memory.views import Reader
from xipc.runtime import fork
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import StreamRef, keep_alive, lead
from xipc.sharing.protocol import tree
from xipc.sharing.protocol.messages import malformed

_MESSAGE = int(Form.MESSAGE)
_TRANSFER_NEXT = "a transfer comes next; take it with recv_into or recv_all"


class Message:
    """`data` lies in a slot, and is valid for work that is enqueued before `release`."""

    __slots__ = ("_ring_end", "_slot", "data", "meta", "seq")

    def __init__(self, end: ReceiverRing, slot: int, seq: int) -> None:
        self._ring_end, self._slot, self.seq = end, slot, seq
        self.data: Any = None
        self.meta: Any = None

    def __repr__(self) -> str:
        return f"<xipc.Message {self.seq}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def release(self) -> None:
        """Give the slot back, once the work now on the message's stream has finished."""
        end = self._ring_end
        if self._slot in end.held:
            fork.check(end.ring.context.reaper.born)
            end.release(self._slot, self.seq)
        self.data = None

    def confirm(self, timeout: float | None = None) -> None:
        """Wait until the sender has finished writing it. Raises `PeerLostError` if it never did."""
        self._ring_end.confirm(self.seq, Deadline(timeout))


class Receiver:
    """Made by `Device.receiver`. One thread at a time may receive; any may release or close."""

    def __init__(self, end: ReceiverRing) -> None:
        self._ring_end: ReceiverRing | None = end
        self._id = end.id
        self._packer = Packer(end.ring.context)
        self._recall = Recall(self._packer, "receive into")
        self._born = fork.generation
        self._transfer: Generator[tuple[str, Any], None, None] | None = None
        self._paused: tuple[Any, list[bytes]] | None = None
        """The meta and preamble of a transfer whose `recv_into` timed out before any write."""

    def __repr__(self) -> str:
        return f"<xipc.Receiver {self._id}{'' if self._ring_end else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Receiver cannot be pickled; open one in each process")

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages())

    def __aiter__(self) -> AsyncIterator[Message]:
        return aiter(self.messages())

    @property
    def id(self) -> int:
        """Its number in `Sender.receivers`."""
        return self._id

    @property
    def dropped(self) -> int:
        """How many messages the policy `latest` has skipped for this receiver."""
        return self._checked().dropped

    def recv(
        self, framework: str | None = None, timeout: float | None = None, *, stream: object = None
    ) -> Message:
        """The next message, ready in `stream`'s order. Release it, or use it in a `with`."""
        end = self._checked()
        ring, deadline = end.ring, FOREVER if timeout is None else Deadline(timeout)
        maker = None if framework is None else frameworks.named(framework)
        ref = ring.stream(stream, maker)
        slot, seq, body, meta = self._take(end, _MESSAGE, ref, deadline)
        message = Message(end, slot, seq)
        try:
            layouts, offsets, skeleton = headers.decode_body(body, ring.slot_bytes)
            end.uses[slot] = use = ring.use(ref, maker, layouts, deadline)
            base = slot * ring.stride
            if skeleton is None:
                message.data = ring.array(use, base + offsets[0], layouts[0], maker)
            else:
                places = zip(offsets, layouts, strict=True)
                arrays = [
                    ring.array(use, base + offset, layout, maker) for offset, layout in places
                ]
                message.data = tree.rebuild(skeleton[0], arrays)
            if meta:
                message.meta = headers.decode_meta(meta)
        except InvalidHandleError:  # no other try would read it either
            message.release()
            raise
        except BaseException:
            end.put_back(slot)
            raise
        return message

    async def recv_async(
        self, framework: str | None = None, timeout: float | None = None, *, stream: object = None
    ) -> Message:
        """Like `recv`, without blocking the event loop. It can be cancelled."""
        ring, deadline = self._checked().ring, Deadline(timeout)
        ref = ring.stream(stream, None)
        on_the_cpu = ring.on_host and (framework is not None or ref.inline)
        caught_up = catching_up(ref, on_the_cpu)
        await deadline.poll_async(
            lambda: self._ready_or_stuck(on_the_cpu) and caught_up(), "a message of the channel"
        )
        return self.recv(framework, timeout, stream=stream)

    def messages(
        self, framework: str | None = None, timeout: float | None = None, *, stream: object = None
    ) -> "Messages":
        """For `for` and `async for`. Each message is released when the next is asked for."""
        return Messages(self, {"framework": framework, "timeout": timeout, "stream": stream})

    def recv_into(
        self,
        named_arrays: Mapping[str, Any] | Iterable[tuple[str, Any]],
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> Any:
        """Copy the next `send_all` into these arrays, in `stream`'s order. Returns its `meta`.

        An error has `.written` and `.damaged`, the names of those arrays. After a time-out with
        neither, the same transfer is still to come.
        """
        try:
            return self._recv_into(named_arrays, stream, Deadline(timeout))
        except (ValueError, XipcError) as error:
            for names in ("written", "damaged"):
                vars(error).setdefault(names, [])
            raise

    def recv_all(
        self, framework: str | None = None, timeout: float | None = None, *, stream: object = None
    ) -> "Transfer":
        """The next `send_all`, as `(name, array)` pairs. Each array is valid until the next."""
        end = self._checked()
        maker = None if framework is None else frameworks.named(framework)
        meta, transfer = self._begin_transfer(
            end, end.ring.stream(stream, maker), Deadline(timeout), []
        )
        self._transfer = transfer.views(maker)
        return Transfer(meta, self._transfer, transfer)

    def close(self) -> None:
        """Release what it holds, and leave the channel."""
        end, self._ring_end = self._ring_end, None
        if end is not None and self._born == fork.generation:
            end.leave()

    def _checked(self) -> ReceiverRing:
        if self._ring_end is None:
            raise ClosedError("this Receiver is closed")
        fork.check(self._born)
        return self._ring_end

    def _recv_into(self, named_arrays: Any, stream: object, deadline: Deadline) -> Any:
        end = self._checked()
        reader = Reader(end.ring.context, stream)
        targets, keepers = self._recall.read(reader, dict(named_arrays))
        if targets.readonly is not None:
            raise ValueError(f"cannot receive into {targets.readonly!r}: it is read-only")
        ref = end.ring.stream_for(stream, targets.leaders)
        meta, transfer = self._begin_transfer(end, ref, deadline, targets.plan)
        others = self._packer.order(ref, targets.leaders, stream is not None)
        try:
            transfer.write_into(targets.views, self._packer)
        except WaitTimeoutError:
            if transfer.preamble is not None:
                self._paused = meta, transfer.preamble
            raise
        finally:
            keep_alive(ref, keepers)
            lead(ref, others)
            note_writes(ref, [view.storage for view in targets.leaders if view.storage])
        return meta

    def _ready_or_stuck(self, on_the_cpu: bool) -> bool:
        """Whether `recv` would not block."""
        end = self._checked()
        self._give_up_transfer()
        while not (self._paused or end.holds_too_many()):
            if not end.arrived():
                return False
            slot = end.next_slot
            if end.max_held or end.ring.read_header(slot)[0] != Form.PART:
                return not on_the_cpu or end.landed()
            end.skip(slot)
        return True

    def _give_up_transfer(self) -> None:
        if self._transfer is not None:
            self._transfer.close()
            self._transfer = None

    def _begin_transfer(
        self, end: ReceiverRing, stream: StreamRef, deadline: Deadline, plan: list[Any]
    ) -> tuple[Any, TransferReader]:
        if end.max_held:
            raise ValueError('this channel has policy="latest", which carries no transfers')
        self._give_up_transfer()
        if end.held:
            end.check_connected()
            raise ValueError(
                "a transfer needs every slot, and this receiver still holds a message; release it "
                "first, as with msg.release() in a loop over messages"
            )
        paused, self._paused = self._paused, None
        if paused is None:
            slot, seq, _, meta = self._take(end, Form.BEGIN, stream, deadline)
            end.release(slot, seq)
            paused = headers.decode_meta(meta), []
        return paused[0], TransferReader(end, stream, deadline, self._checked, plan, paused[1])

    def _take(
        self, end: ReceiverRing, wanted: int, stream: StreamRef, deadline: Deadline
    ) -> tuple[int, int, bytes, bytes]:
        self._give_up_transfer()
        if self._paused:
            raise ValueError(_TRANSFER_NEXT)
        while True:
            slot, seq = end.peek(deadline, self._checked)
            form, body, meta = end.ring.read_header(slot)
            if form == wanted:
                end.take(slot, seq, stream, deadline)
                return slot, seq, body, meta
            if form == _MESSAGE:
                raise ValueError("a message comes next, not a transfer; take it with recv")
            if end.max_held or form not in (Form.BEGIN, Form.PART):
                raise malformed(f"a message of form {form}")
            if form == Form.BEGIN:
                raise ValueError(_TRANSFER_NEXT)
            end.skip(slot)


class Messages:
    def __init__(self, receiver: Receiver, arguments: dict[str, Any]) -> None:
        self._receiver, self._arguments = receiver, arguments

    def __iter__(self) -> Iterator[Message]:
        with suppress(EndOfStreamError):
            while True:
                with self._receiver.recv(**self._arguments) as message:
                    yield message

    def __aiter__(self) -> AsyncIterator[Message]:
        return _AsyncMessages(self._receiver, self._arguments)


class _AsyncMessages(AsyncIterator[Message]):
    """Not an async generator: after `break`, that would hold its message until the loop ran."""

    def __init__(self, receiver: Receiver, arguments: dict[str, Any]) -> None:
        self._receiver, self._arguments = receiver, arguments
        self._current: Message | None = None

    async def __anext__(self) -> Message:
        self._release()
        try:
            self._current = await self._receiver.recv_async(**self._arguments)
        except EndOfStreamError:
            raise StopAsyncIteration from None
        return self._current

    def _release(self) -> None:
        if self._current is not None:
            self._current.release()

    __del__ = _release


class Transfer:
    """Iterate over it once. The iteration ends only if the whole transfer was committed."""

    def __init__(
        self, meta: Any, arrays: Iterator[tuple[str, Any]], reader: TransferReader
    ) -> None:
        self.meta = meta
        self._arrays, self._reader = arrays, reader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        pair = next(self._arrays, None)
        if pair is not None:
            return pair
        if not self._reader.committed:
            raise ClosedError(
                "this transfer was given up before its end, by an error or a later receive"
            )
        raise StopIteration
