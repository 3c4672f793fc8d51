"""A receiver maps the segments that its sender adds, and unmaps those that it gives back."""

import threading
import weakref
from contextlib import suppress
from functools import partial

import msgspec

from xipc._native import ext
from xipc.backend.errors import (
    InvalidHandleError,
    PeerLostError,
    StaleHandleError,
    WaitTimeoutError,
    XipcError,
)
from xipc.channel.ring import FIRST_SEGMENT, Ring, Segment
from xipc.memory.buffer import Buffer
from xipc.memory.window import storage_of
from xipc.runtime.daemons import start_daemon
from xipc.runtime.deadline import Deadline
from xipc.runtime.interrupts import holding
from xipc.runtime.reaper import GRACE
from xipc.service.words import HostWords
from xipc.sharing.importing.client import Connection
from xipc.sharing.importing.importer import import_tree
from xipc.sharing.protocol.handle import meant_as_handle
from xipc.sharing.protocol.messages import malformed, printable

_STEP_TIME = 0.25  # after which a receive looks at its own time-out again


class Mapper(ext.Receiving, Ring):
    """As a rule it maps in the background. C calls `map_segments` if a receive comes first."""

    def set_up_mapping(self, connection: Connection, row: Buffer, only_to_read: bool) -> None:
        self.row = HostWords(row, ext.ROW_BYTES)
        self._connection, self._only_to_read = connection, only_to_read
        self._mapping, self._failed = threading.RLock(), False

    def start_mapping(self, deadline: Deadline) -> None:
        self._connection.nudged.add(weakref.WeakMethod(self._map_quietly))
        self._map_all(deadline.at_least(_STEP_TIME))

    def stop_mapping(self) -> None:
        """Call it once closed. Arrays that the user keeps hold their own segments."""
        self._connection.nudged.discard(weakref.WeakMethod(self._map_quietly))
        self._drop_all_but({})

    def map_segments(self, may_wait: bool) -> bool:
        """Whether they are mapped now. If not, the ring's changes say when to ask again."""
        if may_wait or self._failed:
            self._failed = False
            with suppress(WaitTimeoutError):
                self._map_all(Deadline(_STEP_TIME))
                return True
        elif self._mapping.acquire(blocking=False):  # else a thread is at it already
            self._mapping.release()
            start_daemon("xipc-nudged", self._map_quietly)
        return False

    def _map_quietly(self) -> None:
        try:
            self.context.driver.enter_background()
            self._map_all(Deadline(GRACE))
        except WaitTimeoutError:
            pass
        except XipcError:
            self._failed = True  # the receive that needs the segment tries again, and raises
        finally:
            self.note_change()

    def _map_all(self, deadline: Deadline) -> None:
        holding(self._mapping, deadline, "the sender", partial(self._catch_up, deadline))

    def _catch_up(self, deadline: Deadline) -> None:
        generation, handles = self.segments()
        handles.pop(FIRST_SEGMENT, None)
        self._drop_all_but(handles)
        for number, handle in handles.items():
            if self.closed:
                break
            try:
                self._map(number, handle.decode(errors="replace"), deadline)
            except (InvalidHandleError, StaleHandleError) as error:
                if number not in self.segments()[1]:
                    continue  # it has been given back meanwhile
                if isinstance(error, InvalidHandleError):
                    raise
                raise PeerLostError(
                    "the sender went before this receiver had mapped its newest slots, so their "
                    "messages are lost; open a new receiver"
                ) from None
        if self.closed:
            self._drop_all_but({})
        self.row.store(ext.ROW_MAPPED, generation)

    def _map(self, number: int, handle: str, deadline: Deadline) -> None:
        if (segment := self.added.get(number)) is None:
            self.note_added(number, segment := self._import(handle, deadline))
        self.add_segment(segment.fields(number))

    def _import(self, handle: str, deadline: Deadline) -> Segment:
        if not meant_as_handle(handle):
            raise malformed("a channel's segment with no handle")
        folder, only_to_read = self._connection.address.folder, self._only_to_read
        root = import_tree(self.context, folder, handle, deadline, only_to_read=only_to_read).root
        try:
            segment = msgspec.convert(root, Segment)
        except msgspec.ValidationError as error:
            raise malformed(f"a channel's segment: {printable(str(error))}") from None
        storage = storage_of(segment.data)
        if storage.context is not self.context or (storage.host_ptr is not None) != self.on_host:
            raise malformed("a channel's segment in other memory than its first")
        return segment

    def _drop_all_but(self, listed: dict[int, bytes]) -> None:
        for number in self.added.keys() - listed.keys():
            self.drop_segment(number)
            self.added.pop(number, None)
