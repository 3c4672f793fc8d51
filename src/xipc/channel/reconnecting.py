"""A receiver that follows its channel's name from one sender to the next."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Self

from msgspec.structs import replace

from xipc._native import ext
from xipc.backend.errors import ClosedError, WaitTimeoutError
from xipc.channel.parts.views import Transfer
from xipc.channel.receiver import Receiver
from xipc.channel.receiver_ring import ReceiverRing, join_channel
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import Data, FrameworkName
from xipc.runtime.retirer import log
from xipc.service.reconnecting import Links
from xipc.service.waiting import Doorbell
from xipc.sharing.protocol.messages import Terms
from xipc.transfer.matching import Select


class _Link:
    def __init__(self, ring: ReceiverRing) -> None:
        self.ring, self.epoch, self.receiver = ring, ring.epoch, Receiver[Any](ring)

    def is_over(self) -> bool:
        return self.ring.is_over()

    def is_spent(self, newest: Self) -> bool:
        ring = self.ring
        outdated = newest is not self and 0 < ring.backlog <= newest.ring.filled.cell.value()
        return outdated or (
            ring.is_over() and not (ring.untaken or ring.in_a_call or ring.has_begun)
        )

    def is_ended_by(self, error: Exception) -> bool:
        return self.is_over() or not (isinstance(error, ClosedError) or self.ring.was_disconnected)

    def give_way(self) -> None:
        self.ring.stop_here()

    def look(self) -> object:
        return self.ring.peek()

    def is_unused(self) -> bool:
        return not self.ring.in_a_call

    def close(self, error: BaseException | None) -> None:
        self.receiver.__exit__(type(error), error, None)


class Senders(Links[_Link]):
    user, holder = "Receiver", "sender"

    def __init__(
        self, context: Context, folder: str, name: str, terms: Terms, copy: bool | None
    ) -> None:
        super().__init__(context, folder, name)
        self._terms, self._copy = terms, copy
        self.id = self._dropped = 0

    @property
    def dropped(self) -> int:
        with self._lock:
            self.check_open()
            parted = sum(link.ring.dropped + link.ring.untaken for link in self.parted)
            return self._dropped + parted + sum(link.ring.dropped for link in self.links)

    def _join(self, deadline: Deadline, check_open: Callable[[], object]) -> _Link:
        terms = replace(self._terms, after=self._epoch)
        place = self.context, self.folder, self.name
        ring = join_channel(*place, terms, self._copy, deadline, check_open)
        self.id = ring.id
        return _Link(ring)

    def _note_parting(self, link: _Link) -> None:
        if (ring := link.ring).untaken and not (ring.backlog or ring.in_a_call):
            what = "channel %r: the last %d message(s) of %s were lost with it"
            log.warning(what, self.name, ring.untaken, ring.sender)

    def _close_quietly(self, link: _Link) -> None:
        link.close(None)
        self._dropped += link.ring.dropped + link.ring.untaken


class ReconnectingReceiver(Receiver[Data]):
    def __init__(self, senders: Senders) -> None:
        self._senders, self._left, self._in_a_with = senders, ([], []), False
        senders.follow_for(self)

    def __repr__(self) -> str:
        return f"<xipc.Receiver {self.id}, {'closed' if self._senders.closed else 'reconnecting'}>"

    @property
    def id(self) -> int:
        return self._senders.id

    @property
    def dropped(self) -> int:
        return self._senders.dropped

    def fileno(self) -> int:
        return self._senders.fileno()

    def poll(self, timeout: float | None = 0) -> Literal["message", "transfer"] | None:
        with suppress(WaitTimeoutError):
            return self._senders.call(lambda link, left: link.receiver.poll(left), timeout)
        return None

    def recv(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> ext.Message[Data]:
        return self._senders.call(
            lambda link, left: self._of(link).recv(framework, left, stream=stream), timeout
        )

    async def recv_async(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> ext.Message[Data]:
        return await self._senders.call_async(
            lambda link, left: self._of(link).recv_async(framework, left, stream=stream), timeout
        )

    def recv_all(
        self,
        framework: FrameworkName | None = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Transfer[Any]:
        receiver, left = self._with_a_transfer(Deadline(timeout))
        return receiver.recv_all(framework, left, stream=stream)

    def _recv_into(
        self,
        weights: Any,
        select: Select | None,
        cast: bool,
        strict: bool,
        stream: object,
        deadline: Deadline,
    ) -> Any:
        receiver, left = self._with_a_transfer(deadline)
        meta = receiver.recv_into(weights, cast, strict, select=select, stream=stream, timeout=left)
        self._left = receiver.missing, receiver.unexpected
        self._senders.refresh()
        return meta

    def _with_a_transfer(self, deadline: Deadline) -> tuple[Receiver[Data], float]:
        """Only the wait for its beginning goes on to another sender. After that, it can fail."""

        def wait(link: _Link, left: float | None) -> Receiver[Data]:
            link.receiver._give_up_transfer()  # noqa: SLF001 - `poll` would wait behind it
            if link.receiver.poll(left) is None:
                raise deadline.error(link.ring.awaited())
            return self._of(link)

        return self._senders.call(wait, deadline.left(math.inf)), deadline.left(math.inf)

    def _of(self, link: _Link) -> Receiver[Data]:
        """In a `with`, it need not watch its user for exceptions."""
        return link.receiver.__enter__() if self._in_a_with else link.receiver

    def _end(self, error: BaseException | None) -> None:
        self._senders.close(error)

    def _ringer(self) -> Doorbell | None:
        return self._senders.doorbell()
