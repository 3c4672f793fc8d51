"""Share GPU memory and signals between processes. Start with `xipc.open`.

These names, `xipc.backend`, `xipc.integrations` and the `xipc` command are the public interface.
"""

from xipc import integrations as integrations
from xipc.backend import Kind
from xipc.backend.errors import (
    BackendUnavailableError,
    ClosedError,
    DriverError,
    EndOfStreamError,
    InvalidHandleError,
    MismatchError,
    NameInUseError,
    NotExportableError,
    PeerLostError,
    RequestFailedError,
    StaleHandleError,
    WaitTimeoutError,
    XipcError,
)
from xipc.channel.receiver import Message, Receiver
from xipc.channel.sender import Sender
from xipc.device import Device, backends, open
from xipc.integrations import multiprocessing as _multiprocessing
from xipc.memory import side_streams as _side_streams
from xipc.memory.array import Array
from xipc.memory.buffer import Buffer
from xipc.memory.locate import Inspection
from xipc.queue.items import Batch, Item, Reply
from xipc.queue.queue import Queue
from xipc.queue.requests import Request
from xipc.runtime.context import BackendStatus
from xipc.service.waiting import wait
from xipc.sharing.driver_handles import NativeHandle
from xipc.sharing.protocol import version as _version
from xipc.sharing.protocol.classes import register
from xipc.sharing.protocol.handle import Handle
from xipc.sharing.protocol.stats import PeerStats, Stats
from xipc.sync.event import Event
from xipc.sync.signal import Signal
from xipc.sync.stream import Stream
from xipc.weights.lending import Snapshot
from xipc.weights.publisher import Publisher
from xipc.weights.subscriber import Subscriber, Update

__version__ = _version.RELEASE

_multiprocessing.register()
_side_streams.register()

__all__ = [
    "Array",
    "BackendStatus",
    "BackendUnavailableError",
    "Batch",
    "Buffer",
    "ClosedError",
    "Device",
    "DriverError",
    "EndOfStreamError",
    "Event",
    "Handle",
    "Inspection",
    "InvalidHandleError",
    "Item",
    "Kind",
    "Message",
    "MismatchError",
    "NameInUseError",
    "NativeHandle",
    "NotExportableError",
    "PeerLostError",
    "PeerStats",
    "Publisher",
    "Queue",
    "Receiver",
    "Reply",
    "Request",
    "RequestFailedError",
    "Sender",
    "Signal",
    "Snapshot",
    "StaleHandleError",
    "Stats",
    "Stream",
    "Subscriber",
    "Update",
    "WaitTimeoutError",
    "XipcError",
    "backends",
    "open",
    "register",
    "wait",
]
