"""Reading a peer's memory, if the backend has none that outlives its exporter.

A read that is still in a stream when that peer is killed is undefined. So it is finished first, and
counts only if the peer is still alive then.
"""

from xipc._native import ext
from xipc.backend.errors import PeerLostError
from xipc.memory import private
from xipc.memory.storage import Storage
from xipc.runtime.deadline import Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import GRACE, PATIENCE
from xipc.sync.stream import spare_stream


def is_fleeting(source: Storage) -> bool:
    block = source.block
    return not (source.lease is None or block is None or block.kind.outlives_exporter)


def confirm(source: Storage, stream: StreamRef, deadline: Deadline) -> None:
    """Make sure of what `stream` has been given to read from `source`."""
    if source.lease is None or not is_fleeting(source):
        return
    stream.synchronize(deadline.at_least(GRACE))
    if source.lease.connection.has_ended():
        raise PeerLostError(
            "the data is lost: its process went while it was being copied, and this backend's "
            "memory does not outlive that"
        )


def copy_out(
    source: Storage, ptr: int, nbytes: int, stream: StreamRef, kind: str = "auto"
) -> ext.Holding:
    """As `private.copy_of`, for bytes of `source`. It waits for none of `stream`'s work."""
    if not is_fleeting(source):
        return private.copy_of(ptr, nbytes, stream, kind)
    source.track(spare := spare_stream(stream.context))
    copy = private.copy_of(ptr, nbytes, spare, kind)
    confirm(source, spare, Deadline(PATIENCE))
    return private.handed_to(copy, stream)
