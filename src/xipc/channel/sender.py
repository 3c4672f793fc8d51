"""The sending end of a channel."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from xipc.backend.errors import ClosedError, XipcError
from xipc.channel import headers
from xipc.channel import ring as r
from xipc.channel.sender_ring import SenderRing
from xipc.channel.transfer import send
from xipc.channel.transfer.copies import Packer, check_packable
from xipc.channel.transfer.plan import Recall
from xipc.memory import frameworks
from xipc.memory.layout import aligned, layout_of
from xipc.memory.views import Reader, View, foreign_keepers
from xipc.runtime import fork
from xipc.runtime.arguments import integer
from xipc.runtime.context import Context
from xipc.runtime.deadline import FOREVER, Deadline
from xipc.runtime.lifetime import StreamRef, keep_alive, lead
from xipc.runtime.reaper import GRACE
from xipc.sharing.protocol import tree
from xipc.sync.timeline import Cause

_MESSAGE = int(r.Form.MESSAGE)


class _Outgoing(NamedTuple):
    views: list[View]
    offsets: list[int]
    body: bytes
    meta: bytes
    stream: StreamRef
    stream_was_named: bool


def make_ring(
    context: Context,
    slot_bytes: int,
    slots: int | None,
    policy: str,
    max_receivers: int | None,
    max_held: int | None,
) -> SenderRing:
    slot_bytes = integer("slot_bytes", slot_bytes, least=1)
    if slots is not None:
        slots = integer("slots", slots, r.MAX_SLOTS + 1, least=1)
    if max_receivers is not None:
        max_receivers = integer("max_receivers", max_receivers, least=1)
    if policy == "block":
        if max_held is not None:
            raise ValueError('max_held is for policy="latest"; under "block", slots is the limit')
        return SenderRing(context, slots or 3, slot_bytes, max_receivers, 0)
    if policy != "latest":
        raise ValueError(f'policy must be "block" or "latest", not {policy!r}')
    max_held = 1 if max_held is None else integer("max_held", max_held, least=1)
    max_receivers = max_receivers or (4 if slots is None else max(1, (slots - 2) // max_held))
    needed = max_receivers * max_held + 2  # the newest message, and the one being written
    if needed > (slots or r.MAX_SLOTS):
        raise ValueError(
            f'policy="latest" needs max_receivers * max_held + 2 = {needed} slots, and there can '
            f"be only {slots or r.MAX_SLOTS}"
        )
    return SenderRing(context, slots or needed, slot_bytes, max_receivers, max_held)


class Sender:
    """Made by `Device.sender`. One thread at a time may send; any may disconnect or close."""

    def __init__(self, end: SenderRing, policy: str, revoke: Callable[[], object]) -> None:
        self._ring_end: SenderRing | None = end
        self._policy, self._revoke = policy, revoke
        self._slots, self._slot_bytes = end.ring.slots, end.ring.slot_bytes
        self._packer = Packer(end.ring.context)
        self._recall = Recall(self._packer, "send")
        self._born = fork.generation
        self._sending = False

    def __repr__(self) -> str:
        state = "" if self._ring_end else ", closed"
        return f"<xipc.Sender of {self._slots} x {self._slot_bytes} bytes, {self._policy}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        self._end(cleanly=error_type is None)

    def __reduce__(self) -> Any:
        raise TypeError("a Sender cannot be pickled; send its name, and open a receiver")

    @property
    def slots(self) -> int:
        return self._slots

    @property
    def slot_bytes(self) -> int:
        return self._slot_bytes

    @property
    def receivers(self) -> list[int]:
        """The `Receiver.id` of each one that is connected."""
        return [m.number for m in self._checked().members if m.present and m.row.load(r.READY)]

    def wait_for_receivers(self, n: int, timeout: float | None = None) -> None:
        """Block until at least `n` are connected."""
        n = integer("n", n)
        Deadline(timeout).poll(lambda: len(self.receivers) >= n, f"{n} receiver(s)", longest=0.02)

    def disconnect(self, receiver: int) -> None:
        """Stop waiting for a receiver, by its id. It gets `PeerLostError`."""
        end, number = self._checked(), integer("receiver", receiver)
        for member in end.members:
            if member.number == number and not member.ignored:
                end.disconnect(member)

    def reserve(
        self,
        shape: Any,
        dtype: Any,
        meta: Any = None,
        framework: str | None = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> "Reservation":
        """A slot to fill in place, in a `with` block. It is sent unless the block raises."""
        return Reservation(self, shape, dtype, meta, framework, stream, timeout)

    def send(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> int:
        """Copy an array, or a small tree of them, into a slot. Returns the message's number."""
        deadline = Deadline(timeout)
        return self._deliver(self._read(obj, meta, stream), deadline)

    async def send_async(
        self, obj: Any, meta: Any = None, *, stream: object = None, timeout: float | None = None
    ) -> int:
        """Like `send`, without blocking the event loop while the ring is full."""
        deadline, message = Deadline(timeout), self._read(obj, meta, stream)
        on_the_cpu = message.stream.inline or self._packer.holds_the_caller(message.views)
        caught_up = r.catching_up(message.stream, on_the_cpu)
        await deadline.poll_async(
            lambda: not self._checked().would_block(on_the_cpu) and caught_up(), "a free slot"
        )
        return self._deliver(message, Deadline(timeout))

    def send_all(
        self,
        named_arrays: Mapping[str, Any] | Iterable[tuple[str, Any]],
        meta: Any = None,
        *,
        stream: object = None,
        timeout: float | None = None,
    ) -> None:
        """Move arrays of any total size through the slots, to `recv_into` or `recv_all`."""
        end = self._checked()
        if self._policy != "block":
            raise ValueError('send_all needs policy="block": "latest" could drop part of it')
        transfer = send.TransferWriter(end, self._packer, stream, Deadline(timeout), self._checked)
        self._begin()
        try:
            transfer.send(named_arrays, meta, self._recall)
        finally:
            self._sending = False

    def close(self) -> None:
        """End the channel. Receivers get what was sent, and then their iteration ends."""
        self._end(cleanly=True)

    def _read(self, obj: Any, meta: Any, stream: object) -> _Outgoing:
        ring, flat = self._checked().ring, tree.Flattened(obj)
        reader = Reader(ring.context, stream)
        views, layouts, offsets, used = [], [], [], 0
        try:
            for leaf in flat.leaves:
                check_packable(view := reader.read(leaf), ring.context)
                views.append(view)
                layouts.append(layout_of(*view.layout[:2], None))
                offsets.append(aligned(used) if view.layout.nbytes else 0)
                used = max(used, offsets[-1] + view.layout.nbytes)
        except (TypeError, ValueError) as error:
            raise tree.blame(error, "send", flat.skeleton, len(views)) from error.__cause__
        self._check_fits(used)
        body = headers.encode_body(layouts, offsets, flat.skeleton)
        encoded_meta = headers.encode_meta(meta, len(body))
        ref = ring.stream_for(stream, views)
        return _Outgoing(views, offsets, body, encoded_meta, ref, stream is not None)

    def _deliver(self, message: _Outgoing, deadline: Deadline) -> int:
        end, (views, offsets, body, meta, stream, stream_was_named) = self._checked(), message
        others: list[StreamRef] = []
        self._begin()
        try:
            slot = end.acquire(stream, deadline, self._checked)
            others = self._packer.order(stream, views, stream_was_named)
            runs = [
                (view, 0, view.layout.nbytes, offset)
                for view, offset in zip(views, offsets, strict=True)
                if view.layout.nbytes
            ]
            self._packer.prepare(runs, inward=True).enqueue(
                stream, end.ring.slot_ptr(slot), deadline
            )
            return end.publish(slot, stream, _MESSAGE, body, meta)
        finally:
            keep_alive(stream, foreign_keepers(views))
            self._sending = False
            lead(stream, others)

    def _end(self, cleanly: bool) -> None:
        end, self._ring_end = self._ring_end, None
        if end is None or self._born != fork.generation:
            return
        self._revoke()
        with end.lock:
            end.ended = True
            if cleanly:
                end.ring.control.store(r.END, end.published + 1)
                end.filled.cell.promise(end.published + 1)  # to wake them
        if end.members:
            with suppress(XipcError):  # the process may be about to exit, which kills its streams
                end.filled.wait(end.published, Deadline(GRACE))
        if not cleanly:
            end.filled.fail(Cause.OWNER_CLOSED)

    def _checked(self) -> SenderRing:
        if self._ring_end is None:
            raise ClosedError("this Sender is closed")
        fork.check(self._born)
        return self._ring_end

    def _begin(self) -> None:
        if self._sending:
            raise ValueError("this Sender is in the middle of another message")
        self._sending = True

    def _check_fits(self, nbytes: int) -> None:
        if nbytes > self._slot_bytes:
            raise ValueError(
                f"the message has {nbytes} bytes, and a slot has {self._slot_bytes}; raise "
                "slot_bytes, or use send_all"
            )


class Reservation:
    __slots__ = (
        "_body",
        "_framework",
        "_layout",
        "_meta",
        "_ref",
        "_sender",
        "_slot",
        "_timeout",
        "_use",
    )

    def __init__(
        self,
        sender: Sender,
        shape: Any,
        dtype: Any,
        meta: Any,
        framework: str | None,
        stream: object,
        timeout: float | None,
    ) -> None:
        self._sender, self._timeout = sender, timeout
        self._layout, self._body = headers.one_array(
            tuple(shape) if type(shape) is list else shape, dtype
        )
        sender._check_fits(self._layout.nbytes)
        self._meta = b"" if meta is None else headers.encode_meta(meta, len(self._body))
        self._framework = None if framework is None else frameworks.named(framework)
        self._ref = sender._checked().ring.stream(stream, self._framework)

    def __enter__(self) -> Any:
        sender, stream = self._sender, self._ref
        end = sender._checked()
        ring, deadline = end.ring, FOREVER if self._timeout is None else Deadline(self._timeout)
        sender._begin()
        try:
            self._slot = end.acquire(stream, deadline, sender._checked)
            self._use = ring.use(stream, self._framework, (self._layout,), deadline)
            return ring.array(self._use, self._slot * ring.stride, self._layout, self._framework)
        except BaseException:
            sender._sending = False
            raise

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        self._sender._sending = False
        if self._use is not None:
            self._use.rejoin()
        if error_type is None:
            self._sender._checked().publish(self._slot, self._ref, _MESSAGE, self._body, self._meta)
